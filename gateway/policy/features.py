"""Finds out whether a feature works on an engine, by a one-token call whose answer shows its effect.

Engines and routers pass over a field that they don't know, so a call that succeeds proves nothing by itself.
"""

import asyncio
import secrets
from collections.abc import Awaitable
from dataclasses import replace

import numpy as np

from gateway.backends.base import Backend, Extras, Generation, Job, Server
from gateway.errors import CallFailed, EngineError, EngineUnavailable
from gateway.options import PLAIN
from gateway.templates.model import ChatModel

PROBE_TEXT = "A word chosen at random is"  # Many tokens could follow, so the likeliest has a logprob well below 0.

_TIME_LIMIT = 60.0
_TOKENS_TO_CACHE = 1200  # More than a block of the cache, which has hundreds of tokens under linear attention.
_UNLIKELY_TEXT = "~"  # No model goes on from the probe's text with this, unless it is made to.


def one_token_job(model: ChatModel, **sampling: object) -> Job:
    """A call for the one token that follows the probe's text. It is greedy, unless `sampling` says otherwise."""
    values = PLAIN.model_copy(update={"temperature": 0.0, **sampling})
    return Job("probe", model.vocabulary.encode(PROBE_TEXT), values, max_tokens=1, stop_ids=frozenset())


async def sample_probe(backend: Backend, job: Job) -> Generation:
    """Make a probe's call, which reads nothing that older weights have cached. It is unavailable if it is too slow."""
    try:
        async with asyncio.timeout(_TIME_LIMIT):
            return await backend.generate(replace(job, cache_salt=job.cache_salt or secrets.token_hex(8)))
    except TimeoutError:
        raise EngineUnavailable(f"The engine didn't answer a probe in {_TIME_LIMIT:g} seconds.") from None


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


async def find_unsupported(server: Server, model: ChatModel, kind: str) -> dict[str, str]:
    """Try the settings that a server may refuse or pass over. Gives a message for each that fails, by its name.

    A reply doesn't show whether a grammar or a bias shaped it, so each that is in doubt has to prove itself.
    """
    unsupported = {}
    for setting, probe in (("grammars", obeys_grammars), ("logit_bias", obeys_logit_bias)):
        if setting in server.doubted and not await passes(probe(server, model)):
            unsupported[setting] = server.doubted[setting]
    if kind == "vllm":
        try:
            await sample_probe(server, one_token_job(model, temperature=1.0, min_p=0.01, logit_bias={0: 1.0}))
        except EngineError as error:
            if is_outage(error):
                raise
            if "speculative" in str(error):
                message = f"{str(error).rstrip('.')}. Turn that off, or use a vLLM later than 0.32."
                unsupported |= dict.fromkeys(("min_p", "logit_bias"), message)
    return unsupported


async def passes(probe: Awaitable[bool]) -> bool:
    """A probe's answer. An engine that refuses or fails the call doesn't pass, and only an outage is raised."""
    try:
        return await probe
    except EngineError as error:
        if is_outage(error):
            raise
        return False


def is_outage(error: EngineError) -> bool:
    """Whether an error says that the engine is away, and so nothing of what it can do."""
    return isinstance(error, EngineUnavailable) and not isinstance(error, CallFailed)
