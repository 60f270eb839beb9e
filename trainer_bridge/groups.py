"""GRPO groups, in which a session counts once and an aborted one not at all. `recorder.groups` says who counts."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import mean
from typing import get_args

import numpy as np
from numpy.typing import NDArray

from recorder.errors import TokentapeError
from recorder.groups import (
    LARGEST_REWARD,
    USUAL_RULES,
    Estimator,
    Exclusion,
    GroupRules,
    advantages,
    exclusions_of,
    returns_of,
    turn_advantages,
)
from recorder.session import SessionRecord, VersionRange
from recorder.terms import Outcome
from recorder.trajectory import Stream, Trajectory, record_of, without_idle_streams

RewardFunction = Callable[[Trajectory], float | None]
"""Gives the reward that a session is to be trained on, or None to leave the session out."""


@dataclass(frozen=True, slots=True)
class Member:
    """A session that counts in its group.

    Attributes:
        trajectory: What was recorded of it, without any stream that trains nothing.
        advantage: How its reward compares with those of the other members. Under `reward_to_go`, all that it earned.
        turn_advantages: Under `reward_to_go`, the advantage of each turn, by its id. Otherwise it is empty, and each
            turn has the session's.
    """

    trajectory: Trajectory
    advantage: float
    turn_advantages: Mapping[str, float] = field(default_factory=dict)

    def advantages(self, stream: Stream) -> NDArray[np.float64]:
        """The advantage of each token of one of its streams, laid out like `logprobs`: 0 wherever the mask is."""
        advantages = np.full(len(stream.token_ids), self.advantage)
        for turn_id in self.turn_advantages.keys() & stream.turn_ids:
            turn = self.trajectory.tree[turn_id]
            advantages[turn.start : turn.end] = self.turn_advantages[turn_id]
        return np.where(stream.loss_mask, advantages, 0.0)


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
class Standing:
    """One session's place in its group. It has either an advantage or an exclusion."""

    session: SessionRecord
    advantage: float | None
    exclusion: Exclusion | None


def grpo_groups(
    trajectories: Iterable[Trajectory],
    *,
    scale: bool = True,
    current_version: int | None = None,
    max_lag: int | None = None,
    min_group_size: int = 0,
    incomplete: bool = False,
    rolled_back: bool = False,
    reward_function: RewardFunction | None = None,
    estimator: Estimator = "grpo",
) -> list[Group]:
    """Sort sessions into their groups, in the order in which each group first appears, and compute advantages.

    Rewards of 1, 1, 0 and an aborted session give advantages of 0.577, 0.577 and -1.155. While a group has an open
    session, or lacks members or rewards of its declared size, it has none, since only its quick ones would count.

    Args:
        trajectories: Sessions of any number of groups, in any order.
        scale: Whether advantages are divided by the standard deviation of the group's rewards.
        current_version: The version of the trainer's weights. Give it together with `max_lag`.
        max_lag: How many versions a session's oldest trained token may be behind. One session that is further behind
            leaves its whole group out, since dropping it alone would take the long episodes out of the baseline.
            So does one whose lag can't be measured, or that is ahead.
        min_group_size: For groups that declared no size, how many sessions have to count for any to be a member.
        incomplete: Whether a group that was given up, or is short of members or rewards, has members once none is open.
        rolled_back: Whether a group has members although weights that the trainer has discarded sampled it.
        reward_function: Is called with each session that ended and wasn't aborted, whether or not it has a reward.
            What it returns is the `reward` of the group's copy of that session. None leaves the session out.
        estimator: `grpo`; `leave_one_out` (RLOO), for each reward less the mean of the others, never scaled; or
            `reward_to_go`, which gives each turn an advantage of its own, from the reward and the `turn_rewards` of
            that turn and all later ones.
    """
    if estimator not in get_args(Estimator):
        raise TokentapeError(f"There is no estimator {estimator!r}. Choose from: {', '.join(get_args(Estimator))}.")
    versions = None
    if current_version is not None or max_lag is not None:
        if current_version is None or max_lag is None or max_lag < 0:
            raise TokentapeError("Staleness needs both the current version and a largest lag of 0 or more.")
        versions = VersionRange(current_version - max_lag, current_version)
    if reward_function:
        trajectories = [_rescored(session, reward_function) for session in trajectories]
    rules = GroupRules(
        versions=versions,
        min_size=min_group_size,
        takes_incomplete=incomplete,
        takes_rolled_back=rolled_back,
        awaits_rewards=not reward_function,
    )
    return [group_of(sessions, rules, scale, estimator) for sessions in by_group(trajectories)]


def group_of(
    sessions: Sequence[Trajectory], rules: GroupRules, scale: bool = True, estimator: Estimator = "grpo"
) -> Group:
    """Make one group of all its sessions."""
    members = []
    left_out = []
    standings = standings_in(list(map(record_of, sessions)), rules, scale, estimator)
    for session, standing in zip(sessions, standings, strict=True):
        if standing.advantage is not None:
            members.append(Member(without_idle_streams(session), standing.advantage))
        if standing.exclusion:
            left_out.append((session, standing.exclusion))
    if estimator == "reward_to_go":
        members = _with_credit_by_turn([member.trajectory for member in members], scale)
    return Group(sessions[0].group, tuple(members), tuple(left_out))


def _with_credit_by_turn(sessions: list[Trajectory], scale: bool) -> list[Member]:
    returns = [returns_of(session.tree, session.reward or 0.0, session.turn_rewards) for session in sessions]
    totals = [mean(each[0].values()) for each in returns]
    return list(map(Member, sessions, advantages(totals, scale), turn_advantages(returns, scale)))


def standings_in(
    members: Sequence[SessionRecord], rules: GroupRules = USUAL_RULES, scale: bool = True, estimator: Estimator = "grpo"
) -> list[Standing]:
    """Give each of one group's sessions its advantage or its exclusion."""
    pairs = list(zip(members, exclusions_of(members, rules), strict=True))
    remaining = iter(advantages([each.reward or 0.0 for each, exclusion in pairs if not exclusion], scale, estimator))
    return [Standing(member, None if exclusion else next(remaining), exclusion) for member, exclusion in pairs]


def by_group(trajectories: Iterable[Trajectory]) -> list[list[Trajectory]]:
    """Put the sessions of each group together, in the order of first appearance. One without a group comes alone."""
    groups: dict[object, list[Trajectory]] = {}
    for position, trajectory in enumerate(trajectories):
        key = position if trajectory.group is None else (trajectory.group, trajectory.group_id)
        groups.setdefault(key, []).append(trajectory)
    return list(groups.values())


def has_gradient(group: Group) -> bool:
    """Whether any session or turn of a group has an advantage. This is what `needs_spread` asks for."""
    return any(member.advantage or any(member.turn_advantages.values()) for member in group.members)


def trained_streams(groups: Iterable[Group]) -> Iterator[tuple[Stream, Member]]:
    """Yield every stream that is to be trained, with the member that has its advantage and its images."""
    for group in groups:
        for member in group.members:
            for stream in member.trajectory.streams:
                yield stream, member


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
