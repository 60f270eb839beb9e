"""Checks an engine's answer before any of it is recorded. An answer that fails raises `BadEvidence`.

That is one with missing, miscounted, NaN, positive or sentinel logprobs; with ids outside the vocabulary, too many,
none, or some after a stop token; with another prompt length than was sent; or with malformed versions or extras.
"""

import math
import re
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from gateway.backends.base import Generation, Job
from gateway.errors import BadEvidence
from gateway.options import LoopGuard
from recorder.turn import MISSING, TokenIds, VersionSpan

SENTINEL = -9999.0  # vLLM writes this for NaN and for minus infinity.
TOKENS_BETWEEN_CHECKS = 256
"""How many tokens are taken at once under a loop guard."""

_SHORTEST_REPETITIVE = 32
_TAIL = 512
_ROUNDING = 1e-4  # Rounding can put the logprob of a near-certain token slightly above zero.
_LONGEST_LABEL = 4096
_MOST_ROUTES_A_TOKEN = 16_384  # Layers times experts for a token. The largest models have under a thousand.
_OTHER_RUNS = "Its images were dropped, or its limits on pixels aren't those in the files of --model."
_SURROGATE = re.compile("[\ud800-\udfff]")


def check(generation: Generation, job: Job, vocabulary_size: int) -> None:
    """Raise `BadEvidence` unless `generation` could be a true and complete answer to `job`.

    `vocabulary_size` is that of the gateway's model. An id beyond it shows that the engine serves another.
    """
    _check_logprobs(generation)
    ids = generation.token_ids
    if not _are_in_range(ids, vocabulary_size):
        raise BadEvidence(f"The engine sampled an id outside the {vocabulary_size} of --model. Is it the same model?")
    if len(ids) > job.max_tokens:
        raise BadEvidence(f"The engine sampled {len(ids)} tokens where {job.max_tokens} were allowed.")
    if not job.grammar and not job.stop_ids.isdisjoint(ids[:-1]):
        raise BadEvidence("The engine sampled on past a stop token.")
    if generation.prompt_ids is not None:
        check_echo(generation.prompt_ids, job.prompt)
    if generation.prompt_tokens not in (None, len(job.prompt)):
        cause = f" {_OTHER_RUNS}" if job.images else ""
        raise BadEvidence(f"The engine read {generation.prompt_tokens} prompt tokens of {len(job.prompt)} sent.{cause}")
    if job.extras.kept_tokens:
        _check_kept(generation)
    if job.extras.top_p_sets and len(generation.kept) not in (0, len(ids)):
        raise BadEvidence(f"The engine sent {len(generation.kept)} top-p sets for {len(ids)} tokens.")
    wants_kept = job.extras.kept_tokens or job.extras.top_p_sets
    if wants_kept and not all(_are_in_range(kept, vocabulary_size) for kept in generation.kept):
        raise BadEvidence(f"The engine says that it kept an id outside the {vocabulary_size} of --model.")
    if job.extras.top_logprobs:
        _check_top(generation, job.extras.top_logprobs, vocabulary_size)


def check_echo(echo: Sequence[int], prompt: TokenIds) -> None:
    """Raise `BadEvidence` unless an engine's echo of a prompt with images is the whole prompt, id for id."""
    shared = min(len(echo), len(prompt))
    differences = np.flatnonzero(np.array(echo[:shared]) != prompt[:shared])
    if differences.size or len(echo) != len(prompt):
        position = differences[0] if differences.size else shared
        raise BadEvidence(
            f"The engine read {len(echo)} prompt tokens where the stream has {len(prompt)}, and they differ from "
            f"position {position} on. {_OTHER_RUNS} Or it tokenized the prompt again."
        )


def is_label(value: object) -> bool:
    """Whether something that an engine says can be recorded as a label: it is short text that UTF-8 can hold."""
    return isinstance(value, str) and len(value) <= _LONGEST_LABEL and not _SURROGATE.search(value)


def _are_in_range(ids: Sequence[int], vocabulary_size: int) -> bool:
    return not ids or 0 <= min(ids) <= max(ids) < vocabulary_size


def _check_logprobs(generation: Generation) -> None:
    logprobs = generation.logprobs
    if len(logprobs) != len(generation.token_ids):
        raise BadEvidence(f"The engine sent {len(generation.token_ids)} ids with {len(logprobs)} logprobs.")
    for position, logprob in enumerate(logprobs):
        if logprob is None or not SENTINEL < logprob <= _ROUNDING:  # A NaN passes neither comparison.
            raise BadEvidence(f"The engine sent {logprob} as the logprob of sampled token {position}.")


