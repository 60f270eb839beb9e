"""Takes, commits and back-pressure, over the one log of a gateway or the many of a front.

Only this object writes a feed's rows, and it does so under one lock. Producers of one feed are let in one at a time,
in the order of their arrival.
"""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from weakref import WeakValueDictionary

from gateway.errors import InvalidRequest
from gateway.feeds.calls import FeedSettings, FeedState, GroupName, NewGroup, Take, Taken
from gateway.feeds.log import FeedName, FeedRow, GroupLog, LogState, OwnedGroup, Wanted
from gateway.feeds.positions import committed_position, position_text, read_position, require_unpruned
from gateway.feeds.scan import Scan
from gateway.runtime.changes import Changes
from recorder.terms import Split
from recorder.turn import version_number

HasLeft = Callable[[], Awaitable[bool]]
"""Tells whether the caller has hung up."""


class Feeds:
    """Every feed of a gateway.

    Args:
        logs: The log of each shard.
        log_of: Gives the log in which the group of some name lives.
        current_version: Gives the policy's version, or None if it has none that is an integer.
        is_stopping: Tells whether the gateway is stopping. That ends every wait, and the callers ask again.
    """

    def __init__(
        self,
        logs: Sequence[GroupLog],
        log_of: Callable[[str], GroupLog],
        current_version: Callable[[], Awaitable[int | None]],
        is_stopping: Callable[[], bool],
    ) -> None:
        self._logs = logs
        self._log_of = log_of
        self._current_version = current_version
        self._writing = asyncio.Lock()
        self._entrances: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._unfilled_takes: Counter[str] = Counter()
        self._changes = Changes()
        self._is_stopping = is_stopping

    async def take(self, feed: str, asked: Take, has_left: HasLeft) -> Taken:
        """Give the next groups, or as many as there are when the wait is over. It moves no position."""
        deadline = time.monotonic() + asked.wait
        states = await self._states(feed)
        start = committed_position(states) if asked.after is None else read_position(asked.after, states)
        scan = Scan(self._logs, states, start, asked.count, await self._wanted(asked))
        await scan.advance()
        if not asked.wait:  # A trainer that polls never lifts the limit, and would deadlock on what it skips.
            return await scan.conclude(frees_room=_ahead(states) is not None)
        if scan.is_filled:
            return await scan.conclude(frees_room=False)
        with self._lifting_limit(feed):
            while not scan.is_filled and await self._may_wait(deadline, has_left):
                await self._wait_for_change(scan.states, deadline)
                wanted = await self._wanted(asked)
                if wanted != scan.wanted:
                    scan = Scan(self._logs, states, start, asked.count, wanted)
                await scan.advance()
        return await scan.conclude(frees_room=False)

    async def commit(self, feed: str, text: str) -> FeedState:
        """Move a feed to a position, which may be an earlier one."""
        async with self._writing:
            states = await self._states(feed)
            position = read_position(text, states)
            for state in states:
                require_unpruned(position[state.log_id], state)
            await self._save(feed, [position[state.log_id] for state in states], _ahead(states))
        return await self.state(feed)

    async def configure(self, feed: str, settings: FeedSettings) -> FeedState:
        """Make a feed known, so that a prune spares its backlog, and set its limit if one is given."""
        async with self._writing:
            states = await self._states(feed)
            ahead = settings.ahead if "ahead" in settings.model_fields_set else _ahead(states)
            await self._save(feed, [state.committed for state in states], ahead)
        return await self.state(feed)

    async def delete(self, feed: str) -> FeedState:
        """Forget a feed's position and limit."""
        async with self._writing:
            await asyncio.gather(*(log.delete_feed(FeedName(feed=feed)) for log in self._logs))
        return await self.state(feed)

    async def state(self, feed: str) -> FeedState:
        """Where a feed stands. One that isn't known stands before the oldest group."""
        states = await self._states(feed)
        return FeedState(
            name=feed,
            position=position_text(committed_position(states)),
            backlog=sum(state.backlog for state in states),
            begun=_begun(states),
            ahead=_ahead(states),
        )

    async def begin_group(self, new: NewGroup, owner: str | None, has_left: HasLeft) -> bool:
        """Declare a group once its feed has room for it. Returns False if there was none in time."""
        log = self._log_of(new.name)
        owned = OwnedGroup(group=new, owner=owner)
        if new.feed is None or new.split is not Split.TRAIN or await log.has_group(GroupName(name=new.name)):
            await log.begin_group(owned)
            return True
        deadline = time.monotonic() + new.wait
        entrance = self._entrances.setdefault(new.feed, asyncio.Lock())
        if not await _acquire_by(entrance, deadline):
            return False
        try:
            has_room = await self._wait_for_room(new.feed, deadline, has_left)
            if not has_room or await has_left():
                return False
            await log.begin_group(owned)
            return True
        finally:
            entrance.release()

    async def close_group(self, asked: GroupName) -> None:
        """Take it that no more sessions will join a group."""
        await self._log_of(asked.name).close_group(asked)

    async def _wait_for_room(self, feed: str, deadline: float, has_left: HasLeft) -> bool:
        while True:
            lifting = self._changes.next()
            states = await self._states(feed)
            ahead = _ahead(states)
            passed_over = sum(state.passed_over for state in states)
            if ahead is None or _begun(states) - passed_over < ahead or feed in self._unfilled_takes:
                return True
            if not await self._may_wait(deadline, has_left):
                return False
            await self._wait_for_change(states, deadline, lifting)

    @contextlib.contextmanager
    def _lifting_limit(self, feed: str) -> Iterator[None]:
        """Groups that a take skips stay uncommitted, so without this both sides would wait for each other."""
        self._unfilled_takes[feed] += 1
        self._changes.announce()
        try:
            yield
        finally:
            self._unfilled_takes -= Counter([feed])

    async def _may_wait(self, deadline: float, has_left: HasLeft) -> bool:
        return time.monotonic() < deadline and not self._is_stopping() and not await has_left()

    async def _wait_for_change(self, known: Sequence[LogState], deadline: float, *events: asyncio.Event) -> None:
        """Wait until a log has changed or one of `events` is set, or for a second at most."""
        waits: list[Awaitable[object]] = [event.wait() for event in events]
        waits += [log.wait(state) for log, state in zip(self._logs, known, strict=True)]
        tasks = [asyncio.ensure_future(wait) for wait in waits]
        try:
            await asyncio.wait(tasks, timeout=deadline - time.monotonic(), return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)  # A log that failed will fail the next reading too.

    async def _wanted(self, asked: Take) -> Wanted:
        if asked.max_lag is None:
            return Wanted(versions=None, needs_spread=asked.needs_spread)
        current = asked.current_version
        if current is None:
            current = await self._current_version()
        if current is None:
            raise InvalidRequest(
                "max_lag needs a current version that is an integer, and the policy has none. "
                "Announce one with POST /policy/resume, or give current_version."
            )
        return Wanted(versions=(current - asked.max_lag, current), needs_spread=asked.needs_spread)

    async def _states(self, feed: str) -> list[LogState]:
        return await asyncio.gather(*(log.state(FeedName(feed=feed)) for log in self._logs))

    async def _save(self, feed: str, numbers: Sequence[int | None], ahead: int | None) -> None:
        for log, number in zip(self._logs, numbers, strict=True):
            await log.save_feed(FeedRow(feed=feed, committed=number, ahead=ahead))


def current_version(announced: str | None, of_engines: Iterable[str | None]) -> int | None:
    """The version that a lag is measured from: the announced one, or until there is one the newest of any engine."""
    if announced is not None:
        return version_number(announced)
    return max((number for number in map(version_number, of_engines) if number is not None), default=None)


def _begun(states: Sequence[LogState]) -> int:
    return sum(state.backlog + state.unlogged for state in states)


def _ahead(states: Sequence[LogState]) -> int | None:
    """A replica that is new since the limit was set doesn't have it yet."""
    return next((state.ahead for state in states if state.ahead), None)


async def _acquire_by(lock: asyncio.Lock, deadline: float) -> bool:
    """Wait for a lock until the deadline, but for a second at least, since its holder may not be waiting at all."""
    try:
        await asyncio.wait_for(lock.acquire(), max(1.0, deadline - time.monotonic()))
    except TimeoutError:
        return False
    return True
