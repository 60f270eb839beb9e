"""Several engines as one. A session stays on one for its prefix cache, and moves when that one fails."""

import asyncio
import logging
from collections.abc import Collection

from gateway.backends.base import Generation, Job, OnTokens
from gateway.errors import Conflict, EngineError, EngineUnavailable, NotFound
from gateway.policy.engine import Engine, bracketed
from gateway.policy.pause import Gate
from gateway.policy.probes import find_problem
from gateway.templates.model import ChatModel

log = logging.getLogger("tokentape")

RECHECK_SECONDS = 2.0


class Pool:
    def __init__(self, model: ChatModel) -> None:
        self.engines: dict[str, Engine] = {}
        self.gate = Gate()
        self._model = model
        self._homes: dict[str, Engine] = {}
        self._checks_weights = False
        """The last resume asked for checks, so an engine that joins or returns has to pass them too."""
        self._watchers: dict[Engine, asyncio.Task[None]] = {}
        self._leaving: dict[Engine, asyncio.Task[None]] = {}

    async def add(self, engine: Engine) -> None:
        if self._checks_weights:
            await self._check(engine)
        if engine.name in self.engines:
            raise Conflict(f"The engine {engine.name} is already in the pool.")
        self.engines[engine.name] = engine
        self._watch(engine)

    def remove(self, name: str) -> None:
        """Its running calls finish, and its sessions move at their next."""
        if not (engine := self.engines.pop(name, None)):
            raise NotFound(f"There is no engine {name!r} in the pool.")
        engine.problem = "It was removed."
        self._leaving[engine] = asyncio.create_task(self._close_when_idle(engine))

    def release(self, session_id: str) -> None:
        if home := self._homes.pop(session_id, None):
            home.sessions.discard(session_id)

    async def generate(self, job: Job, on_tokens: OnTokens | None, failed: list[Engine]) -> tuple[Engine, Generation]:
        """`failed` lists the engines that this reply has failed on. They are avoided, and a new one is added."""
        async with self.gate.passage():
            engine, announced = self._choose(job.session_id, failed), self.gate.version
            try:
                generation, own = await engine.generate(job, on_tokens)
            except EngineUnavailable as fault:
                failed.append(engine)
                engine.problem = engine.problem or str(fault)
                self._watch(engine)
                raise
        if own:
            generation = bracketed(generation, own[0] or announced, own[1] or await self.gate.settled_version())
        return engine, generation

    def has_another(self, failed: Collection[Engine]) -> bool:
        return any(not engine.barred and engine not in failed for engine in self.engines.values())

    async def resume(self, version: str | None, check: bool) -> None:
        async with self.gate.in_order:
            self.gate.version, self._checks_weights = version or self.gate.version, check
            if check:
                await asyncio.gather(*map(self._check, self.engines.values()))
            for engine in self.engines.values():
                self._watch(engine)
            self.gate.open()

    async def close(self) -> None:
        for task in [*self._watchers.values(), *self._leaving.values()]:
            task.cancel()
        for engine in [*self.engines.values(), *self._leaving]:
            await engine.backend.close()

    def _choose(self, session_id: str, failed: Collection[Engine]) -> Engine:
        home = self._homes.get(session_id)
        if home and not home.problem and home not in failed:
            return home
        usable = [engine for engine in self.engines.values() if not engine.barred]
        if not usable:
            problems = " ".join(f"{engine.name}: {engine.problem}" for engine in self.engines.values())
            raise EngineUnavailable(f"No engine can be used. {problems or 'The pool is empty.'}")
        self.release(session_id)
        tries = list(failed).count
        home = min(usable, key=lambda each: (tries(each), bool(each.problem), len(each.sessions) + each.running))
        home.sessions.add(session_id)
        self._homes[session_id] = home
        return home

    async def _check(self, engine: Engine) -> None:
        had_problem = engine.problem
        try:
            version = self.gate.version if self._checks_weights else None
            problem = await find_problem(engine.backend, self._model, version, self._checks_weights or engine.barred)
            engine.problem, engine.barred = problem, bool(problem)
        except EngineError as error:  # An engine that can't be checked is unproven, so the checks bar it too.
            engine.problem, engine.barred = str(error), engine.barred or self._checks_weights
        if bool(engine.problem) != bool(had_problem):
            log.warning("Engine %s: %s", engine.name, engine.problem or "It is in use again.")

    def _watch(self, engine: Engine) -> None:
        if engine.problem and engine not in self._watchers:
            self._watchers[engine] = asyncio.create_task(self._recheck_until_sound(engine))

    async def _recheck_until_sound(self, engine: Engine) -> None:
        try:
            await asyncio.sleep(RECHECK_SECONDS if engine.barred else 0)
            while engine.problem and self.engines.get(engine.name) is engine:
                async with self.gate.passage():  # Weights that are being replaced prove nothing.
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
