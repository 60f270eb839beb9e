"""Feeds: the log's groups handed to a trainer in order, its committed position, and back-pressure on its producers."""

import asyncio
import contextlib
import heapq
import json
import math
import re
import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from weakref import WeakValueDictionary

import msgspec
from msgspec.structs import replace

from gateway.control import draws, groups
from gateway.control.calls import (
    Begun,
    FeedSettings,
    FeedState,
    NewGroup,
    SkippedGroup,
    Survey,
    Surveyed,
    Take,
    Taken,
    TakenGroup,
    TakenMember,
)
from gateway.control.groups import Declaration
from gateway.control.pacing import Candidate, Pace
from gateway.control.policy import PolicyControl
from gateway.control.sessions import Sessions
from gateway.control.tables import Tables, Transaction, log_of
from gateway.control.takes import Takes
from gateway.errors import Conflict, InvalidRequest, PositionPruned
from gateway.metrics import FeedMetrics
from recorder.errors import StoreError
from recorder.groups import Exclusion, GroupRules, advantages, group_exclusion, lacks_spread, own_exclusion
from recorder.run import Feed, Log, LogEntry, RunState
from recorder.session import VersionRange
from recorder.terms import GroupState, Split

HasLeft = Callable[[], Awaitable[bool]]
"""Tells whether the caller has hung up."""

_PART = re.compile(r"([0-9a-f]{12})([-_])([0-9]{1,18})")
"""In a position's text, `-` stands for all of a log up to a number, and `_` for that one entry."""
_ENTRIES_AT_ONCE = 64
_BY_PLACE = "place"
_BY_URGENCY = 'version, "group"'
_LONGEST_WAIT_SECONDS = 1.0
_NO_INTEGER_VERSION = (
    "max_lag needs versions that are integers, and {}. Announce each step's number with POST /policy/resume, "
    "or label the engine's weights with it."
)


@dataclass(slots=True)
class _Scan:
    """What one take has found so far, by one set of rules."""

    rules: GroupRules
    rollbacks: int
    passed: Feed
    """Where it began, with the entries that it has skipped since."""
    offers: dict[LogEntry, TakenGroup] = field(default_factory=dict)
    chosen: list[LogEntry] = field(default_factory=list)
    kept_places: list[int] = field(default_factory=list)
    skipped: dict[LogEntry, SkippedGroup] = field(default_factory=dict)


