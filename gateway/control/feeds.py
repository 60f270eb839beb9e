"""Feeds: the log's groups handed to a trainer in order, its committed position, and back-pressure on its producers."""

import asyncio
import contextlib
import re
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

import msgspec
from msgspec.structs import replace

from gateway.control import groups
from gateway.control.calls import FeedSettings, FeedState, NewGroup, Take, Taken, TakenGroup, TakenMember
from gateway.control.groups import Declaration
from gateway.control.policy import PolicyControl
from gateway.control.sessions import Sessions
from gateway.control.tables import Tables, Transaction
from gateway.errors import InvalidRequest, PositionPruned
from gateway.runtime.metrics import FeedMetrics
from recorder.errors import StoreError
from recorder.groups import Exclusion, GroupRules, advantages, group_exclusion, lacks_spread, own_exclusion
from recorder.run import Feed, Position, RunState
from recorder.session import VersionRange
from recorder.terms import GroupState, Split

HasLeft = Callable[[], Awaitable[bool]]
"""Tells whether the caller has hung up."""

_PART = re.compile(r"([0-9a-f]{12})-([0-9]{1,18})")
_ENTRIES_AT_ONCE = 64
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
    position: Position
    groups: list[TakenGroup] = field(default_factory=list)
    skipped: dict[int, Exclusion] = field(default_factory=dict)
    """By each entry's place."""


