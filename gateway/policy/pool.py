"""Several engines as one. A session stays on one for its prefix cache, and moves when that one fails.

The pool holds calls through a pause, and through an outage: a time in which none of its engines can serve.
"""

import asyncio
import contextlib
import random
import secrets
import time
from collections.abc import Collection
from dataclasses import replace

from gateway.backends.base import Generation, Job, OnTokens, Server
from gateway.errors import Conflict, EngineUnavailable, NotFound, OutOfPatience
from gateway.policy.engine import Answer, Engine
from gateway.policy.homes import Cache, Homes, Membership
from gateway.policy.pause import Gate
from gateway.policy.probes import is_stalled
from gateway.policy.versions import Bracket, is_unlabelled, name_unlabelled_spans, real_label
from gateway.policy.watch import Watch
from gateway.templates.model import ChatModel
from recorder.requests import Cause

_LINGER_SECONDS = 2.0
_VERSION_QUERY_SECONDS = 2.0
_RELEASE_SECONDS_A_CALL = 0.005
_LONGEST_RELEASE_SECONDS = 5.0


class Pool:
    """The engines that sample the policy, by name. A call waits up to `patience` seconds for one that can serve."""

    def __init__(self, model: ChatModel, patience: float) -> None:
        self.engines: dict[str, Engine] = {}
        self.patience = patience
        self.checks_weights = False
        """The last resume asked for checks, so an engine that joins or returns has to pass them too."""
        self.has_had_an_engine = False
        self._model = model
        self._gate = Gate()
        self.holds = self._gate.holds
        self.holds.change(Cause.OUTAGE)
        self._watches: dict[Engine, Watch] = {}
        self._homes = Homes()
        self._leaving: dict[Engine, asyncio.Task[None]] = {}
        self._is_serving = asyncio.Event()
        self._held_calls = 0
        self._uses_labels = False

    # The pause

    @property
    def is_paused(self) -> bool:
        """Whether a trainer has asked for new engine calls to be held."""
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

    def pause(self, checks_weights: bool) -> None:
        """Hold new engine calls."""
        self.checks_weights = checks_weights
        self._gate.close()
        self.health_changed()

    async def drain(self, seconds: float | None) -> None:
        """In a pause, wait for the running calls: that long, or without limit for None."""
        if (
            seconds != 0 and self.is_paused
        ):  # Calls on an engine that is down would never end, so they are repeated later.
            for engine in self._watches:
                if engine.is_down:
                    engine.cut_calls(0)
        await self._gate.drain(seconds)

    async def resume(self, version: str | None, check: bool, salt: str) -> None:
        """Let the held calls go on, under a version and its salt. With `check`, the weights are tried first."""
        self._gate.version = version
        self._gate.salt = salt
        self.checks_weights = check
        try:
            if check:
                await asyncio.gather(*(self._watches[engine].check_weights() for engine in self.engines.values()))
        finally:
            self._open_gate()
        if version:
            await asyncio.gather(*(self._compare_version(engine, version) for engine in self.engines.values()))

    async def _compare_version(self, engine: Engine, announced: str) -> None:
        with contextlib.suppress(TimeoutError):
            if await asyncio.wait_for(engine.ask_version(), _VERSION_QUERY_SECONDS):
                engine.warn_if_contradicted(announced)

    def _open_gate(self) -> None:
        pause_seconds = self._gate.open()
        self.health_changed()
        for engine, watch in self._watches.items():
            engine.forgive_silence(pause_seconds)
            watch.look_again()

    # The engines

    async def add(self, engine: Engine) -> None:
        """Let an engine take calls."""
        watch = Watch(engine, self._model, self._gate, self)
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
        """Prefer other engines than the gateways of the other shards do, where loads are equal."""
        self._homes.stagger(shard)

    def release(self, session_id: str) -> None:
        """Forget which engine a session is on."""
        self._homes.release(session_id)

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
        return bool(self._held_calls) or any(engine.running for engine in self._watches)

    def uses_labels(self) -> bool:
        """Whether any engine has ever given its weights a label."""
        self._uses_labels |= any(real_label(engine.version) for engine in self._watches)
        return self._uses_labels

    def health_changed(self) -> None:
        """Hold or release the calls, and the sessions' clocks with them, as the pause and the engines now demand."""
        if self._gate.paused:
            self._is_serving.clear()
        elif self.has_healthy_engine():
            self.holds.change(None)
            self._is_serving.set()
        else:
            since = max((engine.problem_since for engine in self.engines.values()), default=time.monotonic())
            self.holds.change(Cause.OUTAGE, time.monotonic() - since)
            self._is_serving.clear()

    def unpaused_time(self) -> float:
        """The reading of a clock that stands still during pauses. Patience is measured on it."""
        return time.monotonic() - self._gate.paused_seconds

    async def wait_until_serving(self, deadline: float) -> None:
        """Wait out a pause, and an outage until the unpaused time `deadline`."""
        met_an_outage = False
        self._held_calls += 1
        try:
            while not self._is_serving.is_set():
                await self._gate.wait_until_open()
                if outage := self.outage:
                    met_an_outage = True
                    await self._wait_for_an_engine(outage, deadline)
            if met_an_outage:  # An engine that has just come back isn't met by every held call at once.
                spread = min(self._held_calls * _RELEASE_SECONDS_A_CALL, _LONGEST_RELEASE_SECONDS)
                await asyncio.sleep(random.uniform(0, spread))
        finally:
            self._held_calls -= 1

    async def _wait_for_an_engine(self, outage: str, deadline: float) -> None:
        seconds_left = deadline - self.unpaused_time()
        if seconds_left <= 0:
            raise OutOfPatience.of(outage, self.patience)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds_left):
                await self._is_serving.wait()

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
        on_tokens: OnTokens | None,
        failed_on: list[Engine],
        membership: Membership | None = None,
        stays_on: Engine | None = None,
    ) -> Answer:
        """Make one engine call, and label its tokens with their versions.

        The engines in `failed_on` are avoided. If this call fails too, its engine is added to them.
        `stays_on` has begun a reply that no other engine could take over. It finishes that even if it is leaving.
        """
        async with self._gate.passage():
            cache, routing_key = self._choose(job.session_id, membership, failed_on, stays_on)
            engine = cache.engine
            is_one_of_several = len(self.engines) > 1 or cache.rank is not None or engine.router
            seed = secrets.randbits(63) if is_one_of_several else None  # A seed slows some samplers.
            job = replace(job, routing_key=routing_key, rank=cache.rank, seed=seed)
            announced = self._gate.version
            try:
                await self._watches[engine].require_proven()
                answer = await engine.generate(job, on_tokens, self._gate.salt)
            except EngineUnavailable:
                failed_on.append(engine)
                if watch := self._watches.get(engine):
                    watch.diagnose()
                raise
        self.holds.call_returned()
        if watch := self._watches.get(engine):
            watch.call_returned()
        generation = answer.generation
        if generation.token_ids and announced == self._gate.version and not self._gate.paused:
            engine.warn_if_contradicted(announced)
        generation = await self._labelled(generation, answer.bracket, announced)
        spans_an_update = generation.straddles and isinstance(engine.backend, Server)
        has_stale_cache = answer.has_stale_cache or spans_an_update
        return answer._replace(generation=generation, has_stale_cache=has_stale_cache, announced=announced)

    async def _labelled(self, generation: Generation, own: Bracket | None, announced: str | None) -> Generation:
        """Announced versions stand in wherever the engine gives no label. `announced` stood when the call began."""
        if own:
            bracket = Bracket(own.before or announced, own.after or await self._gate.settled_version())
            return bracket.label(generation)
        if announced and is_unlabelled(generation):
            return Bracket(announced, await self._gate.settled_version()).label(generation)
        return name_unlabelled_spans(generation, announced)

    def _choose(
        self, session_id: str, membership: Membership | None, failed_on: list[Engine], stays_on: Engine | None
    ) -> tuple[Cache, str]:
        """Where a call goes, and its routing key."""
        home = self._homes.of(session_id)
        if stays_on in self._watches and not (stays_on.problem or stays_on in failed_on):
            if home and home.cache.engine is stays_on:
                return home.cache, home.routing_key
            return Cache(stays_on, None), session_id  # Another call has moved the session.
        if home:
            engine, rank = home.cache
            is_gone = engine in self._leaving or rank not in engine.ranks
            if not (is_gone or engine.problem or engine in failed_on):
                return home.cache, home.routing_key
        if outage := self.outage:
            raise EngineUnavailable(outage)
        healthy = [engine for engine in self.engines.values() if not engine.problem]
        fewest_failures = min(map(failed_on.count, healthy))
        best = [engine for engine in healthy if failed_on.count(engine) == fewest_failures]
        home = self._homes.place(session_id, membership, best)
        return home.cache, home.routing_key
