"""Finds out what an engine's logprobs mean, which depends on its flags and which no engine states."""

import asyncio
import logging

from gateway.backends.base import Backend, Convention, Job, Server
from gateway.errors import CallFailed, EngineError, EngineUnavailable
from gateway.options import PLAIN
from recorder.turn import TokenIds

log = logging.getLogger("tokentape")

PROBE_TEXT = "A word chosen at random is"  # Many tokens could follow, so the likeliest has a logprob well below 0.
_TIME_LIMIT = 60.0
_NOISE = 0.2  # Between two runs in bfloat16.


async def probe_convention(backend: Backend, prompt: TokenIds) -> Convention:
    """Find out which distribution an engine takes its logprobs from.

    The likeliest token is scored twice: greedily, which every engine reports raw, and then hot under a tiny top-p.
    Raw logprobs come out the same, those after temperature come out lower, and those after top-p come out 0.
    """
    try:
        async with asyncio.timeout(_TIME_LIMIT):
            raw = await _first_logprob(backend, prompt, temperature=0.0)
            hot = await _first_logprob(backend, prompt, temperature=2.0, top_p=1e-6)
    except (EngineError, TimeoutError) as error:
        is_outage = isinstance(error, EngineUnavailable | TimeoutError) and not isinstance(error, CallFailed)
        if is_outage and isinstance(backend, Server):  # It is asked again when it is up.
            raise EngineUnavailable(str(error) or f"The engine sampled nothing in {_TIME_LIMIT:g} seconds.") from None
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


async def _first_logprob(backend: Backend, prompt: TokenIds, **sampling: float) -> float | None:
    job = Job("probe", prompt, PLAIN.model_copy(update=sampling), max_tokens=1, stop_ids=frozenset())
    generation = await backend.generate(job)
    return next(iter(generation.logprobs), None)
