"""The record that each request leaves, and the times that follow from such records.

A session's clock and a turn's times are worked out here, and its verdict in `outcomes`. Times are in seconds since the
epoch. What hasn't ended yet ends at infinity.
"""

import math
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from enum import StrEnum, auto
from itertools import zip_longest

from msgspec import Struct

from recorder.terms import Reason


class Kind(StrEnum):
    """Whose request it is.

    Attributes:
        MAIN: The main conversation's.
        COMPACTION: A side call for a summary, which the main conversation waits for.
        SUBAGENT: A sub-agent's.
        SIDE_CALL: Another of the harness's, as for a title.
        HELPER: A judge's or a simulated user's.
        CLAIMED: A stray one that comes while a tool runs, and says that it is a sub-agent's. Only its fault counts.
        STRAY: It shows no knowledge of the session, so the policy may have sent it, with a key that it found.
        UNREAD: It ended before its body could say.
    """

    MAIN = auto()
    COMPACTION = auto()
    SUBAGENT = auto()
    SIDE_CALL = auto()
    HELPER = auto()
    CLAIMED = auto()
    STRAY = auto()
    UNREAD = auto()


class Cause(StrEnum):
    """Why a request waits.

    Attributes:
        ENGINE: An engine is working on it.
        OWN_QUEUE: Its own session has as much in flight as one may.
        RETRY: A healthy engine failed or aborted its call, which is made again.
        QUEUE: Other sessions have the slot or the memory that it needs.
        CACHE: The scheduler holds it until a prefix cache has room for its session.
        PAUSE: The trainer has paused the gateway.
        OUTAGE: No engine can serve, its call was lost on one that went away, or the gateway itself is away.
        HELPER: A helper's own server is working on it.
        SILENCE: No call came back for anyone, as when a trainer pauses its engines without telling the gateway.
    """

    ENGINE = auto()
    OWN_QUEUE = auto()
    RETRY = auto()
    QUEUE = auto()
    CACHE = auto()
    PAUSE = auto()
    OUTAGE = auto()
    HELPER = auto()
    SILENCE = auto()


HOLDS = (Cause.QUEUE, Cause.CACHE, Cause.PAUSE, Cause.OUTAGE, Cause.HELPER)
"""The waits that are certainly not the policy's doing. No time limit is charged for them."""


class Wait(Struct, array_like=True):
    """A stretch of time in which a request waited. Waits may overlap."""

    start: float
    end: float
    cause: Cause


class RequestRecord(Struct, omit_defaults=True):
    """What became of one request for a turn. It is filled in while the request runs."""

    kind: Kind
    started_at: float
    ended_at: float = math.inf
    waits: list[Wait] = []
    ending: Reason | None = None
    """The limit, refusal or fault on which it ended. None if it got a whole reply."""
    flaw: Reason | None = None
    """What the policy did here that a harness may well fail on."""
    turns: tuple[str, ...] = ()
    """The ids of the turns that it was answered with."""
    made_a_call: bool = False
    """Whether the conversation's last reply did. It is filled in from the turns, for the verdict."""


class Evidence(Struct, frozen=True):
    """What the gateway has seen of a session besides its turns."""

    requests: tuple[RequestRecord, ...] = ()
    """Those that the verdict may depend on, in the order of their arrival."""
    interruption: Reason | None = None
    """`gateway_crashed` or `gateway_stopped`, if that happened and the session hasn't gone on since."""


class ClockMarks(Struct, frozen=True, omit_defaults=True):
    """Where two clocks stood when a session was last written, so that its own can go on after a restart."""

    uncharged_seconds: float = 0.0
    """The session's: how long its time limit hadn't been charged."""
    held_at_last_use: float = 0.0
    """The gateway's: how long it had ever been paused, without an engine, or down."""


@contextmanager
def waiting(waits: list[Wait], cause: Cause) -> Iterator[Wait]:
    """Add the block's time to a request's `waits`. This is how everything that blocks a request says why."""
    wait = Wait(time.time(), math.inf, cause)
    waits.append(wait)
    try:
        yield wait
    finally:
        wait.end = time.time()


def within(waits: Iterable[Wait], start: float, end: float) -> list[Wait]:
    """The parts of `waits` that lie between two moments."""
    overlapping = [wait for wait in waits if wait.start <= end and wait.end >= start]
    return [Wait(max(wait.start, start), min(wait.end, end), wait.cause) for wait in overlapping]


def seconds_of(waits: Iterable[Wait], *causes: Cause) -> float:
    """For how long at least one of `waits` went on: of those with these `causes`, if any are given."""
    seconds = 0.0
    counted_until = -math.inf
    for start, end in sorted((wait.start, wait.end) for wait in waits if not causes or wait.cause in causes):
        seconds += max(0.0, end - max(start, counted_until))
        counted_until = max(counted_until, end)
    return seconds


def uncharged_waits(requests: Sequence[RequestRecord], on_agents_clock: bool) -> list[Wait]:
    """What these requests take off their session's time limit, besides the gateway's own pauses and outages.

    The agent's clock also stands still for each request of the main conversation, until it ends or the next arrives.
    """
    waits = [wait for request in requests for wait in request.waits if wait.cause in HOLDS]
    if on_agents_clock:
        conversation = [request for request in requests if request.kind in (Kind.MAIN, Kind.COMPACTION)]
        for request, following in zip_longest(conversation, conversation[1:]):
            end = min(request.ended_at, following.started_at) if following else request.ended_at
            waits.append(Wait(request.started_at, end, Cause.ENGINE))
    return waits


def engine_and_held_seconds(waits: Sequence[Wait]) -> tuple[float, float]:
    """How long an engine worked on a turn with these waits, and for how much of the rest it was kept waiting."""
    engine_seconds = seconds_of(waits, Cause.ENGINE)
    return engine_seconds, max(0.0, seconds_of(waits) - engine_seconds)


def longest_hold(waits: Sequence[Wait]) -> Cause | None:
    """What kept a turn with these waits from an engine the longest. None if nothing did for a millisecond."""
    seconds = {cause: seconds_of(waits, cause) for cause in {wait.cause for wait in waits} - {Cause.ENGINE}}
    return max((cause for cause in seconds if seconds[cause] >= 0.001), key=seconds.__getitem__, default=None)


def was_held(request: RequestRecord, has_hung_up: bool) -> bool:
    """Whether the wait in which a request was given up, by its harness or by a finish, wasn't the policy's doing."""
    for wait in request.waits:
        if wait.cause is Cause.RETRY or (wait.cause in HOLDS and wait.end >= request.ended_at):
            return True
    # A time limit is given held time back, but a harness's own timeout isn't.
    seconds = request.ended_at - request.started_at
    held_seconds = seconds_of(request.waits, *HOLDS, Cause.SILENCE)
    # The scheduler takes no more than half of a timeout, and mustn't lower a score with that.
    return has_hung_up and (held_seconds > seconds / 2 or seconds_of(request.waits, Cause.CACHE) > seconds / 20)
