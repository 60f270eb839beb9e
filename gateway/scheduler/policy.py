"""A policy: the model, its pause and its version, and the engines that sample it."""

import asyncio
import contextlib
import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from gateway.backends import watch
from gateway.backends.base import Backend, Job, OnTokens, Server
from gateway.backends.connect import connect
from gateway.backends.engine import Answer, Engine
from gateway.backends.versions import Bracket, is_unlabelled, name_unlabelled_spans
from gateway.errors import ContextOverflow, EngineUnavailable, InvalidRequest, NotFound, SetupError
from gateway.options import Sampling
from gateway.scheduler.admission import Ticket
from gateway.scheduler.holds import Gate, Slots
from gateway.scheduler.pool import Pool
from gateway.settings import GatewaySettings
from gateway.templates.model import ChatModel
from recorder.requests import Cause
from recorder.run import EngineAddress, PolicyState
from recorder.terms import DEFAULT_POLICY

log = logging.getLogger("tokentape")

EMBEDDED = "embedded"
"""The embedded engine's name in the pool."""


@dataclass(slots=True)
class _Expected:
    """An engine that isn't up yet. `first_try` gives its error, if it is there and can't be used."""

    tries: asyncio.Task[None]
    first_try: asyncio.Future[Exception | None]
    why_absent: str


