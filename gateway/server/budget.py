"""The memory that requests share for their bodies.

A body is counted as it arrives, so one that stalls holds only what it has sent. It is given more only if all the rest
of it would fit too. So some body can always be read to its end, and waiting bodies never deadlock.

| A request is counted | In its session's share | In the shared budget |
|---|---|---|
| While its body arrives | What has arrived | The same, unless the body is tiny |
| During its turn | What is kept of it | Only what no prompt could account for |
"""

import asyncio
import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from gateway import limits
from recorder.requests import Cause, Wait, waiting


@dataclass(slots=True)
class Share:
    """The bytes that one session's requests hold: in all, and of those, in the shared budget."""

    held: int = 0
    shared: int = 0

    def add(self, held: int, shared: int) -> None:
        """Count so many more bytes, or fewer where a number is negative."""
        self.held += held
        self.shared += shared


class BodyBudget:
    """The bytes that all requests hold, and the queue of those that wait for more.

    If the `largest_body` is above the usual limit, a session's share and the whole budget grow with it.
    """

    def __init__(self, largest_body: int = limits.BODY_BYTES) -> None:
        self.largest_body = largest_body
        more = max(0, largest_body - limits.BODY_BYTES)
        self.session_limit = limits.SESSION_BODIES_BYTES + more
        self.limit = limits.BODIES_BYTES + 2 * more
        self.held = 0
        self._waiting: dict[Claim, asyncio.Event] = {}

    @contextlib.contextmanager
    def claim(self, share: Share, waits: list[Wait]) -> Iterator["Claim"]:
        """An empty claim for the request with these `waits`. What it comes to hold is given back after the block."""
        claim = Claim(self, share, waits)
        try:
            yield claim
        finally:
            claim.keep(0, 0)

    async def wait_until_it_fits(self, claim: "Claim") -> None:
        """Queue a claim. Each one that is woken wakes the next, so that one release doesn't wake thousands."""
        woken = asyncio.Event()
        self._waiting[claim] = woken
        try:
            while not claim.fits():
                woken.clear()
                self.wake_next()
                await woken.wait()
        finally:
            del self._waiting[claim]
            self.wake_next()

    def wake_next(self) -> None:
        """Wake the claim that has waited longest, of those that fit now."""
        for claim, woken in self._waiting.items():
            if claim.fits():
                woken.set()
                return


class Claim:
    """One request's part of its session's share, and of the shared budget."""

    def __init__(self, budget: BodyBudget, share: Share, waits: list[Wait]) -> None:
        self._waits = waits
        self._budget = budget
        self._share = share
        self._size = 0
        self._held = 0
        self._shared = 0
        self.is_oversized = False
        """Whether more is kept of its body than a prompt could account for."""

    @property
    def session_bytes(self) -> int:
        """All that the requests of its session hold."""
        return self._share.held

    def fits(self) -> bool:
        """Whether there is room for all of the body that is still to come."""
        rest = self._size - self._held
        if self._share.held + rest > self._budget.session_limit:
            return False
        return self._fits_beside(self._budget.held)

    async def grow(self, held: int, size: int) -> None:
        """Wait for room, and then hold `held` bytes of a body that will come to `size` at most."""
        self._size = size
        await self.wait_for_room()
        self._hold(held, shared=held if size > limits.TINY_BODY_BYTES else 0)

    async def wait_for_room(self) -> None:
        """Wait until the rest of the body fits. If it has all arrived, that is until nothing is overdrawn."""
        if not self.fits():
            with waiting(self._waits, Cause.QUEUE if self._is_crowded_out() else Cause.OWN_QUEUE):
                await self._budget.wait_until_it_fits(self)

    def keep(self, held: int, shared: int) -> None:
        """Hold what is kept of a decoded body, of which `shared` bytes count in the shared budget too.

        That may be more than arrived. The session's later bodies then wait for it, but other sessions' don't.
        """
        self.is_oversized = shared > 0
        room_in_share = self._budget.session_limit - self._share.shared + self._shared
        self._hold(held, max(0, min(shared, room_in_share)))
        self._budget.wake_next()

    def _is_crowded_out(self) -> bool:
        """Whether it wouldn't fit even if it were its session's only request."""
        own_others = self._share.shared - self._shared
        return not self._fits_beside(self._budget.held - own_others)

    def _fits_beside(self, held: int) -> bool:
        return self._size <= limits.TINY_BODY_BYTES or held + self._size - self._shared <= self._budget.limit

    def _hold(self, held: int, shared: int) -> None:
        self._budget.held += shared - self._shared
        self._share.add(held - self._held, shared - self._shared)
        self._held = held
        self._shared = shared
