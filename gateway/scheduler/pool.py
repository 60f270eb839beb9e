"""Several engines as one: which can serve, which weights they have, and a call to one of them."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import Collection, Sequence
from dataclasses import replace

from gateway.backends.base import Job, OnTokens
from gateway.backends.engine import Answer, Engine
from gateway.backends.probes import is_stalled
from gateway.backends.versions import real_label
from gateway.backends.watch import Watch
from gateway.errors import Conflict, EngineUnavailable, NotFound
from gateway.scheduler.admission import Admission, Ticket
from gateway.scheduler.holds import Gate, SingleFile
from gateway.scheduler.ledger import Cache
from gateway.settings import GatewaySettings
from gateway.templates.model import ChatModel

_LINGER_SECONDS = 2.0
_VERSION_QUERY_SECONDS = 2.0


class Pool:
    """One policy's engines, by name. Its `gate` says when their weights change. Other policies may borrow them.

    Attributes:
        gates: Those of the policies that it serves.
        checks_weights: The last resume asked for checks, so an engine that joins or returns has to pass them too.
        first_choice: How far along the list of caches the search for the least load begins, from 0 to 1.
    """

    def __init__(self, model: ChatModel, settings: GatewaySettings, gate: Gate) -> None:
        self.engines: dict[str, Engine] = {}
        self.gate = gate
        self.gates: set[Gate] = set()
        self.holds = gate.holds
        self.patience = gate.patience
        self.admission = Admission(self.usable_caches, settings.scheduler == "on")
        self.single_file = SingleFile()
        self.checks_weights = False
        self.has_had_an_engine = False
        self.first_choice = 0.0
        self._model = model
        self._kv_tokens = settings.kv_tokens
        self._watches: dict[Engine, Watch] = {}
        self._caches: dict[Engine, tuple[object, list[Cache]]] = {}
        self._leaving: dict[Engine, asyncio.Task[None]] = {}
        self._uses_labels = False

    # Weight updates

    def cut_calls_that_are_stuck(self) -> None:
        """Calls on an engine that is down would never end, so they are repeated later."""
        for engine in self._watches:
            if engine.is_down:
                engine.cut_calls(0)

    async def resume(self) -> None:
        """Open the gate after an update. If it `checks_weights`, those are tried first."""
        try:
            if self.checks_weights:
                await asyncio.gather(*(self._watches[engine].check_weights() for engine in self.engines.values()))
        finally:
            pause_seconds = self.gate.open()
            for engine, watch in self._watches.items():
                engine.forgive_silence(pause_seconds)
                watch.look_again()
        if (version := self.gate.version) and not self.gate.adapter:
            await asyncio.gather(*(self._compare_version(engine, version) for engine in self.engines.values()))

    async def _compare_version(self, engine: Engine, announced: str) -> None:
        with contextlib.suppress(TimeoutError):
            if await asyncio.wait_for(engine.ask_version(), _VERSION_QUERY_SECONDS):
                engine.warn_if_contradicted(announced)

    # The engines

    async def add(self, engine: Engine) -> None:
        """Let an engine take calls."""
        watch = Watch(engine, self.gate, self)
        if self.checks_weights:
            await watch.check_weights()
        if engine.name in self.engines:
            raise Conflict(f"The engine {engine.name} is already in the pool.")
        self.engines[engine.name] = engine
        self.has_had_an_engine = True
        self._watches[engine] = watch
        watch.start()
        self.health_changed()

    def remove(self, name: str) -> None:
        """Take an engine out. Its running calls finish, and its sessions move at their next."""
        engine = self.engines.pop(name, None)
        if not engine:
            raise NotFound(f"There is no engine {name!r} in the pool.")
        if engine.is_down:
            engine.cut_calls(0)
        self._leaving[engine] = asyncio.create_task(self._close_when_idle(engine))
        self.health_changed()

    def stagger(self, shard: int) -> None:
        """Begin at a cache of this gateway's own. It sees only its own load, so all would fill the first ones.

        Reversing the number's bits gives 0, 1/2, 1/4, 3/4 and so on, which are well spread for any count of gateways.
        """
        bits = f"{shard:b}"
        self.first_choice = int(bits[::-1], 2) / (1 << len(bits))

    def usable_caches(self, failed_on: Sequence[Engine] = ()) -> list[Cache]:
        """Those of the healthy engines, on which a call has failed least often. An outage changes nobody's room."""
        healthy = [engine for engine in self.engines.values() if not engine.problem] or [*self.engines.values()]
        fewest_failures = min(map(failed_on.count, healthy), default=0)
        best = [engine for engine in healthy if failed_on.count(engine) == fewest_failures]
        caches = [cache for engine in best for cache in self.caches_of(engine)]
        first = int(self.first_choice * len(caches))
        return caches[first:] + caches[:first]

    def caches_of(self, engine: Engine) -> list[Cache]:
        """The ledgers of an engine's prefix caches. They begin anew if the number or the size of those changes."""
        info = engine.info
        pooled = info.pooled_caches * engine.count
        shape = (info.data_parallel_ranks, info.cache_tokens, pooled)
        if engine not in self._caches or self._caches[engine][0] != shape:
            tokens = self._kv_tokens or info.cache_tokens
            size = tokens and round(tokens * pooled)
            ranks = range(info.data_parallel_ranks) if info.data_parallel_ranks > 1 else [None]
            self._caches[engine] = shape, [Cache(engine.name, rank, size) for rank in ranks]
        return self._caches[engine][1]

    def release(self, session_id: str) -> None:
        """Forget a session that has ended."""
        self.admission.release(session_id)
        self._leave_engine(session_id)

    def _leave_engine(self, session_id: str) -> None:
        for engine in self._watches:
            if session_id in engine.sessions:
                engine.release(session_id)

    async def close(self) -> None:
        """Stop watching the engines, and close their backends."""
        for watch in self._watches.values():
            watch.stop()
        for task in self._leaving.values():
            task.cancel()
        for engine in [*self.engines.values(), *self._leaving]:
            await engine.backend.close()

    async def _close_when_idle(self, engine: Engine) -> None:
        await asyncio.sleep(_LINGER_SECONDS)
        while engine.running:  # noqa: ASYNC110
            await asyncio.sleep(_LINGER_SECONDS)
        self._watches.pop(engine).stop()
        self._caches.pop(engine, None)
        await engine.backend.close()
        del self._leaving[engine]

    # Outages

    @property
    def outage(self) -> str | None:
        """Why no engine can serve. None if one can."""
        if self.has_healthy_engine():
            return None
        problems = " ".join(f"{engine.name}: {engine.problem}" for engine in self.engines.values())
        return f"No engine can be used. {problems or 'The pool is empty.'}"

    def has_healthy_engine(self, besides: Collection[Engine] = ()) -> bool:
        """Whether an engine can serve, apart from those in `besides`."""
        return any(not engine.problem and engine not in besides for engine in self.engines.values())

    def has_calls(self) -> bool:
        """Whether any call is held or running. If none is, a trainer may have taken the weights off the GPUs."""
        return any(gate.held for gate in self.gates) or any(engine.running for engine in self._watches)

    def uses_labels(self) -> bool:
        """Whether any engine has ever given its weights a label."""
        self._uses_labels |= any(real_label(engine.version) for engine in self._watches)
        return self._uses_labels

    def health_changed(self) -> None:
        """Tell the policies whether an engine can serve."""
        since = max((engine.problem_since for engine in self.engines.values()), default=time.monotonic())
        for gate in self.gates:
            gate.note_outage(self.outage, since)

    async def diagnose(self, engine: Engine) -> None:
        """Wait until it is known whether an engine on which a call has failed is down."""
        if watch := self._watches.get(engine):
            await asyncio.wait([watch.diagnose()])

    def is_frozen_under(self, session_id: str, must_sample: bool) -> asyncio.Task[bool] | None:
        """Ask whether the engine that a session has been waiting for is frozen. None if it wasn't waiting for one.

        With `must_sample`, so is one that answers but samples nothing, as when its trainer has paused it.
        """
        working = [engine for engine in self._watches if engine.is_working_for(session_id)]
        if not working:
            return None
        likeliest = max(working, key=lambda engine: (engine.is_down, engine.silent_seconds))
        if must_sample:
            return asyncio.create_task(is_stalled(likeliest.backend, self._model))
        return self._watches[likeliest].is_frozen()

    # Calls

    async def generate(
        self,
        job: Job,
        ticket: Ticket,
        on_tokens: OnTokens | None,
        failed_on: list[Engine],
        stays_on: Engine | None,
        borrowers_salt: str,
    ) -> Answer:
        """Make one engine call.

        The engines in `failed_on` are avoided. If this call fails too, its engine is added to them.
        `stays_on` has begun a reply that no other engine could take over. It finishes that even if it is leaving.
        """
        engine, cache = self._place(job.session_id, ticket, failed_on, stays_on)
        is_one_of_several = len(self.engines) > 1 or cache.rank is not None or engine.router
        seed = secrets.randbits(63) if is_one_of_several else None  # A seed slows some samplers.
        job = replace(job, routing_key=ticket.session.routing_key, rank=cache.rank, seed=seed)
        announced = self.gate.version
        try:
            await self._watches[engine].require_proven()
            answer = await engine.generate(job, on_tokens, self.gate.salt, borrowers_salt)
        except EngineUnavailable:
            failed_on.append(engine)
            if watch := self._watches.get(engine):
                watch.diagnose()
            raise
        self.holds.call_returned()
        if watch := self._watches.get(engine):
            watch.call_returned()
        is_settled = announced == self.gate.version and not (self.gate.paused or self.gate.adapter)
        if answer.generation.token_ids and is_settled:
            engine.warn_if_contradicted(announced)
        return answer

    def _place(
        self, session_id: str, ticket: Ticket, failed_on: list[Engine], stays_on: Engine | None
    ) -> tuple[Engine, Cache]:
        if stays_on in self._watches and not (stays_on.problem or stays_on in failed_on):
            return stays_on, self.admission.place(ticket, self.caches_of(stays_on))
        if outage := self.outage:
            raise EngineUnavailable(outage)
        cache = self.admission.place(ticket, self.usable_caches(failed_on))
        engine = self.engines[cache.engine]
        if session_id not in engine.sessions:
            self._leave_engine(session_id)
            engine.sessions.add(session_id)
        return engine, cache
