"""GRPO groups, in which a session counts once and an aborted one not at all.

`assess_group` decides who counts. Exports, the health report and the viewer's groups all ask it. The store applies the
same rule in two places that can't: as it logs a group for feeds, and in the SQL that sums rewards for the viewer.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum, auto
from itertools import chain
from typing import Generic, TypeVar, get_args

from recorder.advantages import LARGEST_REWARD, Estimator, advantages
from recorder.errors import TokentapeError
from recorder.session import SessionRecord
from recorder.terms import GroupState, Outcome
from recorder.trajectory import Stream, Trajectory, without_idle_streams
from recorder.versions import VersionRange

SessionT = TypeVar("SessionT", bound=Trajectory | SessionRecord)
"""A session with its tokens, or only its record, which is enough to tell whether it counts."""


RewardFunction = Callable[[Trajectory], float | None]
"""Gives the reward that a session is to be trained on, or None to leave the session out."""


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
    """Another member of its group hasn't ended, or hasn't begun."""
    INCOMPLETE = auto()
    """Its group was given up before all of it had ended."""
    TOO_SMALL = auto()
    """Its group declared no size, and fewer of its sessions count than were asked for."""
    UNKNOWN_VERSION = auto()
    """A lag is limited, and a member of its group has a version that isn't an integer, or none."""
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
        trajectory: What was recorded of it, without any stream that trains nothing.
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
class GroupRules:
    """What a group has to meet as a whole. `grpo_groups` describes each rule."""

    oldest_version: int | None = None
    min_size: int = 0
    takes_incomplete: bool = False


_USUAL_RULES = GroupRules()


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

    def standings(self, scale: bool = True, estimator: Estimator = "grpo") -> list[Standing[SessionT]]:
        """Give each session its advantage or its exclusion. The arguments are as for `advantages`."""
        remaining = iter(advantages(self.rewards, scale, estimator))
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
    min_group_size: int = 0,
    incomplete: bool = False,
    reward_function: RewardFunction | None = None,
    estimator: Estimator = "grpo",
) -> list[Group]:
    """Sort sessions into their groups, in the order in which each group first appears, and compute advantages.

    Rewards of 1, 1, 0 and an aborted session give advantages of 0.577, 0.577 and -1.155. While a group has an open
    session, or lacks some of its declared size, it has no members, since otherwise only its quick sessions would count.

    Args:
        trajectories: Sessions of any number of groups, in any order.
        scale: Whether advantages are divided by the standard deviation of the group's rewards.
        current_version: The version of the trainer's weights. Give it together with `max_lag`.
        max_lag: How many versions a session's oldest trained token may be behind. One session that is further behind
            leaves its whole group out, since dropping it alone would take the long episodes out of the baseline.
            So does one whose lag can't be measured.
        min_group_size: For groups that declared no size, how many sessions have to count for any to be a member.
        incomplete: Whether a group that was given up, or is short of its size, has members once none is open.
        reward_function: Is called with each session that ended and wasn't aborted, whether or not it has a reward.
            What it returns is the `reward` of the group's copy of that session. None leaves the session out.
        estimator: `grpo`, or `leave_one_out` for each reward less the mean of the others, which is never scaled.
    """
    if estimator not in get_args(Estimator):
        raise TokentapeError(f"There is no estimator {estimator!r}. Choose from: {', '.join(get_args(Estimator))}.")
    if reward_function:
        trajectories = [_rescored(session, reward_function) for session in trajectories]
    rules = GroupRules(oldest_fresh_version(current_version, max_lag), min_group_size, incomplete)
    return [_group(assess_group(sessions, rules), scale, estimator) for sessions in by_group(trajectories)]


def assess_group(sessions: Sequence[SessionT], rules: GroupRules = _USUAL_RULES) -> Assessment[SessionT]:
    """Decide which of one group's sessions count. `sessions` are all of them, whatever became of each."""
    exclusions = [exclusion_of(session) for session in sessions]
    eligible = [session for session, exclusion in zip(sessions, exclusions, strict=True) if not exclusion]
    of_the_group = _unwhole(sessions, rules.takes_incomplete) or _staleness(eligible, rules.oldest_version)
    has_declared_size = any(session.group_size for session in sessions)
    if not of_the_group and not has_declared_size and len(eligible) < rules.min_size:
        of_the_group = Exclusion.TOO_SMALL
    if of_the_group:
        return Assessment(sessions, [exclusion or of_the_group for exclusion in exclusions], rewards=[])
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


def _unwhole(sessions: Sequence[Trajectory | SessionRecord], takes_incomplete: bool) -> Exclusion | None:
    """Tell why a group isn't whole. Its `complete` mark is believed, so a caller may leave sessions out on purpose."""
    states = {session.group_state for session in sessions}
    if GroupState.INCOMPLETE in states and not takes_incomplete:
        return Exclusion.INCOMPLETE
    if any(session.outcome is Outcome.OPEN for session in sessions):
        return Exclusion.HELD_BACK
    if takes_incomplete or GroupState.COMPLETE in states:
        return None
    places = sum(not session.retried for session in sessions)
    if any(places < (session.group_size or 0) for session in sessions):
        return Exclusion.HELD_BACK
    return None


def _staleness(sessions: Sequence[Trajectory | SessionRecord], oldest_allowed: int | None) -> Exclusion | None:
    """Tell whether the lag of the sessions that would count rules their group out."""
    if oldest_allowed is None:
        return None
    ranges = [_version_range(session) for session in sessions if _has_trained_tokens(session)]
    if not ranges:
        return None
    versions = VersionRange.spanning(ranges)
    if versions is None:
        return Exclusion.UNKNOWN_VERSION
    return Exclusion.STALE if versions.oldest < oldest_allowed else None


def _has_trained_tokens(session: Trajectory | SessionRecord) -> bool:
    if isinstance(session, Trajectory):
        return any(stream.versions for stream in session.streams)
    return bool(session.tally and session.tally.trained_tokens)


def _rescored(session: Trajectory, reward_function: RewardFunction) -> Trajectory:
    if session.outcome in (Outcome.OPEN, Outcome.ABORTED):
        return session
    try:
        given = reward_function(session)
        reward = None if given is None else float(given)
    except Exception as error:
        raise TokentapeError(f"The reward function failed on session {session.id}: {error!r}.") from error
    if reward is not None and not abs(reward) <= LARGEST_REWARD:
        raise TokentapeError(f"The reward function gave {reward} for session {session.id}, which can't be trained on.")
    return replace(session, reward=reward)


def _version_range(session: Trajectory | SessionRecord) -> VersionRange | None:
    if isinstance(session, Trajectory):
        return VersionRange.of(chain.from_iterable(stream.versions for stream in session.streams))
    return session.tally.version_range if session.tally else None


def _group(assessment: Assessment[Trajectory], scale: bool, estimator: Estimator) -> Group:
    members = []
    left_out = []
    for standing in assessment.standings(scale, estimator):
        if standing.advantage is not None:
            members.append(Member(without_idle_streams(standing.session), standing.advantage))
        if standing.exclusion:
            left_out.append((standing.session, standing.exclusion))
    return Group(assessment.sessions[0].group, tuple(members), tuple(left_out))
