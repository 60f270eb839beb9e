"""Holds new engine calls while a trainer updates the weights."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator


class Gate:
    def __init__(self) -> None:
        self.version: str | None = None
        """The last one announced."""
        self.running = 0
        self.in_order = asyncio.Lock()
        """Pause, resume and finish each take this, which is first come, first served."""
        self._paused_at: float | None = None
        self._paused_before = 0.0
        self._weights_may_change = False
        self._changed = asyncio.Event()

    @property
    def paused(self) -> bool:
        return self._paused_at is not None

    @property
    def paused_seconds(self) -> float:
        """In all, since the start. Whoever keeps a time limit subtracts what this has grown by."""
        return self._paused_before + (0.0 if self._paused_at is None else time.monotonic() - self._paused_at)

    async def pause(self, drain_seconds: float | None) -> None:
        """Waits that long for running calls to end, or without limit for None. A resume ends the wait."""
        async with self.in_order:
            self._paused_at = began = self._paused_at or time.monotonic()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(drain_seconds):
                while self.running and self._paused_at == began:
                    await self._changed.wait()
        self._weights_may_change |= self._paused_at == began

    def open(self) -> None:
        self._paused_before, self._paused_at = self.paused_seconds, None
        self._weights_may_change = False
        self._wake()

    @contextlib.asynccontextmanager
    async def passage(self) -> AsyncIterator[None]:
        """Around each engine call."""
        while self.paused:
            await self._changed.wait()
        self.running += 1
        try:
            yield
        finally:
            self.running -= 1
            self._wake()

    async def settled_version(self) -> str | None:
        """Once a pause has been answered, the weights may be ahead of the announcement, so this waits for it."""
        while self._weights_may_change:
            await self._changed.wait()
        return self.version

    def _wake(self) -> None:
        self._changed.set()
        self._changed.clear()
