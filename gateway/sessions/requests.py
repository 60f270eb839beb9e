"""A session's requests: those in flight, and what the endings of the others say about the episode."""

import asyncio
import itertools
from collections.abc import Callable
from functools import partial
from typing import Protocol

from gateway.errors import GatewayError
from gateway.sessions.clock import SessionClock
from gateway.sessions.counters import Counters
from gateway.sessions.endings import FIRST_ARRIVAL, Arrival, Endings
from recorder.evidence import Evidence
from recorder.terms import BESIDE_THE_CONVERSATION, Event, Purpose, Reason

_MAIN_CONVERSATION = object()


class RunningRequest(Protocol):
    """A request that a session is serving."""

    def interrupt(self, fault: Reason | None) -> None:
        """End the request because its session is being finished, by the caller or for the gateway's `fault`."""


class Requests:
    """Follows one session's requests from arrival to ending.

    Args:
        stored: The evidence from before a restart.
        clock: The session's, which the main conversation's wait may stop.
        counters: The trajectory's, to which endings are added.
    """

    def __init__(self, stored: Evidence, clock: SessionClock, counters: Counters) -> None:
        self._endings = Endings(stored)
        self._clock = clock
        self._counters = counters
        self._numbers = itertools.count(FIRST_ARRIVAL)
        self._running: set[RunningRequest] = set()
        self._stops_the_clock: RunningRequest | None = None
        self._probes: set[asyncio.Task[bool]] = set()

    @property
    def evidence(self) -> Evidence:
        """How the latest requests ended."""
        return self._endings.evidence

    @property
    def are_idle(self) -> bool:
        """Whether none is in flight."""
        return not self._running

    def arrive(self, label: Purpose | None) -> Arrival:
        """Give a request its place in the order of arrival. `label` is the purpose that its headers state."""
        return Arrival(next(self._numbers), is_side_call=label in BESIDE_THE_CONVERSATION)

    def begin(self, request: RunningRequest, label: Purpose | None) -> Arrival:
        """Count a request as in flight."""
        self._running.add(request)
        return self.arrive(label)

    def is_running(self, request: RunningRequest) -> bool:
        """Whether the request has begun and not yet ended."""
        return request in self._running

    def stop_the_clock_for(self, request: RunningRequest) -> None:
        """Charge nothing while this request runs. An earlier one that was left running stops the clock no longer."""
        if request in self._running:
            self._stops_the_clock = request
            self._clock.stop(_MAIN_CONVERSATION)

    def end(self, request: RunningRequest) -> None:
        """Count a request as no longer in flight. One of the methods below then says how it ended."""
        self._running.discard(request)
        if request is self._stops_the_clock:
            self._stops_the_clock = None
            self._clock.restart(_MAIN_CONVERSATION)

    def ended(self, arrival: Arrival, ending: Reason | None) -> None:
        """Record that a request got its reply, whole for None, or ended on a fault."""
        if ending:
            self._counters.add(ending)
        self._endings.ended(arrival, ending)

    def failed(self, arrival: Arrival, error: GatewayError) -> None:
        """Record that a request was answered with an error. One without a reason leaves the last ending standing."""
        if error.reason:
            self.ended(arrival, error.reason)
        else:
            self._counters.add(Event.REQUEST_REFUSED)
        if error.refusal:
            self._endings.refused(arrival, error.refusal)

    def broke_off(self, arrival: Arrival, ending: Reason) -> None:
        """Record a hang-up, or a 500 from a healthy engine. A stray request's is passed over."""
        self._counters.add(ending)
        self._endings.broke_off(arrival, ending)

    def hung_up_behind_own_calls(self, arrival: Arrival) -> None:
        """Record that a request's wait was its own session's doing, which explains an agent that then fails."""
        self._endings.refused(arrival, Reason.SESSION_BUSY)

    def hung_up_in_silence(self, arrival: Arrival, is_frozen: asyncio.Task[bool], save: Callable[[], None]) -> None:
        """Record a hang-up on an engine that may be frozen. It is excused unless a probe shows it was sampling.

        `save` is called once the probe's answer is in the evidence.
        """
        self._endings.broke_off(arrival, Reason.HANG_UP_WHILE_HELD)
        self._probes.add(is_frozen)
        is_frozen.add_done_callback(partial(self._probe_ended, arrival, save))

    def gateway_stops(self) -> None:
        """Record that no further request can arrive, which the store would show only after the restart."""
        self._endings.gateway_stops()

    def interrupt(self, fault: Reason | None = None) -> None:
        """End the requests that are in flight, and record each as things stand now."""
        for request in list(self._running):
            request.interrupt(fault)

    def overlook_clean_stop(self) -> None:
        """Judge a session that will be scored later as `export --rewards` would, whatever has restarted since."""
        self._endings.overlook_clean_stop()

    async def settle(self) -> None:
        """Wait until every ending so far is recorded."""
        if self._probes:
            await asyncio.wait(self._probes)

    def _probe_ended(self, arrival: Arrival, save: Callable[[], None], is_frozen: asyncio.Task[bool]) -> None:
        self._probes.discard(is_frozen)
        was_frozen = is_frozen.cancelled() or is_frozen.exception() or is_frozen.result()
        self.broke_off(arrival, Reason.HANG_UP_WHILE_HELD if was_frozen else Reason.HANG_UP)
        save()
