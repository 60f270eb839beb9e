"""A store on a disk without a free byte can be exported and pruned. Each scene runs on a real tmpfs."""

import asyncio
import contextlib
import os
import shutil
import sqlite3
import tempfile
from pathlib import Path

import pytest

from recorder import StoreError, read_trajectories
from recorder.store.reader import open_store
from recorder.store.writer import ShardWriter
from recorder.terms import Outcome
from tests.support.namespaces import fill, run_on_small_disk
from tests.support.records import record, turn
from trainer_bridge import export, prune

pytestmark = pytest.mark.slow

NEW = 100.0


async def write_session(writer, number):
    """Of each four groups of four, three are old."""
    group = number // 4
    finished_at = NEW if group % 4 == 0 else 1.0
    session = record(f"s{number}", group=f"g{group}", reward=number, outcome=Outcome.COMPLETED, finished_at=finished_at)
    await writer.create(session)
    await writer.save(session, [turn(f"t{each}", None, range(3000), [number + 1] * 200) for each in range(4)])


async def written(disk, sessions=96, shards=2):
    writers = [ShardWriter(disk / "tape") for _ in range(shards)]
    for number in range(sessions):
        await write_session(writers[number % shards], number)
    return writers


def assert_exports_and_prunes(disk, sessions=96):
    fill(disk)
    with tempfile.TemporaryDirectory() as elsewhere:
        assert export(disk / "tape", Path(elsewhere, "rows.jsonl")).sessions == sessions
    assert prune(disk / "tape", NEW).sessions == sessions * 3 // 4
    kept = {each.id: each.streams[0].token_ids[-1] for each in read_trajectories(disk / "tape")}
    assert kept == {f"s{number}": number + 1 for number in range(sessions) if number // 4 % 4 == 0}
    assert shutil.disk_usage(disk).free > sessions * 20_000
    for shard in (disk / "tape").glob("*.sqlite"):
        with contextlib.closing(sqlite3.connect(shard)) as db:
            assert db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


async def crashed_copy(disk, writers):
    """Put the files back as they were while the writers ran."""
    with tempfile.TemporaryDirectory() as elsewhere:
        shutil.copytree(disk / "tape", Path(elsewhere, "tape"))
        for writer in writers:
            await writer.close()
        shutil.rmtree(disk / "tape")
        shutil.copytree(Path(elsewhere, "tape"), disk / "tape")


async def after_a_clean_stop(disk):
    for writer in await written(disk):
        await writer.close()
    assert_exports_and_prunes(disk)


async def after_a_crash(disk):
    await crashed_copy(disk, await written(disk))
    assert_exports_and_prunes(disk)


async def after_a_stop_on_the_full_disk(disk):
    writers = await written(disk)
    fill(disk)
    for writer in writers:
        with pytest.raises(StoreError, match="full"):
            while True:  # These use up what room the log had.
                await writer.transact(lambda db: None)
    for writer in writers:
        await writer.close()
    with open_store(disk / "tape") as store:
        assert [next(shard.select("SELECT running FROM writer"))[0] for shard in store.shards] == [0, 0]
    assert_exports_and_prunes(disk)


async def beside_running_writers(disk):
    writers = await written(disk)
    filler = fill(disk)
    await writers[0].beat(0)
    assert "disk is full" in writers[0].problem
    filler.unlink()
    await writers[0].beat(0)
    assert writers[0].problem is None

    pruning = asyncio.create_task(asyncio.to_thread(assert_exports_and_prunes, disk))
    while not pruning.done():
        await asyncio.gather(*(writer.beat(0) for writer in writers), asyncio.sleep(0.02))
    await pruning
    for number, writer in enumerate(writers, 1000):
        await writer.beat(0)
        assert writer.problem is None
        await write_session(writer, number)
        await writer.close()


async def that_its_own_writer_filled(disk):
    writer = ShardWriter(disk / "tape")
    count = 0
    with pytest.raises(StoreError, match=r"shard-000.sqlite.*full.*tokentape prune"):
        while True:
            await write_session(writer, count)
            count += 1
    assert prune(disk / "tape", NEW).sessions > count // 2
    assert shutil.disk_usage(disk).free > 4 << 20
    await write_session(writer, count + 1)
    await writer.close()
    assert {f"s{number}" for number in range(0, count, 16)} <= {each.id for each in read_trajectories(disk / "tape")}


def assert_prunes_once_there_is_a_little_room(disk, finished_before):
    sessions = read_trajectories(disk / "tape")
    young = [each.id for each in sessions if each.outcome is Outcome.OPEN or each.finished_at >= finished_before]
    filler = fill(disk)
    with pytest.raises(StoreError, match="Free a few megabytes"):
        prune(disk / "tape", finished_before)
    os.truncate(filler, filler.stat().st_size - (6 << 20))
    prune(disk / "tape", finished_before)
    assert [each.id for each in read_trajectories(disk / "tape")] == young


async def without_a_reserve(disk):
    await crashed_copy(disk, await written(disk))
    for path in [*(disk / "tape").glob("reserve-*"), *(disk / "tape").glob("*-shm")]:
        path.unlink()
    assert_prunes_once_there_is_a_little_room(disk, NEW)


async def in_format_1(disk):
    shutil.copytree(Path(__file__).parents[2] / "stores/format-1/tape", disk / "tape")
    assert_prunes_once_there_is_a_little_room(disk, 1e12)
    assert [each.id for each in read_trajectories(disk / "tape")] == ["open"]


@pytest.mark.parametrize(
    "scene",
    [
        after_a_clean_stop,
        after_a_crash,
        after_a_stop_on_the_full_disk,
        beside_running_writers,
        that_its_own_writer_filled,
        without_a_reserve,
        in_format_1,
    ],
)
def test_a_store_on_a_full_disk_is_exported_and_pruned(monkeypatch, scene, tmp_path):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    run_on_small_disk(scene, tmp_path, megabytes=32)
