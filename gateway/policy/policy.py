"""The model and the engines that sample it."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any

from gateway.backends.base import Backend
from gateway.errors import ContextOverflow, EngineUnavailable, InvalidRequest, SetupError
from gateway.options import Sampling
from gateway.policy import watch
from gateway.policy.engine import Engine
from gateway.policy.pool import Pool
from gateway.scheduler.scheduler import Scheduling
from gateway.templates.model import ChatModel

log = logging.getLogger("tokentape")

EMBEDDED = "embedded"
"""The embedded engine's name in the pool."""

Connect = Callable[[], Awaitable[Backend]]


class Policy:
    """A model's text, the pool of its engines, and the context that they leave for a stream.

    Args:
        model: The tokenizer, the template and the family.
        context_length: What to take in place of the model's own.
        scheduling: How its calls are held.
    """

    def __init__(
        self, model: ChatModel, context_length: int | None = None, scheduling: Scheduling | None = None
    ) -> None:
        self.model = model
        self.pool = Pool(model, scheduling or Scheduling())
        self.scheduler = self.pool.scheduler
        self._own_context_length = context_length or model.files.context_length
        self._expected: dict[str, asyncio.Task[None]] = {}
        self._first_tries: dict[str, asyncio.Future[Exception | None]] = {}
        self._absences: dict[str, str] = {}

    @property
    def context_length(self) -> int:
        """The smallest of the model's and of those of the engines that are in the pool now. 0 if none is known."""
        shortest = self._own_context_length or 0
        for engine in self.pool.engines.values():
            if engine.limits and (not shortest or 0 < engine.limits.length < shortest):
                shortest = engine.limits.length
        return shortest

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
            return " ".join([outage, *self._absences.values()])
        if self.pool.is_paused:
            return "The gateway is paused, until POST /policy/resume."
        return None

    def room_after(self, prompt_tokens: int, limit: int | None = None) -> int:
        """How many tokens can be sampled after a prompt, within the context and a `limit` on the two together."""
        length = self.context_length
        if limit:
            length = min(length, limit)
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
        deadline = self.scheduler.unpaused_time() + self.pool.patience
        while not self.pool.engines:
            await self.scheduler.wait_until_serving(deadline)

    async def add_engine(self, name: str, backend: Backend, labels: Mapping[str, str] | None = None) -> Engine:
        """Start a backend and let it take calls. It is the policy's from here on, and is closed if it can't be used."""
        try:
            engine = await Engine.start(name, backend, self.model, dict(labels or {}))
            info = engine.info
            if not (self._own_context_length or engine.limits):
                raise SetupError("Neither the model nor the engine states a context length. Give --context-length.")
            await self.pool.add(engine)
        except BaseException:
            await backend.close()
            raise
        stack = f"{info.kind} behind {engine.router.name}" if engine.router else info.kind
        log.info(
            f"Serving {self.model.files.name} on {name}: family {self.model.family.name}, engine {stack}, "
            f"context {self.context_length} tokens, logprobs {info.logprobs}."
        )
        return engine

    def expect_engine(self, name: str, connect: Connect, labels: Mapping[str, str]) -> None:
        """Keep trying to add an engine, in the background, until it is up."""
        if name not in self.pool.engines and name not in self._expected:
            self._first_tries[name] = first_try = asyncio.get_running_loop().create_future()
            self._absences[name] = f"The engine at {name} hasn't answered yet."
            self._expected[name] = asyncio.create_task(self._add_once_up(name, connect, labels, first_try))

    async def first_tries(self, names: Iterable[str]) -> None:
        """Wait until these engines have been tried once. Raises if one is there and can't be used."""
        for name in self._first_tries.keys() & names:
            if error := await asyncio.shield(self._first_tries[name]):
                raise error

    def remove_engine(self, name: str) -> None:
        """Take an engine out of the pool, or stop waiting for it."""
        if name in self._expected:
            self._expected.pop(name).cancel()
            del self._absences[name]
            if name not in self.pool.engines:
                return
        self.pool.remove(name)

    async def load_weights(self, source: str | Mapping[str, Any], version: str) -> None:
        """Give the embedded engine new weights, as a folder or a state dict, under the label `version`."""
        engine = self.pool.engines.get(EMBEDDED)
        if not engine or not hasattr(engine.backend, "load_weights"):
            raise InvalidRequest("Only the embedded engine takes weights from the gateway. Update a server directly.")
        await engine.backend.load_weights(source, version)
        await engine.ask_version()

    async def close(self) -> None:
        """Stop waiting for engines, and close those that are there."""
        for task in self._expected.values():
            task.cancel()
        await asyncio.gather(*self._expected.values(), return_exceptions=True)
        await self.pool.close()

    async def _add_once_up(
        self, name: str, connect: Connect, labels: Mapping[str, str], first_try: asyncio.Future[Exception | None]
    ) -> None:
        while name not in self.pool.engines:
            try:
                engine = await self.add_engine(name, await connect(), labels)
                if not self.pool.version:
                    engine.warn_if_unversioned()
            except Exception as error:  # Whatever answers at that address, the tries have to go on.
                if not (first_try.done() or isinstance(error, EngineUnavailable)):
                    first_try.set_result(error)
                elif str(error) != self._absences[name]:
                    log.warning("%s Turns are held until an engine is up.", f"{str(error).rstrip('.')}.")
                    self._absences[name] = str(error)
            if not first_try.done():
                first_try.set_result(None)
            if name not in self.pool.engines:
                await asyncio.sleep(watch.RECHECK_SECONDS)
        del self._expected[name]
        del self._absences[name]
