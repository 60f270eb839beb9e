"""The model and the engines that sample it."""

import asyncio
import logging
from collections.abc import Mapping
from typing import Any

from gateway.backends.base import Backend
from gateway.backends.connect import connect
from gateway.backends.embedded import require_local_extra
from gateway.errors import ContextOverflow, EngineUnavailable, InvalidRequest, SetupError
from gateway.options import Sampling
from gateway.policy.engine import Engine
from gateway.policy.pool import Pool
from gateway.settings import GatewaySettings, engine_url
from gateway.templates.checks import PLAIN_CHAT, check_template
from gateway.templates.files import load_model_files
from gateway.templates.model import ChatModel

log = logging.getLogger("tokentape")

EMBEDDED = "embedded"


class Policy:
    def __init__(self, model: ChatModel, context_length: int | None = None) -> None:
        self.model = model
        self.pool = Pool(model)
        self.context_length = context_length or model.files.context_length or 0
        """The smallest of the model's and of any engine's so far. It never grows."""
        self._reserved_tokens = 1
        self._warnings: set[str] = set()

    @property
    def longest_prompt(self) -> int:
        return self.context_length - self._reserved_tokens

    def room_after(self, prompt_tokens: int, limit: int | None = None) -> int:
        """How many tokens can be sampled after a prompt, within the context and a `limit` on the two together."""
        length = min(self.context_length, limit or self.context_length)
        if prompt_tokens > (longest := min(self.longest_prompt, length - 1)):
            raise ContextOverflow.of(prompt_tokens, length if prompt_tokens > length else longest)
        return length - prompt_tokens

    async def require_an_engine(self) -> None:
        """The context length comes with the first. A replica is given its engines while it is still paused."""
        if not self.pool.engines:
            async with self.pool.gate.passage():
                if not self.pool.engines:
                    raise EngineUnavailable("No engine can be used. The pool is empty.")

    async def add_engine(self, name: str, backend: Backend, labels: Mapping[str, str] | None = None) -> Engine:
        """The backend is the policy's from here on, and is closed if it can't be used."""
        try:
            engine = await Engine.started(name, backend, self.model, dict(labels or {}))
            info = engine.info
            if not (self.context_length or info.context_length):
                raise SetupError("Neither the model nor the engine states a context length. Give --context-length.")
            await self.pool.add(engine)
        except BaseException:
            await backend.close()
            raise
        self.context_length = min(filter(None, (self.context_length, info.context_length)))
        self._reserved_tokens = max(self._reserved_tokens, info.reserved_tokens)
        log.info(
            "Serving %s on %s: family %s, engine %s, context %d tokens, logprobs %s.",
            self.model.files.name, name, self.model.family.name, info.kind, self.context_length, info.logprobs,
        )  # fmt: skip
        return engine

    async def load_weights(self, source: str | Mapping[str, Any], version: str) -> None:
        engine = self.pool.engines.get(EMBEDDED)
        if not engine or not hasattr(engine.backend, "load_weights"):
            raise InvalidRequest("Only the embedded engine takes weights from the gateway. Update a server directly.")
        await engine.backend.load_weights(source, version)

    def warn_if_unsuited(self, engine: Engine, sampling: Sampling) -> None:
        """Once for each way in which recorded logprobs aren't those of the distribution that was sampled."""
        convention = engine.info.logprobs
        left_out = ["the temperature"] * (sampling.temperature not in (0, 1) and convention in ("raw", "unknown"))
        left_out += ["the cut by top-p, top-k or min-p"] * (sampling.cuts and convention != "after_top_p")
        warning = f"The logprobs of {engine.name} are {convention}, so they may leave out {' and '.join(left_out)}."
        if left_out and warning not in self._warnings:
            self._warnings.add(warning)
            log.warning("%s The trainer has to compute its own the same way. See docs/engines.md.", warning)


async def load_policy(settings: GatewaySettings, given: Mapping[str, Backend] | None = None) -> Policy:
    """`given` are backends that have no address, by name."""
    if not (settings.engines or given):
        require_local_extra("With no --engine, the gateway runs the model itself, and")
    model = await asyncio.to_thread(
        lambda: ChatModel(load_model_files(settings.model, settings.chat_template), settings.family)
    )
    _require_a_sound_splice(model)
    await asyncio.to_thread(model.vocabulary.speed_up)
    policy = Policy(model, settings.context_length)
    if settings.is_replica:
        await policy.pool.gate.pause(0)
        return policy
    try:
        for url in settings.engines:
            backend = await connect(url, settings.backend, settings.engine_timeout, settings.engine_key)
            await policy.add_engine(engine_url(url), backend, settings.labels)
        for name, own in (given or {}).items():
            await policy.add_engine(name, own, settings.labels)
        if not (settings.engines or given):
            await policy.add_engine(EMBEDDED, await asyncio.to_thread(_embedded, settings, model), settings.labels)
    except BaseException:
        await policy.pool.close()
        raise
    return policy


def _require_a_sound_splice(model: ChatModel) -> None:
    for finding in check_template(model):
        if finding.status == "failed" and finding.check in PLAIN_CHAT:
            raise SetupError(f"The model fails the check {finding.check!r}. {finding.detail}")
        if finding.status == "failed":
            log.warning("The model fails the check %r. %s", finding.check, finding.detail)


def _embedded(settings: GatewaySettings, model: ChatModel) -> Backend:
    from gateway.backends.embedded.engine import EmbeddedEngine
    from gateway.backends.embedded.weights import load_network

    return EmbeddedEngine(load_network(settings.model, settings.device, settings.dtype), model, settings.seed)
