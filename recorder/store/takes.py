"""The takes that a shard keeps for its run. A prune leaves them, and the archive gets a copy."""

import heapq
import math
import sqlite3
from collections.abc import Iterable, Iterator

import msgspec

from recorder.store import schema
from recorder.store.reader import Snapshot, Store
from recorder.takes import TakeRecord, in_order

decode = msgspec.json.Decoder(TakeRecord).decode

_KEEP = """
    INSERT OR REPLACE INTO takes (feed, began_at, ended_at, record) SELECT ?1, ?2, ?3, ?4
    WHERE NOT EXISTS (SELECT * FROM takes WHERE feed = ?1 AND began_at = ?2 AND ended_at >= ?3)
"""


def keep(db: sqlite3.Connection, takes: Iterable[TakeRecord]) -> None:
    """Write takes, in the caller's transaction. Each replaces an earlier state of itself."""
    rows = [(take.feed, take.began_at, take.ended_at, msgspec.json.encode(take).decode()) for take in takes]
    db.executemany(_KEEP, rows)


def takes_in(store: Store, groups: float = math.inf) -> list[TakeRecord]:
    """The takes of every feed, oldest first: all, or as many of the newest as have so many `groups`."""
    newest = []
    for take in heapq.merge(*map(_newest_first, store.shards), key=lambda take: -take.ended_at):
        newest.append(take)
        if (groups := groups - len(take.groups)) <= 0:
            break
    return in_order(newest)


def _newest_first(shard: Snapshot) -> Iterator[TakeRecord]:
    if any(shard.select("SELECT 1 FROM sqlite_master WHERE name = 'takes'")):
        with schema.decoding(shard.path):
            yield from (decode(record) for (record,) in shard.select("SELECT record FROM takes ORDER BY change DESC"))


def unshipped(shard: Snapshot, most: int) -> dict[int, str]:
    """The JSON of the oldest takes that the archive lacks, by the number of their change."""
    query = "SELECT change, record FROM takes WHERE NOT is_shipped ORDER BY change LIMIT ?"
    return dict(map(tuple, shard.select(query, most)))


def mark_shipped(db: sqlite3.Connection, last_change: int) -> None:
    """Take note that the archive has the takes up to a change, in the caller's transaction."""
    db.execute("UPDATE takes SET is_shipped = TRUE WHERE NOT is_shipped AND change <= ?", (last_change,))
