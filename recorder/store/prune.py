"""Removes old sessions from a store, also while gateways write to it. A gateway holds no finished one in memory."""

import math
import sqlite3
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

from recorder.store import schema
from recorder.store.reader import open_store
from recorder.store.shards import connect_for_writing

_PAGES_AT_A_TIME = 2048


@dataclass(frozen=True, slots=True)
class Pruned:
    sessions: int
    bytes_freed: int


def prune(store: Path, finished_before: float, dry_run: bool = False) -> Pruned:
    """A group goes whole or not at all, since what was left of it would have another baseline."""
    with open_store(store) as opened:
        paths = [shard.path for shard in opened.shards]
        doomed = [
            [(member.shard.path, member.record.id) for member in members]
            for members in opened.groups()
            if all((member.record.finished_at or math.inf) < finished_before for member in members)
        ]
    return Pruned(sum(map(len, doomed)), 0 if dry_run else _remove(store, paths, doomed))


def _remove(store: Path, paths: list[Path], groups: list[list[tuple[Path, str]]]) -> int:
    """In short transactions, between which gateways have their turn. A group's shards commit one after the other."""
    with schema.explained("prune", store), ExitStack() as stack:
        shards = {path: stack.enter_context(closing(connect_for_writing(path))) for path in paths}
        for members in groups:
            with ExitStack() as transactions:
                for path, session_id in sorted(members):
                    transactions.enter_context(shards[path]).execute("DELETE FROM sessions WHERE id = ?", (session_id,))
        return sum(map(_give_back_space, shards.values()))


def _give_back_space(db: sqlite3.Connection) -> int:
    free_pages, page_bytes = (db.execute(f"PRAGMA {name}").fetchone()[0] for name in ("freelist_count", "page_size"))
    for _ in range(0, free_pages, _PAGES_AT_A_TIME):
        db.executescript(f"PRAGMA incremental_vacuum({_PAGES_AT_A_TIME})")
    db.executescript("PRAGMA busy_timeout = 200; PRAGMA wal_checkpoint(TRUNCATE);")
    return int(free_pages * page_bytes)
