"""Questions about many sessions at once. They read no tokens, and SQLite does the counting."""

import bisect
import heapq
import itertools
import json
import math
import sqlite3
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping

from recorder.run import Log
from recorder.session import SessionRecord
from recorder.store.reader import Snapshot, Store
from recorder.terms import GroupState, Outcome, Split

SplitTotals = dict[Split, Counter[str]]

_HAS_OPEN_MEMBER = 'hex("group") IN (SELECT value FROM json_each(?1))'  # It takes `_open_groups`.
_IS_WHOLE = f"coalesce(group_state, 'complete') = 'complete' AND NOT {_HAS_OPEN_MEMBER}"
_REWARD = f"CASE WHEN {_IS_WHOLE} THEN reward END"  # The members that have ended first are the quick ones.
_TIME_IF_NO_VERSION = "CASE WHEN NOT coalesce(json_array_length(tally, '$.versions'), 0) THEN created_at END"


def _beginnings(rows: Iterable[sqlite3.Row]) -> dict[str | None, float]:
    """When each `version` began, which is the earliest `since` in its rows. The oldest version comes first."""
    began: dict[str | None, float] = {}
    for row in sorted(rows, key=lambda row: row["since"]):
        began.setdefault(row["version"], row["since"])
    return began


def having(columns: Mapping[str, object]) -> tuple[str, list[object]]:
    """The SQL condition that columns of `sessions` have these values, and what fills its placeholders. None is any."""
    given = {name: value for name, value in columns.items() if value is not None}
    return " AND ".join(f'sessions."{name}" = ?' for name in given) or "TRUE", list(given.values())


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
    query = f"""
        SELECT created_at, "group", id FROM sessions WHERE {conditions} ORDER BY number DESC
    """
    rows = [zip(shard.select(query, *values), itertools.repeat(shard)) for shard in store.shards]
    seen = set()
    for (time, group, session_id), shard in heapq.merge(*rows, key=lambda each: -each[0]["created_at"]):
        if time < before and group is None:
            yield time, list(shard.sessions("WHERE id = ?", session_id))
        elif time < before and group not in seen:
            yield time, members_of(store, group)
        seen.add(group)


def no_totals() -> SplitTotals:
    """An empty count for each split."""
    return {split: Counter() for split in Split}


def totals_by_version(store: Store) -> dict[str | None, SplitTotals]:
    """Sum up the finished sessions of each split under their first version, oldest version first.

    A session that sampled nothing comes under the version that was the newest when it was created. There is a count for
    each outcome. The sums leave aborted sessions out: `rewarded`, `reward`, `length` and `trained_tokens`, and for each
    named reward `rewarded:NAME` and `reward:NAME`. Those of rewards also leave out groups that aren't whole.
    """
    sessions = f"""
        SELECT version, {_TIME_IF_NO_VERSION} AS time, split, outcome,
            count(*) AS sessions, min(created_at) AS since, count({_REWARD}) AS rewarded, total({_REWARD}) AS reward,
            total(json_extract(tally, '$.longest_stream')) AS length,
            total(json_extract(tally, '$.trained_tokens')) AS trained_tokens
        FROM sessions WHERE outcome != 'open' GROUP BY 1, 2, 3, 4
    """
    # Without the LIMIT, SQLite flattens the two queries and parses a session's JSON again for each of its rewards.
    named_rewards = f"""
        SELECT version, time, split, key, count(*) AS rewarded, total(value) AS reward FROM (
            SELECT version, {_TIME_IF_NO_VERSION} AS time, split,
                json_extract(sessions.additions, '$.rewards') AS rewards
            FROM sessions WHERE instr(sessions.additions, '"rewards":{{"') AND outcome IN ('completed', 'truncated')
                AND {_IS_WHOLE}
            LIMIT -1
        ), json_each(rewards) GROUP BY 1, 2, 3, 4
    """
    open_groups = _open_groups(store)
    rows = sorted(_select_from_all(store, sessions, open_groups), key=lambda row: row["since"])
    began = _beginnings(row for row in rows if row["time"] is None)
    versions = list(began) or [None]
    times = list(began.values())
    totals = {version: no_totals() for version in versions if rows}

    def total_for(row: sqlite3.Row) -> Counter[str]:
        version = row["version"] if row["time"] is None else versions[max(0, bisect.bisect(times, row["time"]) - 1)]
        return totals[version][Split(row["split"])]

    for row in rows:
        _add(total_for(row), row, "rewarded", "reward", "length", "trained_tokens")
    for row in _select_from_all(store, named_rewards, open_groups):
        total_for(row).update({f"{name}:{row['key']}": row[name] for name in ("rewarded", "reward")})
    return totals


