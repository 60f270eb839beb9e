"""Removes old sessions from a store, also while gateways write to it. A gateway holds no finished one in memory."""

from contextlib import closing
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
    doomed: dict[Path, list[str]] = {path: [] for path in schema.shard_paths(store)}
    with open_store(store) as opened:
        for members in opened.groups():
            if all(
                each.record.finished_at is not None and each.record.finished_at < finished_before for each in members
            ):
                for member in members:
                    doomed.setdefault(member.shard.path, []).append(member.record.id)
    freed = 0 if dry_run else sum(_remove(path, ids) for path, ids in doomed.items())
    return Pruned(sum(map(len, doomed.values())), freed)


def _remove(path: Path, session_ids: list[str]) -> int:
    """In short transactions, between which the gateway has its turn."""
    with schema.explained("prune", path), closing(connect_for_writing(path)) as db:
        before = db.execute("PRAGMA page_count").fetchone()[0]
        for session_id in session_ids:
            with db:
                db.execute("DELETE FROM sessions WHERE id = ? AND outcome != 'open'", (session_id,))
        while db.execute("PRAGMA freelist_count").fetchone()[0]:
            db.executescript(f"PRAGMA incremental_vacuum({_PAGES_AT_A_TIME})")
        db.executescript("PRAGMA busy_timeout = 200; PRAGMA wal_checkpoint(TRUNCATE);")
        after, page_bytes = (db.execute(f"PRAGMA {name}").fetchone()[0] for name in ("page_count", "page_size"))
        return max(0, int(before - after) * int(page_bytes))
