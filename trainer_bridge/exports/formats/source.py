"""All that a format makes the rows of one session from."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from recorder.trajectory import Stream, Trajectory
from recorder.turn import Logprobs, TokenIds, Turn


@dataclass(frozen=True, slots=True)
class RowSource:
    """A session that counts, and what the export was asked to add to its rows.

    Attributes:
        session: The session, with only the streams that get rows.
        advantage: Its advantage.
        decode: Turns ids into text, if text was asked for.
        keeps_reasoning: Whether messages are to have their reasoning.
        teacher_logprobs: A teacher's logprobs for each of the session's streams, if those were asked for.
    """

    session: Trajectory
    advantage: float
    decode: Callable[[TokenIds], str] | None
    keeps_reasoning: bool
    teacher_logprobs: Sequence[Logprobs] | None

    def path(self, stream: Stream) -> list[Turn]:
        """The turns of one of the session's streams, after any that it was started from."""
        return self.session.tree.path(self.session.tree[stream.turn_ids[-1]])
