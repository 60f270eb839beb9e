"""An open session's requests: those in flight, the records of those that still matter, and the clock that they stop."""

import asyncio
import math
import time
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple, Protocol

from gateway.options import SessionOptions
from gateway.scheduler.holds import Holds
from recorder.outcomes import latest
from recorder.requests import ClockMarks, Evidence, Kind, RequestRecord, seconds_of, uncharged_waits, within
from recorder.session import SessionRecord
from recorder.terms import Event, Reason

_GOING_ON = (Kind.MAIN, Kind.COMPACTION, Kind.SUBAGENT)
_INVALID = (Reason.INVALID_REQUEST, Reason.SESSION_LIMIT)


class RunningRequest(Protocol):
    """A request that a session is serving."""

    record: RequestRecord

    def interrupt(self, is_out_of_time: bool, fault: Reason | None = None) -> None:
        """End the request because its session is being finished, by the caller or for the gateway's `fault`."""


class ClockReading(NamedTuple):
    """The time since a session's creation that its time limit isn't charged for, and whether that is growing now."""

    uncharged_seconds: float
    is_stopped: bool


class Requests:
    """Keeps the records of one session's requests, in the order of their arrival.

    Args:
        stored: The session as it was created, or last written.
        options: Its options.
        holds: The gateway's pauses and outages.
        counters: The trajectory's, to which endings are added.
    """

    def __init__(self, stored: SessionRecord, options: SessionOptions, holds: Holds, counters: Counter[str]) -> None:
        self.running: set[RunningRequest] = set()
        self.interruption = stored.evidence.interruption
        """How the gateway went away, if it has and the session hasn't gone on since."""
        self._records = list(stored.evidence.requests)
        self._on_agents_clock = options.clock == "agent"
        self._holds = holds
        self._counters = counters
        self._probes: dict[asyncio.Task[bool], list[RequestRecord]] = {}
        self._settled_at = time.time()
        """Up to this moment the clock is a sum, and needs no records."""
        away_seconds = holds.seconds() - stored.clock.held_at_last_use
        if self._on_agents_clock and self.interruption is Reason.GATEWAY_CRASHED:  # A wait may have left no record.
            last_written_at = stored.expires_at - options.idle_timeout
            away_seconds = max(away_seconds, self._settled_at - last_written_at)
        self._settled_seconds = stored.clock.uncharged_seconds + max(0.0, away_seconds)

    @property
    def evidence(self) -> Evidence:
        """What the outcome rule is given."""
        ended = [record for record in self._records if record.ended_at < math.inf]
        return Evidence(tuple(latest(ended)), self.interruption)

    @property
    def is_going_on(self) -> bool:
        """Whether a request is running whose end will show that the session has got over an interruption."""
        return any(request.record.kind in _GOING_ON for request in self.running)

    def clock(self, until: float | None = None) -> ClockReading:
        """Read the session's clock, as of now or of a recent moment."""
        until = until or time.time()
        waits = uncharged_waits(self._records, self._on_agents_clock) + self._holds.since(self._settled_at)
        seconds = self._settled_seconds + seconds_of(within(waits, self._settled_at, until))
        return ClockReading(seconds, any(wait.end == math.inf for wait in waits))

    def marks(self) -> ClockMarks:
        """What the store has to keep of the clock."""
        return ClockMarks(self.clock().uncharged_seconds, self._holds.seconds())

    def begin(self, request: RunningRequest) -> None:
        """Count a request as in flight."""
        self.running.add(request)
        self._records.append(request.record)

    def end(self, request: RunningRequest, is_frozen: asyncio.Task[bool] | None, save: Callable[[], None]) -> None:
        """Take note of a request whose record is complete, and `save` the session.

        If the harness hung up on an engine that may be frozen, `is_frozen` finds out. Until then it is taken to be.
        """
        record = request.record
        self.running.remove(request)
        if record.kind in _GOING_ON or (record.kind is Kind.UNREAD and record.ending in _INVALID):
            self.interruption = None
        if is_frozen:
            record.ending = Reason.HANG_UP_WHILE_HELD
            self._probes.setdefault(is_frozen, []).append(record)
            is_frozen.add_done_callback(lambda _: self._probe_ended(is_frozen, save))
        elif record.ending:
            self._count(record.ending)
        self._settle()
        save()

    def discard(self, request: RunningRequest) -> None:
        """Forget a request whose end says nothing of the episode."""
        self.running.remove(request)
        self._records = [record for record in self._records if record is not request.record]

    def add_failure(self, ending: Reason) -> None:
        """Record a request that the session couldn't even begin to serve."""
        self._records.append(RequestRecord(Kind.UNREAD, time.time(), time.time(), ending=ending))
        self._count(ending)
        self._settle()

    def interrupt(self, is_out_of_time: bool, fault: Reason | None = None) -> None:
        """End the requests that are in flight, and record each as things stand now."""
        for request in list(self.running):
            request.interrupt(is_out_of_time, fault)

    async def wait_for_probes(self) -> None:
        """Return once every ending so far is certain."""
        if self._probes:
            await asyncio.wait(self._probes)

    def _probe_ended(self, is_frozen: asyncio.Task[bool], save: Callable[[], None]) -> None:
        was_sampling = not (is_frozen.cancelled() or is_frozen.exception() or is_frozen.result())
        for record in self._probes.pop(is_frozen, ()):
            record.ending = Reason.HANG_UP if was_sampling else Reason.HANG_UP_WHILE_HELD
            self._count(record.ending)
        save()

    def _count(self, ending: Reason) -> None:
        is_refused = ending in (Reason.INVALID_REQUEST, Reason.SESSION_BUSY)
        self._counters[Event.REQUEST_REFUSED if is_refused else ending] += 1

    def _settle(self) -> None:
        """Add up the clock as far as no wait can still be added to it, and drop the records that are needed no more."""
        uncertain = [request.record for request in self.running]
        for records in self._probes.values():
            uncertain += records
        until = max(self._settled_at, min((record.started_at for record in uncertain), default=time.time()))
        self._settled_seconds = self.clock(until).uncharged_seconds
        self._settled_at = until
        standing = set(map(id, self.evidence.requests))
        recent = {id(record) for record in self._records if record.ended_at > until and record.waits}
        needed = standing | recent | set(map(id, uncertain))
        self._records = [record for record in self._records if id(record) in needed]
