"""Several engines as one. A session stays on one for its prefix cache, and moves when that one fails."""

import asyncio
import logging
from collections.abc import Collection

from gateway.backends.base import Generation, Job, OnTokens
from gateway.errors import Conflict, EngineError, EngineUnavailable, NotFound
from gateway.policy.engine import Replica, bracketed
from gateway.policy.pause import Gate
from gateway.policy.probes import find_problem
from gateway.templates.model import ChatModel

log = logging.getLogger("tokentape")

RECHECK_SECONDS = 2.0


class Pool:
    def __init__(self, model: ChatModel) -> None:
        self.replicas: dict[str, Replica] = {}
        self.gate = Gate()
        self._model = model
        self._homes: dict[str, Replica] = {}
        self._checks_weights = False
        """The last resume asked for checks, so an engine that joins or returns has to pass them too."""
        self._watchers: dict[Replica, asyncio.Task[None]] = {}
        self._leaving: dict[Replica, asyncio.Task[None]] = {}

    async def add(self, replica: Replica) -> None:
        if self._checks_weights:
            await self._check(replica)
        if replica.name in self.replicas:
            raise Conflict(f"The engine {replica.name} is already in the pool.")
        self.replicas[replica.name] = replica
        self._watch(replica)

    def remove(self, name: str) -> None:
        """Its running calls finish, and its sessions move at their next."""
        if not (replica := self.replicas.pop(name, None)):
            raise NotFound(f"There is no engine {name!r} in the pool.")
        replica.problem = "It was removed."
        self._leaving[replica] = asyncio.create_task(self._close_when_idle(replica))

    def release(self, session_id: str) -> None:
        if home := self._homes.pop(session_id, None):
            home.sessions.discard(session_id)

    async def generate(self, job: Job, on_tokens: OnTokens | None, failed: list[Replica]) -> tuple[Replica, Generation]:
        """`failed` lists the engines that this reply has failed on. They are avoided, and a new one is added."""
        async with self.gate.passage():
            replica, announced = self._choose(job.session_id, failed), self.gate.version
            try:
                generation, own = await replica.generate(job, on_tokens)
            except EngineUnavailable as fault:
                failed.append(replica)
                replica.problem = replica.problem or str(fault)
                self._watch(replica)
                raise
        if own:
            generation = bracketed(generation, own[0] or announced, own[1] or await self.gate.settled_version())
        return replica, generation

    def has_another(self, failed: Collection[Replica]) -> bool:
        return any(not replica.barred and replica not in failed for replica in self.replicas.values())

    async def resume(self, version: str | None, check: bool) -> None:
        async with self.gate.in_order:
            self.gate.version, self._checks_weights = version or self.gate.version, check
            if check:
                await asyncio.gather(*map(self._check, self.replicas.values()))
            for replica in self.replicas.values():
                self._watch(replica)
            self.gate.open()

    async def close(self) -> None:
        for task in [*self._watchers.values(), *self._leaving.values()]:
            task.cancel()
        for replica in [*self.replicas.values(), *self._leaving]:
            await replica.backend.close()

    def _choose(self, session_id: str, failed: Collection[Replica]) -> Replica:
        home = self._homes.get(session_id)
        if home and not home.problem and home not in failed:
            return home
        usable = [replica for replica in self.replicas.values() if not replica.barred]
        if not usable:
            problems = " ".join(f"{replica.name}: {replica.problem}" for replica in self.replicas.values())
            raise EngineUnavailable(f"No engine can be used. {problems or 'The pool is empty.'}")
        self.release(session_id)
        tries = list(failed).count
        home = min(usable, key=lambda each: (tries(each), bool(each.problem), len(each.sessions) + each.running))
        home.sessions.add(session_id)
        self._homes[session_id] = home
        return home

    async def _check(self, replica: Replica) -> None:
        had_problem = replica.problem
        try:
            version = self.gate.version if self._checks_weights else None
            problem = await find_problem(replica.backend, self._model, version, self._checks_weights or replica.barred)
            replica.problem, replica.barred = problem, bool(problem)
        except EngineError as error:  # An engine that can't be checked is unproven, so the checks bar it too.
            replica.problem, replica.barred = str(error), replica.barred or self._checks_weights
        if bool(replica.problem) != bool(had_problem):
            log.warning("Engine %s: %s", replica.name, replica.problem or "It is in use again.")

    def _watch(self, replica: Replica) -> None:
        if replica.problem and replica not in self._watchers:
            self._watchers[replica] = asyncio.create_task(self._recheck_until_sound(replica))

    async def _recheck_until_sound(self, replica: Replica) -> None:
        try:
            await asyncio.sleep(RECHECK_SECONDS if replica.barred else 0)
            while replica.problem and self.replicas.get(replica.name) is replica:
                async with self.gate.passage():  # Weights that are being replaced prove nothing.
                    await self._check(replica)
                await asyncio.sleep(RECHECK_SECONDS if replica.problem else 0)
        finally:
            del self._watchers[replica]

    async def _close_when_idle(self, replica: Replica) -> None:
        await asyncio.sleep(RECHECK_SECONDS)
        while replica.running:  # noqa: ASYNC110
            await asyncio.sleep(RECHECK_SECONDS)
        await replica.backend.close()
        del self._leaving[replica]
