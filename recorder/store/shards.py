"""Becoming a shard's writer: locking it against this host's other gateways, and claiming it against other hosts."""

import itertools
import sqlite3
import time
from contextlib import ExitStack, closing
from pathlib import Path

from recorder.store import connections, locks, roster, schema
from recorder.store.locks import ShardTaken, lock_for_writing, unlock
from recorder.store.migration import migrate
from recorder.store.reader import open_shard

# A writer that is still marked as running never closed the shard.
_MARK_INTERRUPTION = """
    UPDATE sessions SET evidence = json_set(
        evidence,
        '$.interruption',
        (SELECT CASE WHEN running THEN 'gateway_crashed' ELSE 'gateway_stopped' END FROM writer)
    )
    WHERE outcome = 'open' AND json_extract(evidence, '$.interruption') IS NOT 'gateway_crashed'
"""


def take_shard(store: Path, wanted: int | None, take_over: bool, held: ExitStack) -> int:
    """Take the `wanted` shard, or for None the first that is free on this host, until `held` is closed.

    Returns its number. Raises ShardTaken if it isn't free, or if another host has it and `take_over` isn't given.
    """
    with schema.explained("write to", store):
        check_shards(store, wanted)
        roster.begin(store)
        for number in itertools.count() if wanted is None else [wanted]:
            path = schema.shard_path(store, number)
            roster.commits_file(path).touch()  # Without it, a claim that is left over would speak of a lost log.
            if try_to_take(path, take_over, held):
                return number
    raise ShardTaken(f"Another gateway is writing to {path}. Stop it, or choose another --shard.")


def try_to_take(path: Path, take_over: bool, held: ExitStack) -> bool:
    """Become the one writer of a file until `held` is closed. Returns False if this host has another."""
    if not take_over:
        locks.refuse_other_hosts(path)  # This comes first, since a lock that does cross hosts wouldn't name the host.
    lock = lock_for_writing(path)
    if not lock:
        return False
    held.callback(unlock, lock)
    held.callback(locks.claim(path, "writer", take_over).unlink, missing_ok=True)
    return True


def check_shards(store: Path, wanted: int | None = None) -> None:
    """Raise StoreError if the `wanted` shard is in a newer format, or is lost. For None, any may be the one meant."""
    for path in roster.shard_paths(store):
        if wanted is None or path == schema.shard_path(store, wanted):
            with open_shard(path, migrates=False):
                pass


def open_for_writing(path: Path, held: ExitStack) -> sqlite3.Connection:
    """Connect to a shard that is `held`. It is made if it is new, and brought up to the current format."""
    if path not in roster.shard_paths(path.parent):
        connections.create(path)
    db = held.enter_context(closing(connections.connect_for_writing(path)))
    migrate(db, path)
    return db


def begin_writing(db: sqlite3.Connection) -> float:
    """Mark a shard as having a writer, and note on each open session how the last one ended.

    Returns the held seconds that were last saved, plus the time since.
    """
    with db:
        db.execute(_MARK_INTERRUPTION)
        held_seconds, saved_at = db.execute("SELECT held_seconds, saved_at FROM writer").fetchone()
        now = time.time()
        if saved_at is not None:
            held_seconds += max(0.0, now - saved_at)
        db.execute("UPDATE writer SET running = 1, held_seconds = ?, saved_at = ?", (held_seconds, now))
    db.execute("PRAGMA wal_checkpoint(PASSIVE)")  # So even a copy without the log shows that it needs one.
    return float(held_seconds)
