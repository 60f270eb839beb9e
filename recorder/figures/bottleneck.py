"""What limits a run now, and what each of its steps waited for.

A group is as slow as its last member, so the time of those members is shared out among the cache, the engines, the
tools and the scorer. The trainer gets the pauses, and the time between two versions in which no session ran. It is
also the limit whenever its takes find groups that have been lying ready.
"""

import heapq
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice, takewhile
from typing import Literal, get_args

from recorder.groups import first_version
from recorder.requests import Cause
from recorder.session import SessionRecord, spent_by
from recorder.store.queries import having, takes_in
from recorder.store.reader import Store
from recorder.takes import TakeRecord, drawn_group
from recorder.terms import Outcome, Split
from recorder.timeline import Activity
from recorder.turn import version_number

Limit = Literal["cache", "engines", "tools", "scorer", "trainer"]
_Group = Sequence[SessionRecord]

_MOST_SESSIONS = 5000
_VERSIONS = 4
_FEWEST_GROUPS = 16
_TAKES = 5
_HARDLY_WAITS = 0.1
_ON_CUE = 0.02
_PREFILLS_A_SAMPLED_TOKEN = 10
"""Roughly how many tokens an engine reads in the time that it takes to sample one, in a full batch."""

_LIMIT_BEHIND: dict[str, Limit] = {
    Cause.CACHE: "cache",
    Cause.PAUSE: "trainer",
    Activity.SETUP: "tools",
    Activity.TOOL: "tools",
    Activity.SCORER: "scorer",
}
_SENTENCES = {
    "cache": "The cache limits the run: waiting for room in it and reading evicted histories again take {share:.0%} of "
    "the time, so give the engines more KV cache, add engines, or compact the histories.",
    "engines": "The engines limit the run: sampling and waiting for them take {share:.0%} of the time, so add engines "
    "or, if they aren't full, run more sessions at once.",
    "tools": "The tools{of} limit the run: they take {share:.0%} of the time, so make them or their sandboxes quicker, "
    "or run more sessions at once.",
    "scorer": "The scorer{of} limits the run: it takes {share:.0%} of the time, so make it quicker, or score more "
    "groups at once.",
    "trainer": "The trainer limits the run: sampling stands still for it {share:.0%} of the time, so make its step and "
    "its update quicker, or sample while it trains, from a feed with a larger max_lag.",
    "ready": "The trainer limits the run: it is busy {share:.0%} of the time and hardly waits for groups, so make its "
    "step quicker, or move GPUs to it from the engines.",
}


@dataclass(frozen=True, slots=True)
class Bottleneck:
    """What limits a run now.

    Attributes:
        limit: `cache`, `engines`, `tools`, `scorer` or `trainer`.
        environment: For tools and scorers: the one of several environments that has most of their time, if one has.
        shares: How the time of the newest groups is shared among the five.
        sentence: All that in words, with what would help.
    """

    limit: Limit
    environment: str | None
    shares: dict[Limit, float]
    sentence: str


def bottleneck_in(store: Store, environment: str | None = None, policy: str | None = None) -> Bottleneck | None:
    """What limits the newest training groups, or those of one environment or policy. None until one has ended."""
    groups = _newest_groups(store, {"environment": environment, "policy": policy})
    seconds: dict[Limit, defaultdict[str | None, float]] = defaultdict(lambda: defaultdict(float))
    for group in groups:
        last = max(_played(group), key=lambda member: member.finished_at or 0)
        for limit, part in _charges(last):
            seconds[limit][last.environment] += part
    totals = {limit: sum(seconds[limit].values()) for limit in get_args(Limit)}
    total = sum(totals.values())
    if not total:
        return None
    takes = [take for take in takes_in(store, _MOST_SESSIONS) if policy in (None, take.policy)]
    waiting = _waiting_share(takes, since=min(group[0].created_at for group in groups))
    idle = 0.0 if environment else _idle_share(store, groups)  # The other environments may have been running.
    of_trainer = 1 - waiting if waiting < _HARDLY_WAITS else idle
    shares = {limit: (1 - of_trainer) * part / total for limit, part in totals.items()}
    shares["trainer"] += of_trainer
    if waiting < _HARDLY_WAITS:
        return Bottleneck("trainer", None, shares, _SENTENCES["ready"].format(share=of_trainer))
    limit = max(shares, key=shares.__getitem__)
    culprit = None
    if limit in ("tools", "scorer") and len({group[0].environment for group in groups}) > 1:
        culprit = next((name for name, part in seconds[limit].items() if part > 2 / 3 * totals[limit]), None)
    of = f" of the environment {culprit}" if culprit else ""
    return Bottleneck(limit, culprit, shares, _SENTENCES[limit].format(share=shares[limit], of=of))


