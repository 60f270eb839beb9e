"""Taking a shard. Its lock is the operating system's, so it ends with its holder, however that ends."""

import itertools
import sqlite3
from contextlib import suppress
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from recorder.errors import StoreError
from recorder.store import schema
from recorder.store.reader import open_shard
from recorder.terms import Reason

_BUSY_SECONDS = 60  # Pruning writes to a shard too, a little at a time.
_WAL_BYTES_KEPT = 64 << 20


def take_shard(store: Path, wanted: int | None) -> tuple[Path, BaseFileLock]:
    for path in schema.shard_paths(store) if wanted is None else ():
        with open_shard(path):  # It refuses a newer format, beside which no older one should be started.
            pass
    with schema.explained("write to", store):
        store.mkdir(parents=True, exist_ok=True)
        for number in itertools.count() if wanted is None else [wanted]:
            path = schema.shard_path(store, number)
            lock = FileLock(path.with_suffix(".lock"), thread_local=False)
            try:
                lock.acquire(blocking=False)
            except Timeout:
                continue
            return path, lock
    raise StoreError(f"Another gateway is writing to {path}. Stop it, or choose another --shard.")


def connect_for_writing(path: Path, fsync: bool = False) -> sqlite3.Connection:
    db = sqlite3.connect(path, timeout=_BUSY_SECONDS, check_same_thread=False)
    if not schema.has_tables(db, path):
        db.execute("PRAGMA auto_vacuum = INCREMENTAL")  # It can't be switched on later.
    db.executescript(
        f"PRAGMA journal_mode = WAL; PRAGMA journal_size_limit = {_WAL_BYTES_KEPT}; PRAGMA foreign_keys = ON;"
        f"PRAGMA synchronous = {'FULL' if fsync else 'NORMAL'};"
    )
    return db


def open_for_writing(path: Path, fsync: bool) -> sqlite3.Connection:
    with schema.explained("write to", path):
        db = connect_for_writing(path, fsync)
        if not schema.has_tables(db, path):
            db.executescript(schema.TABLES)
        with db:
            # A writer that is still marked as running never closed the shard.
            db.execute(
                "UPDATE sessions SET last_request = ? WHERE outcome = 'open' AND (SELECT running FROM writer)",
                (Reason.GATEWAY_CRASHED,),
            )
            db.execute("UPDATE writer SET running = 1")
        return db


def unattended_shards(store: Path) -> list[Path]:
    """Those with open sessions that a gateway left at a clean stop. Nothing can finish or expire them."""
    query = "SELECT 1 FROM sessions WHERE outcome = 'open' AND NOT (SELECT running FROM writer) LIMIT 1"
    found = []
    for path in schema.shard_paths(store):
        with suppress(StoreError), open_shard(path) as shard:
            found += [path for _ in shard.select(query)]
    return found
