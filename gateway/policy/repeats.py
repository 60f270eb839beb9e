"""Sends failed calls through a router again one at a time, so that they don't open its circuit breaker.

A router tries a failing call five times, and shuts an engine out for a minute after ten failures with no success
between them. Two calls that can only fail, repeated side by side, would so keep everyone else from being served. In
single file, each failure is followed by the gateway's own probe, whose success starts the router's count afresh.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from recorder.requests import Cause, Wait, waiting

LONGEST_TURN_SECONDS = 3.0
"""A call that hasn't failed by then is being sampled, and the next needn't wait for its end."""
LONGEST_ROUND_SECONDS = 20.0
"""However many calls an outage has failed, all of them are under way again in about this time."""


class SingleFile:
    """The line in which the repeated calls to one router wait."""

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
