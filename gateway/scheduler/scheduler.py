"""The one way to an engine. A reply waits here for room, and each of its calls for an engine that serves and a slot."""

import asyncio
import contextlib
import random
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass

from gateway.errors import OutOfPatience
from gateway.scheduler.admission import Admission, Seat, Ticket
from gateway.scheduler.holds import Gate, Slots
from gateway.settings import ENGINE_PATIENCE, LONGEST_HOLD, MAX_RUNNING_TURNS
from recorder.requests import Cause, Kind, RequestRecord, Wait, waiting
from recorder.turn import TokenIds

_SHARE_OF_A_TIMEOUT = 0.5
_RELEASE_SECONDS_A_CALL = 0.005
_LONGEST_RELEASE_SECONDS = 5.0
_SECONDS_A_TURN = 1.0
_SECONDS_A_TOKEN = 0.02


@dataclass(frozen=True, slots=True, kw_only=True)
class Scheduling:
    """The scheduler's part of the gateway's settings.

    Attributes:
        is_on: Whether sessions wait for room in a cache.
        kv_tokens: What to take for the size of each engine's cache.
        longest_hold: The most seconds that a request waits for room.
        patience: How many seconds a call is held while no engine can serve.
        most_calls: How many engine calls may be in flight.
    """

    is_on: bool = True
    kv_tokens: int | None = None
    longest_hold: float = LONGEST_HOLD
    patience: float = ENGINE_PATIENCE
    most_calls: int = MAX_RUNNING_TURNS


def expected_seconds(turns: float, sampled_tokens: float) -> float:
    """Roughly how long such an episode takes. Its recorded time won't do, since that depends on the load it met."""
    return _SECONDS_A_TURN * turns + _SECONDS_A_TOKEN * sampled_tokens


class Scheduler:
    """Holds one policy's calls.

    Args:
        settings: The gateway's.
        gate: The policy's pause.
        slots: The gateway's, which all policies share.
        admission: That of the engines which serve the policy.
        outage: Says why none of those can serve.
    """

    def __init__(
        self, settings: Scheduling, gate: Gate, slots: Slots, admission: Admission, outage: Callable[[], str | None]
    ) -> None:
        self.settings = settings
        self.gate = gate
        self.slots = slots
        self.admission = admission
        self.held_calls = 0
        """How many wait for the end of a pause or an outage."""
        self._outage = outage
        self._is_serving = asyncio.Event()

    @contextlib.asynccontextmanager
    async def room_for(
        self, seat: Seat, prompt: TokenIds, request: RequestRecord, waits: list[Wait], gives_up_after: float | None
    ) -> AsyncIterator[Ticket]:
        """Wait for room in a cache, and sample a reply in the block. A harness may state when it gives up."""
        seconds_left = request.started_at + self._longest_hold(seat, request.kind, gives_up_after) - time.time()
        admission = self.admission
        ticket = admission.ask_to_call(seat, prompt, request.kind is Kind.MAIN, seconds_left)
        try:
            if not ticket.granted.done():
                with waiting(waits, Cause.CACHE):
                    await ticket.granted
            yield ticket
        finally:
            if ticket.granted.cancelled():
                seat.gave_up_after = time.time() - request.started_at
            admission.leave(ticket)

    def _longest_hold(self, seat: Seat, kind: Kind, gives_up_after: float | None) -> float:
        """A stray may be the policy's or a new sub-agent's, so its wait could be neither given back nor charged."""
        if kind in (Kind.STRAY, Kind.CLAIMED):
            return 0
        timeout = gives_up_after if gives_up_after and gives_up_after > 0 else seat.gave_up_after
        return min(self.settings.longest_hold, _SHARE_OF_A_TIMEOUT * timeout)

    def engines_changed(self, outage_seconds: float | None) -> None:
        """Hold or release the calls, and the sessions' clocks with them. An outage has gone on for so many seconds."""
        if self.gate.paused:
            self._is_serving.clear()
        elif outage_seconds is None:
            self.gate.holds.change(None)
            self._is_serving.set()
        else:
            self.gate.holds.change(Cause.OUTAGE, outage_seconds)
            self._is_serving.clear()

    def unpaused_time(self) -> float:
        """The reading of a clock that stands still during pauses. Patience is measured on it."""
        return time.monotonic() - self.gate.paused_seconds

    async def wait_until_serving(self, deadline: float | None = None) -> None:
        """Wait out a pause, and an outage until the unpaused time `deadline`, or else for as long as patience lasts."""
        deadline = deadline or self.unpaused_time() + self.settings.patience
        met_an_outage = False
        self.held_calls += 1
        try:
            while not self._is_serving.is_set():
                await self.gate.wait_until_open()
                if outage := self._outage():
                    met_an_outage = True
                    await self._wait_for_an_engine(outage, deadline)
            if met_an_outage:  # An engine that has just come back isn't met by every held call at once.
                spread = min(self.held_calls * _RELEASE_SECONDS_A_CALL, _LONGEST_RELEASE_SECONDS)
                await asyncio.sleep(random.uniform(0, spread))
        finally:
            self.held_calls -= 1

    async def _wait_for_an_engine(self, outage: str, deadline: float) -> None:
        seconds_left = deadline - self.unpaused_time()
        if seconds_left <= 0:
            raise OutOfPatience.of(outage, self.settings.patience)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds_left):
                await self._is_serving.wait()
