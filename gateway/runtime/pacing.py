"""Keeps a burst of turns from holding the event loop, which runs all that is ready before it looks at anything new."""

import asyncio
import time

_SLICE_SECONDS = 0.008


class Pacer:
    def __init__(self) -> None:
        self._queue = asyncio.Lock()
        self._slice_began: float | None = None

    async def make_way(self) -> None:
        """Returns at once, unless others have passed in this round of the loop and it has run long."""
        async with self._queue:
            if self._slice_began is None:
                self._slice_began = time.monotonic()
                asyncio.get_running_loop().call_soon(self._end_slice)
            elif time.monotonic() - self._slice_began > _SLICE_SECONDS:
                await asyncio.sleep(0)

    def _end_slice(self) -> None:
        self._slice_began = None
