"""A teacher's logprobs for the tokens that a student sampled, which is what on-policy distillation trains on."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np
from tokenizers import Tokenizer

from gateway.options import PLAIN
from gateway.templates.files import load_tokenizer_files
from recorder.errors import TokentapeError
from recorder.trajectory import Stream, Trajectory
from recorder.turn import Logprobs
from trainer_bridge.audit.scorers import Scorer, open_scorer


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


def require_vocabulary_of(student: str | os.PathLike[str], teacher: str) -> None:
    """Raise unless each of the student's ids stands for the same token to the teacher, who may have more."""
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