class Feeds:
    """Every feed of a run.

    Attributes:
        deserted: The begun training groups that nobody seems to work on any more. No take waits for them.
    """

    def __init__(self, tables: Tables, policy: PolicyControl, sessions: Sessions) -> None:
        self.is_stopping = False
        self.deserted: set[int] = set()
        self.metrics = FeedMetrics(lambda: {name: tables.run.backlog(feed) for name, feed in tables.run.feeds.items()})
        self._tables = tables
        self._policy = policy
        self._links = policy.links
        self._sessions = sessions
        self._takes = Takes(tables, policy.links)
        self._entrances: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._paces: defaultdict[str, Pace] = defaultdict(Pace)
        self._counted_skips: defaultdict[str, set[LogEntry]] = defaultdict(set)

    def stop(self) -> None:
        """End every wait, since the gateway is stopping. The callers ask again."""
        self.is_stopping = True
        self._links.changes.announce()

    async def take(self, name: str, asked: Take, has_left: HasLeft) -> Taken:
        """Give the next groups, or as many as there are when the wait is over. It moves no position."""
        deadline = time.monotonic() + asked.wait
        await self._links.catch_up_with_all()
        start = self._completed(self._feed(name) if asked.after is None else self._read_position(name, asked.after))
        if name not in self._tables.run.feeds:  # From here on a prune spares what the feed hasn't committed.
            with contextlib.suppress(StoreError):  # A take works on a full disk.
                await self._save(name, lambda feed: feed)
        pace = self._paces[name]
        scan = None
        favoured: set[int] = set()
        asking = self._takes.begin(name, start.policy, self._text_of(start), bool(asked.without_spread))
        try:
            while True:
                change = self._links.changes.next()
                scan = await self._scan_on(scan, name, start, asked)
                asking.kept_places.update(scan.kept_places)
                pace.is_filled = len(scan.chosen) == asked.count
                if pace.is_filled or time.monotonic() >= deadline:
                    break
                self._favour(set(scan.kept_places) - favoured)
                favoured.update(scan.kept_places)
                if (pace.wanted, pace.dealt_with) != (asked.count, scan.passed):
                    pace.wanted, pace.dealt_with = asked.count, scan.passed
                    self._links.changes.announce()
                if not await self.wait(change, deadline, has_left):
                    break
        finally:
            pace.wanted = 0
        end = scan.passed.after(scan.chosen)
        pace.dealt_with = end if pace.is_filled else scan.passed  # The caller may ask for the same groups again.
        pace.note_given(len(scan.chosen))
        self._links.changes.announce()
        await self._note_skips(name, scan.skipped, frees_room=not asked.wait)
        fates = dict.fromkeys(scan.chosen) | {entry: group.cause for entry, group in scan.skipped.items()}
        version = scan.rules.versions.newest if scan.rules.versions else self._policy.saved(start.policy).step
        await self._takes.end(name, asking, fates, asked.count, version)
        return Taken(
            groups=[scan.offers[entry] for entry in scan.chosen],
            skipped=Counter(group.cause for group in scan.skipped.values()),
            skipped_groups=list(scan.skipped.values()),
            position=self._text_of(end),
        )

    async def commit(self, name: str, text: str) -> FeedState:
        """Move a feed to a position, which may be an earlier one."""
        await self._links.catch_up_with_all()
        committed = self._read_position(name, text)
        self._require_unpruned(name, committed)
        await self._save(name, lambda feed: replace(committed, ahead=feed.ahead))
        self._counted_skips[name] = {entry for entry in self._counted_skips[name] if not committed.has_seen(*entry)}
        return self._state(name)

    async def configure(self, name: str, settings: FeedSettings) -> FeedState:
        """Make a feed known, so that a prune spares its backlog, and set its limit and its policy if they are given."""
        known = self._feed(name)
        if "policy" in settings.model_fields_set and settings.policy != known.policy:
            if known.position:
                raise Conflict(f"The feed {name} follows the policy {known.policy}. Use another name, or delete it.")
            self._paces.pop(name, None)
        await self._save(name, lambda feed: replace(feed, **settings.model_dump(exclude_unset=True)))
        return await self.state(name)

    async def delete(self, name: str) -> FeedState:
        """Forget a feed's position and limit."""
        await self._save(name, lambda _: None)
        self._paces.pop(name, None)
        self._counted_skips.pop(name, None)
        return await self.state(name)

    async def state(self, name: str) -> FeedState:
        """Where a feed stands. One that isn't known stands before the oldest group."""
        await self._links.catch_up_with_all()
        return self._state(name)

    async def begin_group(self, new: NewGroup, owner: str | None, has_left: HasLeft) -> Begun:
        """Declare a group once its feed has room for it. Its producers are let in one at a time, as they arrived."""
        deadline = time.monotonic() + new.wait
        asked = Declaration(new.name, new.size, new.split, new.policy, new.idle_timeout, owner)
        async with contextlib.AsyncExitStack() as stack:
            if new.feed and new.split is Split.TRAIN and not self._tables.read(groups.NEWEST_NAMED, new.name):
                if (feed := self._tables.run.feeds.get(new.feed)) and feed.policy != new.policy:
                    raise Conflict(
                        f"The feed {new.feed} follows the policy {feed.policy}, and would never get a group of "
                        f"{new.policy}. Give the producer and the feed the same policy."
                    )
                entrance = self._entrances.setdefault(new.feed, asyncio.Lock())
                try:
                    await asyncio.wait_for(entrance.acquire(), max(1.0, new.wait))
                except TimeoutError:
                    return Begun(begun=False, had_room=False)
                stack.callback(entrance.release)
                if not await self._wait_for_room(new.feed, deadline, has_left) or await has_left():
                    return Begun(begun=False, had_room=False)
            if not (new.draws and new.feed and new.environment):
                await self._sessions.declare(asked)
                return Begun(begun=True)
            version = await self._policy.current_version(new.policy)
            offered = [draw for draw in new.draws if new.split is Split.TRAIN or draw[1] == version]
            asked = asked._replace(version=None if version is None else float(version))
            declare = partial(groups.declare_drawn, feed=new.feed, environment=new.environment, offered=offered)
            draw = await self._tables.write(partial(declare, asked=asked))
            return Begun(begun=bool(draw), draw=draw, version=version)

    def survey(self, name: str, asked: Survey) -> Surveyed:
        """Tell a producer where it stands in its tasks."""
        return draws.survey(self._tables, name, asked)

    async def wait(self, change: asyncio.Event, deadline: float, has_left: HasLeft) -> bool:
        """Wait for a change, unless the wait is over. An engine's new version sets no event, so a second will do."""
        if time.monotonic() >= deadline or self.is_stopping or await has_left():
            return False
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(change.wait(), min(deadline - time.monotonic(), _LONGEST_WAIT_SECONDS))
        return True

    # Takes

    async def _scan_on(self, scan: _Scan | None, name: str, start: Feed, asked: Take) -> _Scan:
        """Read on in the log. A take that waits begins again when the version changes."""
        rules = await self._rules(start.policy, asked)
        rollbacks = len(self._policy.saved(start.policy).rollbacks)
        if not scan or (scan.rules, scan.rollbacks) != (rules, rollbacks):
            scan = _Scan(rules, rollbacks, start)
        self._require_unpruned(name, scan.passed)
        pace = self._paces[name]
        if rules.versions and asked.on_stale == "wait":
            pace.note_take(self._text_of(start), asked.count, rules.versions)
            # These come first, so that one which is logged just now is met twice, not never.
            running = self._running(start.policy, pace, pace.version)
            logged = self._logged_after(scan.passed, _BY_URGENCY)
            candidates = pace.in_turn(heapq.merge(logged, running, key=lambda each: each[:2]))
        else:
            pace.lag = None
            candidates = self._logged_after(scan.passed, _BY_PLACE)

        scan.chosen = []
        scan.kept_places = []
        lost: dict[int, Exclusion] = {}
        for number, (_, group, entry) in enumerate(candidates, 1):
            if not entry:
                scan.kept_places.append(group)
            elif not (found := scan.offers.get(entry) or self._offer(name, group, rules, asked)):
                break
            elif isinstance(found, TakenGroup):
                scan.offers[entry] = found
                scan.chosen.append(entry)
            else:
                scan.skipped[entry] = found
                if found.cause is not Exclusion.NO_SPREAD:
                    lost[group] = found.cause
            if len(scan.chosen) + len(scan.kept_places) == asked.count:
                break
            if number % _ENTRIES_AT_ONCE == 0:
                await asyncio.sleep(0)
        scan.passed = start.after(scan.skipped)
        causes = {group.cause for group in scan.skipped.values()}
        has_no_lag = not scan.chosen and Exclusion.UNKNOWN_VERSION in causes
        if has_no_lag and await self._policy.current_version(start.policy) is None:
            raise InvalidRequest(_NO_INTEGER_VERSION.format("the groups that are being sampled have none"))
        await self._free_draws(name, lost)
        return scan

    def _favour(self, awaited: set[int]) -> None:
        """Have the schedulers serve first the groups that a take is waiting for."""
        names = [
            row[0] for each in awaited for row in self._tables.read("SELECT name FROM groups WHERE number = ?", each)
        ]
        for link in self._links.serving if names else ():
            self._links.in_the_background(link.worker.favour(names))

    async def _free_draws(self, name: str, lost: dict[int, Exclusion]) -> None:
        """The tasks of the groups that a feed has skipped are to be played again."""

        def lose(db: Transaction) -> None:
            for group in holders:
                draws.lose(db, group, lost[group])

        holders = [group for group in lost if self._tables.read(f"{draws.OF_GROUP} AND feed = ?", group, name)]
        if holders:
            with contextlib.suppress(StoreError):  # A take works on a full disk.
                await self._tables.write(lose)

    async def _rules(self, policy: str, asked: Take) -> GroupRules:
        if asked.max_lag is None:
            return GroupRules()
        current = asked.current_version
        if current is None:
            current = await self._policy.current_version(policy)
        if current is None:
            raise InvalidRequest(_NO_INTEGER_VERSION.format("neither the policy nor current_version has one"))
        return GroupRules(versions=VersionRange(current - asked.max_lag, current))

    def _logged_after(self, passed: Feed, order: str) -> Iterator[Candidate]:
        """Most takes need few entries, so few are read at first. Each reading is longer, and begins at the start."""
        first = "SELECT place FROM entries WHERE log = ? AND number > ? ORDER BY number LIMIT 1"
        places = [row["place"] for part in passed.position.items() for row in self._tables.read(first, *part)]
        query = f"""
            SELECT log, entries.number, "group", version FROM entries
            LEFT JOIN groups ON groups.number = "group"
            WHERE place >= ? AND log IN (SELECT value FROM json_each(?)) ORDER BY {order} LIMIT ?
        """
        met: set[LogEntry] = set()
        limit = _ENTRIES_AT_ONCE + len(passed.beyond)
        while places:
            rows = self._tables.read(query, min(places), json.dumps(list(passed.position)), limit)
            for log, number, group, version in rows:
                if not passed.has_seen(log, number) and (log, number) not in met:
                    met.add((log, number))
                    yield Candidate(-math.inf if version is None else version, group or 0, (log, number))
            if len(rows) < limit:
                return
            limit *= 8

    def _running(self, policy: str, pace: Pace, current: int | None) -> list[Candidate]:
        """The begun groups that a feed can still give, by urgency."""
        oldest, newest = -math.inf, math.inf
        if pace.lag is not None and current is not None:
            oldest, newest = float(current - pace.lag), float(current)
            if self._policy.saved(policy).step is None:  # Engines show a new label only after groups began under it.
                oldest -= pace.stride
        query = """
            SELECT coalesce(version, ?1) AS began, number FROM groups
            WHERE is_awaited AND split = 'train' AND policy = ?3 AND began BETWEEN ?1 AND ?2 ORDER BY began, +number
        """
        rows = self._tables.read(query, oldest, newest, policy)
        return [Candidate(version, group, None) for version, group in rows if group not in self.deserted]

    def _offer(self, feed: str, group: int, rules: GroupRules, asked: Take) -> TakenGroup | SkippedGroup | None:
        """A logged group, to be given or skipped. None if it has to wait for a worker on another machine."""
        rows = self._tables.read(groups.MEMBERS, group)
        links = [self._links.of_shard(row["shard"]) for row in rows]
        members = [
            replace(groups.record_in(row["record"]), rolled_back=row["rolled_back"], group_state=GroupState.FILLING)
            for row in rows
        ]
        members.sort(key=lambda member: member.created_at)
        rewards = {member.id: member.reward or 0.0 for member in members if not own_exclusion(member)}
        name, task = (members[0].group, members[0].task) if members else (None, None)
        losses = self._tables.read(f"{draws.OF_GROUP} AND feed = ? AND lost_to NOTNULL", group, feed)
        table: list[tuple[object, Exclusion | None]] = [
            *((True, Exclusion(draw["lost_to"])) for draw in losses),  # Another group stands for its task.
            (not (rows and all(links)), Exclusion.INCOMPLETE),
            ((exclusion := group_exclusion(members, rules)) is Exclusion.HELD_BACK, Exclusion.INCOMPLETE),
            (exclusion, exclusion),
            (not rewards, Exclusion.ABORTED),
            (asked.needs_spread and lacks_spread(rewards.values()), Exclusion.NO_SPREAD),
            (name in asked.without_spread, Exclusion.NO_SPREAD),
        ]
        if cause := next((cause for fits, cause in table if fits), None):
            mean_reward = statistics.fmean(rewards.values()) if rewards else None
            return SkippedGroup(name=name, task=task, cause=cause, mean_reward=mean_reward)
        if not all(link and (link.is_up or link.path) for link in links):
            return None
        counting = [
            TakenMember(session_id=session_id, reward=reward, advantage=advantage)
            for (session_id, reward), advantage in zip(rewards.items(), advantages([*rewards.values()]), strict=True)
        ]
        aborted = [member.id for member in members if member.id not in rewards and not member.retried]
        return TakenGroup(name=name or "", members=counting, aborted=aborted)

    async def _note_skips(self, name: str, skipped: dict[LogEntry, SkippedGroup], frees_room: bool) -> None:
        """An entry counts once, however many takes skip it. A trainer that only polls would deadlock on those."""
        for entry in skipped.keys() - self._counted_skips[name]:
            self.metrics.skipped_groups.labels(name, skipped[entry].cause).inc()
        self._counted_skips[name].update(skipped)

        def pass_over(db: Transaction) -> None:
            for entry in skipped:
                db.execute("INSERT OR IGNORE INTO passed_over VALUES (?, ?, ?)", (name, *entry))

        if skipped and frees_room and self._feed(name).ahead:
            with contextlib.suppress(StoreError):  # On a full disk no group could begin anyway.
                await self._tables.write(pass_over)
            self._links.changes.announce()

    # Back-pressure

    async def _wait_for_room(self, name: str, deadline: float, has_left: HasLeft) -> bool:
        while True:
            change = self._links.changes.next()
            if await self._has_room(name):
                return True
            if not await self.wait(change, deadline, has_left):
                return False

    async def _has_room(self, name: str) -> bool:
        """A take that waits is never starved. What it has skipped stays uncommitted, and so doesn't count meanwhile."""
        feed, pace = self._feed(name), self._paces.get(name, Pace())
        current = None if pace.lag is None else await self._policy.current_version(feed.policy)
        if self._policy.saved(feed.policy).step is None and current is not None and pace.version is not None:
            current = max(current, pace.version)  # An idle engine's label may be an old one.
        untaken = len(self._running(feed.policy, pace, current))
        untaken += self._tables.run.backlog(replace(pace.dealt_with, policy=feed.policy))
        if untaken < pace.wanted:
            return True
        if untaken >= pace.most_untaken(current):
            return False
        if feed.ahead is None or (pace.wanted and untaken < feed.ahead):
            return True
        skipped = self._tables.read("SELECT log, number FROM passed_over WHERE feed = ?", name)
        begun = self._state(name).begun - sum(not feed.has_seen(*entry) for entry in skipped)
        is_starved = name in self._paces and not pace.is_filled
        awaited = "SELECT number FROM groups WHERE is_awaited AND policy = ?"
        if is_starved and self.deserted:
            begun -= sum(number in self.deserted for (number,) in self._tables.read(awaited, feed.policy))
        return begun < feed.ahead

    # Positions

    def _feed(self, name: str) -> Feed:
        return self._tables.run.feeds.get(name, Feed())

    def _state(self, name: str) -> FeedState:
        """Both counts are read at one moment, since a group leaves the one as it enters the other."""
        feed = self._feed(name)
        query = (
            "SELECT state, (SELECT count(*) FROM groups WHERE is_awaited AND split = 'train' AND policy = ?) FROM run"
        )
        ((state, to_come),) = self._tables.read(query, feed.policy)
        backlog = msgspec.json.decode(state, type=RunState).backlog(feed)
        position = self._text_of(feed)
        return FeedState(
            name=name, position=position, backlog=backlog, begun=backlog + to_come, ahead=feed.ahead, policy=feed.policy
        )

    async def _save(self, name: str, change: Callable[[Feed], Feed | None]) -> None:
        def write(db: Transaction) -> None:
            others = {each: feed for each, feed in db.run.feeds.items() if each != name}
            feed = change(db.run.feeds.get(name, Feed()))
            if feed != db.run.feeds.get(name):
                db.announce(feeds=others | {name: feed} if feed else others)
            for entry in db.execute("SELECT log, number FROM passed_over WHERE feed = ?", (name,)).fetchall():
                if not feed or feed.has_seen(*entry):
                    db.execute("DELETE FROM passed_over WHERE feed = ? AND log = ? AND number = ?", (name, *entry))

        await self._tables.write(write)
        self._links.changes.announce()
        await self._links.ask_those_up(self._links.follow, self._links.all)

    def _logs(self, policy: str) -> dict[str, Log]:
        """The one that is being written is there even before its first entry."""
        return {log_of(policy, self._tables.log): Log()} | self._tables.run.logs_of(policy)

    def _completed(self, feed: Feed) -> Feed:
        """In a log that a position doesn't name, it stands before the oldest entry."""
        return replace(
            feed, position={name: log.pruned for name, log in self._logs(feed.policy).items()} | feed.position
        )

    def _text_of(self, feed: Feed) -> str:
        parts = [f"{log}-{number}" for log, number in sorted(self._completed(feed).position.items())]
        return ".".join(parts + [f"{log}_{number}" for log, number in sorted(feed.beyond)])

    def _read_position(self, name: str, text: str) -> Feed:
        parts = [_PART.fullmatch(part) for part in text.split(".")]
        if not all(parts):
            raise InvalidRequest(f"{text[:80]!r} isn't a position. Use one that a take gave, unchanged.")
        position = {part[1]: int(part[3]) for part in parts if part and part[2] == "-"}
        beyond = frozenset((part[1], int(part[3])) for part in parts if part and part[2] == "_")
        policy = self._feed(name).policy
        logs, newest = self._logs(policy), log_of(policy, self._tables.log)
        if position.keys().isdisjoint(logs):
            raise InvalidRequest(
                "The position is from another store or policy. Leave it out to start from the committed one."
            )
        if any(log == newest and number > logs[log].last for log, number in [*position.items(), *beyond]):
            raise InvalidRequest(
                "The position lies beyond the end of this store's log, so it is from another copy of the store, "
                "or the store has lost its newest commits."
            )
        # A position has seen nothing of the logs that were begun after it.
        return Feed(dict.fromkeys(logs, 0) | position, beyond=beyond, policy=policy)

    def _require_unpruned(self, name: str, feed: Feed) -> None:
        if any(feed.position.get(each, log.pruned) < log.pruned for each, log in self._tables.run.logs.items()):
            raise PositionPruned(
                "Groups that follow the position have been pruned. To go on with those that are left, "
                f"DELETE /feeds/{name}, and take without a position."
            )
