"""A request for a turn whose body is still to be read, and what it means for the session if it ends there."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from starlette.requests import ClientDisconnect

from gateway.errors import SessionBusy, SessionFinished
from gateway.server.budget import Claim
from gateway.sessions.open_session import OpenSession
from recorder.terms import Purpose, Reason


@asynccontextmanager
async def pending_turn(session: OpenSession, purpose: Purpose | None, claim: Claim) -> AsyncIterator[None]:
    """Count a request as in flight while the block reads it. Finishing the session ends the block.

    A hang-up travels behind the data that was sent before it, so the finish may well be the first sign of one.
    """
    try:
        async with asyncio.timeout(None) as deadline:
            pending = _PendingTurn(session, purpose, claim, deadline)
            try:
                yield
            except ClientDisconnect:
                pending.give_up(fault=None)
                raise
            except asyncio.CancelledError:  # Unless a finish has just recorded it, the server is stopping.
                pending.give_up(Reason.GATEWAY_STOPPED)
                raise
            finally:
                session.requests.end(pending)
    except TimeoutError:
        raise SessionFinished(f"Session {session.id} was finished while this request was arriving.") from None


class _PendingTurn:
    def __init__(self, session: OpenSession, purpose: Purpose | None, claim: Claim, deadline: asyncio.Timeout) -> None:
        self._session = session
        self._claim = claim
        self._deadline = deadline
        self._arrival = session.requests.begin(self, purpose)

    def interrupt(self, fault: Reason | None) -> None:
        self.give_up(fault)
        self._deadline.reschedule(0)

    def give_up(self, fault: Reason | None) -> None:
        """Record whose doing it was that the request got no turn. Only the first call counts."""
        requests = self._session.requests
        if not requests.is_running(self):
            return
        requests.end(self)
        if fault:
            requests.ended(self._arrival, fault)
        elif self._claim.was_crowded_out:
            requests.broke_off(self._arrival, Reason.HANG_UP_WHILE_HELD)
        elif self._claim.has_waited_for_own_session:
            requests.failed(self._arrival, SessionBusy())
        self._session.save_soon()
