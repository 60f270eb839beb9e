"""Questions about many sessions at once. They read no tokens, and SQLite does the counting."""

import heapq
import sqlite3
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from recorder.session import SessionRecord
from recorder.store.reader import Store
from recorder.terms import Outcome

_VERSION = "json_extract(tally, '$.versions[0]')"


@dataclass(frozen=True, slots=True)
class Search:
    """A filter on sessions, in which a blank field matches all.

    `text` is looked for in the group's name and the session's id. `version` is a session's first version.
    """

    text: str = ""
    outcome: str = ""
    reason: str = ""
    version: str = ""

    def conditions(self) -> tuple[str, list[str]]:
        """The filter as an SQL condition, and the values for its placeholders."""
        tests = {
            "instr(coalesce(\"group\", '') || ' ' || id, ?)": self.text,
            "outcome = ?": self.outcome,
            "reason = ?": self.reason,
            f"{_VERSION} = ?": self.version,
        }
        given = {test: value for test, value in tests.items() if value}
        where = " AND ".join(given) or "TRUE"
        return where, list(given.values())


def members_of(store: Store, group: str, search: Search | None = None) -> list[SessionRecord]:
    """A group's sessions from all shards, oldest first. With a `search`, only those that match it."""
    conditions, values = (search or Search()).conditions()
    clauses = f'WHERE "group" = ? AND {conditions}'
    found: list[SessionRecord] = []
    for shard in store.shards:
        found += shard.sessions(clauses, group, *values)
    return sorted(found, key=lambda record: record.created_at)


def newest_groups(store: Store, search: Search, before: float) -> Iterator[tuple[float, list[SessionRecord]]]:
    """List the groups in which a member matches the search, newest first.

    Each comes as the time at which its newest matching member was created, and all its members. Only groups whose time
    is earlier than `before` are listed, so the last time on one page is the `before` of the next.
    """
    conditions, values = search.conditions()
    clauses = f"WHERE created_at < ? AND {conditions} ORDER BY number DESC"
    per_shard = (shard.sessions(clauses, before, *values) for shard in store.shards)
    seen = set()
    for record in heapq.merge(*per_shard, key=lambda record: -record.created_at):
        if record.group is None:
            yield record.created_at, [record]
        elif record.group not in seen:
            seen.add(record.group)
            newest_match = members_of(store, record.group, search)[-1]
            if newest_match.created_at < before:  # Or else the group was on an earlier page.
                yield record.created_at, members_of(store, record.group)


def totals_by_version(store: Store) -> dict[str | None, Counter[str]]:
    """Sum up the finished sessions under their first version, oldest version first.

    A version has a count for each outcome. It also has the sums `rewarded`, `reward`, `length` and `trained_tokens`,
    which leave aborted sessions out.
    """
    query = f"""
        SELECT {_VERSION} AS version, outcome, count(*) AS sessions, min(created_at) AS since,
            count(reward) AS rewarded, total(reward) AS reward,
            total(json_extract(tally, '$.longest_stream')) AS length,
            total(json_extract(tally, '$.trained_tokens')) AS trained_tokens
        FROM sessions WHERE outcome != 'open' GROUP BY 1, 2
    """
    totals: dict[str | None, Counter[str]] = {}
    for row in sorted(_select_from_all(store, query), key=lambda row: row["since"]):
        total = totals.setdefault(row["version"], Counter())
        total[row["outcome"]] += row["sessions"]
        if row["outcome"] != Outcome.ABORTED:
            for name in ("rewarded", "reward", "length", "trained_tokens"):
                total[name] += row[name]
    return totals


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


def _select_from_all(store: Store, query: str) -> Iterator[sqlite3.Row]:
    for shard in store.shards:
        yield from shard.select(query)
