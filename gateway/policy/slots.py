"""Shares the engine calls that may be in flight out among the sessions."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext
from weakref import WeakValueDictionary

from recorder.requests import Cause, Wait, waiting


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
