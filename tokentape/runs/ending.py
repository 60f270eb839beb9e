"""How an episode of a run ended."""

from dataclasses import dataclass
from pathlib import Path

from gateway.runtime.logs import printable
from recorder.terms import Outcome


@dataclass(frozen=True, slots=True)
class Ending:
    """A finished session's verdict.

    Attributes:
        log_folder: Where its output was kept, if it was.
        why_unscored: What kept a session from its reward, after its time limit had settled its outcome.
    """

    session_id: str
    outcome: Outcome
    reason: str | None
    reward: float | None
    log_folder: Path | None = None
    why_unscored: str | None = None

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