def totals_by_task(store: Store) -> dict[str, SplitTotals]:
    """For each task and split, count the `sessions` and each outcome, and sum up `rewarded` and `reward`."""
    query = f"""
        SELECT task, split, outcome,
            count(*) AS sessions, count({_REWARD}) AS rewarded, total({_REWARD}) AS reward
        FROM sessions WHERE task IS NOT NULL GROUP BY 1, 2, 3
    """
    totals: dict[str, SplitTotals] = defaultdict(no_totals)
    for row in _select_from_all(store, query, _open_groups(store)):
        _add(totals[row["task"]][Split(row["split"])], row, "rewarded", "reward")
    return totals


def _open_groups(store: Store) -> str:
    """The groups that have an open session, as a JSON array. One without a size may lie on several shards.

    Each name is in hex, since SQLite's JSON would end it at a NUL.
    """
    rows = _select_from_all(store, """SELECT hex("group") FROM sessions WHERE outcome = 'open'""")
    return json.dumps(list({name for (name,) in rows if name}))


def _add(total: Counter[str], row: sqlite3.Row, *sums: str) -> None:
    total["sessions"] += row["sessions"]
    total[row["outcome"]] += row["sessions"]
    if row["outcome"] != Outcome.ABORTED:
        for name in sums:
            total[name] += row[name]


def unwhole_groups(store: Store) -> dict[GroupState, int]:
    """Count the groups that were given up, and those that are still filling."""
    query = """SELECT DISTINCT group_state, "group" FROM sessions WHERE group_state IN ('incomplete', 'filling')"""
    names: dict[str, set[str]] = defaultdict(set)
    for state, name in _select_from_all(store, query):
        names[state].add(name)
    given_up = names[GroupState.INCOMPLETE]  # Its open members still say that it is filling.
    return {GroupState.INCOMPLETE: len(given_up), GroupState.FILLING: len(names[GroupState.FILLING] - given_up)}


def feeds(store: Store) -> list[tuple[str, int, int, int | None]]:
    """Each feed's name, its backlog, that and the groups which have begun and aren't logged yet, and its `ahead`."""
    run = store.run()
    if not run.feeds:
        return []
    newest = """
        SELECT json_extract(logged, '$[0]'), max(json_extract(logged, '$[1]')), policy FROM sessions
        WHERE logged NOTNULL GROUP BY 1
    """
    for log, last, policy in _select_from_all(store, newest):
        run = run.with_log(log, Log(last=last, policy=policy))
    unlogged = """
        SELECT "group", policy, max(group_state = 'incomplete') FROM sessions
        WHERE group_state NOTNULL AND split = 'train' AND logged IS NULL GROUP BY 1
    """
    policies = {name: policy for name, policy, is_given_up in _select_from_all(store, unlogged) if not is_given_up}
    to_come = Counter(policies.values())
    return [
        (name, run.backlog(feed), run.backlog(feed) + to_come[feed.policy], feed.ahead)
        for name, feed in sorted(run.feeds.items())
    ]


def abort_reasons(store: Store) -> Counter[str]:
    """Count the aborted sessions by their reason. Those without one are counted under the empty string."""
    query = "SELECT coalesce(reason, ''), count(*) FROM sessions WHERE outcome = 'aborted' GROUP BY 1"
    return _counted(store, query)


def fork_origins(store: Store) -> Counter[str]:
    """Count the forks of all sessions by their origin."""
    query = """
        SELECT substr(key, 6), sum(value) FROM sessions, json_each(counters)
        WHERE instr(counters, '"fork_') AND key GLOB 'fork_*' GROUP BY 1
    """
    return _counted(store, query)


def _counted(store: Store, query: str) -> Counter[str]:
    """Add up the rows of a query that gives a name and a count."""
    counts: Counter[str] = Counter()
    for name, count in _select_from_all(store, query):
        counts[name] += count
    return counts


def _select_from_all(store: Store, query: str, *values: object) -> Iterator[sqlite3.Row]:
    for shard in store.shards:
        yield from shard.select(query, *values)
