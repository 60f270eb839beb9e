"""Lets a request in, as far as the limits on its session and on the memory that all bodies share allow.

A body is counted as it arrives, so one that stalls holds only what it has sent. It is given more only if all the rest
of it would fit too. So some body can always be read to its end, and waiting bodies never deadlock.

| A request is counted | In its session's share | In the shared budget |
|---|---|---|
| While its body arrives | What has arrived | The same, unless the body is tiny |
| During its turn | What is kept of it | Only what no prompt could account for |
"""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from gateway import limits
from gateway.errors import Overloaded, SessionBusy
from recorder.requests import Cause, Wait, waiting

_FEW_REQUESTS = 4


@dataclass(slots=True)
class Share:
    """What one session's requests hold: their places, their bytes, and of those the ones in the shared budget."""

    places: int = 0
    held: int = 0
    shared: int = 0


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
    """The part of its session's share, and of the shared budget, that the request with these `waits` holds."""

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

    def close(self) -> None:
        """Give back all that it holds."""
        self.keep(0, 0)

    def _is_crowded_out(self) -> bool:
        """Whether it wouldn't fit even if it were its session's only request."""
        own_others = self._share.shared - self._shared
        return not self._fits_beside(self._budget.held - own_others)

    def _fits_beside(self, held: int) -> bool:
        return self._size <= limits.TINY_BODY_BYTES or held + self._size - self._shared <= self._budget.limit

    def _hold(self, held: int, shared: int) -> None:
        self._budget.held += shared - self._shared
        self._share.shared += shared - self._shared
        self._share.held += held - self._held
        self._held = held
        self._shared = shared


class Admission:
    """Counts the requests in flight. Each session has limits of its own, so that no agent can crowd the others out."""

    def __init__(self, budget: BodyBudget) -> None:
        self.running = 0
        self._budget = budget
        self._by_session: dict[str, Share] = {}

    @contextmanager
    def place(self, session_id: str, head_bytes: int, waits: list[Wait], is_held: bool) -> Iterator[Claim]:
        """Hold a place for one request of a session, and give the claim in which its body is to be counted.

        A request with a large head takes the places of several, since its connection keeps the head to the end.
        """
        own = self._by_session.get(session_id) or Share()
        if own.places >= _FEW_REQUESTS and own.places >= self._most_for_a_session():
            raise SessionBusy(f"This session has too many requests in flight ({own.places}). Wait for some to end.")
        if is_held and self.running >= limits.most_connections() - limits.CONTROL_CONNECTIONS:
            raise Overloaded("The gateway is holding as many requests as its limit on open files allows (ulimit -Hn).")
        places = 1 + head_bytes // limits.LARGE_HEAD_BYTES
        self._by_session[session_id] = own
        self.running += 1
        own.places += places
        claim = Claim(self._budget, own, waits)
        try:
            yield claim
        finally:
            claim.close()
            self.running -= 1
            own.places -= places
            if not own.places:
                del self._by_session[session_id]

    def _most_for_a_session(self) -> int:
        """A session may have a third as many connections as are still free, so even many floods leave some free."""
        free = limits.most_connections() - self.running
        return min(limits.SESSION_REQUESTS, free // 3)
