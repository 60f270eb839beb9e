"""Lets a session's request in unless that session has too many in flight, or a hold has used up the connections."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from gateway import limits
from gateway.errors import Overloaded, SessionBusy
from gateway.server.budget import BodyBudget, Claim, Share
from recorder.requests import Wait

_FEW_REQUESTS = 4


@dataclass(slots=True)
class _InFlight:
    """A session's requests, from their first byte to the last of their replies."""

    places: int = 0
    bodies: Share = field(default_factory=Share)


class Admission:
    """Counts the requests in flight. Each session has limits of its own, so that no agent can crowd the others out."""

    def __init__(self, budget: BodyBudget) -> None:
        self.running = 0
        self._budget = budget
        self._by_session: dict[str, _InFlight] = {}

    @contextmanager
    def place(self, session_id: str, head_bytes: int, waits: list[Wait], is_held: bool) -> Iterator[Claim]:
        """Hold a place for one request of a session, and give the claim in which its body is to be counted.

        A request with a large head takes the places of several, since its connection keeps the head to the end.
        """
        own = self._by_session.get(session_id) or _InFlight()
        if own.places >= _FEW_REQUESTS and own.places >= self._most_for_a_session():
            raise SessionBusy(f"This session has too many requests in flight ({own.places}). Wait for some to end.")
        if is_held and self.running >= limits.most_connections() - limits.CONTROL_CONNECTIONS:
            raise Overloaded("The gateway is holding as many requests as its limit on open files allows (ulimit -Hn).")
        places = 1 + head_bytes // limits.LARGE_HEAD_BYTES
        self._by_session[session_id] = own
        self.running += 1
        own.places += places
        try:
            with self._budget.claim(own.bodies, waits) as claim:
                yield claim
        finally:
            self.running -= 1
            own.places -= places
            if not own.places:
                del self._by_session[session_id]

    def _most_for_a_session(self) -> int:
        """A session may have a third as many connections as are still free, so even many floods leave some free."""
        free = limits.most_connections() - self.running
        return min(limits.SESSION_REQUESTS, free // 3)
