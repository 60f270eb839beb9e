"""Which of a store's sessions an export writes."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from fnmatch import fnmatchcase

from recorder.errors import TokentapeError
from recorder.groups import Exclusion, lacks_spread
from recorder.terms import Outcome, Split
from recorder.trajectory import Trajectory
from trainer_bridge.groups import Group, Member


@dataclass(frozen=True, slots=True, kw_only=True)
class Filter:
    """Picks the sessions that `export` writes. Advantages are computed first, so a filter never moves a baseline.

    Args:
        groups: The names of the groups to write, or patterns with `*` and `?`. By default every group is written.
        outcome: `completed` or `truncated`, to write only the sessions that ended so.
        min_reward: The lowest reward to write.
        max_reward: The highest reward to write.
        needs_spread: Whether to leave out a group whose rewards are all equal, which gives no gradient.
        split: `train` or `eval`. Sessions of the other split aren't written, and are no members of their groups.
    """

    groups: Collection[str] = ()
    outcome: str | None = None
    min_reward: float = -math.inf
    max_reward: float = math.inf
    needs_spread: bool = False
    split: str = "train"

    def __post_init__(self) -> None:
        if self.outcome not in (None, Outcome.COMPLETED, Outcome.TRUNCATED):
            raise TokentapeError(f"Only completed and truncated sessions are exported, so {self.outcome!r} picks none.")
        if self.split not in list(Split):
            raise TokentapeError(f"A split is train or eval, and not {self.split!r}.")
        if isinstance(self.groups, str):
            raise TokentapeError(f"`groups` is a list of names, such as [{self.groups!r}].")


def picks_group(only: Filter, name: str | None) -> bool:
    """Tell from a group's name alone whether to read it. A session without a group fits no pattern."""
    if not only.groups:
        return True
    if name is None:
        return False
    patterns = [pattern.replace("[", "[[]") for pattern in only.groups]  # A bracket stands for itself.
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def exclusion_by(only: Filter, member: Member, group: Group) -> Exclusion | None:
    """Tell why a filter leaves out one member of a group. None means that it is written."""
    if only.needs_spread and lacks_spread(each.trajectory.reward for each in group.members):
        return Exclusion.NO_SPREAD
    return None if picks_session(only, member.trajectory) else Exclusion.FILTERED


def picks_session(only: Filter, session: Trajectory) -> bool:
    """Tell whether a session's outcome and reward fit. One without a reward fits only if the filter asks for none."""
    if only.outcome not in (None, session.outcome):
        return False
    if session.reward is None:
        return (only.min_reward, only.max_reward) == (-math.inf, math.inf)
    return only.min_reward <= session.reward <= only.max_reward
