"""Watches one engine's health: after a fault, through a silence, and until it is back.

A failed call only raises a suspicion, since a request can bring that about. An engine is down once a probe fails too.
Calls that are held never probe for themselves, so an engine that is coming back is asked by one caller at a time.
While no call is waiting, nothing is sampled: that would kill an SGLang whose trainer has released its memory.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Coroutine
from typing import Any, Protocol, TypeVar

from gateway.backends.engine import Engine
from gateway.backends.probes import check_answers, check_weights, ping, promptly
from gateway.errors import EngineError, EngineUnavailable, SetupError
from recorder.requests import Cause, Wait

log = logging.getLogger("tokentape")

T = TypeVar("T")

RECHECK_SECONDS = 2.0
"""The longest time between two probes of an engine that is down."""
SILENCE_SECONDS = 3.0
"""How long calls may be outstanding, with none coming back, before the engine is asked whether it is alive."""
MOVE_SECONDS = 20.0
"""How long calls stay on an engine that is down and silent, if another could take them."""


class Gate(Protocol):
    """What a watch needs to know of a policy's updates."""

    version: str | None
    adapter: str | None

    @property
    def paused(self) -> bool:
        """Whether new engine calls are held."""

    @property
    def paused_seconds(self) -> float:
        """All the time spent paused since the start."""

    def passage(self) -> contextlib.AbstractAsyncContextManager[object]:
        """Wait until calls may be made, and count as one that is running."""


class Watcher(Protocol):
    """What a watch needs of the pool."""

    patience: float
    checks_weights: bool

    def has_healthy_engine(self) -> bool:
        """Whether any engine of the pool can serve."""

    def has_calls(self) -> bool:
        """Whether any call is held or running."""

    def uses_labels(self) -> bool:
        """Whether any engine has ever given its weights a label."""

    def health_changed(self) -> None:
        """Take note that an engine has gone down or come back."""


