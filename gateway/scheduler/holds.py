"""Every wait before an engine call, in the order in which a reply meets them.

1. `room_for`: room in a prefix cache, once for the whole reply. `admission.py` says who gets it.
2. `Gate`: the end of a pause or an outage. `Holds` is the record of those.
3. `SingleFile`: its turn, if the call has failed behind a router.
4. `Slots`: one of the calls that may be in flight.
"""

import asyncio
import contextlib
import math
import random
import resource
import time
from collections import defaultdict, deque
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, nullcontext
from itertools import takewhile
from weakref import WeakValueDictionary

from gateway.errors import OutOfPatience
from gateway.scheduler.admission import Admission, LiveSession, Ticket
from recorder.requests import Cause, Kind, RequestRecord, Wait, waiting
from recorder.turn import TokenIds

LONG_SILENCE_SECONDS = 5.0
"""The shortest time without a returning call that can be put down to a pause which the gateway wasn't told of."""
LONGEST_TURN_SECONDS = 3.0
"""A call that hasn't failed by then is being sampled, and the next needn't wait for its end."""
LONGEST_ROUND_SECONDS = 20.0
"""However many calls an outage has failed, all of them are under way again in about this time."""

_MOST_KEPT = 100_000
_SHARE_OF_A_TIMEOUT = 0.5
_RELEASE_SECONDS_A_CALL = 0.005
_LONGEST_RELEASE_SECONDS = 5.0


@asynccontextmanager
async def room_for(
    admission: Admission,
    session: LiveSession,
    prompt: TokenIds,
    request: RequestRecord,
    waits: list[Wait],
    stated_timeout: float | None,
    longest_hold: float,
) -> AsyncIterator[Ticket]:
    """Wait for room in a cache, and sample a reply in the block. The wait ends before the harness would give up."""
    timeout = stated_timeout if stated_timeout and stated_timeout > 0 else session.gave_up_after
    seconds = min(longest_hold, _SHARE_OF_A_TIMEOUT * timeout)
    if request.kind in (Kind.STRAY, Kind.CLAIMED):
        seconds = 0  # It may be the policy's or a new sub-agent's, so its wait could be neither given back nor charged.
    seconds_left = request.started_at + seconds - time.time()
    ticket = admission.ask_to_call(session, prompt, request.kind is Kind.MAIN, seconds_left)
    try:
        if not ticket.granted.done():
            with waiting(waits, Cause.CACHE):
                await ticket.granted
        yield ticket
    finally:
        if ticket.granted.cancelled():
            session.gave_up_after = time.time() - request.started_at
        admission.leave(ticket)


