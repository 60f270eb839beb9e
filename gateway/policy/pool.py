"""Several engines as one. A session stays on one for its prefix cache, and moves when that one fails.

The pool owns the pause. Pause, resume and finish take effect in the order in which they arrive.
"""

import asyncio
import logging
from collections.abc import Collection

from gateway.backends.base import Generation, Job, OnTokens
from gateway.errors import Conflict, EngineError, EngineUnavailable, NotFound
from gateway.policy.engine import Bracket, Engine
from gateway.policy.pause import Gate
from gateway.policy.probes import check_answers, check_weights
from gateway.templates.model import ChatModel

log = logging.getLogger("tokentape")

RECHECK_SECONDS = 2.0


class Pool:
    """The engines that sample the policy, by name, and the pause that holds calls to them."""

    def __init__(self, model: ChatModel) -> None:
        self.engines: dict[str, Engine] = {}
        self._model = model
        self._gate = Gate()
        self._in_order = asyncio.Lock()
        self._homes: dict[str, Engine] = {}
        self._checks_weights = False
        """The last resume asked for checks, so an engine that joins or returns has to pass them too."""
        self._watchers: dict[Engine, asyncio.Task[None]] = {}
        self._leaving: dict[Engine, asyncio.Task[None]] = {}

    # The pause

    @property
    def is_paused(self) -> bool:
        """Whether new engine calls are held."""
        return self._gate.paused

    @property
    def paused_seconds(self) -> float:
        """All the time spent paused since the start."""
        return self._gate.paused_seconds

    @property
    def version(self) -> str | None:
        """The version that a resume last announced."""
        return self._gate.version

    @property
    def running_calls(self) -> int:
        """How many engine calls are under way."""
        return self._gate.running

    async def pause(self, drain_seconds: float | None = 0) -> None:
        """Hold new engine calls, and wait for the running ones: that long, or without limit for None."""
        async with self._in_order:
            self._gate.close()
        await self._gate.drain(drain_seconds)

    async def resume(self, version: str | None, check: bool) -> None:
        """Announce a version and let the held calls go on. With `check`, each engine's weights are tried first."""
        async with self._in_order:
            self._gate.announce(version)
            self._checks_weights = check
            if check:
                await asyncio.gather(*map(self._check, self.engines.values()))
            for engine in self.engines.values():
                self._watch(engine)
            self._gate.open()

    async def wait_for_earlier_changes(self) -> None:
        """Return once every pause and resume that has already arrived has taken effect."""
        async with self._in_order:
            pass

    # The engines

    async def add(self, engine: Engine) -> None:
        """Let an engine take calls."""
        if self._checks_weights:
            await self._check(engine)
        if engine.name in self.engines:
            raise Conflict(f"The engine {engine.name} is already in the pool.")
        self.engines[engine.name] = engine
        self._watch(engine)

    def remove(self, name: str) -> None:
        """Take an engine out. Its running calls finish, and its sessions move at their next."""
        engine = self.engines.pop(name, None)
        if not engine:
            raise NotFound(f"There is no engine {name!r} in the pool.")
        engine.set_health("It was removed.", barred=True)
        self._leaving[engine] = asyncio.create_task(self._close_when_idle(engine))

    def release(self, session_id: str) -> None:
        """Forget which engine a session is on."""
        if home := self._homes.pop(session_id, None):
            home.release(session_id)

    async def require_engine(self) -> None:
        """Wait for an engine, since the context length is unknown until one joins."""
        if self.engines:
            return
        async with self._gate.passage():  # A replica is given its engines while it is still paused.
            if not self.engines:
                raise EngineUnavailable("No engine can be used. The pool is empty.")

    def has_another(self, failed_on: Collection[Engine]) -> bool:
        """Whether there is an engine that a reply hasn't failed on yet."""
        return any(not engine.barred and engine not in failed_on for engine in self.engines.values())

    async def generate(
        self, job: Job, on_tokens: OnTokens | None, failed_on: list[Engine]
    ) -> tuple[Engine, Generation]:
        """Make one engine call, and label its tokens with their versions.

        The engines in `failed_on` are avoided. If this call fails too, its engine is added to them.
        """
        async with self._gate.passage():
            engine = self._choose(job.session_id, failed_on)
            announced = self._gate.version
            try:
                generation, own = await engine.generate(job, on_tokens)
            except EngineUnavailable as fault:
                failed_on.append(engine)
                engine.set_health(engine.problem or str(fault), barred=engine.barred)
                self._watch(engine)
                raise
        if own:
            bracket = Bracket(own.before or announced, own.after or await self._gate.settled_version())
            generation = bracket.label(generation)
        return engine, generation

    async def close(self) -> None:
        """Stop watching the engines, and close their backends."""
        for task in [*self._watchers.values(), *self._leaving.values()]:
            task.cancel()
        for engine in [*self.engines.values(), *self._leaving]:
            await engine.backend.close()

    def _choose(self, session_id: str, failed_on: list[Engine]) -> Engine:
        home = self._homes.get(session_id)
        if home and not home.problem and home not in failed_on:
            return home
        usable = [engine for engine in self.engines.values() if not engine.barred]
        if not usable:
            problems = " ".join(f"{engine.name}: {engine.problem}" for engine in self.engines.values())
            raise EngineUnavailable(f"No engine can be used. {problems or 'The pool is empty.'}")
        self.release(session_id)
        home = min(usable, key=lambda engine: (failed_on.count(engine), bool(engine.problem), engine.load))
        home.adopt(session_id)
        self._homes[session_id] = home
        return home

    async def _check(self, engine: Engine) -> None:
        had_problem = engine.problem
        try:
            if self._checks_weights or engine.barred:
                version = self._gate.version if self._checks_weights else None
                problem = await check_weights(engine.backend, self._model, version)
                engine.set_health(problem, barred=bool(problem))
            else:
                await check_answers(engine.backend, self._model)
                engine.set_health(None, barred=False)
        except EngineError as error:  # An engine that can't be checked is unproven, so the checks bar it too.
            engine.set_health(str(error), barred=engine.barred or self._checks_weights)
        if bool(engine.problem) != bool(had_problem):
            log.warning("Engine %s: %s", engine.name, engine.problem or "It is in use again.")

    def _watch(self, engine: Engine) -> None:
        if engine.problem and engine not in self._watchers:
            self._watchers[engine] = asyncio.create_task(self._recheck_until_sound(engine))

    async def _recheck_until_sound(self, engine: Engine) -> None:
        try:
            await asyncio.sleep(RECHECK_SECONDS if engine.barred else 0)
            while engine.problem and self.engines.get(engine.name) is engine:
                async with self._gate.passage():  # Weights that are being replaced prove nothing.
                    await self._check(engine)
                await asyncio.sleep(RECHECK_SECONDS if engine.problem else 0)
        finally:
            del self._watchers[engine]

    async def _close_when_idle(self, engine: Engine) -> None:
        await asyncio.sleep(RECHECK_SECONDS)
        while engine.running:  # noqa: ASYNC110
            await asyncio.sleep(RECHECK_SECONDS)
        await engine.backend.close()
        del self._leaving[engine]
