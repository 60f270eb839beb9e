"""What was recorded: turns, the streams derived from them, and the store that keeps them."""

from recorder.errors import StoreError, TokentapeError
from recorder.sources import read_trajectories
from recorder.terms import Outcome
from recorder.trajectory import Stream, Trajectory

__all__ = ["Outcome", "StoreError", "Stream", "TokentapeError", "Trajectory", "read_trajectories"]
