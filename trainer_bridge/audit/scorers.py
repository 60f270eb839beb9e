"""What recorded streams are scored with again: SGLang or vLLM, or else weights that are loaded here."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from gateway.backends.base import Convention
from gateway.backends.connect import connect
from gateway.backends.context import ContextLimits, measure_limits
from gateway.backends.embedded import require_local_extra
from gateway.images.runs import PromptImages, reading_from
from gateway.options import Sampling
from gateway.policy.description import require_vocabulary
from gateway.settings import ENGINE_TIMEOUT
from gateway.templates.files import ModelFiles, load_tokenizer_files, load_weight_facts
from gateway.templates.vocabulary import Vocabulary
from recorder.errors import TokentapeError
from recorder.images import ImageBytes
from recorder.trajectory import Stream
from recorder.turn import Logprobs, pack_ids

_UNLIMITED = 1 << 62


@dataclass(frozen=True, slots=True)
class Scorer:
    """A model that can give the logprobs of tokens which were already sampled.

    Attributes:
        rescore: Takes a stream, its session's sampling, its adapter and its images' files. It returns the logprobs of
            the tokens in the stream's mask, laid out like the recorded ones, under each convention
            that it can reproduce.
        dtype: What it computes in, if that is known.
        longest: The most tokens that it can read.
        replays_experts: Whether it sends each token to the experts that the stream has recorded for it.
    """

    rescore: Callable[[Stream, Sampling, str | None, ImageBytes], dict[Convention, Logprobs]]
    dtype: str | None
    longest: int = _UNLIMITED
    replays_experts: bool = False


@contextmanager
def open_scorer(
    model: str, tokenizer: str, device: str | None, engine: str | None, key: str | None
) -> Iterator[Scorer]:
    """Score with `model`, until the block ends: on the `engine` that serves it, or else on weights on `device`.

    `tokenizer` is the model or the folder whose ids the streams hold. An engine that reads them otherwise is refused.
    """
    if engine:
        with _engine_scorer(engine, key, _vocabulary(model, tokenizer)) as scorer:
            yield scorer
        return
    require_local_extra("Scoring without an engine")
    from trainer_bridge.audit.local_scorer import LocalScorer

    yield Scorer(LocalScorer(model, device).rescore, "float32", replays_experts=True)


def _vocabulary(model: str, tokenizer: str) -> Vocabulary:
    _, size = load_weight_facts(model)
    if not size:  # An id beyond the vocabulary would take an SGLang server down.
        raise TokentapeError(f"The model {model!r} has no config.json that gives its vocab_size.")
    tokenizer_json, config = load_tokenizer_files(tokenizer)
    return Vocabulary(ModelFiles(tokenizer, tokenizer_json, config, "", frozenset(), None, size, None))


@contextmanager
def _engine_scorer(url: str, key: str | None, vocabulary: Vocabulary) -> Iterator[Scorer]:
    """Engines score a prompt on raw logits, so only sampling that leaves those as they are can be compared."""
    with asyncio.Runner() as runner:
        backend = runner.run(connect(url, None, ENGINE_TIMEOUT, key))

        def rescore(
            stream: Stream, sampling: Sampling, adapter: str | None, image_bytes: ImageBytes
        ) -> dict[Convention, Logprobs]:
            if stream.token_ids.max() >= vocabulary.size:
                raise TokentapeError(f"The store has token id {stream.token_ids.max()}, which --model doesn't.")
            first = int(stream.loss_mask.argmax())
            scores = np.zeros(len(stream.token_ids))
            scores[first:] = runner.run(backend.score(stream.token_ids, first, adapter, _images(stream, image_bytes)))
            return dict.fromkeys(_equal_to_raw(sampling), scores)

        try:
            info = runner.run(backend.start())
            runner.run(require_vocabulary(backend, vocabulary))
            limits = ContextLimits.stated(info) or runner.run(measure_limits(backend, info, pack_ids([0])))
            yield Scorer(rescore, info.dtype, longest=limits.longest_prompt if limits else _UNLIMITED)
        finally:
            runner.run(backend.close())


def _images(stream: Stream, image_bytes: ImageBytes) -> PromptImages | None:
    """The placeholder is the id that fills most of an image's run."""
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
