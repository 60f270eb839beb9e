"""Finds out whether a feature works on an engine, by a one-token call whose answer shows its effect.

Engines and routers pass over a field that they don't know, so a call that succeeds proves nothing by itself.
"""

import asyncio
from dataclasses import replace

from gateway.backends.base import Backend, Extras, Generation, Job, Server
from gateway.errors import CallFailed, EngineError, EngineUnavailable
from gateway.options import PLAIN
from gateway.policy.convention import PROBE_TEXT
from gateway.templates.model import ChatModel

_TIME_LIMIT = 60.0
_UNLIKELY_TEXT = "~"  # No model goes on from the probe's text with this, unless it is made to.


def one_token_job(model: ChatModel, **sampling: object) -> Job:
    """A call for the one token that follows the probe's text. It is greedy, unless `sampling` says otherwise."""
    values = PLAIN.model_copy(update={"temperature": 0.0, **sampling})
    return Job("probe", model.vocabulary.encode(PROBE_TEXT), values, max_tokens=1, stop_ids=frozenset())


async def sample_probe(backend: Backend, job: Job) -> Generation:
    """Make a probe's call. An engine that takes too long over it is unavailable."""
    try:
        async with asyncio.timeout(_TIME_LIMIT):
            return await backend.generate(job)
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


async def find_dropped_shaping(backend: Backend, model: ChatModel) -> frozenset[str]:
    """Which of the fields that shape a reply are lost in the router.

    A reply doesn't show whether they were. So one that the router is known to drop counts as lost, unless a probe
    proves that this build passes it on.
    """
    if not isinstance(backend, Server):
        return frozenset()
    dropped = set()
    for field, probe in (("structural_tag", obeys_grammars), ("logit_bias", obeys_logit_bias)):
        if field not in backend.doubtful_fields:
            continue
        try:
            works = await probe(backend, model)
        except EngineError as error:
            if isinstance(error, EngineUnavailable) and not isinstance(error, CallFailed):
                raise
            works = False
        if not works:
            dropped.add(field)
    return frozenset(dropped)
