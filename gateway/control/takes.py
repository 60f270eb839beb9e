"""Which groups a take gives, how many may be begun for the takes to come, and the record that each take leaves.

Slow groups are the hard tasks. So under a limit on the lag, a take gives the groups that would go stale first, and
keeps places for those that are still running, unless the later takes have room for them. Producers begin no more than
those takes can hold.
"""

import asyncio
import json
import math
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Annotated, NamedTuple

from msgspec import Meta, Struct
from msgspec.structs import replace

from gateway.control import draws, groups
from gateway.control.calls import SkippedGroup, Take, TakenGroup, TakenMember
from gateway.control.links import Links
from gateway.control.tables import Tables
from recorder.groups import Exclusion, GroupRules, advantages, group_exclusion, lacks_spread, own_exclusion
from recorder.run import Feed, LogEntry
from recorder.session import VersionRange
from recorder.takes import DrawnGroup, TakeRecord, drawn_group
from recorder.terms import GroupState

_ENTRIES_AT_ONCE = 64


class Candidate(NamedTuple):
    """A group that a feed hasn't dealt with. They sort by urgency.

    Attributes:
        version: The oldest that has sampled it or, while it runs, the one that it began under.
        group: Its number, which gives the order in which they were begun. 0 if it is gone.
        entry: Its place in the log. None while it runs.
    """

    version: float
    group: int
    entry: LogEntry | None


class Pace(Struct):
    """What a feed's latest takes show of its trainer.

    Attributes:
        dealt_with: What they have given or skipped, committed or not.
        lag: How many versions a group may be behind. None if stale groups aren't waited for.
        stride: By how much the version rises from step to step.
        asked: How many groups the latest take has asked for.
        is_short: Whether it has got fewer.
        given: Under this version, the groups of the take that began at each position. A repeated one so counts once.
        start: The position at which the latest began.
        given_earlier: How many of those the takes before it have got.
        last_step: How many groups were trained under the version before.
        partners: The feeds of other policies that play in the same episodes.
        is_overrun: A partner's trainer takes more than this one, and so isn't held to this one's limits.
    """

    dealt_with: Feed = Feed()
    lag: int | None = None
    version: int | None = None
    stride: Annotated[int, Meta(ge=1)] = 1
    asked: int = 0
    is_short: bool = False
    given: dict[str, int] = {}
    start: str = ""
    given_earlier: int = 0
    last_step: int = 0
    partners: set[str] = set()
    is_overrun: bool = False

    @property
    def step(self) -> int:
        """How many groups are trained under one version."""
        return max(self.last_step, self.given_earlier + self.asked)

    def note_take(self, start: str, count: int, allowed: VersionRange | None) -> None:
        """Take note of a take that begins at the position `start`, and waits for groups of the `allowed` versions."""
        self.asked, self.lag = count, None
        if allowed:
            if self.version is not None and allowed.newest != self.version:
                self.stride = max(1, allowed.newest - self.version)
                self.last_step = sum(self.given.values())
                self.given.clear()
            self.version, self.lag, self.start = allowed.newest, allowed.newest - allowed.oldest, start
            self.given_earlier = sum(self.given.values()) - self.given.get(start, 0)

    def later_room(self, version: float) -> float:
        """How many groups of this version or older ones the steps after the current one can take."""
        assert self.version is not None and self.lag is not None
        return max(0, version + self.lag - self.version) // self.stride * self.step

    def most_untaken(self, current: int | None) -> float:
        """How many groups may be begun and not taken, when the policy has the `current` version."""
        if self.lag is None or self.version is None:
            return math.inf
        if current is not None and current > self.version:  # The next step is about to take.
            return self.later_room(self.version) + self.step
        # A trainer may take the next step's batch early, while new groups still begin under the version before.
        later = self.later_room(self.version if current is None else current)
        return later + (self.step - self.given_earlier if self.is_short or current is None else 0)

    def in_turn(self, candidates: Iterable[Candidate]) -> Iterator[Candidate]:
        """The candidates, which come by urgency, less the running ones that can be left to later steps."""
        left_for_later = 0
        for candidate in candidates:
            if not candidate.entry and left_for_later < self.later_room(candidate.version):
                left_for_later += 1
            else:
                yield candidate


def logged_after(tables: Tables, passed: Feed, by_urgency: bool) -> Iterator[Candidate]:
    """The entries that follow a position. Most takes need few, so few are read at first, and then more and more."""
    first = "SELECT place FROM entries WHERE log = ? AND number > ? ORDER BY number LIMIT 1"
    places = [row["place"] for part in passed.position.items() for row in tables.read(first, *part)]
    order = 'version, "group"' if by_urgency else "place"
    query = f"""
        SELECT log, entries.number, "group", version FROM entries
        LEFT JOIN groups ON groups.number = "group"
        WHERE place >= ? AND log IN (SELECT value FROM json_each(?)) ORDER BY {order} LIMIT ?
    """
    met: set[LogEntry] = set()
    limit = _ENTRIES_AT_ONCE + len(passed.beyond)
    while places:
        rows = tables.read(query, min(places), json.dumps(list(passed.position)), limit)
        for log, number, group, version in rows:
            if not passed.has_seen(log, number) and (log, number) not in met:
                met.add((log, number))
                yield Candidate(-math.inf if version is None else version, group or 0, (log, number))
        if len(rows) < limit:
            return
        limit *= 8


class Judged(NamedTuple):
    """A logged group that a take has looked at. Its `facts` say why it is `skipped`, if it is."""

    number: int
    facts: DrawnGroup
    offer: TakenGroup | None = None


