"""Holds new engine calls while a trainer updates the weights."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from gateway.scheduler.holds import Holds
from recorder.requests import Cause


class Gate:
    """The pause, the version that was last announced, and the engine calls that are running."""

    def __init__(self) -> None:
        self.version: str | None = None
        """The last one announced."""
        self.adapter: str | None = None
        """The LoRA adapter that was announced with it."""
        self.adapters: dict[str | None, str | None] = {}
        """The version of each adapter that has been announced."""
        self.salt = ""
        """What the cache's salt is made from."""
        self.running = 0
        self.holds = Holds()
        self._resumes = 0
        self._weights_may_change = False
        self._changed = asyncio.Event()

    @property
    def paused(self) -> bool:
        """Whether new engine calls are held."""
        return self.holds.cause is Cause.PAUSE

    @property
    def paused_seconds(self) -> float:
        """All the time spent paused since the start."""
        return self.holds.seconds(Cause.PAUSE)

    def close(self) -> None:
        """Hold new engine calls from now on."""
        self.holds.change(Cause.PAUSE)

    async def drain(self, seconds: float | None) -> None:
        """Wait for the running calls to end: that long, or without limit for None. A resume ends the wait.

        Once this returns, the trainer may change the weights.
        """
        resumes = self._resumes
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self.running and self.paused and self._resumes == resumes:
                    await self._changed.wait()
        if self.paused and self._resumes == resumes:
            self._weights_may_change = True

    def open(self) -> float:
        """Let the held calls go on. Gives the length of the pause that this ends, or 0 if there was none."""
        pause_seconds = 0.0
        if self.paused:
            pause_seconds = self.holds.change(None)
            self._resumes += 1
        self._weights_may_change = False
        self._wake()
        return pause_seconds

    async def wait_until_open(self) -> None:
        """Wait out a pause."""
        while self.paused:
            await self._changed.wait()

    @contextlib.asynccontextmanager
    async def passage(self) -> AsyncIterator[None]:
        """Wait out a pause, and then count the block as a running engine call."""
        await self.wait_until_open()
        self.running += 1
        try:
            yield
        finally:
            self.running -= 1
            self._wake()

    async def settled_version(self) -> str | None:
        """The announced version. During an update the weights may be ahead of it, so this waits for the resume."""
        while self._weights_may_change:
            await self._changed.wait()
        return self.version

    def _wake(self) -> None:
        self._changed.set()
        self._changed.clear()
