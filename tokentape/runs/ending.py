"""How an episode of a run ended."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from gateway.runtime.logs import printable
from recorder.terms import GroupState, Outcome
from recorder.trajectory import Trajectory


@dataclass(frozen=True, slots=True)
class Ending:
    """A finished session's verdict.

    Attributes:
        log_folder: Where its output was kept, if it was.
        why_unscored: What kept a session from its reward, after its time limit had settled its outcome.
        retried: It was aborted, and its place in its group is kept for another session.
        is_group_given_up: Its group will never be whole. A session that is the cause of that always says so.
    """

    session_id: str
    outcome: Outcome
    reason: str | None
    reward: float | None
    log_folder: Path | None = None
    why_unscored: str | None = None
    retried: bool = False
    is_group_given_up: bool = False

    @classmethod
    def of(cls, session: Trajectory, log_folder: Path | None) -> Self:
        """The ending that a finished session's trajectory shows."""
        return cls(
            session.id,
            session.outcome,
            session.reason,
            session.reward,
            log_folder,
            retried=session.retried,
            is_group_given_up=session.group_state is GroupState.INCOMPLETE,
        )

    @property
    def is_lost(self) -> bool:
        """Whether something that isn't the policy's doing keeps the session from being trained."""
        return self.outcome is Outcome.ABORTED or bool(self.why_unscored)

    def __str__(self) -> str:
        line = f"Session {self.session_id}: {self.outcome}"
        if self.reason:
            line += f" ({printable(self.reason)})"
        if self.why_unscored:
            return f"{line}, and gets no reward: {printable(self.why_unscored)}"
        if self.reward is None:
            return f"{line}, no reward"
        return f"{line}, reward {self.reward:g}"
