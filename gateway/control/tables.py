"""The coordinator's database, such as `run-000.db`: where each session is, the groups, and their log.

Nearly all of it follows from what the shards report, so a new one fills itself. Reads are short, and are made on the
event loop. Writes run on a thread of their own, and are on the disk when they return.
"""

import asyncio
import hashlib
import secrets
import sqlite3
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from recorder.run import Log, RunState
from recorder.store import schema
from recorder.store.locks import ShardTaken, lock_as_stopping, try_to_take, unlock
from recorder.store.shard_files import connect_for_writing
from recorder.terms import DEFAULT_POLICY

T = TypeVar("T")

_TABLES = """
CREATE TABLE IF NOT EXISTS run (log TEXT NOT NULL, state TEXT NOT NULL);

CREATE TABLE IF NOT EXISTS shards (id TEXT PRIMARY KEY, number INTEGER NOT NULL, seen INTEGER NOT NULL);

CREATE TABLE IF NOT EXISTS groups (
    number INTEGER PRIMARY KEY AUTOINCREMENT,
    name TEXT NOT NULL,
    id TEXT NOT NULL,
    size INTEGER,
    split TEXT NOT NULL,
    policy TEXT NOT NULL,
    state TEXT,
    places INTEGER NOT NULL DEFAULT 0,
    is_awaited INTEGER NOT NULL,
    idle_timeout REAL NOT NULL,
    owner TEXT,
    version REAL,
    UNIQUE (name, id)
);
CREATE INDEX IF NOT EXISTS awaited_groups ON groups (split) WHERE is_awaited;

CREATE TABLE IF NOT EXISTS used_names (name TEXT PRIMARY KEY, uses INTEGER NOT NULL);

CREATE TABLE IF NOT EXISTS sessions (
    id TEXT NOT NULL UNIQUE,
    shard TEXT NOT NULL,
    "group" INTEGER,
    is_open INTEGER NOT NULL,
    owner TEXT,
    rolled_back INTEGER NOT NULL,
    needs_mark INTEGER NOT NULL,
    record TEXT NOT NULL
);
CREATE INDEX IF NOT EXISTS members ON sessions ("group", is_open) WHERE "group" NOTNULL;
CREATE INDEX IF NOT EXISTS open_sessions ON sessions (owner) WHERE is_open;
CREATE INDEX IF NOT EXISTS unmarked_sessions ON sessions (shard) WHERE needs_mark;

CREATE TABLE IF NOT EXISTS entries (
    place INTEGER PRIMARY KEY AUTOINCREMENT,
    log TEXT NOT NULL,
    number INTEGER NOT NULL,
    at REAL NOT NULL,
    "group" INTEGER UNIQUE,
    UNIQUE (log, number)
);

CREATE TABLE IF NOT EXISTS draws (
    "group" INTEGER PRIMARY KEY,
    group_id TEXT NOT NULL,
    split TEXT NOT NULL,
    policy TEXT NOT NULL,
    feed TEXT NOT NULL,
    environment TEXT,
    task TEXT,
    epoch INTEGER NOT NULL,
    lost_to TEXT,
    loss INTEGER UNIQUE,
    rewards TEXT
);
CREATE UNIQUE INDEX IF NOT EXISTS held_draws ON draws (feed, environment, task, epoch) WHERE lost_to ISNULL;
CREATE INDEX IF NOT EXISTS lost_draws ON draws (feed, environment, task, epoch) WHERE lost_to NOTNULL;

CREATE TABLE IF NOT EXISTS schedules (
    feed TEXT,
    environment TEXT,
    policy TEXT NOT NULL,
    every INTEGER NOT NULL,
    held_policies TEXT NOT NULL,
    PRIMARY KEY (feed, environment)
);

CREATE TABLE IF NOT EXISTS passed_over (feed TEXT, log TEXT, number INTEGER, PRIMARY KEY (feed, log, number));
"""


