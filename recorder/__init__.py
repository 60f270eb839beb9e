"""What was recorded: turns, the streams derived from them, and the store that keeps them."""

from typing import TYPE_CHECKING

from recorder.errors import StoreError, TokentapeError
from recorder.lazy import importing_on_use
from recorder.terms import Outcome, TokenKind

if TYPE_CHECKING:
    from recorder.sources import read_trajectories
    from recorder.trajectory import Stream, Trajectory
else:
    __getattr__ = importing_on_use(
        __name__,
        {"read_trajectories": "recorder.sources", "Stream": "recorder.trajectory", "Trajectory": "recorder.trajectory"},
    )

__all__ = ["Outcome", "StoreError", "Stream", "TokenKind", "TokentapeError", "Trajectory", "read_trajectories"]
