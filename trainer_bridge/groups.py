"""GRPO groups, in which a session counts once and an aborted one not at all.

`assess_group` is the one place that decides who counts. Exports, the health report and the viewer all ask it.
"""

import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum, auto
from typing import Generic, TypeVar

from recorder.errors import TokentapeError
from recorder.session import SessionRecord
from recorder.terms import Outcome
from recorder.trajectory import Stream, Trajectory
from recorder.turn import version_number

EPSILON = 1e-6

SessionT = TypeVar("SessionT", bound=Trajectory | SessionRecord)
"""A session with its tokens, or only its record, which is enough to tell whether it counts."""


class Exclusion(StrEnum):
    """Why a session is left out of training."""

    ABORTED = auto()
    """It ended through a fault that isn't the policy's."""
    NO_REWARD = auto()
    """It ended, and nobody has scored it."""
    NO_STREAM = auto()
    """None of its streams was kept."""
    OPEN = auto()
    """It hasn't ended."""
    HELD_BACK = auto()
    """Another member of its group hasn't ended."""
    STALE = auto()
    """A member of its group was sampled by weights that are too old."""
    NO_SPREAD = auto()
    """An export's filter asked for spread, and its group's rewards are all equal."""
    FILTERED = auto()
    """An export's filter didn't pick it."""
    OTHER_SPLIT = auto()
    """It is for evaluation and the export is of training sessions, or the other way round."""


@dataclass(frozen=True, slots=True)
class Member:
    """A session that counts in its group.

    Attributes:
        trajectory: What was recorded of it.
        advantage: How its reward compares with those of the other members. Each of its streams carries this.
    """

    trajectory: Trajectory
    advantage: float


@dataclass(frozen=True, slots=True)
class Group:
    """The sessions whose rewards are compared with each other.

    Attributes:
        name: The `group` that they were opened with. It is None for a session that had none, and stands alone.
        members: Those that count, with their advantages.
        left_out: The others, each with the reason.
    """

    name: str | None
    members: tuple[Member, ...]
    left_out: tuple[tuple[Trajectory, Exclusion], ...]


@dataclass(frozen=True, slots=True)
class Standing(Generic[SessionT]):
    """One session's place in its group. It has either an advantage or an exclusion."""

    session: SessionT
    advantage: float | None
    exclusion: Exclusion | None


@dataclass(frozen=True, slots=True)
class Assessment(Generic[SessionT]):
    """Who counts in one group.

    Attributes:
        sessions: All of the group's sessions.
        exclusions: For each of them, why it is left out, or None if it counts.
        rewards: The rewards of those that count, in the same order.
    """

    sessions: Sequence[SessionT]
    exclusions: list[Exclusion | None]
    rewards: list[float]

    def standings(self, scale: bool = True) -> list[Standing[SessionT]]:
        """Give each session its advantage or its exclusion. `scale` is as for `advantages`."""
        remaining = iter(advantages(self.rewards, scale))
        standings = []
        for session, exclusion in zip(self.sessions, self.exclusions, strict=True):
            advantage = None if exclusion else next(remaining)
            standings.append(Standing(session, advantage, exclusion))
        return standings


def grpo_groups(
    trajectories: Iterable[Trajectory],
    *,
    scale: bool = True,
    current_version: int | None = None,
    max_lag: int | None = None,
) -> list[Group]:
    """Sort sessions into their groups, in the order in which each group first appears, and compute advantages.

    Rewards of 1, 1, 0 and an aborted session give advantages of 0.577, 0.577 and -1.155. While a group has an open
    session it has no members, since otherwise only its quick sessions would count.

    Args:
        trajectories: Sessions of any number of groups, in any order.
        scale: Whether advantages are divided by the standard deviation of the group's rewards.
        current_version: The version of the trainer's weights. Give it together with `max_lag`.
        max_lag: How many versions a session's oldest trained token may be behind. One session that is further behind
            leaves its whole group out, since dropping it alone would take the long episodes out of the baseline.
    """
    oldest_allowed = oldest_fresh_version(current_version, max_lag)

    def is_stale(session: Trajectory) -> bool:
        return oldest_allowed is not None and _oldest_version(session) < oldest_allowed

    return [_group(assess_group(sessions, is_stale), scale) for sessions in by_group(trajectories)]