def run_path(store: Path, first_shard: int) -> Path:
    """Where the database lies of the run whose first shard has this number."""
    return store / f"run-{first_shard:03}.db"


def log_of(policy: str, default_log: str) -> str:
    """The id of the log to which a coordinator adds a policy's groups, given that of the default policy's."""
    if policy == DEFAULT_POLICY:
        return default_log
    return hashlib.blake2b(f"{default_log} {policy}".encode(), digest_size=6).hexdigest()


class Transaction:
    """One write. What is left in `run` is saved with it."""

    def __init__(self, db: sqlite3.Connection, log: str, run: RunState) -> None:
        self._db = db
        self.log = log
        """The id of the log to which this coordinator adds the default policy's groups."""
        self.run = run

    def execute(self, statement: str, *values: object) -> list[sqlite3.Row]:
        """Run a statement, with `values` for its placeholders, and give its rows."""
        return self._db.execute(statement, values).fetchall()

    def announce(self, **changes: object) -> None:
        """Change the run's state in a way that the workers have to be told of."""
        saved_at = max(time.time(), self.run.saved_at + 1e-6)
        self.run = replace(self.run, saved_at=saved_at, **changes)

    def announce_policy(self, name: str, **changes: object) -> None:
        """Change one policy's state."""
        state = replace(self.run.policy_named(name), **changes)
        if name == DEFAULT_POLICY:
            self.announce(policy=state)
        else:
            self.announce(named=self.run.named | {name: state})


class Tables:
    """The database at `path`, which stays locked until it is closed. `take_over` ends another host's claim on it."""

    def __init__(self, path: Path, take_over: bool) -> None:
        self.path = path
        with schema.explained("write to", path), ExitStack() as held:
            path.parent.mkdir(parents=True, exist_ok=True)
            if not try_to_take(path, take_over, held):
                raise ShardTaken(f"Another gateway is writing to {path}. Stop it, or choose another --shard.")
            self._writer = held.enter_context(closing(connect_for_writing(path)))
            self._reader = held.enter_context(closing(connect_for_writing(path)))
            self._writer.row_factory = self._reader.row_factory = sqlite3.Row
            self._writer.executescript(f"BEGIN; {_TABLES}")
            with self._writer:
                log = secrets.token_hex(6)
                first_state = msgspec.json.encode(RunState(logs={log: Log()}))
                self._writer.execute(
                    "INSERT INTO run SELECT ?, ? WHERE NOT EXISTS (SELECT * FROM run)", (log, first_state)
                )
            self.log, state = self._reader.execute("SELECT log, state FROM run").fetchone()
            with schema.decoding(path):
                self.run = msgspec.json.decode(state, type=RunState)
                """As of the last write."""
            self._held = held.pop_all()
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="tokentape-run")

    def read(self, query: str, *values: object) -> list[sqlite3.Row]:
        """Run a query, with `values` for its placeholders."""
        with schema.explained("read", self.path):
            return self._reader.execute(query, values).fetchall()

    async def write(self, change: Callable[[Transaction], T]) -> T:
        """Run a function in a transaction, after all that were given before it. Cancelling doesn't withdraw it."""
        return await asyncio.shield(asyncio.wrap_future(self._thread.submit(self._transact, change)))

    def announce_stop(self) -> None:
        """Let a gateway that starts from now on know that the database will soon be free, so that it waits for it."""
        with suppress(OSError):
            if stopping := lock_as_stopping(self.path):
                self._held.callback(unlock, stopping)

    async def close(self) -> None:
        """Finish the queued writes, and release the database."""
        await asyncio.wrap_future(self._thread.submit(self._held.close))
        self._thread.shutdown()

    def _transact(self, change: Callable[[Transaction], T]) -> T:
        transaction = Transaction(self._writer, self.log, self.run)
        with schema.explained("write to", self.path), self._writer:
            result = change(transaction)
            if transaction.run is not self.run:
                self._writer.execute("UPDATE run SET state = ?", (msgspec.json.encode(transaction.run),))
        self.run = transaction.run
        return result
