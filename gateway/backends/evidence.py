"""What an engine's answer has to satisfy before any of it is recorded."""

from collections.abc import Iterator

from gateway.backends.base import Generation, Job
from gateway.errors import BadEvidence
from recorder.turn import VersionSpan

_SENTINEL = -9999.0  # vLLM writes this for NaN and for minus infinity.
_ROUNDING = 1e-4  # A sure token's logprob can come out a hair above zero.


def check(generation: Generation, job: Job, vocabulary_size: int) -> None:
    ids, logprobs = generation.token_ids, generation.logprobs
    if len(logprobs) != len(ids):
        raise BadEvidence(f"The engine sent {len(ids)} ids with {len(logprobs)} logprobs.")
    for position, logprob in enumerate(logprobs):
        if logprob is None or not _SENTINEL < logprob <= _ROUNDING:
            raise BadEvidence(f"The engine sent {logprob} as the logprob of sampled token {position}.")
    if ids and not 0 <= min(ids) <= max(ids) < vocabulary_size:
        raise BadEvidence(f"The engine sampled an id outside the {vocabulary_size} of --model. Is it the same model?")
    if len(ids) > job.max_tokens:
        raise BadEvidence(f"The engine sampled {len(ids)} tokens where {job.max_tokens} were allowed.")
    if not job.grammar and not job.stop_ids.isdisjoint(ids[:-1]):
        raise BadEvidence("The engine sampled on past a stop token.")
    if generation.prompt_tokens not in (None, len(job.prompt)):
        raise BadEvidence(f"The engine read {generation.prompt_tokens} prompt tokens of {len(job.prompt)} sent.")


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
