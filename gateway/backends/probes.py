"""Tries an engine: that it answers, that it has the right weights after an update, and which features work on it."""

import asyncio
import contextlib
import secrets
from collections import Counter
from collections.abc import Awaitable
from dataclasses import replace
from statistics import fmean
from typing import TypeVar

import numpy as np

from gateway.backends import evidence
from gateway.backends.base import Backend, Extras, Generation, Job, Server
from gateway.backends.evidence import is_looping
from gateway.backends.versions import ask_label, last_label, real_label
from gateway.errors import BadEvidence, EngineError, EngineUnavailable
from gateway.options import PLAIN, LoopGuard, Sampling
from gateway.templates.inputs import TemplateInputs
from gateway.templates.model import ChatModel
from recorder.messages import Message

T = TypeVar("T")

_QUESTION = Message("user", "Say in one sentence what the sun is.")

PING_SECONDS = 3.0

_LOOP = LoopGuard(longest_ngram=4, repeats=4, min_tokens=16)
_LOWEST_MEAN_LOGPROB = -5.0  # Of the likeliest tokens. Working models stay above -2, and noise is near -10.
PROBE_TEXT = "A word chosen at random is"  # Many tokens could follow, so the likeliest has a logprob well below 0.

_TIME_LIMIT = 60.0
_TOKENS_TO_CACHE = 1200  # More than a block of the cache, which has hundreds of tokens under linear attention.
_UNLIKELY_TEXT = "~"  # No model goes on from the probe's text with this, unless it is made to.


async def in_time(probe: Awaitable[T], failure: str, seconds: float = _TIME_LIMIT) -> T:
    """A probe's answer. An engine that takes too long over it is unavailable, and `failure` says what it didn't do."""
    try:
        async with asyncio.timeout(seconds):
            return await probe
    except TimeoutError:
        raise EngineUnavailable(f"The engine {failure} in {seconds:g} seconds.") from None


async def promptly(probe: Awaitable[None]) -> None:
    """Wait for a probe that even a busy engine answers at once."""
    await in_time(probe, "didn't answer a health probe", PING_SECONDS)


async def ping(backend: Backend, model: ChatModel) -> None:
    """Ask the engine whether it is alive. Raises `EngineUnavailable` if it isn't."""
    try:
        await promptly(backend.ping())
    except EngineUnavailable:
        if not await _another_engine_answers(backend, model):
            raise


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
        await sample_probe(backend, replace(one_token_job(model), stop_ids=model.stop_ids))
    except EngineUnavailable:
        raise
    except EngineError:
        pass


async def is_stalled(backend: Backend, model: ChatModel) -> bool:
    """Whether the engine fails to sample one token promptly."""
    try:
        await promptly(check_answers(backend, model))
    except EngineUnavailable:
        return True
    return False


async def check_weights(
    backend: Backend, model: ChatModel, version: str | None, needs_label: bool, adapter: str | None = None
) -> str | None:
    """What is wrong with the engine's weights, which should be `version`. An engine that doesn't answer raises.

    With `needs_label`, the trainer labels the weights that it loads, so an engine without a label has missed them.
    """
    text = model.renderer.opening([_QUESTION], TemplateInputs(), Counter())
    job = Job("probe", model.vocabulary.encode(text), Sampling(temperature=0), 32, model.stop_ids, adapter=adapter)
    try:
        answer = await sample_probe(backend, job)
        evidence.check(answer, job, model.vocabulary.size)
    except BadEvidence as error:
        return str(error)

    reported = last_label(answer) or await ask_label(backend)
    if version and reported != version and (needs_label or real_label(reported)):
        has = f"version {reported}" if reported else "no version"
        return f"It reports {has}, and {version} was announced."
    if _is_degenerate(answer):
        return f"Its answer to a probe is degenerate: {model.vocabulary.decode(answer.token_ids)!r}"
    return None


def _is_degenerate(answer: Generation) -> bool:
    """Whether it is nothing, a loop or noise."""
    if len(answer.token_ids) < 2 or is_looping(answer.token_ids, _LOOP):
        return True
    return fmean(logprob or 0.0 for logprob in answer.logprobs) < _LOWEST_MEAN_LOGPROB


def one_token_job(model: ChatModel, **sampling: object) -> Job:
    """A call for the one token that follows the probe's text. It is greedy, unless `sampling` says otherwise.

    Engines and routers pass over a field that they don't know, so a call that succeeds proves nothing by itself.
    """
    values = PLAIN.model_copy(update={"temperature": 0.0, **sampling})
    return Job("probe", model.vocabulary.encode(PROBE_TEXT), values, max_tokens=1, stop_ids=frozenset())


async def sample_probe(backend: Backend, job: Job) -> Generation:
    """Make a probe's call, which reads nothing that older weights have cached. It is unavailable if it is too slow."""
    salted = replace(job, cache_salt=job.cache_salt or secrets.token_hex(8))
    return await in_time(backend.generate(salted), "didn't answer a probe")


async def obeys_grammars(backend: Backend, model: ChatModel) -> bool:
    """Whether a structural tag decides what is sampled."""
    grammar = {"type": "structural_tag", "format": {"type": "const_string", "value": _UNLIKELY_TEXT}}
    answer = await sample_probe(backend, replace(one_token_job(model), grammar=grammar))
    return model.vocabulary.decode(answer.token_ids) == _UNLIKELY_TEXT


async def obeys_logit_bias(backend: Backend, model: ChatModel) -> bool:
    """Whether a large bias makes an unlikely token the likeliest."""
    favoured = int(model.vocabulary.encode(_UNLIKELY_TEXT)[-1])
    answer = await sample_probe(backend, one_token_job(model, logit_bias={favoured: 100.0}))
    return list(answer.token_ids) == [favoured]


async def sends_routed_experts(backend: Backend, model: ChatModel) -> bool:
    """Whether an answer comes with the experts that its tokens were routed to."""
    answer = await sample_probe(backend, replace(one_token_job(model), extras=Extras(experts_from=0)))
    return answer.experts is not None and answer.experts.size > 0


async def sends_kept_sets(backend: Backend, model: ChatModel) -> bool:
    """Whether an answer comes with the set that each token was chosen from."""
    job = one_token_job(model, temperature=1.0, top_k=5)
    answer = await sample_probe(backend, replace(job, extras=Extras(kept_tokens=True)))
    return bool(answer.kept)


async def sends_top_logprobs(backend: Backend, model: ChatModel) -> bool:
    """Whether an answer comes with the likeliest tokens at each position."""
    answer = await sample_probe(backend, replace(one_token_job(model), extras=Extras(top_logprobs=2)))
    return any(answer.top)


async def obeys_cache_salt(backend: Backend, model: ChatModel, longest_prompt: int) -> bool | None:
    """Whether a prompt that is cached under one salt is read anew under another. None if the answers don't show it."""
    job = one_token_job(model)
    repeats = max(1, min(_TOKENS_TO_CACHE, longest_prompt) // len(job.prompt))
    job = replace(job, prompt=np.tile(job.prompt, repeats), routing_key="probe", cache_salt=secrets.token_hex(8))
    await sample_probe(backend, job)
    if not (await sample_probe(backend, job)).cached_tokens:
        return None
    return not (await sample_probe(backend, replace(job, cache_salt=None))).cached_tokens


async def repeats_itself(backend: Backend, model: ChatModel) -> bool:
    """Whether two calls give the same token, at a temperature that leaves every token about as likely."""
    job = one_token_job(model, temperature=100.0)
    first, second = [await sample_probe(backend, job) for _ in range(2)]
    return first.token_ids == second.token_ids
