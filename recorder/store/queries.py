"""Questions about many sessions at once, and a run's takes. They read no tokens, and SQLite does the counting."""

import heapq
import itertools
import math
import sqlite3
from collections.abc import Iterable, Iterator, Mapping

import msgspec

from recorder.session import SessionRecord
from recorder.store import schema
from recorder.store.reader import Snapshot, Store
from recorder.takes import TakeRecord, in_order


def having(columns: Mapping[str, object]) -> tuple[str, list[object]]:
    """The SQL condition that columns of `sessions` have these values, and what fills its placeholders. None is any."""
    given = {name: value for name, value in columns.items() if value is not None}
    return " AND ".join(f'sessions."{name}" = ?' for name in given) or "TRUE", list(given.values())


def groups_having(store: Store, columns: Mapping[str, object]) -> set[str]:
    """The names of the groups with a member that has some `columns`. A session without a group gives its id."""
    conditions, values = having(columns)
    query = f'SELECT DISTINCT coalesce("group", id) FROM sessions WHERE {conditions}'
    return {name for shard in store.shards for (name,) in shard.select(query, *values)}


def page(shard: Snapshot, columns: Mapping[str, object], after: str, limit: int) -> list[SessionRecord]:
    """Up to `limit` of a shard's sessions that have some `columns` and whose ids follow `after`, in that order."""
    conditions, values = having(columns)
    return list(shard.sessions(f"WHERE {conditions} AND id > ? ORDER BY id LIMIT ?", *values, after, limit))


def task_lengths(shard: Snapshot, tasks: Iterable[str]) -> list[tuple[str, float, float]]:
    """For each task that has any: the mean turns and trained tokens of its latest sessions that were scored."""
    query = """
        SELECT task, avg(json_extract(tally, '$.turns')), avg(json_extract(tally, '$.trained_tokens')) FROM (
            SELECT task, tally FROM sessions WHERE task = ? AND outcome IN ('completed', 'truncated')
            ORDER BY number DESC LIMIT 16
        ) GROUP BY task
    """
    return [(name, turns or 0, tokens or 0) for task in tasks for name, turns, tokens in shard.select(query, task)]


def members_of(store: Store, group: str) -> list[SessionRecord]:
    """A group's sessions from all shards, oldest first."""
    found = [record for shard in store.shards for record in shard.sessions('WHERE "group" = ?', group)]
    return sorted(found, key=lambda record: record.created_at)


def group_around(store: Store, record: SessionRecord) -> list[SessionRecord]:
    """All of a session's group. One without a group stands alone."""
    return [record] if record.group is None else members_of(store, record.group)


def newest_groups(
    store: Store, columns: Mapping[str, object], before: float = math.inf
) -> Iterator[tuple[float, list[SessionRecord]]]:
    """The groups with a member that has some `columns`, each with the time of its newest such member, newest first.

    Only groups whose time is earlier than `before` are listed, so one page's last time is the `before` of the next.
    """
    conditions, values = having(columns)
    query = f'SELECT created_at, "group", id FROM sessions WHERE {conditions} ORDER BY number DESC'
    rows = [zip(shard.select(query, *values), itertools.repeat(shard)) for shard in store.shards]
    seen = set()
    for (time, group, session_id), shard in heapq.merge(*rows, key=lambda each: -each[0]["created_at"]):
        if time < before and group is None:
            yield time, list(shard.sessions("WHERE id = ?", session_id))
        elif time < before and group not in seen:
            yield time, members_of(store, group)
        seen.add(group)


decode_take = msgspec.json.Decoder(TakeRecord).decode

_KEEP_TAKE = """
    INSERT OR REPLACE INTO takes (feed, began_at, ended_at, record) SELECT ?1, ?2, ?3, ?4
    WHERE NOT EXISTS (SELECT * FROM takes WHERE feed = ?1 AND began_at = ?2 AND ended_at >= ?3)
"""


def keep_takes(db: sqlite3.Connection, takes: Iterable[TakeRecord]) -> None:
    """Write takes, in the caller's transaction. Each replaces an earlier state of itself."""
    rows = [(take.feed, take.began_at, take.ended_at, msgspec.json.encode(take).decode()) for take in takes]
    db.executemany(_KEEP_TAKE, rows)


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
            yield from (
                decode_take(record) for (record,) in shard.select("SELECT record FROM takes ORDER BY change DESC")
            )