class Watch:
    """Keeps an engine's `problem` true to what probes find. `start` it, and `stop` it when the engine leaves."""

    def __init__(self, engine: Engine, gate: Gate, pool: Watcher) -> None:
        self._engine = engine
        self._model = engine.model
        self._gate = gate
        self._pool = pool
        self._look_again = asyncio.Event()
        self._tasks: dict[object, asyncio.Task[Any]] = {}
        """The latest task of each method that runs in the background."""
        self._is_unproven = False
        """It came back while no call was waiting, and has yet to show that it can sample."""

    def start(self) -> None:
        """Watch in the background from now on."""
        self._shared(self._watch_forever)

    def stop(self) -> None:
        """Stop watching, and stop any probe that is under way."""
        for task in self._tasks.values():
            task.cancel()

    def look_again(self) -> None:
        """Probe an engine that is down now, without waiting for the next round."""
        self._look_again.set()

    def diagnose(self) -> asyncio.Task[None]:
        """Find out whether the engine is down, after a call failed. Calls that fail together share one probe."""
        return self._shared(self._diagnose)

    def is_frozen(self) -> asyncio.Task[bool]:
        """Find out whether an engine that is silent has stopped answering, or is only busy."""
        return self._shared(self._ping)

    async def require_proven(self) -> None:
        """Before a call: try an engine that hasn't sampled since it came back, and raise if it can't serve."""
        if self._is_unproven:
            await asyncio.shield(self._shared(self._prove))
            if self._engine.problem:
                raise EngineUnavailable(self._engine.problem)

    async def check_weights(self) -> None:
        """Try the engine's weights, and quarantine it unless they pass."""
        adapter = self._gate.adapter
        version = self._gate.version if self._pool.checks_weights and not adapter else None
        try:
            problem = await check_weights(self._engine.backend, self._model, version, self._pool.uses_labels(), adapter)
        except EngineError as error:  # An engine that can't be checked is unproven.
            problem = str(error)
        self._set_health(problem, is_quarantined=bool(problem))

    def call_returned(self) -> None:
        """An engine that answers a real call is up, whatever a probe that queued behind such calls found."""
        if self._engine.problem and not self._engine.is_quarantined:
            self._set_health(None)

    def _shared(self, method: Callable[[], Coroutine[Any, Any, T]]) -> asyncio.Task[T]:
        """The task that is running a method, or else a new one."""
        if method not in self._tasks or self._tasks[method].done():
            self._tasks[method] = asyncio.create_task(method())
        return self._tasks[method]

    async def _watch_forever(self) -> None:
        while True:
            try:
                await self._watch_until_down()
                await self._watch_until_back()
            except Exception:  # Whatever a backend raises, an engine that nobody watches would never come back.
                log.exception("Engine %s couldn't be probed.", self._engine.name)
                await asyncio.sleep(RECHECK_SECONDS)

    async def _watch_until_down(self) -> None:
        while not self._engine.problem:
            await self._sleep(SILENCE_SECONDS)
            if self._gate.paused or self._engine.problem:
                continue
            if not self._engine.running:
                since = time.monotonic()
                if (fault := await self._reach()) and not self._gate.paused:
                    self._set_down(fault, since)
            elif self._engine.silent_seconds >= SILENCE_SECONDS:
                await asyncio.shield(self.is_frozen())
            if not self._engine.problem:
                await self._engine.count_again()

    async def _watch_until_back(self) -> None:
        delay = RECHECK_SECONDS / 16
        while self._engine.problem:
            await self._sleep(delay)
            delay = min(2 * delay, RECHECK_SECONDS)
            await self._recheck()
            self._cut_hopeless_calls()

    async def _sleep(self, seconds: float) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._look_again.wait()
        self._look_again.clear()

    async def _reach(self) -> EngineUnavailable | None:
        """Why a server doesn't answer at all. It isn't made to sample, since its weights may be off the GPU."""
        try:
            if self._engine.server:
                await promptly(self._engine.server.reach())
        except EngineUnavailable as fault:
            return fault
        return None

    async def _ping(self) -> bool:
        paused_before = self._gate.paused_seconds
        silent_since = time.monotonic() - self._engine.silent_seconds
        try:
            await ping(self._engine.backend, self._model)
        except EngineUnavailable as fault:
            if self._gate.paused_seconds == paused_before:  # An engine may well be silent while it is updated.
                self._set_down(fault, silent_since)
            return True
        self._engine.heard_from()
        return False

    async def _diagnose(self) -> None:
        if self._engine.problem or self._gate.paused:
            return
        since = time.monotonic()
        try:
            async with self._gate.passage():
                await check_answers(self._engine.backend, self._model)
        except EngineUnavailable as fault:
            self._set_down(fault, since)

    async def _recheck(self) -> None:
        async with self._gate.passage():  # Weights that are being replaced prove nothing.
            if not self._engine.problem:
                return
            # One that isn't down is quarantined, and so a trainer has asked for its checks.
            if self._pool.has_calls() or not self._engine.is_down:
                await self._prove()
            elif not await self._reach():
                self._is_unproven = True
                self._set_health(None)

    async def _prove(self) -> None:
        """An engine that comes back may have been restarted with other settings, so it is asked what it is again."""
        engine = self._engine
        was_down = bool(engine.problem)
        since = time.monotonic()
        try:
            await check_answers(engine.backend, self._model)
            if engine.server:
                await engine.describe()
        except (EngineError, SetupError) as error:
            if engine.problem or not was_down:  # Otherwise a real call has come back meanwhile.
                self._set_down(error, since)
            return
        if engine.is_quarantined or self._pool.checks_weights:
            await self.check_weights()
        else:
            self._set_health(None)
        self._is_unproven = False

    def _cut_hopeless_calls(self) -> None:
        """Calls on a frozen engine are left there, since they go on if it thaws, until there is a better course."""
        engine = self._engine
        if not engine.is_down or self._gate.paused:
            return
        if self._pool.has_healthy_engine():
            if engine.silent_seconds > min(MOVE_SECONDS, self._pool.patience):
                engine.cut_calls(0)
        elif engine.silent_seconds > self._pool.patience:
            engine.cut_calls(self._pool.patience)

    def _set_down(self, fault: Exception, since: float) -> None:
        """Record that the engine stopped answering at a monotonic time."""
        self._engine.is_down = True
        self._set_health(str(fault), is_quarantined=self._engine.is_quarantined, since=since)

    def _set_health(self, problem: str | None, *, is_quarantined: bool = False, since: float | None = None) -> None:
        engine = self._engine
        if bool(problem) != bool(engine.problem):
            log.warning("Engine %s: %s", engine.name, problem or "It is in use again.")
            self._look_again.set()
        if problem and not engine.problem:
            engine.problem_since = since or time.monotonic()
        if engine.is_down and not problem:
            engine.is_down = False
            seconds = time.monotonic() - engine.problem_since
            engine.last_outage = Wait(time.time() - seconds, time.time(), Cause.OUTAGE)
        engine.problem = problem
        engine.is_quarantined = is_quarantined
        self._pool.health_changed()
