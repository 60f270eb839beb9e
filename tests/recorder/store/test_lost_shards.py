"""A shard that is empty or missing is damage, since its group members' advantages would be wrong without it."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from recorder import StoreError, read_trajectories
from recorder.store.writer import ShardWriter
from recorder.terms import Outcome
from tests.support.records import record, turn
from trainer_bridge import export, prune


def remove_all_its_files(shard):
    for path in shard.parent.glob(f"{shard.stem}*"):
        path.unlink()


def replace_with_a_new_database(shard):
    shard.unlink()
    with closing(sqlite3.connect(shard)) as db:
        db.execute("VACUUM")


@pytest.fixture
async def store(tmp_path):
    writers = [ShardWriter(tmp_path / "tape") for _ in range(2)]
    for number, writer in enumerate(writers):
        session = record(f"s{number}", reward=number, outcome=Outcome.COMPLETED)
        await writer.create(session)
        await writer.save(session, [turn("t", None, [1], [2])])
        await writer.close()
    return tmp_path / "tape"


@pytest.mark.parametrize("number", [0, 1])
@pytest.mark.parametrize(
    "lose",
    [
        lambda shard: shard.write_bytes(b""),
        lambda shard: shard.write_bytes(b"S"),
        Path.unlink,
        remove_all_its_files,
        replace_with_a_new_database,
    ],
)
async def test_a_lost_shard_is_named_by_all_and_never_begun_again(store, lose, number, tmp_path):
    shard = store / f"shard-00{number}.sqlite"
    lose(shard)
    named = f"{shard.name} is damaged"
    for use in (
        lambda: export(store, tmp_path / "rows.jsonl"),
        lambda: prune(store, 0),
        lambda: ShardWriter(store),
        lambda: ShardWriter(store, number),
    ):
        with pytest.raises(StoreError, match=named):
            use()
    summary = export(store, tmp_path / "rows.jsonl", skip_damaged=True)
    assert (summary.sessions, [named in cause for cause in summary.damage]) == (1, [True])

    remove_all_its_files(shard)
    (store / "shards" / f"00{number}").unlink()
    assert len(list(read_trajectories(store))) == 1
    await ShardWriter(store, number).close()


async def test_the_log_of_an_emptied_shard_is_left_for_whoever_puts_the_shard_back(store, tmp_path):
    writer = ShardWriter(store)
    await writer.create(record("late"))
    crashed = shutil.copytree(store, tmp_path / "crashed")
    await writer.close()
    shard = crashed / "shard-000.sqlite"
    content = shard.read_bytes()
    shard.write_bytes(b"")
    export(crashed, tmp_path / "rows.jsonl", skip_damaged=True)
    shard.write_bytes(content)
    assert "late" in [each.id for each in read_trajectories(crashed)]


async def test_format_1_shows_a_missing_shard_by_its_lock_file_also_after_a_writer_has_come(tmp_path):
    store = shutil.copytree(Path(__file__).parents[2] / "stores/format-1/tape", tmp_path / "tape")
    (store / "shard-001.lock").touch()
    for _ in range(2):
        with pytest.raises(StoreError, match=r"shard-001\.sqlite is damaged: it is missing"):
            list(read_trajectories(store))
        await ShardWriter(store, 0).close()


async def test_a_writer_whose_shard_is_removed_acknowledges_nothing_after_its_next_beat(store):
    writer = ShardWriter(store)
    writer.path.unlink()
    await writer.beat(0)
    assert "it is missing" in writer.problem
    for write in (lambda: writer.create(record("late")), writer.close):
        with pytest.raises(StoreError, match="it is missing"):
            await write()
