"""How many engine calls go at once: a number of slots for all, and one at a time for those that are repeated."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext
from weakref import WeakValueDictionary

from recorder.requests import Cause, Wait, waiting

LONGEST_TURN_SECONDS = 3.0
"""A call that hasn't failed by then is being sampled, and the next needn't wait for its end."""
LONGEST_ROUND_SECONDS = 20.0
"""However many calls an outage has failed, all of them are under way again in about this time."""


class _Share:
    def __init__(self, most_calls: int) -> None:
        self.allowance = asyncio.Semaphore(most_calls)
        self.place_in_queue = asyncio.Lock()


class Slots:
    """Lets `size` calls run at once, and the rest wait. No call is refused.

    A session holds half of the slots at most, and has one place in the queue however many of its calls wait. So a
    flood delays mainly the session that sent it.
    """

    def __init__(self, size: int) -> None:
        self._free = asyncio.Semaphore(size)
        self._most_for_one = max(1, size // 2)
        self._shares: WeakValueDictionary[str, _Share] = WeakValueDictionary()

    @asynccontextmanager
    async def holding(self, session_id: str, waits: list[Wait]) -> AsyncIterator[None]:
        """Hold a slot during the block. A wait for it is added to `waits`."""
        share = self._shares.get(session_id)
        if share is None:
            share = _Share(self._most_for_one)
            self._shares[session_id] = share
        with waiting(waits, Cause.OWN_QUEUE) if share.allowance.locked() else nullcontext():
            await share.allowance.acquire()
        try:
            with waiting(waits, Cause.QUEUE) if self._free.locked() else nullcontext():
                async with share.place_in_queue:
                    await self._free.acquire()
            try:
                yield
            finally:
                self._free.release()
        finally:
            share.allowance.release()


class SingleFile:
    """The line in which calls wait that have failed behind a router, so that they don't open its circuit breaker.

    A router tries a failing call five times, and shuts an engine out for a minute after ten failures with no success
    between them. Two calls that can only fail, repeated side by side, would so keep everyone else from being served. In
    single file, each failure is followed by the gateway's own probe, whose success starts the router's count afresh.
    """

    def __init__(self) -> None:
        self._lock = asyncio.Lock()
        self._waiting = 0
        self._most_waiting = 0

    @asynccontextmanager
    async def turn(self, waits: list[Wait]) -> AsyncIterator[None]:
        """Wait behind the earlier calls. The next then waits until the block ends, or has had its share of time."""
        self._waiting += 1
        self._most_waiting = max(self._most_waiting, self._waiting)
        try:
            with waiting(waits, Cause.QUEUE):
                await self._lock.acquire()
        finally:
            self._waiting -= 1
        seconds = min(LONGEST_TURN_SECONDS, LONGEST_ROUND_SECONDS / self._most_waiting)
        if not self._waiting:
            self._most_waiting = 1
        share = asyncio.create_task(asyncio.sleep(seconds))
        share.add_done_callback(lambda _: self._lock.release())
        try:
            yield
        finally:
            share.cancel()
