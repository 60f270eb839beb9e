"""Tries an engine: that it answers, and after an update that it has the right weights and that they work."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Awaitable
from statistics import fmean

from gateway.backends import evidence
from gateway.backends.base import Backend, Generation, Job, Server
from gateway.errors import BadEvidence, EngineError, EngineUnavailable
from gateway.options import PLAIN, LoopGuard
from gateway.policy.features import PROBE_TEXT, one_token_job, sample_probe
from gateway.policy.repetition import is_looping
from gateway.policy.versions import ask_label, last_label, real_label
from gateway.templates.inputs import TemplateInputs
from gateway.templates.model import ChatModel
from recorder.messages import Message

QUESTION = Message("user", "Say in one sentence what the sun is.")

PING_SECONDS = 3.0

_GREEDY = PLAIN.model_copy(update={"temperature": 0.0})
_LOOP = LoopGuard(longest_ngram=4, repeats=4, min_tokens=16)
_LOWEST_MEAN_LOGPROB = -5.0  # Of the likeliest tokens. Working models stay above -2, and noise is near -10.


async def ping(backend: Backend, model: ChatModel) -> None:
    """Ask the engine whether it is alive, which a busy one answers too. Raises `EngineUnavailable` if it isn't."""
    try:
        await _promptly(backend.ping())
    except EngineUnavailable:
        if not await _another_engine_answers(backend, model):
            raise


async def reach(backend: Backend) -> None:
    """Raise `EngineUnavailable` if a server doesn't answer at all. This asks nothing of its GPU."""
    if isinstance(backend, Server):
        await _promptly(backend.reach())


async def _promptly(probe: Awaitable[None]) -> None:
    try:
        async with asyncio.timeout(PING_SECONDS):
            await probe
    except TimeoutError:
        raise EngineUnavailable(f"The engine didn't answer a health probe in {PING_SECONDS:g} seconds.") from None


async def _another_engine_answers(backend: Backend, model: ChatModel) -> bool:
    """A router passes a health probe to its first engine only, but tries a real call on the others too."""
    if not isinstance(backend, Server):
        return False
    with contextlib.suppress(EngineError, TimeoutError):
        async with asyncio.timeout(PING_SECONDS):
            if await backend.count_engines() > 1:
                await sample_probe(backend, one_token_job(model))
                return True
    return False


async def check_answers(backend: Backend, model: ChatModel) -> None:
    """Raise `EngineUnavailable` unless the engine is alive and answers a call for one token.

    An answer that is a refusal or is wrong is no outage. The calls that get one fail for that reason.
    """
    await ping(backend, model)
    try:
        await _sample(backend, model, PROBE_TEXT, max_tokens=1)
    except EngineUnavailable:
        raise
    except EngineError:
        pass


async def is_stalled(backend: Backend, model: ChatModel) -> bool:
    """Whether the engine fails to sample one token promptly."""
    try:
        await _promptly(check_answers(backend, model))
    except EngineUnavailable:
        return True
    return False


async def check_weights(backend: Backend, model: ChatModel, version: str | None, needs_label: bool) -> str | None:
    """What is wrong with the engine's weights, which should be `version`. An engine that doesn't answer raises.

    With `needs_label`, the trainer labels the weights that it loads, so an engine without a label has missed them.
    """
    text = model.renderer.opening([QUESTION], TemplateInputs(), Counter())
    try:
        answer = await _sample(backend, model, text, max_tokens=32)
    except BadEvidence as error:
        return str(error)

    reported = last_label(answer) or await ask_label(backend)
    if version and reported != version and (needs_label or real_label(reported)):
        has = f"version {reported}" if reported else "no version"
        return f"It reports {has}, and {version} was announced."
    if _is_degenerate(answer):
        return f"Its answer to a probe is degenerate: {model.vocabulary.decode(answer.token_ids)!r}"
    return None


async def _sample(backend: Backend, model: ChatModel, text: str, max_tokens: int) -> Generation:
    job = Job("probe", model.vocabulary.encode(text), _GREEDY, max_tokens, model.stop_ids)
    generation = await sample_probe(backend, job)
    evidence.check(generation, job, model.vocabulary.size)
    return generation


def _is_degenerate(answer: Generation) -> bool:
    """Whether it is nothing, a loop or noise."""
    if len(answer.token_ids) < 2 or is_looping(answer.token_ids, _LOOP):
        return True
    return fmean(logprob or 0.0 for logprob in answer.logprobs) < _LOWEST_MEAN_LOGPROB
