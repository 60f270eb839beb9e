"""Questions about many sessions at once. They read no tokens, and SQLite does the counting."""

import heapq
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from recorder.session import SessionRecord
from recorder.store.reader import Store
from recorder.terms import Outcome

_VERSION = "json_extract(tally, '$.versions[0]')"


@dataclass(frozen=True, slots=True)
class Search:
    """Which sessions. A blank field doesn't narrow it."""

    text: str = ""
    outcome: str = ""
    reason: str = ""
    version: str = ""

    def conditions(self) -> tuple[str, list[str]]:
        tests = {
            "instr(coalesce(\"group\", '') || ' ' || id, ?)": self.text,
            "outcome = ?": self.outcome,
            "reason = ?": self.reason,
            f"{_VERSION} = ?": self.version,
        }
        given = {test: value for test, value in tests.items() if value}
        return " AND ".join(given) or "1", list(given.values())


def members_of(store: Store, group: str, search: Search | None = None) -> list[SessionRecord]:
    """Oldest first."""
    conditions, values = (search or Search()).conditions()
    clauses = f'WHERE "group" = ? AND {conditions}'
    found = (record for shard in store.shards for record in shard.sessions(clauses, group, *values))
    return sorted(found, key=lambda record: record.created_at)


def newest_groups(store: Store, search: Search, before: float) -> Iterator[tuple[float, list[SessionRecord]]]:
    """Each group with a member that fits, at the time of the newest such member, and with all its members."""
    (conditions, values), seen = search.conditions(), set()
    clauses = f"WHERE created_at < ? AND {conditions} ORDER BY number DESC"
    per_shard = (shard.sessions(clauses, before, *values) for shard in store.shards)
    for record in heapq.merge(*per_shard, key=lambda record: -record.created_at):
        if record.group is None:
            yield record.created_at, [record]
        elif record.group not in seen:
            seen.add(record.group)
            if members_of(store, record.group, search)[-1].created_at < before:
                yield record.created_at, members_of(store, record.group)


def totals_by_version(store: Store) -> dict[str | None, Counter[str]]:
    """Of finished sessions, by their first version, oldest first. Aborted ones are only counted."""
    query = f"""
        SELECT {_VERSION} AS version, outcome, count(*) AS sessions, min(created_at) AS since,
            count(reward) AS rewarded, total(reward) AS reward,
            total(json_extract(tally, '$.longest_stream')) AS length,
            total(json_extract(tally, '$.trained_tokens')) AS trained_tokens
        FROM sessions WHERE outcome != 'open' GROUP BY 1, 2
    """
    totals: dict[str | None, Counter[str]] = {}
    for row in sorted((row for shard in store.shards for row in shard.select(query)), key=lambda row: row["since"]):
        sums = () if row["outcome"] == Outcome.ABORTED else ("rewarded", "reward", "length", "trained_tokens")
        own = {row["outcome"]: row["sessions"]} | {name: row[name] for name in sums}
        totals.setdefault(row["version"], Counter()).update(own)
    return totals


def abort_reasons(store: Store) -> Counter[str]:
    query = "SELECT coalesce(reason, ''), count(*) FROM sessions WHERE outcome = 'aborted' GROUP BY 1"
    return _counted(store, query)


def fork_origins(store: Store) -> Counter[str]:
    query = """
        SELECT substr(key, 6), sum(value) FROM sessions, json_each(counters)
        WHERE instr(counters, '"fork_') AND key GLOB 'fork_*' GROUP BY 1
    """
    return _counted(store, query)


def _counted(store: Store, query: str) -> Counter[str]:
    return sum((Counter(dict(map(tuple, shard.select(query)))) for shard in store.shards), Counter())
