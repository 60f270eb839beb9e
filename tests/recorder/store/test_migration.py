"""A store in an earlier format reads the same before, during and after its migration."""

import asyncio
import fcntl
import shutil
import signal
import sqlite3
import sys
import zlib
from contextlib import closing
from pathlib import Path

import pytest

from recorder import StoreError, read_trajectories
from recorder.encoding import trajectory_json
from recorder.store.reader import open_shard
from recorder.store.schema import FORMAT_VERSION
from recorder.store.writer import ShardWriter
from recorder.terms import Reason
from trainer_bridge import prune

# With a cache of one page, SQLite has put part of the transaction on disk by the time of the kill.
KILLED_MIGRATION = """
import os, pathlib, signal, sqlite3, sys
from recorder.store.writer import ShardWriter

def kill_at(statement):
    if sys.argv[2] in statement:
        os.kill(os.getpid(), signal.SIGKILL)

def connect(*arguments, connect=sqlite3.connect, **options):
    db = connect(*arguments, **options)
    if not options.get("uri"):
        db.execute("PRAGMA cache_size = 1")
        db.set_trace_callback(kill_at)
    return db

sqlite3.connect = connect
ShardWriter(pathlib.Path(sys.argv[1]))
"""


@pytest.fixture
def shard(tmp_path):
    return shutil.copytree(Path(__file__).parents[2] / "stores/format-1/tape", tmp_path / "tape") / "shard-000.sqlite"


def run_sql(shard, statement, *values):
    with closing(sqlite3.connect(shard)) as db, db:
        return db.execute(statement, values).fetchall()


def add_open_sessions(shard, count):
    with closing(sqlite3.connect(shard)) as db, db:
        for name in map(str, range(count)):
            db.execute(
                "INSERT INTO sessions VALUES (NULL, ?, NULL, 'm', 0, 0, NULL, 1e12, NULL, 'open', NULL, NULL, NULL, "
                "'{}', 'null', ?)",
                (name, zlib.crc32(f"{name}NoneopenNone".encode())),
            )
            db.execute("INSERT INTO settings VALUES (?, '{}', '{}', '{}')", (name,))


def recorded(shard):
    return [trajectory_json(each) for each in read_trajectories(shard.parent)]


def format_and_evidence(shard):
    with open_shard(shard) as snapshot:
        evidence = snapshot.session("open").evidence
        endings = {"last_request": evidence.requests[0].ending, "interruption": evidence.interruption}
        return run_sql(shard, "PRAGMA user_version")[0][0], {name: reason for name, reason in endings.items() if reason}


@pytest.mark.parametrize(
    ("last_request", "before", "after"),
    [
        (None, {}, {"interruption": Reason.GATEWAY_STOPPED}),
        ("loop", {"last_request": Reason.LOOP}, {"last_request": Reason.LOOP, "interruption": Reason.GATEWAY_STOPPED}),
        ("gateway_crashed", {"interruption": Reason.GATEWAY_CRASHED}, {"interruption": Reason.GATEWAY_CRASHED}),
    ],
)
async def test_a_reader_leaves_format_1_alone_and_a_writer_migrates_it(shard, last_request, before, after):
    run_sql(shard, "UPDATE sessions SET last_request = ? WHERE id = 'open'", last_request)
    content = shard.read_bytes()
    trajectories = recorded(shard)
    assert format_and_evidence(shard) == (1, before)
    assert shard.read_bytes() == content
    await ShardWriter(shard.parent).close()
    assert format_and_evidence(shard) == (FORMAT_VERSION, after)
    assert recorded(shard) == trajectories


async def test_a_migrated_shard_has_the_columns_of_a_new_one(shard, tmp_path):
    query = "SELECT m.name, c.name FROM sqlite_master m LEFT JOIN pragma_table_info(m.name) c ORDER BY 1, c.cid"
    for store in (shard.parent, tmp_path / "new"):
        await ShardWriter(store).close()
    assert run_sql(shard, query) == run_sql(tmp_path / "new" / shard.name, query)


@pytest.mark.slow
@pytest.mark.parametrize("statement", ["RENAME COLUMN", "INSERT INTO outbox", "COMMIT"])
async def test_a_migration_that_is_killed_halfway_loses_nothing_and_is_done_again(shard, statement):
    add_open_sessions(shard, 500)
    run_sql(shard, "UPDATE sessions SET last_request = 'loop' WHERE outcome = 'open'")
    trajectories = recorded(shard)
    killed = await asyncio.create_subprocess_exec(sys.executable, "-c", KILLED_MIGRATION, shard.parent, statement)
    assert await killed.wait() == -signal.SIGKILL
    assert shard.with_suffix(".sqlite-wal").stat().st_size > 0
    assert format_and_evidence(shard) == (1, {"last_request": "loop"})
    assert recorded(shard) == trajectories
    await ShardWriter(shard.parent).close()
    assert format_and_evidence(shard) == (FORMAT_VERSION, {"last_request": "loop", "interruption": "gateway_stopped"})
    assert recorded(shard) == trajectories


def test_a_prune_that_removes_nothing_changes_nothing(shard):
    before = {path: path.read_bytes() for path in shard.parent.glob("*.sqlite")}
    assert prune(shard.parent, finished_before=0).sessions == 0
    assert {path: path.read_bytes() for path in shard.parent.glob("*.sqlite")} == before


def test_a_prune_migrates_a_shard_unless_an_earlier_release_is_writing_to_it(shard):
    with shard.with_suffix(".lock").open("ab") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with pytest.raises(StoreError, match="An earlier release is writing"):
            prune(shard.parent, finished_before=1e12)
    assert prune(shard.parent, finished_before=1e12).sessions == 4
    assert format_and_evidence(shard) == (FORMAT_VERSION, {})