class Holds:
    """When a policy served nobody, and why: for a pause or for an outage, and never for both at once."""

    def __init__(self) -> None:
        self.cause: Cause | None = None
        """Why it serves nobody now. None if it does serve."""
        self.is_stopping = False
        """Whether it has shut its port, and serves only the requests that it already has."""
        self._holds: deque[Wait] = deque(maxlen=_MOST_KEPT)
        self._ended_seconds: defaultdict[Cause, float] = defaultdict(float)
        self._changed_at = time.time()
        self._silences: deque[Wait] = deque(maxlen=_MOST_KEPT)
        self._last_return = time.time()

    def change(self, cause: Cause | None, seconds_ago: float = 0.0) -> float:
        """Hold for `cause`, or for None no longer. Gives the length of the hold that this ends.

        An outage may have begun some `seconds_ago`, since a freeze is found only after a while.
        """
        if self.is_stopping:
            cause = cause or Cause.OUTAGE
        if cause is self.cause:
            return 0.0
        now = time.time()
        seconds = 0.0
        if self.cause:
            self._holds[-1].end = self._changed_at = now
            seconds = max(0.0, now - self._holds[-1].start)
            self._ended_seconds[self.cause] += seconds
        if cause:
            self._holds.append(Wait(max(now - seconds_ago, self._changed_at), math.inf, cause))
        self.cause = cause
        return seconds

    def stop(self) -> None:
        """Hold to the end, since the port is shut while the running turns drain."""
        self.is_stopping = True
        self.change(self.cause)

    def carry_over(self, seconds: float) -> None:
        """Go on from the total of an earlier gateway on the same shard, which includes the time between the two."""
        self._ended_seconds[Cause.OUTAGE] += seconds - self.seconds()

    def seconds(self, cause: Cause | None = None) -> float:
        """All the time that has been held so far: for one `cause`, or for any."""
        seconds = self._ended_seconds[cause] if cause else sum(self._ended_seconds.values())
        if self.cause and cause in (None, self.cause):
            seconds += time.time() - self._holds[-1].start
        return seconds

    def since(self, moment: float) -> list[Wait]:
        """The pauses and outages that have gone on since a moment."""
        return _since(reversed(self._holds), moment)

    def call_returned(self) -> None:
        """End the current silence."""
        now = time.time()
        if self.is_silent:
            self._silences.append(Wait(self._last_return, now, Cause.SILENCE))
        self._last_return = now

    @property
    def is_silent(self) -> bool:
        """Whether no engine call has come back for a long time."""
        return time.time() - self._last_return > LONG_SILENCE_SECONDS

    def silences_since(self, moment: float) -> list[Wait]:
        """The long silences that have ended since a moment."""
        return _since(reversed(self._silences), moment)


def _since(newest_first: Iterable[Wait], moment: float) -> list[Wait]:
    return list(takewhile(lambda wait: wait.end > moment, newest_first))


