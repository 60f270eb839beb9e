"""Scores a recorded stream again on SGLang or vLLM, for a model too large to load beside the audit."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from gateway.backends.base import Convention
from gateway.backends.connect import connect
from gateway.backends.context import ContextLimits, measure_limits
from gateway.images.runs import PromptImages, reading_from
from gateway.options import Sampling
from gateway.settings import ENGINE_TIMEOUT
from recorder.errors import TokentapeError
from recorder.images import ImageBytes
from recorder.trajectory import Stream
from recorder.turn import Logprobs, pack_ids
from trainer_bridge.audit.scorer import UNLIMITED, Scorer


@contextmanager
def engine_scorer(url: str, key: str | None, vocabulary_size: int) -> Iterator[Scorer]:
    """Connect to an engine, and score on it until the block ends.

    Engines score a prompt on raw logits, so only sampling that leaves those as they are can be compared.

    Args:
        url: The engine's address.
        key: Its API key, if it has one.
        vocabulary_size: The model's number of tokens. An id beyond that is never sent.
    """
    with asyncio.Runner() as runner:
        backend = runner.run(connect(url, None, ENGINE_TIMEOUT, key))

        def rescore(
            stream: Stream, sampling: Sampling, adapter: str | None, image_bytes: ImageBytes
        ) -> dict[Convention, Logprobs]:
            if stream.token_ids.max() >= vocabulary_size:
                raise TokentapeError(f"The store has token id {stream.token_ids.max()}, which --model doesn't.")
            first = int(stream.loss_mask.argmax())
            scores = np.zeros(len(stream.token_ids))
            scores[first:] = runner.run(backend.score(stream.token_ids, first, adapter, _images(stream, image_bytes)))
            return dict.fromkeys(_equal_to_raw(sampling), scores)

        try:
            info = runner.run(backend.start())
            limits = ContextLimits.stated(info) or runner.run(measure_limits(backend, info, pack_ids([0])))
            yield Scorer(rescore, info.dtype, longest=limits.longest_prompt if limits else UNLIMITED)
        finally:
            runner.run(backend.close())


def _images(stream: Stream, image_bytes: ImageBytes) -> PromptImages | None:
    """The audit has no tokenizer. It knows the placeholder as the id that fills most of an image's run."""
    if not stream.images:
        return None
    first = stream.images[0]
    placeholder = int(np.bincount(stream.token_ids[first.start : first.end]).argmax())
    return PromptImages(stream.images, placeholder, frozenset(), reading_from(image_bytes))


def _equal_to_raw(sampling: Sampling) -> list[Convention]:
    """The conventions that give raw logprobs under this sampling."""
    if sampling.temperature not in (0, 1):
        return ["raw"]
    if sampling.cuts:
        return ["raw", "after_temperature"]
    return ["raw", "after_temperature", "after_top_p"]
