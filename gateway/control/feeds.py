"""Feeds: the log's groups handed to a trainer in order, its committed position, and back-pressure on its producers."""

import asyncio
import contextlib
import heapq
import math
import re
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial
from weakref import WeakValueDictionary

import msgspec
from msgspec.structs import replace

from gateway.control import draws, groups
from gateway.control.calls import Begun, FeedSettings, FeedState, NewGroup, Survey, Surveyed, Take, Taken
from gateway.control.groups import Declaration
from gateway.control.links import HasLeft, Link
from gateway.control.policy import PolicyControl
from gateway.control.sessions import Sessions
from gateway.control.tables import Transaction, log_of
from gateway.control.takes import Asking, Candidate, Pace, Scan, logged_after, names_of
from gateway.errors import Conflict, InvalidRequest, PositionPruned
from gateway.metrics import FeedMetrics
from recorder.errors import StoreError
from recorder.groups import Exclusion, GroupRules
from recorder.run import Feed, Log, LogEntry, RunState
from recorder.session import VersionRange
from recorder.takes import TakeRecord
from recorder.terms import Split

_PART = re.compile(r"([0-9a-f]{12})([-_])([0-9]{1,18})")
"""In a position's text, `-` stands for all of a log up to a number, and `_` for that one entry."""
_STARVED_SECONDS = 60.0
"""How long a trainer waits for a partner's to make room, before they are taken to be one that takes unevenly."""
_NO_INTEGER_VERSION = (
    "max_lag needs versions that are integers, and {}. Announce each step's number with POST /policy/resume, "
    "or label the engine's weights with it."
)


