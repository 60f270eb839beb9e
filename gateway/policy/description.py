"""Finds out what an engine is, when it joins and whenever it comes back: by asking, and by a few one-token calls."""

import asyncio
import contextlib
import logging
from dataclasses import dataclass, replace
from typing import Any

from gateway.backends.base import Backend, Convention, EngineInfo, Server
from gateway.backends.context import ContextLimits, measure_limits
from gateway.backends.evidence import is_label
from gateway.errors import EngineError, EngineUnavailable, SetupError
from gateway.policy import features
from gateway.policy.features import PROBE_TEXT, is_outage, one_token_job, sample_probe
from gateway.policy.image_probe import ImageProbe
from gateway.policy.versions import ask_label, last_label
from gateway.templates.model import ChatModel
from gateway.templates.vocabulary import Vocabulary

log = logging.getLogger("tokentape")

_TIME_LIMIT = 60.0
_NOISE = 0.2  # Between two runs in bfloat16.
_SAMPLE_TEXT = "The quick brown fox, 1234567890 times:\n    def café(日本語): return '🦜'\n"
_ADDED_TOKENS_IN_A_SAMPLE = 128


@dataclass(frozen=True, slots=True)
class Description:
    """What is known of an engine before its first real call."""

    info: EngineInfo
    limits: ContextLimits | None
    version: str | None
    """The label that a server gives its weights."""
    image_probe: ImageProbe
    """It runs only when the engine is about to get its first image."""


async def describe(backend: Backend, model: ChatModel, known_limits: ContextLimits | None = None) -> Description:
    """Start a backend, and probe it for what it doesn't state. `known_limits` are from before it went away.

    A router that is trying an engine again shuts it out at the first call that fails or is refused. So the probe that
    has to be refused comes last, when the others have ended that trial, and behind a router it is made only once.
    """
    info = _as_text(await backend.start())
    if isinstance(backend, Server):
        await require_vocabulary(backend, model.vocabulary)
    if info.logprobs == "unknown":
        info = replace(info, logprobs=await probe_convention(backend, model))
    limits = ContextLimits.stated(info)
    version = None
    if isinstance(backend, Server):
        version = await _version(backend, model)
        if info.kind == "sglang" and not backend.repeats_itself:
            backend.repeats_itself = await features.passes(features.repeats_itself(backend, model))
        backend.unsupported |= await features.find_unsupported(backend, model, info.kind)
        limits = limits or (known_limits if backend.router else None) or await _measured_limits(backend, info, model)
    return Description(info, limits, version, ImageProbe(backend, model, info.kind))


async def require_vocabulary(server: Server, vocabulary: Vocabulary) -> bool:
    """Raise `SetupError` if ids mean other tokens to a server. Gives whether it could be asked.

    This comes before any id is sent, since one that SGLang doesn't know would take it down.
    """
    added = [token for token, token_id in vocabulary.added.items() if token_id < vocabulary.size]
    text = _SAMPLE_TEXT + " a ".join(added[:_ADDED_TOKENS_IN_A_SAMPLE])
    try:
        async with asyncio.timeout(_TIME_LIMIT):
            theirs = await server.tokenize(text)
    except TimeoutError:
        raise EngineUnavailable(f"The engine didn't tokenize a text in {_TIME_LIMIT:g} seconds.") from None
    except EngineError as error:
        if is_outage(error):
            raise
        return False
    # It may split or space words otherwise, begin with a token of its own, or read no control token in any text.
    ours = vocabulary.encode(text).tolist()
    is_in_range = all(0 <= token_id < vocabulary.size for token_id in theirs)
    has_our_meaning = is_in_range and _letters(vocabulary.decode(ours)) in _letters(vocabulary.decode(theirs))
    our_control_ids = set(vocabulary.added.values()).intersection(ours)
    found = our_control_ids.intersection(theirs)
    if not has_our_meaning or (found and found != our_control_ids):
        raise SetupError(
            f"The engine at {server.url} has another vocabulary: it encodes text otherwise than the model that was "
            f"named. It serves {server.model!r}."
        )
    return True


def _letters(text: str) -> str:
    return "".join(text.split())


async def probe_convention(backend: Backend, model: ChatModel) -> Convention:
    """Find out which distribution an engine takes its logprobs from, which depends on its flags.

    The likeliest token is scored twice: greedily, which every engine reports raw, and then hot under a tiny top-p.
    Raw logprobs come out the same, those after temperature come out lower, and those after top-p come out 0.
    """
    try:
        raw = await _first_logprob(backend, model)
        hot = await _first_logprob(backend, model, temperature=2.0, top_p=1e-6)
    except EngineError as error:
        if is_outage(error) and isinstance(backend, Server):  # It is asked again when it is up.
            raise
        log.warning("The engine's logprob convention is recorded as unknown. Its probe failed: %r", error)
        return "unknown"
    if raw is not None and hot is not None and raw < -2 * _NOISE:
        if hot > -1e-4:
            return "after_top_p"
        if abs(hot - raw) < _NOISE:
            return "raw"
        if hot < raw - 2 * _NOISE:
            return "after_temperature"
    log.warning("The engine's logprob convention is recorded as unknown. Its probe gave %s, then %s.", raw, hot)
    return "unknown"


async def _first_logprob(backend: Backend, model: ChatModel, **sampling: float) -> float | None:
    generation = await sample_probe(backend, one_token_job(model, **sampling))
    return next(iter(generation.logprobs), None)


async def _measured_limits(server: Server, info: EngineInfo, model: ChatModel) -> ContextLimits | None:
    try:
        async with asyncio.timeout(_TIME_LIMIT):
            return await measure_limits(server, info, model.vocabulary.encode(PROBE_TEXT))
    except TimeoutError:
        raise EngineUnavailable(f"The engine sampled nothing in {_TIME_LIMIT:g} seconds.") from None


async def _version(server: Server, model: ChatModel) -> str | None:
    """Some stacks give the label only with an answer."""
    with contextlib.suppress(EngineError):
        label = await ask_label(server) or last_label(await sample_probe(server, one_token_job(model)))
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