def _check_top(generation: Generation, wanted: int, vocabulary_size: int) -> None:
    rows = [row for row in generation.top if 0 < len(row) <= wanted]
    sampled = len(generation.token_ids)
    if not len(rows) == len(generation.top) == sampled:
        raise BadEvidence(f"The session asks for top_logprobs, and the engine sent {len(rows)} of {sampled}.")
    for row in rows:
        for token_id, logprob in row:
            if not (0 <= token_id < vocabulary_size and -math.inf < logprob <= _ROUNDING):
                raise BadEvidence(f"The engine's top logprobs hold {logprob} for the id {token_id}, which can't be.")


def _check_kept(generation: Generation) -> None:
    if len(generation.kept) != len(generation.token_ids):
        raise BadEvidence(
            "The session asks for kept_tokens, and the engine sent none. vLLM needs --return-sampling-mask."
        )
    if any(token_id not in kept for token_id, kept in zip(generation.token_ids, generation.kept, strict=True)):
        raise BadEvidence("The engine sampled a token outside the set that it says it kept.")


def expert_routes(generation: Generation, job: Job, shape: tuple[int, int] | None) -> NDArray[np.int16] | None:
    """Get the experts that each token was routed to, or None if none were asked for or sent.

    The result is shaped (positions, layers, experts for a token). It starts at the first position that the job asks
    for, since earlier turns hold the ones before. It ends before the last sampled token, which the model never read.
    `shape` gives the last two dimensions, for an engine that sends a flat array.
    """
    routes = generation.experts
    start = job.extras.experts_from
    if start is None or routes is None or not routes.size or not generation.token_ids:
        return None
    if routes.ndim == 1:
        if shape is None or routes.size % math.prod(shape):
            raise BadEvidence(f"The engine's {routes.size} routed experts don't fit config.json, which gives {shape}.")
        routes = routes.reshape(-1, *shape)
    read = len(job.prompt) + len(generation.token_ids) - 1
    wanted = read - start
    if routes.ndim != 3 or len(routes) not in (read, wanted):  # An engine may send the earlier positions too.
        raise BadEvidence(f"The engine sent routed experts shaped {routes.shape} for {wanted} positions.")
    if math.prod(routes.shape[1:]) > _MOST_ROUTES_A_TOKEN:
        raise BadEvidence(f"The engine sent routed experts shaped {routes.shape}, which no model has.")
    routes = routes[len(routes) - wanted :]
    is_integer = routes.dtype.kind in "iu"
    if not (is_integer and np.all((routes >= MISSING) & (routes <= np.iinfo(np.int16).max))):
        raise BadEvidence("The engine's routed experts aren't the numbers of experts.")
    return routes.astype(np.int16, order="C")


def check_same_layers(earlier: NDArray[np.int16], later: NDArray[np.int16]) -> None:
    """Raise `BadEvidence` unless two arrays of routed experts can be joined into one."""
    if earlier.shape[1:] != later.shape[1:]:
        raise BadEvidence(
            f"The engine sent routed experts shaped {later.shape[1:]} for each token, and earlier {earlier.shape[1:]}."
        )


def version_spans(generation: Generation) -> Iterator[VersionSpan]:
    """Say which weights sampled which tokens, in spans that cover each token once.

    Where the engine named no version, the span's version is None.
    """
    total = len(generation.token_ids)
    covered = 0
    for span in generation.versions:
        labels = [] if span.version is None else [span.version]
        for label in (*(span.between or ()), *labels):
            if not is_label(label):
                raise BadEvidence(
                    f"The engine's version {label!a:.100} isn't text of up to {_LONGEST_LABEL:,} characters."
                )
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


def is_looping(token_ids: Sequence[int], guard: LoopGuard) -> bool:
    """Whether the ids end with one short n-gram, many times over."""
    for period in range(1, guard.longest_ngram + 1):
        length = max(period * guard.repeats, guard.min_tokens)
        if length > len(token_ids):
            return False
        tail = token_ids[-length:]
        if tail[:-period] == tail[period:]:
            return True
    return False


def is_repetitive(token_ids: Sequence[int]) -> bool:
    """A looser test, for counting only: under 30% of the last 4-grams are distinct."""
    tail = token_ids[-_TAIL:]
    if len(tail) < _SHORTEST_REPETITIVE:
        return False
    if len(set(tail[:-3])) >= 0.3 * len(tail):  # 4-grams that begin differently are distinct, so this is enough.
        return False
    four_grams = set(zip(tail, tail[1:], tail[2:], tail[3:], strict=False))
    return len(four_grams) < 0.3 * len(tail)