class Feeds:
    """Every feed of a run."""

    def __init__(self, tables: Tables, policy: PolicyControl, sessions: Sessions) -> None:
        self.is_stopping = False
        self.metrics = FeedMetrics(lambda: {name: tables.run.backlog(feed) for name, feed in tables.run.feeds.items()})
        self._tables = tables
        self._policy = policy
        self._links = policy.links
        self._sessions = sessions
        self._entrances: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._unfilled_takes: Counter[str] = Counter()
        self._skips_counted_through: dict[str, int] = {}

    def stop(self) -> None:
        """End every wait, since the gateway is stopping. The callers ask again."""
        self.is_stopping = True
        self._links.changes.announce()

    async def take(self, name: str, asked: Take, has_left: HasLeft) -> Taken:
        """Give the next groups, or as many as there are when the wait is over. It moves no position."""
        deadline = time.monotonic() + asked.wait
        await self._links.catch_up_with_all()
        start = self._feed(name).position if asked.after is None else self._read_position(asked.after)
        if name not in self._tables.run.feeds:  # From here on a prune spares what the feed hasn't committed.
            with contextlib.suppress(StoreError):  # A take works on a full disk.
                await self._save(name, lambda feed: feed)
        scan = None
        has_waited = False
        with contextlib.ExitStack() as lifted:
            while True:
                change = self._links.changes.next()
                scan = await self._scan_on(scan, name, start, asked)
                if len(scan.groups) == asked.count or not await self._may_wait(deadline, has_left):
                    break
                if not has_waited:
                    has_waited = True
                    lifted.enter_context(self._lifting_limit(name))
                await _wait_for(change, deadline)
        await self._note_skips(name, scan.skipped, frees_room=not asked.wait)
        return Taken(groups=scan.groups, skipped=Counter(scan.skipped.values()), position=self._text_of(scan.position))

    async def commit(self, name: str, text: str) -> FeedState:
        """Move a feed to a position, which may be an earlier one."""
        await self._links.catch_up_with_all()
        position = self._read_position(text)
        self._require_unpruned(name, position)
        await self._save(name, lambda feed: replace(feed, position=position))
        return self._state(name)

    async def configure(self, name: str, settings: FeedSettings) -> FeedState:
        """Make a feed known, so that a prune spares its backlog, and set its limit if one is given."""
        await self._save(name, lambda feed: replace(feed, **settings.model_dump(exclude_unset=True)))
        return await self.state(name)

    async def delete(self, name: str) -> FeedState:
        """Forget a feed's position and limit."""
        await self._save(name, lambda _: None)
        self._skips_counted_through.pop(name, None)
        return await self.state(name)

    async def state(self, name: str) -> FeedState:
        """Where a feed stands. One that isn't known stands before the oldest group."""
        await self._links.catch_up_with_all()
        return self._state(name)

    async def begin_group(self, new: NewGroup, owner: str | None, has_left: HasLeft) -> bool:
        """Declare a group once its feed has room for it. Returns False if there was none in time.

        The producers of one feed are let in one at a time, in the order of their arrival.
        """
        deadline = time.monotonic() + new.wait
        async with contextlib.AsyncExitStack() as stack:
            if new.feed and new.split is Split.TRAIN and not self._tables.read(groups.NEWEST_NAMED, new.name):
                entrance = self._entrances.setdefault(new.feed, asyncio.Lock())
                try:
                    await asyncio.wait_for(entrance.acquire(), max(1.0, new.wait))
                except TimeoutError:
                    return False
                stack.callback(entrance.release)
                if not await self._wait_for_room(new.feed, deadline, has_left) or await has_left():
                    return False
            await self._sessions.declare(Declaration(new.name, new.size, new.split, new.idle_timeout, owner))
        return True

    # Takes

    async def _scan_on(self, scan: _Scan | None, name: str, start: Position, asked: Take) -> _Scan:
        """Read on in the log. A take that waits begins again when the version changes."""
        rules = await self._rules(asked)
        rollbacks = len(self._policy.saved.rollbacks)
        if not scan or (scan.rules, scan.rollbacks) != (rules, rollbacks):
            scan = _Scan(rules, rollbacks, dict(start))
        self._require_unpruned(name, scan.position)
        for place, log, number, group in self._entries_after(dict(scan.position)):
            found = self._offer(group, rules, asked.needs_spread) if len(scan.groups) < asked.count else None
            if found is None:
                break
            if isinstance(found, TakenGroup):
                scan.groups.append(found)
            else:
                scan.skipped[place] = found
            scan.position[log] = number
            if place % _ENTRIES_AT_ONCE == 0:
                await asyncio.sleep(0)
        has_no_lag = not scan.groups and Exclusion.UNKNOWN_VERSION in scan.skipped.values()
        if has_no_lag and await self._policy.current_version() is None:
            raise InvalidRequest(_NO_INTEGER_VERSION.format("the groups that are being sampled have none"))
        return scan

    async def _rules(self, asked: Take) -> GroupRules:
        if asked.max_lag is None:
            return GroupRules()
        current = asked.current_version if asked.current_version is not None else await self._policy.current_version()
        if current is None:
            raise InvalidRequest(_NO_INTEGER_VERSION.format("neither the policy nor current_version has one"))
        return GroupRules(versions=VersionRange(current - asked.max_lag, current))

    def _entries_after(self, position: Position) -> Iterator[tuple[int, str, int, int | None]]:
        seen = self._completed(position)
        first = "SELECT place FROM entries WHERE log = ? AND number > ? ORDER BY number LIMIT 1"
        places = [row["place"] for log, number in seen.items() for row in self._tables.read(first, log, number)]
        query = (
            f'SELECT place, log, number, "group" FROM entries WHERE place >= ? ORDER BY place LIMIT {_ENTRIES_AT_ONCE}'
        )
        place = min(places, default=None)
        while place is not None and (rows := self._tables.read(query, place)):
            yield from (tuple(row) for row in rows if row["number"] > seen.get(row["log"], 0))
            place = rows[-1]["place"] + 1

    def _offer(self, group: int | None, rules: GroupRules, needs_spread: bool) -> TakenGroup | Exclusion | None:
        """A logged group, or the reason to skip it. None if it has to wait for a worker on another machine."""
        rows = self._tables.read(groups.MEMBERS, group)
        links = [self._links.of_shard(row["shard"]) for row in rows]
        if not (rows and all(links)):
            return Exclusion.INCOMPLETE
        members = [
            replace(groups.record_in(row["record"]), rolled_back=row["rolled_back"], group_state=GroupState.FILLING)
            for row in rows
        ]
        members.sort(key=lambda member: member.created_at)
        rewards = {member.id: member.reward or 0.0 for member in members if not own_exclusion(member)}
        if exclusion := group_exclusion(members, rules):
            return Exclusion.INCOMPLETE if exclusion is Exclusion.HELD_BACK else exclusion
        if not rewards:
            return Exclusion.ABORTED
        if needs_spread and lacks_spread(rewards.values()):
            return Exclusion.NO_SPREAD
        if not all(link and (link.is_up or link.path) for link in links):
            return None
        counting = [
            TakenMember(session_id=session_id, reward=reward, advantage=advantage)
            for (session_id, reward), advantage in zip(rewards.items(), advantages([*rewards.values()]), strict=True)
        ]
        aborted = [member.id for member in members if member.id not in rewards and not member.retried]
        return TakenGroup(name=members[0].group or "", members=counting, aborted=aborted)

    async def _note_skips(self, name: str, skipped: dict[int, Exclusion], frees_room: bool) -> None:
        """An entry counts once, however many takes skip it. A trainer that only polls would deadlock on those."""
        counted_through = self._skips_counted_through.get(name, 0)
        for place, exclusion in skipped.items():
            if place > counted_through:
                self.metrics.skipped_groups.labels(name, exclusion).inc()
        self._skips_counted_through[name] = max([counted_through, *skipped])

        def pass_over(db: Transaction) -> None:
            for place in skipped:
                db.execute("INSERT OR IGNORE INTO passed_over VALUES (?, ?)", (name, place))

        if skipped and frees_room and self._feed(name).ahead:
            with contextlib.suppress(StoreError):  # On a full disk no group could begin anyway.
                await self._tables.write(pass_over)
            self._links.changes.announce()

    # Back-pressure

    async def _wait_for_room(self, name: str, deadline: float, has_left: HasLeft) -> bool:
        while True:
            change = self._links.changes.next()
            ahead = self._feed(name).ahead
            if (
                ahead is None
                or name in self._unfilled_takes
                or self._state(name).begun - self._passed_over(name) < ahead
            ):
                return True
            if not await self._may_wait(deadline, has_left):
                return False
            await _wait_for(change, deadline)

    def _passed_over(self, name: str) -> int:
        seen = self._completed(self._feed(name).position)
        rows = self._tables.read("SELECT log, number FROM passed_over JOIN entries USING (place) WHERE feed = ?", name)
        return sum(number > seen[log] for log, number in rows)

    @contextlib.contextmanager
    def _lifting_limit(self, name: str) -> Iterator[None]:
        """Groups that a take skips stay uncommitted, so without this both sides would wait for each other."""
        self._unfilled_takes[name] += 1
        self._links.changes.announce()
        try:
            yield
        finally:
            self._unfilled_takes -= Counter([name])

    async def _may_wait(self, deadline: float, has_left: HasLeft) -> bool:
        return time.monotonic() < deadline and not self.is_stopping and not await has_left()

    # Positions

    def _feed(self, name: str) -> Feed:
        return self._tables.run.feeds.get(name, Feed())

    def _state(self, name: str) -> FeedState:
        """Both counts are read at one moment, since a group leaves the one as it enters the other."""
        feed = self._feed(name)
        query = "SELECT state, (SELECT count(*) FROM groups WHERE is_awaited AND split = 'train') FROM run"
        ((state, to_come),) = self._tables.read(query)
        backlog = msgspec.json.decode(state, type=RunState).backlog(feed)
        position = self._text_of(feed.position)
        return FeedState(name=name, position=position, backlog=backlog, begun=backlog + to_come, ahead=feed.ahead)

    async def _save(self, name: str, change: Callable[[Feed], Feed | None]) -> None:
        def write(db: Transaction) -> None:
            others = {each: feed for each, feed in db.run.feeds.items() if each != name}
            feed = change(db.run.feeds.get(name, Feed()))
            if feed != db.run.feeds.get(name):
                db.announce(feeds=others | {name: feed} if feed else others)
            passed = "SELECT place, log, number FROM passed_over LEFT JOIN entries USING (place) WHERE feed = ?"
            for place, log, number in db.execute(passed, (name,)).fetchall():
                if not (feed and log) or number <= feed.position.get(log, 0):
                    db.execute("DELETE FROM passed_over WHERE feed = ? AND place = ?", (name, place))

        await self._tables.write(write)
        self._links.changes.announce()
        await self._links.ask_those_up(self._links.follow, self._links.all)

    def _completed(self, position: Position) -> Position:
        """In a log that a position doesn't name, it stands before the oldest entry."""
        return {name: log.pruned for name, log in self._tables.run.logs.items()} | position

    def _text_of(self, position: Position) -> str:
        return ".".join(f"{log}-{number}" for log, number in sorted(self._completed(position).items()))

    def _read_position(self, text: str) -> Position:
        parts = [_PART.fullmatch(part) for part in text.split(".")]
        if not all(parts):
            raise InvalidRequest(f"{text[:80]!r} isn't a position. Use one that a take gave, unchanged.")
        position = {part[1]: int(part[2]) for part in parts if part}
        logs = self._tables.run.logs
        if position.keys().isdisjoint(logs):
            raise InvalidRequest("The position is from another store. Leave it out to start from the committed one.")
        if position.get(self._tables.log, 0) > logs[self._tables.log].last:
            raise InvalidRequest(
                "The position lies beyond the end of this store's log, so it is from another copy of the store, "
                "or the store has lost its newest commits."
            )
        return {self._tables.log: 0} | position  # One that is older than this log has seen nothing of it.

    def _require_unpruned(self, name: str, position: Position) -> None:
        if any(position.get(each, log.pruned) < log.pruned for each, log in self._tables.run.logs.items()):
            raise PositionPruned(
                "Groups that follow the position have been pruned. To go on with those that are left, "
                f"DELETE /feeds/{name}, and take without a position."
            )


async def _wait_for(change: asyncio.Event, deadline: float) -> None:
    """A caller that has left, or an engine's new version, sets no event. So this waits for a second at most."""
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(change.wait(), min(deadline - time.monotonic(), _LONGEST_WAIT_SECONDS))
