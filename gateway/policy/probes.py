"""Tries an engine: that it answers, and after an update that it has the right weights and that they work."""

import asyncio
from collections import Counter
from statistics import fmean

from gateway.backends import evidence
from gateway.backends.base import Backend, Job
from gateway.errors import BadEvidence, EngineUnavailable
from gateway.options import PLAIN, LoopGuard
from gateway.policy.convention import PROBE_TEXT
from gateway.policy.repetition import is_looping
from gateway.templates.inputs import TemplateInputs
from gateway.templates.model import ChatModel
from recorder.messages import Message

QUESTION = Message("user", "Say in one sentence what the sun is.")

_TIME_LIMIT = 60.0
_GREEDY = PLAIN.model_copy(update={"temperature": 0.0})
_LOOP = LoopGuard(longest_ngram=4, repeats=4, min_tokens=16)
_LOWEST_MEAN_LOGPROB = -5.0  # Of the likeliest tokens. Working models stay above -2, and noise is near -10.


async def find_problem(backend: Backend, model: ChatModel, version: str | None, thorough: bool) -> str | None:
    """What is wrong with the engine's weights. An engine that doesn't answer raises."""
    text = model.renderer.opening([QUESTION], TemplateInputs(), Counter()) if thorough else PROBE_TEXT
    job = Job("probe", model.vocabulary.encode(text), _GREEDY, 32 if thorough else 1, model.stop_ids)
    try:
        async with asyncio.timeout(_TIME_LIMIT):
            generation = await backend.generate(job)
            reported = generation.versions[-1].version if generation.versions else await backend.version()
        evidence.check(generation, job, model.vocabulary.size)
    except TimeoutError:
        raise EngineUnavailable(f"The engine didn't answer a probe in {_TIME_LIMIT:g} seconds.") from None
    except BadEvidence as error:
        if thorough:
            return str(error)
        raise
    if version and reported != version:
        return f"It reports {f'version {reported}' if reported else 'no version'}, and {version} was announced."
    ids, logprobs = generation.token_ids, [logprob or 0.0 for logprob in generation.logprobs]
    if thorough and (len(ids) < 2 or is_looping(ids, _LOOP) or fmean(logprobs) < _LOWEST_MEAN_LOGPROB):
        return f"Its answer to a probe is degenerate: {model.vocabulary.decode(ids)!r}"
    return None
