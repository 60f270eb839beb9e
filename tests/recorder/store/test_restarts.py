"""What a shard tells its readers and its next writer about the last one."""

import asyncio
import dataclasses
import shutil
import sqlite3
import time
from contextlib import closing

import pytest
from msgspec.structs import replace

from recorder import StoreError
from recorder.messages import Message
from recorder.requests import ClockMarks
from recorder.store.locks import writers_kept_out
from recorder.store.reader import open_store
from recorder.store.writer import ShardWriter
from recorder.terms import Outcome
from tests.support.records import record, turn


def interruptions(store):
    with open_store(store) as opened:
        return {each.id: each.evidence.interruption for each in opened.shards[0].by_group()}


async def test_open_sessions_show_how_the_last_writer_ended_with_or_without_a_restart(tmp_path):
    writer = ShardWriter(tmp_path / "live")
    await writer.create(record("open"))
    await writer.create(record("done", outcome=Outcome.COMPLETED))
    assert interruptions(writer.store) == {"open": None, "done": None}
    crashed = shutil.copytree(writer.store, tmp_path / "crashed")
    await writer.close()
    assert interruptions(writer.store) == {"open": None, "done": None}
    await ShardWriter(writer.store).close()
    assert interruptions(writer.store) == {"open": "gateway_stopped", "done": None}
    for _ in range(3):
        assert interruptions(crashed) == {"open": "gateway_crashed", "done": None}
        await ShardWriter(crashed).close()


async def test_a_reader_that_looks_for_a_writer_does_not_make_one_miss_its_shard(tmp_path):
    await ShardWriter(tmp_path).close()
    with writers_kept_out(tmp_path / "shard-000.sqlite") as has_no_writer:
        starting = asyncio.create_task(asyncio.to_thread(ShardWriter, tmp_path))
        await asyncio.sleep(0.2)
    writer = await starting
    assert (has_no_writer, writer.number) == (True, 0)
    await writer.close()


async def test_held_seconds_go_on_from_the_last_beat_and_count_the_downtime(tmp_path, monkeypatch):
    monkeypatch.setattr(time, "time", lambda: 1000.0)
    writer = ShardWriter(tmp_path)
    assert writer.held_seconds_at_start == 0
    await writer.beat(7.0)
    await writer.close()
    for now, expected in [(1030.0, 37.0), (1031.0, 38.0), (5.0, 38.0)]:
        monkeypatch.setattr(time, "time", lambda now=now: now)
        writer = ShardWriter(tmp_path)
        assert (writer.held_seconds_at_start, writer.problem) == (expected, None)
        await writer.close()


async def test_a_new_key_is_saved_with_the_rest_of_the_session(tmp_path):
    writer = ShardWriter(tmp_path)
    await writer.create(record("s"))
    renewed = replace(record("s"), key_hash="new", expires_at=123.0, clock=ClockMarks(held_at_last_use=4.0))
    await writer.rekey(renewed)
    assert await writer.read(lambda shard: shard.session_with_key("new")) == renewed
    await writer.close()


async def test_rewritten_messages_are_kept_under_the_checksum(tmp_path):
    written = turn("t", None, [1, 2], [3])
    summary = (Message("user", "A summary."),)
    written = dataclasses.replace(written, context=dataclasses.replace(written.context, rewritten=summary))
    writer = ShardWriter(tmp_path)
    await writer.create(record("s"))
    await writer.save(record("s"), [written])
    (found,) = await writer.read(lambda shard: shard.tree(record("s")))
    assert found.context.shown == summary
    with closing(sqlite3.connect(writer.path)) as db, db:
        db.execute("UPDATE contexts SET rewritten = replace(rewritten, 'summary', 'mystery')")
    with pytest.raises(StoreError, match="checksum"):
        await writer.read(lambda shard: shard.tree(record("s")))
    await writer.close()
