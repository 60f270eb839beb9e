"""A session's requests: the work of answering each, which its retries share, and the record that each leaves.

A request with `x-stainless-retry-count` above 0, or with an `Idempotency-Key` seen before, gets the reply of the
request that it repeats, or a new sample if that failed. Another request under that key is a 400. An unmarked repeat, or
`n` above 1, is sampled as a sibling turn. A turn that was committed and not delivered isn't trained, until a retry
claims it or a later request replays it.
"""

import asyncio
import hashlib
import math
import secrets
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, Protocol

import msgspec

from gateway import limits
from gateway.errors import InvalidRequest, SessionBusy
from gateway.options import SessionOptions
from gateway.request import Request
from gateway.scheduler.holds import Holds
from gateway.sessions.matching import Match
from recorder.outcomes import latest
from recorder.requests import (
    Cause,
    Evidence,
    Kind,
    RequestRecord,
    Wait,
    seconds_of,
    uncharged_waits,
    waiting,
    within,
)
from recorder.session import SessionRecord
from recorder.terms import Event, Reason
from recorder.tree import Tree
from recorder.turn import RequestMark, Turn

_GOING_ON = (Kind.MAIN, Kind.COMPACTION, Kind.SUBAGENT)
_INVALID = (Reason.INVALID_REQUEST, Reason.SESSION_LIMIT)


@dataclass(eq=False, slots=True)
class Attempt:
    """One try at answering a request. It runs while anyone waits for it, and can't be stopped during its commit."""

    mark: RequestMark
    created_at: float
    request: RequestRecord
    """That of the request which began it."""
    waits: list[Wait] = field(default_factory=list)
    """The requests that wait for it share these."""
    turn_started_at: float = 0.0
    """When the request arrived, or when the summary ended that had to be sampled first."""
    timeout: float | None = None
    """After how many seconds its harness says that it will give up."""
    model: str | None = None
    """The name that it asks for."""
    turns: tuple[Turn, ...] = ()
    """Empty until they are committed."""
    prompt_length: int = 0
    """For the streams that open before the reply is there."""
    waiters: int = 0
    """How many requests wait for the reply."""
    task: asyncio.Task[Any] | None = None
    """The one that does the work, while it does."""
    is_stoppable: bool = True
    is_stopped: bool = False

    async def result(self) -> tuple[Turn, ...]:
        """Wait for the committed turns. Cancelling this wait doesn't stop the attempt."""
        if self.task:
            await asyncio.shield(self.task)
        return self.turns

    def waiting(self, cause: Cause) -> AbstractContextManager[Wait]:
        """Record the block as a wait for this cause."""
        return waiting(self.waits, cause)

    def stop(self) -> None:
        """Cancel the work and the engine's call, unless it is too late for that."""
        if self.task and self.is_stoppable:
            self.is_stopped = True
            self.task.cancel()