class Policy:
    """A model's text, with the pause and the version of some weights, and the engines that sample them.

    The one that a gateway loads is the default policy, and gives the others by `named`. It is their `lender`: they
    borrow its engines until they have been given their own.

    Attributes:
        pool: The engines that sample it: `own_pool`, or the lender's.
        slots: The gateway's, which all policies share.
        others: The named policies that have been asked for.
        awaits_orders: Whether those begin paused, because no coordinator has said yet how they stand.
    """

    def __init__(self, model: ChatModel, settings: GatewaySettings, lender: "Policy | None" = None) -> None:
        self.model = model
        self.settings = settings
        self.gate = Gate(settings.engine_patience)
        self.holds = self.gate.holds
        self.own_pool = Pool(model, settings, self.gate)
        self.pool: Pool = lender.pool if lender else self.own_pool
        self.slots: Slots = lender.slots if lender else Slots(settings.max_running_turns)
        self.others: dict[str, Policy] = {}
        self.awaits_orders = False
        self._lender = lender
        self._own_context_length = settings.context_length or model.files.context_length
        self._expected: dict[str, _Expected] = {}
        self.pool.gates.add(self.gate)
        self.pool.health_changed()

    def named(self, name: str) -> "Policy":
        """This default policy, or another that shares its model."""
        if name == DEFAULT_POLICY:
            return self
        if name not in self.others:
            other = self.others[name] = Policy(self.model, self.settings, self)
            other.holds.carry_over(self.holds.seconds())  # So only the difference between the two has to be saved.
            other.gate.salt = name
            other.own_pool.first_choice = self.pool.first_choice
            if self.holds.is_stopping:
                other.holds.stop()
            if self.awaits_orders:
                other.holds.change(Cause.PAUSE)
        return self.others[name]

    def with_others(self) -> list["Policy"]:
        """This default policy and the named ones."""
        return [self, *self.others.values()]

    def release(self, session_id: str) -> None:
        """Forget a session that has ended."""
        self.own_pool.release(session_id)
        if self._lender:
            self._lender.release(session_id)

    # The pause and the version

    def await_orders(self) -> None:
        """Hold every policy's calls until it has been told to `follow`."""
        self.awaits_orders = True
        self.holds.change(Cause.PAUSE)

    async def follow(self, state: PolicyState, last: PolicyState | None, salt: str, keys: Mapping[str, str]) -> None:
        """Take on what the trainer has said since the `last` state. `keys` are those of engines that have their own."""
        if state.has_own_engines:  # The calls that are being held go to those too.
            self.pool.gates.remove(self.gate)
            self.pool = self.own_pool
            self.pool.gates.add(self.gate)
            self.pool.health_changed()
        for url in (last.engines.keys() if last else set()) - state.engines.keys():
            with contextlib.suppress(NotFound):
                self.remove_engine(url)
        for url, address in state.engines.items():
            if url not in self.own_pool.engines and url not in self._expected:
                tries = asyncio.create_task(self._add_once_up(address, keys.get(url)))
                self._expected[url] = _Expected(tries, asyncio.Future(), f"The engine at {url} hasn't answered yet.")
        self.gate.adapters.update(state.adapters.items())
        self.own_pool.checks_weights = state.check
        if state.paused:
            self.holds.change(Cause.PAUSE)
        elif not last or last.resumed_at != state.resumed_at:
            self.gate.version, self.gate.adapter = state.version, state.adapter
            self.gate.salt = f"{salt} {state.changed_at}"
            await self.own_pool.resume()

    async def drain(self, seconds: float | None) -> None:
        """In a pause, wait for the running calls: that long, or without limit for None."""
        if seconds != 0 and self.gate.paused:
            self.pool.cut_calls_that_are_stuck()
        await self.gate.drain(seconds)

    async def generate(
        self, job: Job, ticket: Ticket, on_tokens: OnTokens | None, failed_on: list[Engine], stays_on: Engine | None
    ) -> Answer:
        """Make one call, as `Pool.generate` does, and label its tokens with their versions.

        Announced versions stand in wherever the engine gives no label. A borrowed engine's labels are another policy's.
        An adapter that was announced keeps its version, whatever is announced after it.
        """
        async with self.gate.passage():
            adapter = job.adapter or self.gate.adapter
            job = replace(job, adapter=adapter)
            announced = self.gate.adapters.get(adapter, self.gate.version)
            borrows = self.pool is not self.own_pool
            salt = self.gate.salt if borrows else ""
            answer = await self.pool.generate(job, ticket, on_tokens, failed_on, stays_on, salt)
        generation, own = answer.generation, answer.bracket
        if borrows or adapter in self.gate.adapters or (not own and announced and is_unlabelled(generation)):
            own = Bracket(None, None)
        if own:
            after = own.after or self.gate.adapters.get(adapter, await self.gate.settled_version())
            generation = Bracket(own.before or announced, after).label(generation)
        else:
            generation = name_unlabelled_spans(generation, announced)
        spans_an_update = generation.straddles and isinstance(answer.engine.backend, Server)
        has_stale_cache = answer.has_stale_cache or spans_an_update
        return answer._replace(
            generation=generation, has_stale_cache=has_stale_cache, announced=announced, adapter=adapter
        )

    # The engines, and the context that they leave for a stream

    @property
    def context_length(self) -> int:
        """The smallest of the model's and of those of the engines that are in the pool now. 0 if none is known."""
        lengths = [engine.limits.length for engine in self.pool.engines.values() if engine.limits]
        return min(filter(None, [self._own_context_length, *lengths]), default=0)

    @property
    def longest_prompt(self) -> int:
        """The most prompt tokens that every engine accepts."""
        engines = self.pool.engines.values()
        reserved = max((engine.info.reserved_tokens for engine in engines), default=1)
        own_limits = [engine.limits.longest_prompt for engine in engines if engine.limits]
        return min([self.context_length - reserved, *own_limits])

    @property
    def longest_live_call(self) -> int | None:
        """How many tokens to ask for at once under live delivery. None if no engine needs such a limit."""
        limits = [engine.info.longest_live_call for engine in self.pool.engines.values()]
        return min(filter(None, limits), default=None)

    @property
    def why_not_serving(self) -> str | None:
        """Why turns are being held. None if they aren't."""
        if outage := self.pool.outage:
            return " ".join([outage, *(each.why_absent for each in self._expected.values())])
        if self.gate.paused:
            return "The gateway is paused, until POST /policy/resume."
        return None

    def room_after(self, prompt_tokens: int, limit: int | None = None) -> int:
        """How many tokens can be sampled after a prompt, within the context and a `limit` on the two together."""
        length = min(self.context_length, limit or self.context_length)
        longest_prompt = min(self.longest_prompt, length - 1)
        if prompt_tokens > length:
            raise ContextOverflow.of(prompt_tokens, length)
        if prompt_tokens > longest_prompt:
            raise ContextOverflow.of(prompt_tokens, longest_prompt)
        return length - prompt_tokens

    def check_sampling(self, sampling: Sampling) -> None:
        """Refuse a session's sampling if the model or one of the engines can't follow it."""
        self.model.check_stop_ids(sampling.stop_token_ids)
        for engine in self.pool.engines.values():
            if problem := engine.why_unsupported(sampling):
                raise InvalidRequest(f"The engine {engine.name} can't sample so. {problem}")

    async def require_engine(self) -> None:
        """Wait for an engine if the pool is empty, since the context length is unknown until one joins."""
        deadline = self.gate.unpaused_time() + self.gate.patience
        while not self.pool.engines:
            await self.gate.wait_until_serving(deadline)

    async def add_engine(self, name: str, backend: Backend, labels: Mapping[str, str] | None = None) -> Engine:
        """Start a backend and let it take calls. It is the policy's from here on, and is closed if it can't be used."""
        try:
            engine = await Engine.start(name, backend, self.model, dict(labels or {}))
            info = engine.info
            if not (self._own_context_length or engine.limits):
                raise SetupError("Neither the model nor the engine states a context length. Give --context-length.")
            await self.own_pool.add(engine)
        except BaseException:
            await backend.close()
            raise
        stack = f"{info.kind} behind {engine.router.name}" if engine.router else info.kind
        log.info(
            f"Serving {self.model.files.name} on {name}: family {self.model.family.name}, engine {stack}, "
            f"context {self.context_length} tokens, logprobs {info.logprobs}."
        )
        return engine

    async def add_server(self, address: EngineAddress, key: str | None) -> Engine:
        """Add the engine at an address. The gateway's flags stand in for what isn't said of it."""
        flags = self.settings
        kind, key = address.backend or flags.backend, key or flags.engine_key
        backend = await connect(address.url, kind, flags.engine_timeout, key)
        return await self.add_engine(address.url, backend, flags.labels | address.labels)

    async def first_tries(self, names: Iterable[str]) -> None:
        """Wait until these engines have been tried once. Raises if one is there and can't be used."""
        for first_try in [self._expected[name].first_try for name in names if name in self._expected]:
            if error := await asyncio.shield(first_try):
                raise error

    def remove_engine(self, name: str) -> None:
        """Take an engine out of the pool, or stop waiting for it."""
        if name in self._expected:
            self._expected.pop(name).tries.cancel()
            if name not in self.own_pool.engines:
                return
        self.own_pool.remove(name)

    async def load_weights(self, source: str | Mapping[str, Any], version: str) -> None:
        """Give the embedded engine new weights, as a folder or a state dict, under the label `version`."""
        engine = self.pool.engines.get(EMBEDDED)
        if not engine or not hasattr(engine.backend, "load_weights"):
            raise InvalidRequest(
                "Only the embedded engine takes weights from the gateway. Update a server, or resume with an adapter."
            )
        await engine.backend.load_weights(source, version)
        await engine.ask_version()

    async def close(self) -> None:
        """Stop waiting for engines, and close those that are there."""
        tries = [each.tries for each in self._expected.values()]
        for task in tries:
            task.cancel()
        await asyncio.gather(*tries, return_exceptions=True)
        await self.own_pool.close()
        for other in self.others.values():
            await other.close()

    async def _add_once_up(self, address: EngineAddress, key: str | None) -> None:
        name = address.url
        expected = self._expected[name]
        first_try = expected.first_try
        while name not in self.pool.engines:
            try:
                engine = await self.add_server(address, key)
                if not self.gate.version:
                    engine.warn_if_unversioned()
            except Exception as error:  # Whatever answers at that address, the tries have to go on.
                if not (first_try.done() or isinstance(error, EngineUnavailable)):
                    first_try.set_result(error)
                elif str(error) != expected.why_absent:
                    log.warning("%s Turns are held until an engine is up.", f"{str(error).rstrip('.')}.")
                    expected.why_absent = str(error)
            if not first_try.done():
                first_try.set_result(None)
            if name not in self.pool.engines:
                await asyncio.sleep(watch.RECHECK_SECONDS)
        del self._expected[name]
