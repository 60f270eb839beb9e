"""Keeps a burst of turns from holding up the event loop, and makes it cheaper.

In each round, the loop runs everything that is ready before it looks at its sockets again.
"""

import asyncio
import time

_SLICE_SECONDS = 0.008


async def let_others_catch_up() -> None:
    """Call this between two steps of a turn, so that the turns of one round take each step one after another.

    A whole turn's code and data don't fit in a core's cache, and those of one step do.
    """
    await asyncio.sleep(0)


class Pacer:
    """Spreads work that arrives together over several rounds of the event loop, in order of arrival."""

    def __init__(self) -> None:
        self._queue = asyncio.Lock()
        self._queued = 0
        self._slice_began: float | None = None

    async def make_way(self) -> None:
        """Call this before a stretch of CPU work. It waits for the next round if this one has already run long."""
        if not self._queued and self._has_time_left():
            return
        self._queued += 1
        try:
            async with self._queue:
                if not self._has_time_left():
                    await asyncio.sleep(0)
        finally:
            self._queued -= 1

    def _has_time_left(self) -> bool:
        """Whether this round's slice has time left. The first call in a round begins the slice."""
        if self._slice_began is None:
            self._slice_began = time.monotonic()
            asyncio.get_running_loop().call_soon(self._end_slice)
            return True
        return time.monotonic() - self._slice_began <= _SLICE_SECONDS

    def _end_slice(self) -> None:
        self._slice_began = None