class Gate:
    """Holds one policy's calls through a pause, and through an outage for up to `patience` seconds.

    Attributes:
        version: The last one announced.
        adapter: The LoRA adapter that was announced with it.
        adapters: The version of each adapter that has been announced.
        salt: What the cache's salt is made from.
        running: How many engine calls have passed, and not ended.
        held: How many wait for the end of a pause or an outage.
    """

    def __init__(self, patience: float) -> None:
        self.patience = patience
        self.version: str | None = None
        self.adapter: str | None = None
        self.adapters: dict[str | None, str | None] = {}
        self.salt = ""
        self.running = 0
        self.held = 0
        self.holds = Holds()
        self._outage: str | None = None
        self._outage_began_at = 0.0
        self._resumes = 0
        self._weights_may_change = False
        self._changed = asyncio.Event()

    @property
    def paused(self) -> bool:
        """Whether new engine calls are held."""
        return self.holds.cause is Cause.PAUSE

    @property
    def paused_seconds(self) -> float:
        """All the time spent paused since the start."""
        return self.holds.seconds(Cause.PAUSE)

    def unpaused_time(self) -> float:
        """The reading of a clock that stands still during pauses. Patience is measured on it."""
        return time.monotonic() - self.paused_seconds

    async def drain(self, seconds: float | None) -> None:
        """Wait for the running calls to end: that long, or without limit for None. A resume ends the wait.

        Once this returns, the trainer may change the weights.
        """
        resumes = self._resumes
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self.running and self.paused and self._resumes == resumes:
                    await self._changed.wait()
        if self.paused and self._resumes == resumes:
            self._weights_may_change = True

    def open(self) -> float:
        """Let the held calls go on. Gives the length of the pause that this ends, or 0 if there was none."""
        pause_seconds = 0.0
        if self.paused:
            pause_seconds = self.holds.change(None)
            self._resumes += 1
        self._weights_may_change = False
        self.note_outage(self._outage, self._outage_began_at)
        return pause_seconds

    def note_outage(self, outage: str | None, began_at: float) -> None:
        """Hold the calls and the sessions' clocks, because no engine can serve. With None, release them."""
        self._outage, self._outage_began_at = outage, began_at
        if not self.paused:
            self.holds.change(Cause.OUTAGE if outage else None, time.monotonic() - began_at if outage else 0.0)
            self._wake()

    async def wait_until_open(self) -> None:
        """Wait out a pause."""
        while self.paused:
            await self._changed.wait()

    async def wait_until_serving(self, deadline: float | None = None) -> None:
        """Wait out a pause, and an outage until the unpaused time `deadline`, or else for as long as patience lasts."""
        deadline = deadline or self.unpaused_time() + self.patience
        met_an_outage = False
        self.held += 1
        try:
            await self.wait_until_open()
            while self._outage:
                met_an_outage = True
                if self.unpaused_time() >= deadline:
                    raise OutOfPatience.of(self._outage, self.patience)
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(deadline - self.unpaused_time()):
                        await self._changed.wait()
                await self.wait_until_open()
            if met_an_outage:  # An engine that has just come back isn't met by every held call at once.
                spread = min(self.held * _RELEASE_SECONDS_A_CALL, _LONGEST_RELEASE_SECONDS)
                await asyncio.sleep(random.uniform(0, spread))
        finally:
            self.held -= 1

    @asynccontextmanager
    async def passage(self) -> AsyncIterator[None]:
        """Wait out a pause, and then count the block as a running engine call."""
        await self.wait_until_open()
        self.running += 1
        try:
            yield
        finally:
            self.running -= 1
            if self.paused and not self.running:
                self._wake()

    async def settled_version(self) -> str | None:
        """The announced version. During an update the weights may be ahead of it, so this waits for the resume."""
        while self._weights_may_change:
            await self._changed.wait()
        return self.version

    def _wake(self) -> None:
        self._changed.set()
        self._changed.clear()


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
        open_files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        if open_files != resource.RLIM_INFINITY:
            # Each call takes a socket, and so does the request that waits for it. A third is left for all else.
            size = min(size, open_files // 3)
        self._free = asyncio.Semaphore(size)
        self._most_for_one = max(1, size // 2)
        self._shares: WeakValueDictionary[str, _Share] = WeakValueDictionary()

    @asynccontextmanager
    async def holding(self, session_id: str, waits: list[Wait]) -> AsyncIterator[None]:
        """Hold a slot during the block. A wait for it is added to `waits`."""
        share = self._shares.get(session_id) or self._shares.setdefault(session_id, _Share(self._most_for_one))
        with waiting(waits, Cause.OWN_QUEUE) if share.allowance.locked() else nullcontext():
            await share.allowance.acquire()
        try:
            with waiting(waits, Cause.QUEUE) if self._free.locked() else nullcontext():
                async with share.place_in_queue:
                    await self._free.acquire()
            try:
                yield
            finally:
                self._free.release()
        finally:
            share.allowance.release()


class SingleFile:
    """The line in which calls wait that have failed behind a router, so that they don't open its circuit breaker.

    A router tries a failing call five times, and shuts an engine out for a minute after ten failures with no success
    between them. Two calls that can only fail, repeated side by side, would so keep everyone else from being served. In
    single file, each failure is followed by the gateway's own probe, whose success starts the router's count afresh.
    """

    def __init__(self) -> None:
        self._lock = asyncio.Lock()
        self._waiting = 0
        self._most_waiting = 0

    @asynccontextmanager
    async def turn(self, waits: list[Wait]) -> AsyncIterator[None]:
        """Wait behind the earlier calls. The next then waits until the block ends, or has had its share of time."""
        self._waiting += 1
        self._most_waiting = max(self._most_waiting, self._waiting)
        try:
            with waiting(waits, Cause.QUEUE):
                await self._lock.acquire()
        finally:
            self._waiting -= 1
        seconds = min(LONGEST_TURN_SECONDS, LONGEST_ROUND_SECONDS / self._most_waiting)
        if not self._waiting:
            self._most_waiting = 1
        share = asyncio.create_task(asyncio.sleep(seconds))
        share.add_done_callback(lambda _: self._lock.release())
        try:
            yield
        finally:
            share.cancel()
