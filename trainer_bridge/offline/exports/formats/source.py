"""All that a format makes the rows of one session from, including what a model adds: text, and a teacher's logprobs."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial

from gateway.templates.model import Vocabularies
from recorder.sources import Source
from recorder.trajectory import Stream, Trajectory
from recorder.turn import Logprobs, TokenIds, Turn
from trainer_bridge.audit.scorers import Teacher, load_teacher, require_vocabulary_of
from trainer_bridge.groups import Member


@dataclass(frozen=True, slots=True)
class RowSource:
    """A session that counts, and what the export was asked to add to its rows.

    Attributes:
        member: The session, with only the streams that get rows, and its advantages.
        decode: Turns ids into text, if text was asked for.
        keeps_reasoning: Whether messages are to have their reasoning.
        teacher_logprobs: A teacher's logprobs for each of the session's streams, if those were asked for.
    """

    member: Member
    decode: Callable[[TokenIds], str] | None
    keeps_reasoning: bool
    teacher_logprobs: Sequence[Logprobs] | None

    @property
    def session(self) -> Trajectory:
        """The member's trajectory."""
        return self.member.trajectory

    def path(self, stream: Stream) -> list[Turn]:
        """The turns of one of the session's streams, after any that it was started from."""
        return self.session.tree.path(self.session.tree[stream.turn_ids[-1]])


@dataclass(slots=True)
class Annotations:
    """Loads each of a store's vocabularies, and the teacher, when a row first needs it.

    Attributes:
        source: The store or archive, which has a copy of each tokenizer.
        stack: Closes the teacher.
        has_text: Whether rows are to have their text.
        teacher: The teacher's Hugging Face name or folder, if there is one.
        engine: The address of an engine that serves the teacher.
        engine_key: That engine's API key.
    """

    source: Source
    stack: ExitStack
    has_text: bool
    teacher: str | None
    engine: str | None
    engine_key: str | None
    _vocabularies: Vocabularies = field(init=False)
    _loaded: Teacher | None = field(init=False, default=None)
    _students: set[str] = field(init=False, default_factory=set)

    def __post_init__(self) -> None:
        self._vocabularies = Vocabularies(self.source)

    def decoder(self, model_digest: str) -> Callable[[TokenIds], str] | None:
        """What turns the ids of a session into text, if text was asked for."""
        return partial(self._decode, model_digest) if self.has_text else None

    def teacher_logprobs(self, session: Trajectory, model_digest: str) -> list[Logprobs] | None:
        """The teacher's logprobs for each of a session's streams, if there is a teacher."""
        if self.teacher is None:
            return None
        student = self.source.model_folder(model_digest)
        if self._loaded is None:
            loading = load_teacher(self.teacher, student=student, engine=self.engine, engine_key=self.engine_key)
            self._loaded = self.stack.enter_context(loading)
        elif model_digest not in self._students:
            require_vocabulary_of(student, self.teacher)
        self._students.add(model_digest)
        return self._loaded.logprobs(session)

    def _decode(self, model_digest: str, token_ids: TokenIds) -> str:
        return self._vocabularies[model_digest].decode(token_ids.tolist())
