"""A damaged store never gives a wrong token, and what is intact can be exported."""

import json
import random
import sqlite3
from contextlib import closing

import pytest

from recorder import StoreError
from recorder.store.writer import ShardWriter
from recorder.terms import Outcome
from tests.support.processes import tokentape
from tests.support.records import record, turn
from trainer_bridge import export

PAGE = 4096


@pytest.fixture
async def shard(tmp_path):
    store = ShardWriter(tmp_path / "tape")
    for number in range(60):
        session = record(f"s{number}", reward=number + 0.5, outcome=Outcome.COMPLETED)
        await store.create(session)
        await store.save(session, [turn("t", None, range(number, number + 1500), [number + 1] * 20)])
    await store.close()
    return store.path


def rows(shard, **options):
    summary = export(shard.parent, shard.with_name("rows.jsonl"), **options)
    return {
        row["session_id"]: row for row in map(json.loads, shard.with_name("rows.jsonl").read_text().splitlines())
    }, summary


@pytest.mark.slow
def test_one_changed_id_is_noticed_and_costs_one_session(shard):
    content = bytearray(shard.read_bytes())
    content[content.index((7).to_bytes(4, "little") * 20)] = 8
    shard.write_bytes(content)
    assert (
        "is damaged: the row 't' doesn't match its checksum"
        in tokentape("export", shard.parent, "-o", shard.with_name("a.jsonl")).stderr
    )
    done = tokentape("export", shard.parent, "-o", shard.with_name("a.jsonl"), "--skip-damaged")
    assert "Wrote 59 rows" in done.stdout
    assert "1 in all" in done.stdout


def test_a_reward_that_was_changed_in_the_store_is_noticed(shard):
    with closing(sqlite3.connect(shard)) as db, db:
        db.execute("UPDATE sessions SET reward = 100 WHERE id = 's3'")
    assert "s3" not in rows(shard, skip_damaged=True)[0]


@pytest.mark.slow
def test_whichever_page_is_overwritten_the_rows_that_come_out_are_right(shard):
    whole, content, chance, saved = rows(shard)[0], shard.read_bytes(), random.Random(0), []
    for start in range(0, 40 * PAGE, PAGE):
        shard.write_bytes(content[:start] + chance.randbytes(PAGE) + content[start + PAGE :])
        found, summary = rows(shard, skip_damaged=True)
        assert all(row == whole[name] for name, row in found.items())
        assert len(found) == len(whole) or summary.damage
        saved.append(len(found))
    assert sorted(saved)[len(saved) // 2] >= 58


def test_a_file_that_lost_its_end_still_gives_its_beginning(shard):
    shard.write_bytes(shard.read_bytes()[: -3 * PAGE])
    with pytest.raises(StoreError, match="damaged"):
        rows(shard)
    with pytest.raises(StoreError, match="damaged"):
        ShardWriter(shard.parent)
    assert 50 <= len(rows(shard, skip_damaged=True)[0]) < 60
