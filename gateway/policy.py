"""The model and the engine that samples it."""

import asyncio
import logging
from dataclasses import dataclass, replace
from typing import Any

from gateway.backends.base import Backend, EngineInfo
from gateway.backends.connect import connect
from gateway.backends.convention import PROBE_TEXT, probe_convention
from gateway.backends.embedded import require_local_extra
from gateway.errors import ContextOverflow, SetupError
from gateway.settings import GatewaySettings
from gateway.templates.checks import PLAIN_CHAT, check_template
from gateway.templates.files import load_model_files
from gateway.templates.model import ChatModel

log = logging.getLogger("tokentape")


@dataclass(frozen=True, slots=True)
class Policy:
    model: ChatModel
    backend: Backend
    engine: EngineInfo
    context_length: int

    @property
    def longest_prompt(self) -> int:
        return self.context_length - self.engine.reserved_tokens

    def room_after(self, prompt_tokens: int) -> int:
        """How many tokens can be sampled after a prompt."""
        if prompt_tokens > self.longest_prompt:
            passed = self.context_length if prompt_tokens > self.context_length else self.longest_prompt
            raise ContextOverflow.of(prompt_tokens, passed)
        return self.context_length - prompt_tokens

    def provenance(self) -> dict[str, Any]:
        engine = self.engine
        return {
            "engine": engine.kind,
            "engine_version": engine.version,
            "model": engine.model,
            "dtype": engine.dtype,
            "logprobs": engine.logprobs,
        }


async def load_policy(settings: GatewaySettings) -> Policy:
    if not settings.engines:
        require_local_extra("With no --engine, the gateway runs the model itself, and")
    model = await asyncio.to_thread(
        lambda: ChatModel(load_model_files(settings.model, settings.chat_template), settings.family)
    )
    _require_a_sound_splice(model)
    backend = await _backend(settings, model)
    try:
        return await start_policy(model, backend, settings.context_length)
    except BaseException:
        await backend.close()
        raise


async def start_policy(model: ChatModel, backend: Backend, context_length: int | None = None) -> Policy:
    engine = await backend.start()
    if engine.logprobs == "unknown":
        engine = replace(engine, logprobs=await probe_convention(backend, model.vocabulary.encode(PROBE_TEXT)))
    lengths = [length for length in (context_length or model.files.context_length, engine.context_length) if length]
    if not lengths:
        raise SetupError("Neither the model nor the engine states a context length. Give --context-length.")
    log.info(
        "Serving %s: family %s, engine %s, context %d tokens, logprobs %s.",
        model.files.name, model.family.name, engine.kind, min(lengths), engine.logprobs,
    )  # fmt: skip
    return Policy(model, backend, engine, min(lengths))


def _require_a_sound_splice(model: ChatModel) -> None:
    for finding in check_template(model):
        if finding.status == "failed" and finding.check in PLAIN_CHAT:
            raise SetupError(f"The model fails the check {finding.check!r}. {finding.detail}")
        if finding.status == "failed":
            log.warning("The model fails the check %r. %s", finding.check, finding.detail)


async def _backend(settings: GatewaySettings, model: ChatModel) -> Backend:
    if settings.engines:
        return await connect(settings.engines[0], settings.backend, settings.engine_timeout)
    from gateway.backends.embedded.engine import EmbeddedEngine
    from gateway.backends.embedded.weights import load_network

    network = await asyncio.to_thread(load_network, settings.model, settings.device, settings.dtype)
    return EmbeddedEngine(network, model, settings.seed)
