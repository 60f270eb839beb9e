"""Finds out what an engine is, when it joins and whenever it comes back: by asking, and by a few one-token calls."""

import asyncio
import contextlib
from dataclasses import dataclass, replace
from typing import Any

from gateway.backends.base import Backend, EngineInfo, Server
from gateway.backends.context import ContextLimits, measure_limits
from gateway.backends.evidence import is_label
from gateway.errors import EngineError, EngineUnavailable
from gateway.policy.convention import PROBE_TEXT, probe_convention
from gateway.policy.features import find_dropped_shaping, one_token_job, sample_probe
from gateway.policy.image_probe import ImageProbe
from gateway.policy.versions import ask_label, last_label
from gateway.templates.model import ChatModel

_TIME_LIMIT = 60.0


@dataclass(frozen=True, slots=True)
class Description:
    """What is known of an engine before its first real call."""

    info: EngineInfo
    limits: ContextLimits | None
    dropped_fields: frozenset[str]
    """Those that shape a reply, and are lost in the router."""
    version: str | None
    """The label that a server gives its weights."""
    image_probe: ImageProbe
    """It runs only when the engine is about to get its first image."""


async def describe(backend: Backend, model: ChatModel) -> Description:
    """Start a backend, and probe it for what it doesn't state."""
    info = _as_text(await backend.start())
    prompt = model.vocabulary.encode(PROBE_TEXT)
    try:
        async with asyncio.timeout(_TIME_LIMIT):
            limits = ContextLimits.stated(info) or await measure_limits(backend, info, prompt)
    except TimeoutError:
        raise EngineUnavailable(f"The engine sampled nothing in {_TIME_LIMIT:g} seconds.") from None
    if info.logprobs == "unknown":
        info = replace(info, logprobs=await probe_convention(backend, prompt))
    dropped_fields = await find_dropped_shaping(backend, model)
    version = await _version(backend, model)
    return Description(info, limits, dropped_fields, version, ImageProbe(backend, model, info.kind))


async def _version(backend: Backend, model: ChatModel) -> str | None:
    """Some stacks give the label only with an answer."""
    if isinstance(backend, Server):
        with contextlib.suppress(EngineError):
            label = await ask_label(backend) or last_label(await sample_probe(backend, one_token_job(model)))
            if is_label(label):
                return label
    return None


def _as_text(info: EngineInfo) -> EngineInfo:
    """Make what goes into each turn's provenance recordable, since a server can describe itself with any JSON."""
    spelled: dict[str, Any] = {}
    for name in ("kind", "model", "version", "dtype", "quantization"):
        value = getattr(info, name)
        if value is not None and not is_label(value):
            spelled[name] = ascii(value)[:200]
    return replace(info, **spelled)
