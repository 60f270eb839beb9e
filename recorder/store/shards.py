"""Taking a shard for writing. The operating system holds its lock, and releases it however the writer ends."""

import itertools
import sqlite3
import time
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from recorder.errors import StoreError
from recorder.store import schema
from recorder.store.locks import lock_for_writing
from recorder.store.migration import migrate
from recorder.store.reader import open_shard

_BUSY_SECONDS = 60  # Pruning writes to a shard too, a little at a time.
_WAL_BYTES_KEPT = 64 << 20

# A writer that is still marked as running never closed the shard.
_MARK_INTERRUPTION = """
    UPDATE sessions SET evidence = json_set(
        evidence,
        '$.interruption',
        (SELECT CASE WHEN running THEN 'gateway_crashed' ELSE 'gateway_stopped' END FROM writer)
    )
    WHERE outcome = 'open' AND json_extract(evidence, '$.interruption') IS NOT 'gateway_crashed'
"""


def take_shard(store: Path, wanted: int | None) -> tuple[int, BinaryIO]:
    """Lock the `wanted` shard, or for None the first free one, and return its number and its lock."""
    if wanted is None:
        _refuse_newer_formats(store)
    with schema.explained("write to", store):
        store.mkdir(parents=True, exist_ok=True)
        numbers = itertools.count() if wanted is None else [wanted]
        for number in numbers:
            path = schema.shard_path(store, number)
            if lock := lock_for_writing(path):
                return number, lock
    raise StoreError(f"Another gateway is writing to {path}. Stop it, or choose another --shard.")


def _refuse_newer_formats(store: Path) -> None:
    """Keep a writer from starting a shard in this format beside shards in a newer one."""
    for path in schema.shard_paths(store):
        with open_shard(path):  # Opening a shard checks its format.
            pass


def connect_for_writing(path: Path, fsync: bool = False) -> sqlite3.Connection:
    """Connect to a shard without becoming its writer. With `fsync`, each commit survives power loss."""
    db = sqlite3.connect(path, timeout=_BUSY_SECONDS, check_same_thread=False)
    if not schema.format_of(db, path):
        db.execute("PRAGMA auto_vacuum = INCREMENTAL")  # It can't be switched on later.
    synchronous = "FULL" if fsync else "NORMAL"
    db.executescript(
        f"PRAGMA journal_mode = WAL; PRAGMA journal_size_limit = {_WAL_BYTES_KEPT}; PRAGMA foreign_keys = ON;"
        f"PRAGMA synchronous = {synchronous};"
    )
    return db


def open_for_writing(path: Path, fsync: bool) -> tuple[sqlite3.Connection, float]:
    """Connect to a shard as its writer, which the caller has locked it for, and bring it up to the current format.

    Each open session gets a note of how the last writer ended. Returns the connection, and the held seconds that were
    last saved plus the time since.
    """
    with schema.explained("write to", path):
        db = connect_for_writing(path, fsync)
        migrate(db, path)
        with db:
            db.execute(_MARK_INTERRUPTION)
            held_seconds, saved_at = db.execute("SELECT held_seconds, saved_at FROM writer").fetchone()
            now = time.time()
            if saved_at is not None:
                held_seconds += max(0.0, now - saved_at)
            db.execute("UPDATE writer SET running = 1, held_seconds = ?, saved_at = ?", (held_seconds, now))
        return db, held_seconds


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
