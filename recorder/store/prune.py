"""Removing old sessions from a store. Gateways may be running, since they hold no finished session in memory."""

import sqlite3
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

from recorder.store import schema
from recorder.store.locks import writers_kept_out
from recorder.store.migration import migrate
from recorder.store.reader import StoredSession, open_store
from recorder.store.shards import connect_for_writing

_PAGES_AT_A_TIME = 2048


@dataclass(frozen=True, slots=True)
class Pruned:
    """How many sessions a prune removed, and how much disk space that freed."""

    sessions: int
    bytes_freed: int


def prune(store: Path, finished_before: float, dry_run: bool = False) -> Pruned:
    """Remove each group whose members were all finished before a given time.

    A group is removed whole or not at all, since a part of it would have another baseline.

    Args:
        store: The store's folder.
        finished_before: The time, in seconds since the epoch.
        dry_run: Count the sessions, and remove nothing.
    """
    old_groups = []
    with open_store(store) as opened:
        paths = [shard.path for shard in opened.shards]
        for members in opened.groups():
            if all(_was_finished_before(member, finished_before) for member in members):
                old_groups.append([(member.shard.path, member.record.id) for member in members])
    sessions = sum(map(len, old_groups))
    if dry_run:
        return Pruned(sessions, bytes_freed=0)
    return Pruned(sessions, bytes_freed=_remove(store, paths, old_groups))


def _was_finished_before(session: StoredSession, time: float) -> bool:
    finished_at = session.record.finished_at
    return finished_at is not None and finished_at < time


def _remove(store: Path, paths: list[Path], groups: list[list[tuple[Path, str]]]) -> int:
    """Delete groups, given the shard and the id of each member, and return the bytes freed.

    Each group has short transactions of its own, so that gateways can write in between. The shards of one group commit
    one after the other.
    """
    with schema.explained("prune", store), ExitStack() as stack:
        shards = {path: stack.enter_context(closing(connect_for_writing(path))) for path in paths}
        for members in groups:
            with ExitStack() as transactions:
                for path, session_id in sorted(members):
                    db = transactions.enter_context(shards[path])
                    db.execute("DELETE FROM sessions WHERE id = ?", (session_id,))
        bytes_freed = sum(map(_give_back_space, shards.values()))
        for path, db in shards.items():
            with writers_kept_out(path) as has_no_writer:
                if has_no_writer:  # A gateway of an earlier release goes on writing its own format.
                    migrate(db, path)
        return bytes_freed


def _give_back_space(db: sqlite3.Connection) -> int:
    (free_pages,) = db.execute("PRAGMA freelist_count").fetchone()
    (page_bytes,) = db.execute("PRAGMA page_size").fetchone()
    for _ in range(0, free_pages, _PAGES_AT_A_TIME):
        db.executescript(f"PRAGMA incremental_vacuum({_PAGES_AT_A_TIME})")
    db.executescript("PRAGMA busy_timeout = 200; PRAGMA wal_checkpoint(TRUNCATE);")
    return int(free_pages * page_bytes)
