"""The one filter: which sessions an export writes, a report is about, a search looks in and the viewer lists."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from recorder.errors import TokentapeError
from recorder.figures.totals import ANYTHING
from recorder.groups import first_version, lacks_spread, own_exclusion
from recorder.session import SessionRecord
from recorder.terms import Outcome, Split
from recorder.trajectory import Trajectory

_COLUMNS = ("task", "environment", "policy", "outcome", "group_state")


@dataclass(frozen=True, slots=True, kw_only=True)
class Selection:
    """Picks sessions. By default a field matches all. An export computes advantages first, so no baseline moves.

    Args:
        groups: The names of groups, or patterns with `*` and `?`. A session without a group fits none.
        run: The `--name` of a `tokentape run`. A run's groups are those whose names begin with its own and a slash.
        version: The version under which a group began to sample. It goes by the group, since a session that was
            aborted before it sampled has none of its own.
        needs_spread: Whether to leave out a group whose rewards are all equal, which gives no gradient.
        split: `train` or `eval`. An export has one, by default `train`, and the other's are no members of its groups.
        task: The sessions' `task`.
        environment: Their `environment`.
        policy: Their `policy`.
        outcome: `completed`, `truncated`, `aborted` or `open`. An export has only the first two.
        reason: Any part of the sessions' `reason`, in any letter case. `…` stands for any text, and `no reason given`
            picks those that have none.
        group_state: `filling`, `complete` or `incomplete`.
        min_reward: The lowest reward. A session without one fits only if neither bound is given.
        max_reward: The highest reward.
    """

    groups: Collection[str] = ()
    run: str | None = None
    version: str | int | None = None
    needs_spread: bool = False
    split: str | None = None
    task: str | None = None
    environment: str | None = None
    policy: str | None = None
    outcome: str | None = None
    reason: str | None = None
    group_state: str | None = None
    min_reward: float = -math.inf
    max_reward: float = math.inf

    def __post_init__(self) -> None:
        if self.outcome not in (None, *Outcome):
            raise TokentapeError(f"An outcome is one of {', '.join(Outcome)}, and not {self.outcome!r}.")
        if self.split not in (None, *Split):
            raise TokentapeError(f"A split is train or eval, and not {self.split!r}.")
        if isinstance(self.groups, str):
            raise TokentapeError(f"`groups` is a list of names, such as [{self.groups!r}].")


Filter = Selection
EVERYTHING = Selection()


def picks_group(only: Selection, group: Sequence[SessionRecord]) -> bool:
    """Whether a group's name and version fit."""
    name = group[0].group
    patterns = [pattern.replace("[", "[[]") for pattern in only.groups]  # A bracket stands for itself.
    if patterns and (name is None or not any(fnmatchcase(name, pattern) for pattern in patterns)):
        return False
    return only.run in (None, run_of(name)) and (only.version is None or str(only.version) == first_version(group))


def picks_session(only: Selection, session: SessionRecord | Trajectory) -> bool:
    """Whether a session's own fields fit."""
    if any(getattr(only, name) not in (None, getattr(session, name)) for name in _COLUMNS):
        return False
    if not _has_reason(session.reason, only.reason):
        return False
    if session.reward is None:
        return (only.min_reward, only.max_reward) == (-math.inf, math.inf)
    return only.min_reward <= session.reward <= only.max_reward


def _has_reason(reason: str | None, wanted: str | None) -> bool:
    rest = ((reason or "").strip() or "no reason given").casefold()
    for part in filter(None, (wanted or "").strip().casefold().split(ANYTHING)):
        _, found, rest = rest.partition(part)
        if not found:
            return False
    return True


def columns_of(only: Selection) -> dict[str, object]:
    """Columns that some member of each picked group has, so that a store can pass over the other groups."""
    if only.version is not None:  # The member that has it needn't be one that is picked.
        return {"version": str(only.version)}
    return {name: getattr(only, name) for name in ("split", *_COLUMNS)}


def run_of(group: str | None) -> str | None:
    """The name of the run that a group belongs to, if it belongs to any."""
    run, slash, _ = (group or "").partition("/")
    return run if slash else None


def picked_from(group: Sequence[SessionRecord], only: Selection) -> list[SessionRecord]:
    """Those of one group's sessions that a selection picks."""
    members = [session for session in group if only.split in (None, session.split)]
    if only.needs_spread and lacks_spread(session.reward for session in members if not own_exclusion(session)):
        return []
    return [session for session in members if picks_session(only, session)] if picks_group(only, group) else []
