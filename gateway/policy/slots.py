"""Shares the engine calls that may be in flight out among the sessions."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractContextManager, asynccontextmanager, nullcontext
from weakref import WeakValueDictionary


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

    def is_full_for(self, session_id: str) -> bool:
        """Whether a further call of this session's would have to wait for its own earlier ones."""
        share = self._shares.get(session_id)
        return share is not None and share.allowance.locked()

    @asynccontextmanager
    async def holding(self, session_id: str, excuse: Callable[[], AbstractContextManager[None]]) -> AsyncIterator[None]:
        """Hold a slot during the block. `excuse` is entered around a wait for slots that other sessions hold."""
        share = self._shares.get(session_id)
        if share is None:
            share = _Share(self._most_for_one)
            self._shares[session_id] = share
        async with share.allowance:
            with excuse() if self._free.locked() else nullcontext():
                async with share.place_in_queue:
                    await self._free.acquire()
            try:
                yield
            finally:
                self._free.release()
