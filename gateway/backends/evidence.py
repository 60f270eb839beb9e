"""What an engine's answer has to satisfy before any of it is recorded."""

import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from gateway.backends.base import Generation, Job
from gateway.errors import BadEvidence
from recorder.turn import VersionSpan

SENTINEL = -9999.0  # vLLM writes this for NaN and for minus infinity.
_ROUNDING = 1e-4  # A sure token's logprob can come out a hair above zero.


def check(generation: Generation, job: Job, vocabulary_size: int) -> None:
    ids, logprobs = generation.token_ids, generation.logprobs
    if len(logprobs) != len(ids):
        raise BadEvidence(f"The engine sent {len(ids)} ids with {len(logprobs)} logprobs.")
    values = np.array(logprobs, np.float64)  # None becomes NaN, which passes neither test.
    if not (sound := (values > SENTINEL) & (values <= _ROUNDING)).all():
        position = int(sound.argmin())
        raise BadEvidence(f"The engine sent {logprobs[position]} as the logprob of sampled token {position}.")
    if ids and not 0 <= min(ids) <= max(ids) < vocabulary_size:
        raise BadEvidence(f"The engine sampled an id outside the {vocabulary_size} of --model. Is it the same model?")
    if len(ids) > job.max_tokens:
        raise BadEvidence(f"The engine sampled {len(ids)} tokens where {job.max_tokens} were allowed.")
    if not job.grammar and not job.stop_ids.isdisjoint(ids[:-1]):
        raise BadEvidence("The engine sampled on past a stop token.")
    if generation.prompt_tokens not in (None, len(job.prompt)):
        raise BadEvidence(f"The engine read {generation.prompt_tokens} prompt tokens of {len(job.prompt)} sent.")
    if job.extras.kept_tokens:
        _check_kept(generation)
    if wanted := job.extras.top_logprobs:
        rows = [row for row in generation.top if 0 < len(row) <= wanted]
        if len(rows) != len(ids):
            raise BadEvidence(f"The session asks for top_logprobs, and the engine sent {len(rows)} of {len(ids)}.")


def _check_kept(generation: Generation) -> None:
    if len(generation.kept) != len(generation.token_ids):
        raise BadEvidence(
            "The session asks for kept_tokens, and the engine sent none. vLLM needs --return-sampling-mask."
        )
    if any(token_id not in kept for token_id, kept in zip(generation.token_ids, generation.kept, strict=True)):
        raise BadEvidence("The engine sampled a token outside the set that it says it kept.")


def expert_routes(generation: Generation, job: Job, shape: tuple[int, int] | None) -> NDArray[np.int16] | None:
    """The routes from the first position asked for up to the last token read. Earlier ones are another turn's."""
    routes, start = generation.experts, job.extras.experts_from
    if start is None or routes is None or not routes.size or not generation.token_ids:
        return None
    if routes.ndim == 1:
        if shape is None or routes.size % math.prod(shape):
            raise BadEvidence(f"The engine's {routes.size} routed experts don't fit config.json, which gives {shape}.")
        routes = routes.reshape(-1, *shape)
    read = len(job.prompt) + len(generation.token_ids) - 1
    if routes.ndim != 3 or len(routes) not in (read, read - start):
        raise BadEvidence(f"The engine sent routed experts shaped {routes.shape} for {read - start} positions.")
    return routes[len(routes) - (read - start) :].astype(np.int16)


def version_spans(generation: Generation) -> Iterator[VersionSpan]:
    """Spans that cover every sampled token once, with no version where the engine named none."""
    covered, total = 0, len(generation.token_ids)
    for span in generation.versions:
        if span.start == span.end:
            continue
        if not covered <= span.start < span.end <= total:
            raise BadEvidence(f"The engine's version spans don't fit its {total} tokens: {list(generation.versions)}.")
        if covered < span.start:
            yield VersionSpan(None, covered, span.start)
        yield span
        covered = span.end
    if covered < total:
        yield VersionSpan(None, covered, total)