def assess_group(
    sessions: Sequence[SessionT], is_stale: Callable[[SessionT], bool] = lambda _: False
) -> Assessment[SessionT]:
    """Decide which of one group's sessions count.

    Args:
        sessions: All of the group's sessions, whatever became of them.
        is_stale: Tells whether a session's weights are too old. It is asked about each one that would otherwise count.
    """
    exclusions = [exclusion_of(session) for session in sessions]
    eligible = [session for session, exclusion in zip(sessions, exclusions, strict=True) if not exclusion]
    if Exclusion.OPEN in exclusions:
        return Assessment(sessions, [exclusion or Exclusion.HELD_BACK for exclusion in exclusions], rewards=[])
    stale = [session for session in eligible if is_stale(session)]
    if stale:
        return Assessment(sessions, [exclusion or Exclusion.STALE for exclusion in exclusions], rewards=[])
    rewards = [session.reward for session in eligible if session.reward is not None]
    return Assessment(sessions, exclusions, rewards)


def exclusion_of(session: Trajectory | SessionRecord) -> Exclusion | None:
    """Tell why a session can't count, whatever the rest of its group did. None means that it can."""
    if session.outcome is Outcome.OPEN:
        return Exclusion.OPEN
    if session.outcome is Outcome.ABORTED:
        return Exclusion.ABORTED
    if session.reward is None:
        return Exclusion.NO_REWARD
    if isinstance(session, Trajectory) and not session.streams:
        return Exclusion.NO_STREAM
    return None


def advantages(rewards: Sequence[float], scale: bool = True) -> list[float]:
    """Centre one group's rewards on their mean and, with `scale`, divide them by their sample deviation.

    A lone reward has nothing to be compared with, and gets 0.
    """
    if len(rewards) < 2:
        return [0.0] * len(rewards)
    mean = statistics.mean(rewards)  # It sums exactly, so equal rewards equal their mean.
    divisor = statistics.stdev(rewards) + EPSILON if scale else 1
    return [(reward - mean) / divisor for reward in rewards]


def lacks_spread(rewards: Iterable[float | None]) -> bool:
    """Tell whether a group has rewards and they are all equal, so that it gives no gradient."""
    return len(set(rewards)) == 1


def by_group(trajectories: Iterable[Trajectory]) -> list[list[Trajectory]]:
    """Put the sessions of each group together, in the order of first appearance. One without a group comes alone."""
    groups: dict[str | int, list[Trajectory]] = {}
    for position, trajectory in enumerate(trajectories):
        key = position if trajectory.group is None else trajectory.group
        groups.setdefault(key, []).append(trajectory)
    return list(groups.values())


def trained_streams(groups: Iterable[Group]) -> Iterator[tuple[Stream, Member]]:
    """Yield every stream that is to be trained, with the member that has its advantage and its images."""
    for group in groups:
        for member in group.members:
            for stream in member.trajectory.streams:
                yield stream, member


def oldest_fresh_version(current_version: int | None, max_lag: int | None) -> int | None:
    """Work out the oldest version that isn't stale. It is None if neither number is given, and nothing is stale."""
    if current_version is None and max_lag is None:
        return None
    if current_version is None or max_lag is None or max_lag < 0:
        raise TokentapeError("Staleness needs both the current version and a largest lag of 0 or more.")
    return current_version - max_lag


def _oldest_version(session: Trajectory) -> int:
    """The lowest version that may have sampled any of the session's trained tokens."""
    labels: set[str | None] = set()
    for stream in session.streams:
        for span in stream.versions:
            labels.update((span.oldest, span.newest))
    numbers = []
    for label in labels:
        number = version_number(label)
        if number is None:
            has = "tokens with no version" if label is None else f"the version {label!r}"
            raise TokentapeError(f"A lag can only be measured on integer versions, and session {session.id} has {has}.")
        numbers.append(number)
    return min(numbers)


def _group(assessment: Assessment[Trajectory], scale: bool) -> Group:
    members = []
    left_out = []
    for standing in assessment.standings(scale):
        if standing.advantage is not None:
            members.append(Member(standing.session, standing.advantage))
        if standing.exclusion:
            left_out.append((standing.session, standing.exclusion))
    return Group(assessment.sessions[0].group, tuple(members), tuple(left_out))