class Attempts:
    """The latest attempt at each distinct request of a session. `turns` are those recorded before a restart."""

    def __init__(self, turns: Iterable[Turn]) -> None:
        self._by_digest: dict[str, Attempt] = {}
        self._by_key: dict[str | None, Attempt] = {}
        self._digest_of_key: dict[str, str] = {}
        """The request that each Idempotency-Key first came with, whether or not that was served."""
        self._replies_in_flight = 0
        self._reserved: dict[Attempt, tuple[Turn | None, int]] = {}
        """The parent and the number of the turns that each running attempt is about to add."""
        for mark, answers in groupby(turns, key=lambda turn: turn.request):
            first, *_ = recorded = tuple(answers)
            record = RequestRecord(Kind.UNREAD, first.created_at)
            attempt = Attempt(mark, first.created_at, record, turns=recorded, prompt_length=first.start)
            self._by_digest[mark.digest] = self._by_key[mark.idempotency_key] = attempt

    def retried_by(self, request: Request, match: Match) -> Attempt | None:
        """The attempt whose reply this request is owed, if it is a retry and that attempt hasn't failed."""
        attempt = None
        if key := request.idempotency_key:
            attempt = self._by_key.get(key)
            digest = _digest(request, match)
            first = attempt.mark.digest if attempt else self._digest_of_key.setdefault(key, digest)
            if len(self._digest_of_key) > limits.SESSION_TURNS:  # Only the latest of those that failed are remembered.
                del self._digest_of_key[next(iter(self._digest_of_key))]
            if first != digest:
                raise InvalidRequest("This Idempotency-Key came with a different request before. Send a new key.")
        elif request.is_retry:
            attempt = self._by_digest.get(_digest(request, match))
        return attempt if attempt and not attempt.is_stopped else None

    @contextmanager
    def running(self, request: Request, match: Match, record: RequestRecord) -> Iterator[Attempt]:
        """Begin a new attempt at a request. The block does its work, and retries can find it from now on."""
        in_flight = self._replies_in_flight
        if in_flight and in_flight + request.n > limits.SESSION_REQUESTS:
            raise SessionBusy(f"A session may have {limits.SESSION_REQUESTS} replies in flight, and has {in_flight}.")
        mark = RequestMark(
            id=secrets.token_hex(12),
            digest=_digest(request, match),
            idempotency_key=request.idempotency_key,
            purpose=request.purpose,
            had_instructions=bool(request.instructions),
            id_prefix=request.id_prefix,
        )
        attempt = Attempt(mark, time.time(), record, record.waits, record.started_at, request.timeout, request.model)
        attempt.task = asyncio.current_task()
        self._by_digest[mark.digest] = self._by_key[mark.idempotency_key] = attempt
        self._replies_in_flight += request.n
        try:
            yield attempt
        finally:
            self._replies_in_flight -= request.n
            self._reserved.pop(attempt, None)
            attempt.task = None
            attempt.waits = []  # A retry that comes later has nothing to wait for.
            if not attempt.turns:  # It is owed to nobody, and its retries are sampled anew.
                if self._by_digest.get(mark.digest) is attempt:
                    del self._by_digest[mark.digest]
                if self._by_key.get(mark.idempotency_key) is attempt:
                    del self._by_key[mark.idempotency_key]

    def reserve_turns(self, attempt: Attempt, tree: Tree, parent: Turn | None, count: int) -> None:
        """Keep room for `count` turns under `parent`. The session's limits count what is in flight too."""
        reserved = self._reserved | {attempt: (parent, count)}
        turns = sum(count for _, count in reserved.values())
        # The first turn under a parent only extends its stream. Every other one is a fork.
        extended = {parent for parent, _ in reserved.values() if not tree.children(parent)}
        limits.check_room_in(tree, turns, forks=turns - len(extended))
        self._reserved = reserved


def _digest(request: Request, match: Match) -> str:
    """Equal for equal requests. The parent stands for the history, so this costs only what the request adds."""
    history = match.parent.id if match.parent else request.tools
    chosen_tools = request.chosen_tools and "\n".join(request.chosen_tools)
    wishes = [request.sampling, request.n, request.tool_choice, chosen_tools, request.schema]
    if request.prefilled or request.template_args:  # Without these, it is the digest that earlier releases recorded.
        wishes += [request.prefilled, request.template_args]
    if request.is_helpers:
        wishes.append(request.helper or request.purpose)
    return hashlib.blake2b(msgspec.json.encode((history, match.new, wishes)), digest_size=12).hexdigest()


class RunningRequest(Protocol):
    """A request that a session is serving."""

    record: RequestRecord

    def interrupt(self, is_out_of_time: bool, fault: Reason | None = None) -> None:
        """End the request because its session is being finished, by the caller or for the gateway's `fault`."""


class Requests:
    """The records of one session's requests, in the order of their arrival, and the clock that they stop.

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

    def clock(self, until: float) -> tuple[float, bool]:
        """For how long the time limit hadn't been charged by a recent moment, and whether that time is growing now."""
        waits = uncharged_waits(self._records, self._on_agents_clock) + self._holds.since(self._settled_at)
        if not waits:
            return self._settled_seconds, False
        seconds = self._settled_seconds + seconds_of(within(waits, self._settled_at, until))
        return seconds, any(wait.end == math.inf for wait in waits)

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
        self._settled_seconds, _ = self.clock(until)
        self._settled_at = until
        needed = set(map(id, (*self.evidence.requests, *uncertain)))
        self._records = [each for each in self._records if id(each) in needed or (each.waits and each.ended_at > until)]
