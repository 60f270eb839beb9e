"""Scores a recorded stream again on SGLang or vLLM, for a model too large to load beside the audit."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from gateway.backends.base import Convention
from gateway.backends.connect import connect
from gateway.options import Sampling
from gateway.settings import ENGINE_TIMEOUT
from recorder.errors import TokentapeError
from recorder.trajectory import Stream
from recorder.turn import Logprobs
from trainer_bridge.audit.scorer import Scorer


@contextmanager
def engine_scorer(url: str, key: str | None, vocabulary_size: int) -> Iterator[Scorer]:
    """Engines score a prompt on raw logits, so only sampling that leaves those as they are can be compared."""
    with asyncio.Runner() as runner:
        backend = runner.run(connect(url, None, ENGINE_TIMEOUT, key))

        def rescore(stream: Stream, sampling: Sampling, adapter: str | None) -> dict[Convention, Logprobs]:
            if stream.token_ids.max() >= vocabulary_size:
                raise TokentapeError(f"The store has token id {stream.token_ids.max()}, which --model doesn't.")
            first = int(stream.loss_mask.argmax())
            scores = np.zeros(len(stream.token_ids))
            scores[first:] = runner.run(backend.score(stream.token_ids, first, adapter))
            return dict.fromkeys(_equal_to_raw(sampling), scores)

        try:
            info = runner.run(backend.start())
            yield Scorer(rescore, info.dtype, longest=(info.context_length or 1 << 62) - info.reserved_tokens)
        finally:
            runner.run(backend.close())


def _equal_to_raw(sampling: Sampling) -> list[Convention]:
    if sampling.temperature not in (0, 1):
        return ["raw"]
    return ["raw", "after_temperature"] if sampling.cuts else ["raw", "after_temperature", "after_top_p"]