def steps_in(
    store: Store, version: int | None = None, policy: str | None = None, groups: float = math.inf
) -> list[TakeRecord]:
    """A run's takes, or those under one version, oldest first. It reads as far back as so many `groups`.

    A trainer that uses no feed waits for all that a version samples, so each of its newest versions stands for a take.
    """
    if takes := [take for take in takes_in(store, groups) if policy in (None, take.policy)]:
        return [take for take in takes if version in (None, take.version)]
    by_version = defaultdict(list)
    for group in _newest_groups(store, {"policy": policy}, None if version is None else str(version)):
        by_version[group[0].policy, first_version(group)].append(drawn_group(group))
    steps = [
        TakeRecord(
            feed="",
            policy=of_policy,
            began_at=min(group.began_at for group in drawn),
            ended_at=max(group.ready_at for group in drawn),
            version=version_number(label),
            count=len(drawn),
            groups=tuple(drawn),
        )
        for (of_policy, label), drawn in by_version.items()
    ]
    return sorted(steps, key=lambda step: step.ended_at)


def _newest_groups(store: Store, columns: Mapping[str, object], version: str | None = None) -> list[_Group]:
    """The training groups that have ended: of the newest few versions, or of one. The newest comes first."""
    conditions, values = having({**columns, "version": version})
    clauses = f"WHERE {conditions} AND +split = 'train' ORDER BY number DESC"
    newest_first = [shard.outlines(clauses, *values) for shard in store.shards]
    members: dict[object, list[SessionRecord]] = defaultdict(list)
    versions: set[tuple[str, str | None]] = set()
    for session in islice(heapq.merge(*newest_first, key=lambda each: -each.created_at), _MOST_SESSIONS):
        if session.tally and session.tally.versions:
            versions.add((session.policy, session.tally.versions[0]))
        if len(versions) > _VERSIONS * len(dict(versions)) and len(members) >= _FEWEST_GROUPS:
            break
        members[(session.group, session.group_id) if session.group else session.id].insert(0, session)
    return [group for group in members.values() if _has_ended(group)]


def _played(group: _Group) -> _Group:
    return [member for member in group if member.outcome is not Outcome.ABORTED]


def _has_ended(group: _Group) -> bool:
    """One that awaits its reward would show too little of its scorer."""
    played = _played(group)
    awaits_reward = group[0].group_size and any(member.reward is None for member in played)
    return bool(played) and all(member.finished_at for member in played) and not awaits_reward


def _charges(session: SessionRecord) -> Iterable[tuple[Limit, float]]:
    """Of an engine's time, the cache is charged for the part that went to reading a history again."""
    for name, seconds in spent_by(session).items():
        if name == Activity.ENGINE and (tally := session.tally) and tally.reread_tokens:
            wasted = tally.reread_tokens / (tally.uncached_tokens + _PREFILLS_A_SAMPLED_TOKEN * tally.trained_tokens)
            yield from (("cache", seconds * wasted), ("engines", seconds * (1 - wasted)))
        else:
            yield _LIMIT_BEHIND.get(name, "engines"), seconds


def _idle_share(store: Store, groups: Sequence[_Group]) -> float:
    """The share of the time in which no group and no evaluation ran, and after which there were new weights."""
    spans = [
        (each[0].created_at, max(member.ended_at for member in each), first_version(each) or "") for each in groups
    ]
    since = min(spans)[0]
    for shard in store.shards:
        rows = shard.select("SELECT created_at, finished_at, version, split FROM sessions ORDER BY number DESC")
        newest = takewhile(lambda row: row[0] >= since, rows)
        spans += [(start, end, version or "") for start, end, version, split in newest if end and split == Split.EVAL]
    spans.sort()
    began, busy_until, version = spans[0]
    idle = 0.0
    for start, end, later_version in spans:
        if later_version != version:
            idle += max(0.0, start - busy_until)
        busy_until, version = max(busy_until, end), later_version
    return idle / (busy_until - began)


def _waiting_share(takes: Sequence[TakeRecord], since: float) -> float:
    """The share of its latest steps for which the busiest trainer waited for groups. 1 if none has taken of late."""
    shares = [1.0]
    for feed in {take.feed for take in takes}:
        own = [take for take in takes if take.feed == feed]
        versions = list(dict.fromkeys(take.version for take in own))[-_TAKES:]
        first, *later = [take for take in own if take.version in versions] if len(versions) > 1 else own[-_TAKES:]
        seconds = own[-1].ended_at - first.ended_at
        if seconds > 0 and own[-1].ended_at + seconds >= since:
            shares.append(sum(_waited(take, seconds / len(later)) for take in later) / seconds)
    return min(shares)


def _waited(take: TakeRecord, step_seconds: float) -> float:
    """A trainer that takes its groups just as they have ended has been waiting for them elsewhere."""
    lay_ready = [take.began_at - group.ready_at for group in take.given]
    is_on_cue = lay_ready and 0 <= min(lay_ready) < _ON_CUE * step_seconds
    return min(step_seconds, max(group.seconds for group in take.given)) if is_on_cue else take.waited_seconds
