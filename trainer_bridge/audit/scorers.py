"""What recorded streams are scored with again: SGLang or vLLM, or else weights that are loaded here."""

import asyncio
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np
from tokenizers import Tokenizer

from gateway.backends.base import Convention
from gateway.backends.connect import connect
from gateway.backends.description import ContextLimits, measure_limits, require_vocabulary
from gateway.backends.embedded import require_local_extra
from gateway.options import PLAIN, Sampling
from gateway.settings import ENGINE_TIMEOUT
from gateway.templates.files import ModelFiles, load_tokenizer_files, load_vocabulary_size
from gateway.templates.images.runs import PromptImages, reading_from
from gateway.templates.vocabulary import Vocabulary
from recorder.errors import TokentapeError
from recorder.messages import ImageBytes
from recorder.trajectory import Stream, Trajectory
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
    size = load_vocabulary_size(model)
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


@dataclass(frozen=True, slots=True)
class Teacher:
    """A model that scores recorded ids. `load_teacher` gives one."""

    _scorer: Scorer

    def logprobs(self, session: Trajectory) -> list[Logprobs]:
        """Give an array for each of a session's streams, laid out like its `logprobs`: 0 wherever the mask is 0.

        They are those of the teacher's own distribution, whatever temperature the student was sampled at.

        Args:
            session: What was recorded of the student.
        """
        return [self._of_stream(session, stream) for stream in session.streams]

    def _of_stream(self, session: Trajectory, stream: Stream) -> Logprobs:
        length = len(stream.token_ids)
        if not stream.loss_mask.any():
            return np.zeros(length)
        if length > self._scorer.longest:
            raise TokentapeError(
                f"Session {session.id} has a stream of {length:,} tokens, and the teacher reads only "
                f"{self._scorer.longest:,}. Give the teacher a longer context, or the sessions a max_stream_tokens."
            )
        without_the_students_experts = replace(stream, replay={})
        scores = self._scorer.rescore(without_the_students_experts, PLAIN, None, session.image_bytes)
        return np.where(stream.loss_mask, scores["raw"], 0.0)


@contextmanager
def load_teacher(
    model: str | os.PathLike[str],
    *,
    student: str | os.PathLike[str],
    engine: str | None = None,
    engine_key: str | None = None,
    device: str | None = None,
) -> Iterator[Teacher]:
    """Load a teacher, or connect to one, for as long as the block lasts. One with another vocabulary is refused.

    Its calls block, so from async code put the whole `with` block into a function, and run that in a thread.

    Args:
        model: The teacher, as a Hugging Face name or a folder.
        student: The model that was sampled, likewise. Only its tokenizer is read.
        engine: The address of an SGLang or vLLM that serves the teacher. Without it, the weights are loaded here.
        engine_key: That engine's API key.
        device: Where weights that are loaded here go, such as `cpu` or `cuda`. By default a GPU, if there is one.
    """
    model = os.fspath(model)
    require_vocabulary_of(student, model)
    with open_scorer(model, os.fspath(student), device, engine, engine_key) as scorer:
        yield Teacher(scorer)


def require_vocabulary_of(student: str | os.PathLike[str], teacher: str | os.PathLike[str]) -> None:
    """Raise unless each of the student's ids stands for the same token to the teacher, who may have more."""
    teacher = os.fspath(teacher)
    teachers_tokens = _tokens_by_id(teacher)
    for token_id, token in sorted(_tokens_by_id(os.fspath(student)).items()):
        teachers_token = teachers_tokens.get(token_id)
        if teachers_token != token:
            meaning = "nothing" if teachers_token is None else repr(teachers_token)
            raise TokentapeError(
                f"The teacher {teacher!r} has another vocabulary: the id {token_id} is {token!r} to the student, and "
                f"{meaning} to the teacher. Choose a teacher with the student's tokenizer."
            )


def _tokens_by_id(model: str) -> dict[int, str]:
    tokenizer_json, _ = load_tokenizer_files(model)
    return {token_id: token for token, token_id in Tokenizer.from_buffer(tokenizer_json).get_vocab().items()}
