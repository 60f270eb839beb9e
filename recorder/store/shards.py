"""Taking a shard for writing. The operating system holds its lock, and releases it however the writer ends."""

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
    """Lock the `wanted` shard, or for None the first free one, and return its path and its lock."""
    if wanted is None:
        _refuse_newer_formats(store)
    with schema.explained("write to", store):
        store.mkdir(parents=True, exist_ok=True)
        numbers = itertools.count() if wanted is None else [wanted]
        for number in numbers:
            path = schema.shard_path(store, number)
            lock = FileLock(path.with_suffix(".lock"), thread_local=False)
            try:
                lock.acquire(blocking=False)
            except Timeout:
                continue
            return path, lock
    raise StoreError(f"Another gateway is writing to {path}. Stop it, or choose another --shard.")


def _refuse_newer_formats(store: Path) -> None:
    """Keep a writer from starting a shard in this format beside shards in a newer one."""
    for path in schema.shard_paths(store):
        with open_shard(path):  # Opening a shard checks its format.
            pass


def connect_for_writing(path: Path, fsync: bool = False) -> sqlite3.Connection:
    """Connect to a shard without becoming its writer. With `fsync`, each commit survives power loss."""
    db = sqlite3.connect(path, timeout=_BUSY_SECONDS, check_same_thread=False)
    if not schema.has_tables(db, path):
        db.execute("PRAGMA auto_vacuum = INCREMENTAL")  # It can't be switched on later.
    synchronous = "FULL" if fsync else "NORMAL"
    db.executescript(
        f"PRAGMA journal_mode = WAL; PRAGMA journal_size_limit = {_WAL_BYTES_KEPT}; PRAGMA foreign_keys = ON;"
        f"PRAGMA synchronous = {synchronous};"
    )
    return db


def open_for_writing(path: Path, fsync: bool) -> sqlite3.Connection:
    """Connect to a shard as its writer, which the caller has locked it for.

    A new shard gets its tables. If the last writer crashed, that is noted on each open session.
    """
    with schema.explained("write to", path):
        db = connect_for_writing(path, fsync)
        if not schema.has_tables(db, path):
            db.executescript(schema.TABLES)
        with db:
            # A writer that is still marked as running never closed the shard.
            db.execute(
                "UPDATE sessions SET evidence = json_set(evidence, '$.last_request', ?) "
                "WHERE outcome = 'open' AND (SELECT running FROM writer)",
                (Reason.GATEWAY_CRASHED,),
            )
            db.execute("UPDATE writer SET running = 1")
        return db


def unattended_shards(store: Path) -> list[Path]:
    """The shards in which a gateway left open sessions when it stopped cleanly.

    Nothing can finish or expire those sessions until a gateway takes the shard again.
    """
    query = "SELECT 1 FROM sessions WHERE outcome = 'open' AND NOT (SELECT running FROM writer) LIMIT 1"
    found = []
    for path in schema.shard_paths(store):
        with suppress(StoreError), open_shard(path) as shard:
            if list(shard.select(query)):
                found.append(path)
    return found