class Feeds:
    """Every feed of a run.

    Attributes:
        deserted: The begun training groups that nobody seems to work on any more. No take waits for them.
    """

    def __init__(self, policy: PolicyControl, sessions: Sessions) -> None:
        self._policy = policy
        self._links = policy.links
        self._tables = tables = policy.links.tables
        self._sessions = sessions
        self.deserted: set[int] = set()
        self.metrics = FeedMetrics(lambda: {name: tables.run.backlog(feed) for name, feed in tables.run.feeds.items()})
        self._entrances: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._waiting_takes: set[str] = set()
        self._askings: dict[str, Asking] = {}
        self._counted_skips: defaultdict[str, set[LogEntry]] = defaultdict(set)
        self._unwritten: dict[tuple[str, float], TakeRecord] = {}
        """What no shard has taken yet, as on a full disk. It goes with the next take."""
        self._paces: defaultdict[str, Pace] = defaultdict(Pace)
        self._starving_since: dict[str, float] = {}
        """When each full feed began to starve a partner. A take's wait before that, or a restart, isn't its doing."""
        self._paces_file = tables.path.with_suffix(".pace")

    def restore_paces(self) -> None:
        """Pace the producers as before the restart. Without that file, the next take shows the pace anew."""
        with contextlib.suppress(OSError, ValueError):
            self._paces.update(msgspec.json.decode(self._paces_file.read_bytes(), type=dict[str, Pace]))

    def stop(self) -> None:
        """End every wait, since the gateway is stopping. The callers ask again."""
        self._links.is_stopping = True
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
        asking = self._asking(name, self._text_of(start), asked)
        scan = None
        try:
            async for _ in self._links.each_change(deadline, has_left):
                scan = await self._scan_on(scan, name, start, asked)
                self._favour(set(scan.kept_places) - asking.kept_places)
                asking.kept_places.update(scan.kept_places)
                if len(scan.chosen) == asked.count:
                    pace.is_short = False
                    break
                pace.is_short = True
                if time.monotonic() < deadline and (name not in self._waiting_takes or pace.dealt_with != scan.passed):
                    self._waiting_takes.add(name)
                    pace.dealt_with = scan.passed
                    self._links.changes.announce()
        finally:
            self._waiting_takes.discard(name)
        assert scan
        end = scan.passed.after(scan.chosen)
        pace.dealt_with = scan.passed if pace.is_short else end  # The caller may ask for the same groups again.
        pace.given[pace.start] = len(scan.chosen)
        self._keep_paces()
        self._links.changes.announce()
        await self._note_skips(scan)
        await self._record(asking, scan)
        return Taken(
            groups=[offer for entry in scan.chosen if (offer := scan.judged[entry].offer)],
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
            self._keep_paces()
        await self._save(name, lambda feed: replace(feed, **settings.model_dump(exclude_unset=True)))
        return await self.state(name)

    async def delete(self, name: str) -> FeedState:
        """Forget a feed's position and limit."""
        await self._save(name, lambda _: None)
        self._paces.pop(name, None)
        self._keep_paces()
        self._counted_skips.pop(name, None)
        return await self.state(name)

    async def state(self, name: str) -> FeedState:
        """Where a feed stands. One that isn't known stands before the oldest group."""
        await self._links.catch_up_with_all()
        return self._state(name)

    async def begin_group(self, new: NewGroup, owner: str | None, has_left: HasLeft) -> Begun:
        """Declare a group once its feed has room for it. Its producers are let in one at a time, as they arrived."""
        if not new.feed or new.split is not Split.TRAIN or self._tables.read(groups.NEWEST_NAMED, new.name):
            return await self._declare(new, owner)
        if (feed := self._tables.run.feeds.get(new.feed)) and feed.policy != new.policy:
            raise Conflict(
                f"The feed {new.feed} follows the policy {feed.policy}, and would never get a group of "
                f"{new.policy}. Give the producer and the feed the same policy."
            )
        together = {new.feed, *new.other_feeds}
        for name in together:
            self._paces[name].partners |= together - {name}
        deadline = time.monotonic() + new.wait
        entrance = self._entrances.setdefault(new.feed, asyncio.Lock())
        try:
            await asyncio.wait_for(entrance.acquire(), max(1.0, new.wait))
        except TimeoutError:
            return Begun(begun=False, had_room=False)
        try:
            async for _ in self._links.each_change(deadline, has_left):
                if await self._has_room(new.feed):
                    self._starving_since.pop(new.feed, None)
                elif not await self._starves_a_partner(new.feed, new.other_feeds):
                    continue
                if not await has_left():
                    return await self._declare(new, owner)
            return Begun(begun=False, had_room=False)
        finally:
            entrance.release()

    def survey(self, name: str, asked: Survey) -> Surveyed:
        """Tell a producer where it stands in its tasks."""
        return draws.survey(self._tables, name, asked)

    # Takes

    def _asking(self, name: str, position: str, asked: Take) -> Asking:
        """A call goes on with the last from its position, unless that gave all that was wanted."""
        last = self._askings.get(name)
        if not last or last.position != position:
            self._askings[name] = Asking(position)
        elif not (self._paces[name].is_short or asked.without_spread):
            self._askings[name] = Asking(position, last.fates)
        return self._askings[name]

    async def _scan_on(self, scan: Scan | None, name: str, start: Feed, asked: Take) -> Scan:
        """Read on in the log. A take that waits begins again when the version changes."""
        rules = await self._rules(start.policy, asked)
        rollbacks = len(self._policy.saved(start.policy).rollbacks)
        if not scan or (scan.rules, scan.rollbacks) != (rules, rollbacks):
            scan = Scan(name, asked, rules, rollbacks, start)
        self._require_unpruned(name, scan.passed)
        pace = self._paces[name]
        awaited = rules.versions if asked.on_stale == "wait" else None
        pace.note_take(self._text_of(start), asked.count, awaited)
        candidates = logged_after(self._tables, scan.passed, by_urgency=bool(awaited))
        if awaited:
            # These are read first, so that one which is logged just now is met twice, not never.
            running = self._running(start.policy, pace, pace.version)
            candidates = pace.in_turn(heapq.merge(candidates, running, key=lambda each: each[:2]))
        lost = await scan.choose(candidates, self._links)
        has_no_lag = not scan.chosen and any(each.cause is Exclusion.UNKNOWN_VERSION for each in scan.skipped.values())
        if has_no_lag and await self._policy.current_version(start.policy) is None:
            raise InvalidRequest(_NO_INTEGER_VERSION.format("the groups that are being sampled have none"))
        await self._free_draws(name, lost)
        return scan

    async def _free_draws(self, name: str, lost: dict[int, Exclusion]) -> None:
        """The tasks of the groups that a feed has skipped are to be played again."""

        def lose(db: Transaction) -> None:
            for group in holders:
                draws.lose(db, group, lost[group])

        if holders := [group for group in lost if self._tables.read(draws.OF_FEED, group, name)]:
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

    def _running(self, policy: str, pace: Pace, current: int | None, least_members: int = 0) -> list[Candidate]:
        """The begun groups that a feed can still give, by urgency."""
        oldest, newest = -math.inf, math.inf
        if pace.lag is not None and current is not None:
            oldest, newest = float(current - pace.lag), float(current)
            if self._policy.saved(policy).step is None:  # Engines show a new label only after groups began under it.
                oldest -= pace.stride
        query = """
            SELECT coalesce(version, ?1) AS began, number FROM groups WHERE is_awaited AND split = 'train'
            AND policy = ?3 AND began BETWEEN ?1 AND ?2 AND places >= ?4 ORDER BY began, +number
        """
        rows = self._tables.read(query, oldest, newest, policy, least_members)
        return [Candidate(version, group, None) for version, group in rows if group not in self.deserted]

    def _favour(self, awaited: set[int]) -> None:
        """Have the schedulers serve first the groups that a take is waiting for."""
        for link in self._links.serving if awaited else ():
            self._links.in_the_background(link.worker.favour(list(names_of(self._tables, awaited))))

    async def _note_skips(self, scan: Scan) -> None:
        """An entry counts once, however many takes skip it. A trainer that only polls would deadlock on those."""
        name = scan.feed
        for entry in scan.skipped.keys() - self._counted_skips[name]:
            self.metrics.skipped_groups.labels(name, scan.skipped[entry].cause).inc()
        self._counted_skips[name].update(scan.skipped)

        def pass_over(db: Transaction) -> None:
            for entry in scan.skipped:
                db.execute("INSERT OR IGNORE INTO passed_over VALUES (?, ?, ?)", name, *entry)

        if scan.skipped and not scan.asked.wait and self._feed(name).ahead:
            with contextlib.suppress(StoreError):  # On a full disk no group could begin anyway.
                await self._tables.write(pass_over)
            self._links.changes.announce()

    async def _record(self, asking: Asking, scan: Scan) -> None:
        """Write a take's record to the first shard that will have it, where readers and the archive find it."""
        version = scan.rules.versions.newest if scan.rules.versions else self._policy.saved(scan.passed.policy).step
        if record := asking.record(scan, version, self._tables):
            self._unwritten[record.feed, record.began_at] = record
        records = dict(self._unwritten)

        async def keep(link: Link) -> None:
            await link.worker.keep_takes(list(records.values()))

        for link in self._links.serving if records else ():
            if await self._links.ask_those_up(keep, [link]):
                self._unwritten = {key: each for key, each in self._unwritten.items() if each is not records.get(key)}
                return

    # Back-pressure

    async def _declare(self, new: NewGroup, owner: str | None) -> Begun:
        asked = Declaration(new.name, new.size, new.split, new.policy, new.idle_timeout, owner)
        if not (new.draws and new.feed and new.environment):
            await self._sessions.declare(asked)
            return Begun(begun=True)
        asked = await self._sessions.under_current_version(asked)
        offered = [draw for draw in new.draws if new.split is Split.TRAIN or draw[1] == asked.version]
        draw = await self._tables.write(
            partial(groups.declare_drawn, asked=asked, feed=new.feed, environment=new.environment, offered=offered)
        )
        return Begun(begun=bool(draw), draw=draw, version=asked.version)

    async def _has_room(self, name: str) -> bool:
        """A take that waits is never starved. What it has skipped stays uncommitted, and so doesn't count meanwhile."""
        feed, pace = self._feed(name), self._paces[name]
        is_waiting = name in self._waiting_takes
        if not is_waiting and pace.lag is None and feed.ahead is None:
            return True
        current = await self._version_to_pace_by(name)
        untaken = self._untaken(name, current)
        if is_waiting and untaken < pace.asked:
            return True
        if untaken >= pace.most_untaken(current):
            return False
        if feed.ahead is None or (is_waiting and untaken < feed.ahead):
            return True
        skipped = self._tables.read("SELECT log, number FROM passed_over WHERE feed = ?", name)
        begun = self._state(name).begun - sum(not feed.has_seen(*entry) for entry in skipped)
        awaited = "SELECT number FROM groups WHERE is_awaited AND policy = ?"
        if pace.is_short and self.deserted:
            begun -= sum(number in self.deserted for (number,) in self._tables.read(awaited, feed.policy))
        return begun < feed.ahead

    async def _starves_a_partner(self, name: str, later_feeds: list[str]) -> bool:
        """An episode needs room in each of its policies' feeds. One trainer that waits at one can't make it in another.

        An episode that is held here has begun its groups in all but the `later_feeds`, and those have no members yet.
        """
        pace = self._paces[name]
        for partner in list(pace.partners):
            theirs = self._paces[partner]
            if theirs.is_short:
                current = await self._version_to_pace_by(partner)
                if self._untaken(partner, current, least_members=0 if partner in later_feeds else 1) < theirs.asked:
                    now = time.monotonic()
                    pace.is_overrun |= now - self._starving_since.setdefault(name, now) > _STARVED_SECONDS
                    return pace.is_overrun
        return False

    async def _version_to_pace_by(self, name: str) -> int | None:
        policy, pace = self._feed(name).policy, self._paces[name]
        current = None if pace.lag is None else await self._policy.current_version(policy)
        if self._policy.saved(policy).step is None and current is not None and pace.version is not None:
            return max(current, pace.version)  # An idle engine's label may be an old one.
        return current

    def _untaken(self, name: str, current: int | None, least_members: int = 0) -> int:
        policy, pace = self._feed(name).policy, self._paces[name]
        running = self._running(policy, pace, current, least_members)
        return len(running) + self._tables.run.backlog(replace(pace.dealt_with, policy=policy))

    def _keep_paces(self) -> None:
        with contextlib.suppress(OSError):  # A take works on a full disk.
            self._paces_file.write_bytes(msgspec.json.encode(dict(self._paces)))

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
            for entry in db.execute("SELECT log, number FROM passed_over WHERE feed = ?", name):
                if not feed or feed.has_seen(*entry):
                    db.execute("DELETE FROM passed_over WHERE feed = ? AND log = ? AND number = ?", name, *entry)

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
