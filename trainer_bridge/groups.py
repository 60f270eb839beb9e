"""GRPO groups, in which a session counts once and an aborted one not at all."""

import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum, auto

from recorder.terms import Outcome
from recorder.trajectory import Trajectory

EPSILON = 1e-6


class Exclusion(StrEnum):
    """Why a session enters no mean, no deviation and no loss."""

    ABORTED = auto()
    NO_REWARD = auto()
    NO_STREAM = auto()
    OPEN = auto()
    HELD_BACK = auto()


@dataclass(frozen=True, slots=True)
class Member:
    trajectory: Trajectory
    advantage: float
    """Each of the trajectory's streams carries it."""


@dataclass(frozen=True, slots=True)
class Group:
    name: str | None
    members: tuple[Member, ...]
    left_out: tuple[tuple[Trajectory, Exclusion], ...]


def grpo_groups(trajectories: Iterable[Trajectory]) -> list[Group]:
    """Sort sessions into their groups, in the order in which each group first appears.

    Rewards of 1, 1, 0 and an aborted session give advantages of 0.577, 0.577 and -1.155. A group with an open
    member has no members yet, or only its quick sessions would count.
    """
    groups: dict[str | int, list[Trajectory]] = {}
    for place, trajectory in enumerate(trajectories):
        groups.setdefault(place if trajectory.group is None else trajectory.group, []).append(trajectory)
    return [_group(sessions) for sessions in groups.values()]


def advantages(rewards: Sequence[float]) -> list[float]:
    if len(rewards) < 2:
        return [0.0] * len(rewards)
    # `statistics` sums exactly, so equal rewards equal their mean.
    mean, deviation = statistics.mean(rewards), statistics.stdev(rewards)
    return [(reward - mean) / (deviation + EPSILON) for reward in rewards]


def _group(sessions: list[Trajectory]) -> Group:
    is_waiting = any(session.outcome is Outcome.OPEN for session in sessions)
    verdicts = [(session, _exclusion(session, is_waiting)) for session in sessions]
    counted = [session for session, why in verdicts if why is None]
    rewards = [session.reward for session in counted if session.reward is not None]
    members = tuple(map(Member, counted, advantages(rewards)))
    return Group(sessions[0].group, members, tuple((session, why) for session, why in verdicts if why))


def _exclusion(session: Trajectory, group_is_waiting: bool) -> Exclusion | None:
    if session.outcome is Outcome.OPEN:
        return Exclusion.OPEN
    if session.outcome is Outcome.ABORTED:
        return Exclusion.ABORTED
    if session.reward is None:
        return Exclusion.NO_REWARD
    if not session.streams:
        return Exclusion.NO_STREAM
    return Exclusion.HELD_BACK if group_is_waiting else None