@dataclass(slots=True)
class Scan:
    """What one take has found so far, by one set of rules.

    Attributes:
        passed: Where it began, with the entries that it has skipped since.
        kept_places: The numbers of the running groups that it waits for.
    """

    feed: str
    asked: Take
    rules: GroupRules
    rollbacks: int
    passed: Feed
    judged: dict[LogEntry, Judged] = field(default_factory=dict)
    chosen: list[LogEntry] = field(default_factory=list)
    kept_places: list[int] = field(default_factory=list)
    skipped: dict[LogEntry, SkippedGroup] = field(default_factory=dict)

    async def choose(self, candidates: Iterable[Candidate], links: Links) -> dict[int, Exclusion]:
        """Fill the batch anew. Gives the groups that are newly skipped, and whose tasks have to be played again."""
        self.chosen, self.kept_places = [], []
        lost: dict[int, Exclusion] = {}
        for count, (_, number, entry) in enumerate(candidates, 1):
            if not entry:
                self.kept_places.append(number)
            elif found := self.judged.get(entry) or self._judge(number, links):
                self.judged[entry] = found
                facts = found.facts
                if not facts.skipped:
                    self.chosen.append(entry)
                else:
                    self.skipped[entry] = SkippedGroup(
                        name=facts.name, task=facts.task, cause=facts.skipped, mean_reward=facts.mean_reward
                    )
                    if facts.skipped is not Exclusion.NO_SPREAD:
                        lost[number] = facts.skipped
            else:
                break
            if len(self.chosen) + len(self.kept_places) == self.asked.count:
                break
            if count % _ENTRIES_AT_ONCE == 0:
                await asyncio.sleep(0)
        self.passed = self.passed.after(entry for entry in self.skipped if not self.passed.has_seen(*entry))
        return lost

    def _judge(self, number: int, links: Links) -> Judged | None:
        """None if the group has to wait for a worker on another machine."""
        rows = links.tables.read(groups.MEMBERS, number)
        holders = [links.of_shard(row["shard"]) for row in rows]
        members = [
            replace(groups.record_in(row["record"]), rolled_back=row["rolled_back"], group_state=GroupState.FILLING)
            for row in rows
        ]
        members.sort(key=lambda member: member.created_at)
        facts = drawn_group(members)
        rewards = {member.id: member.reward or 0.0 for member in members if not own_exclusion(member)}
        losses = links.tables.read(f"{draws.OF_FEED} AND lost_to NOTNULL", number, self.feed)
        table: list[tuple[object, Exclusion | None]] = [
            *((True, Exclusion(draw["lost_to"])) for draw in losses),  # Another group stands for its task.
            (not (rows and all(holders)), Exclusion.INCOMPLETE),
            ((exclusion := group_exclusion(members, self.rules)) is Exclusion.HELD_BACK, Exclusion.INCOMPLETE),
            (exclusion, exclusion),
            (not rewards, Exclusion.ABORTED),
            (self.asked.needs_spread and lacks_spread(rewards.values()), Exclusion.NO_SPREAD),
            (facts.name in self.asked.without_spread, Exclusion.NO_SPREAD),
        ]
        if cause := next((cause for fits, cause in table if fits), None):
            return Judged(number, replace(facts, skipped=cause))
        if not all(link and (link.is_up or link.path) for link in holders):
            return None
        counting = [
            TakenMember(session_id=session_id, reward=reward, advantage=advantage)
            for (session_id, reward), advantage in zip(rewards.items(), advantages([*rewards.values()]), strict=True)
        ]
        aborted = [member.id for member in members if member.id not in rewards and not member.retried]
        return Judged(number, facts, TakenGroup(name=facts.name or "", members=counting, aborted=aborted))


@dataclass(slots=True)
class Asking:
    """A trainer's calls from one position, up to the one that gives it all that it asks for. They share a record.

    Attributes:
        fates: Why each entry was skipped, or None if it was given, as of the last record.
        kept_places: The numbers of the running groups for which a place was kept.
    """

    position: str
    fates: Mapping[LogEntry, Exclusion | None] = field(default_factory=dict)
    began_at: float = field(default_factory=lambda: time.time())
    kept_places: set[int] = field(default_factory=set)

    def record(self, scan: Scan, version: int | None, tables: Tables) -> TakeRecord | None:
        """The record after one more call. None if that has given nothing new."""
        judged = {entry: scan.judged[entry] for entry in [*scan.chosen, *scan.skipped]}
        fates = {entry: each.facts.skipped for entry, each in judged.items()}
        if not fates or fates == self.fates:
            return None
        self.fates = fates
        return TakeRecord(
            feed=scan.feed,
            policy=scan.passed.policy,
            began_at=self.began_at,
            ended_at=time.time(),
            version=version,
            count=scan.asked.count,
            groups=tuple(
                replace(each.facts, entry=entry, kept_a_place=each.number in self.kept_places)
                for entry, each in judged.items()
            ),
            waited_in_vain=names_of(tables, self.kept_places - {judged[entry].number for entry in scan.chosen}),
        )


def names_of(tables: Tables, numbers: Iterable[int]) -> tuple[str, ...]:
    """The names of those of some groups that still exist, oldest first."""
    query = "SELECT name FROM groups WHERE number IN (SELECT value FROM json_each(?)) ORDER BY number"
    return tuple(name for (name,) in tables.read(query, json.dumps(list(numbers))))
