"""GRPO groups, in which a session counts once and an aborted one not at all."""

import re
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum, auto

from recorder.errors import TokentapeError
from recorder.session import SessionRecord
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
    STALE = auto()
    NO_SPREAD = auto()
    FILTERED = auto()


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


def grpo_groups(
    trajectories: Iterable[Trajectory],
    *,
    scale: bool = True,
    current_version: int | None = None,
    max_lag: int | None = None,
) -> list[Group]:
    """Sort sessions into their groups, in the order in which each group first appears.

    Rewards of 1, 1, 0 and an aborted session give advantages of 0.577, 0.577 and -1.155. A group with an open
    member has no members yet, or only its quick sessions would count. Without `scale`, advantages aren't divided by
    the deviation.

    A session is stale if its oldest trained token is more than `max_lag` versions behind `current_version`. Its whole
    group is then left out, since dropping it alone would take the long episodes out of the baseline.
    """
    oldest_allowed = oldest_fresh_version(current_version, max_lag)
    return [_group(sessions, scale, oldest_allowed) for sessions in by_group(trajectories)]


def by_group(trajectories: Iterable[Trajectory]) -> list[list[Trajectory]]:
    groups: dict[str | int, list[Trajectory]] = {}
    for place, trajectory in enumerate(trajectories):
        groups.setdefault(place if trajectory.group is None else trajectory.group, []).append(trajectory)
    return list(groups.values())


def oldest_fresh_version(current_version: int | None, max_lag: int | None) -> int | None:
    if current_version is None and max_lag is None:
        return None
    if current_version is None or max_lag is None or max_lag < 0:
        raise TokentapeError("Staleness needs both the current version and a largest lag of 0 or more.")
    return current_version - max_lag


def oldest_version(session: Trajectory) -> int:
    """Of any trained token. One that was sampled between two versions counts as the older."""
    spans = (span for stream in session.streams for span in stream.versions)
    labels = {label for span in spans for label in span.between or (span.version,)}
    for label in labels:
        if label is None or not re.fullmatch(r"-?[0-9]+", label):
            has = "tokens with no version" if label is None else f"the version {label!r}"
            raise TokentapeError(f"A lag can only be measured on integer versions, and session {session.id} has {has}.")
    return min(int(label or 0) for label in labels)


def advantages(rewards: Sequence[float], scale: bool = True) -> list[float]:
    if len(rewards) < 2:
        return [0.0] * len(rewards)
    # `statistics` sums exactly, so equal rewards equal their mean.
    mean, deviation = statistics.mean(rewards), statistics.stdev(rewards)
    return [(reward - mean) / (deviation + EPSILON if scale else 1) for reward in rewards]


def _group(sessions: list[Trajectory], scale: bool, oldest_allowed: int | None) -> Group:
    is_waiting = any(session.outcome is Outcome.OPEN for session in sessions)
    verdicts = [(session, exclusion_of(session, is_waiting)) for session in sessions]
    if oldest_allowed is not None:
        versions = [oldest_version(session) for session, why in verdicts if why is None]
        if min(versions, default=oldest_allowed) < oldest_allowed:
            verdicts = [(session, why or Exclusion.STALE) for session, why in verdicts]
    counted = [session for session, why in verdicts if why is None]
    rewards = [session.reward for session in counted if session.reward is not None]
    members = tuple(map(Member, counted, advantages(rewards, scale)))
    return Group(sessions[0].group, members, tuple((session, why) for session, why in verdicts if why))


def exclusion_of(session: Trajectory | SessionRecord, group_is_waiting: bool) -> Exclusion | None:
    if session.outcome is Outcome.OPEN:
        return Exclusion.OPEN
    if session.outcome is Outcome.ABORTED:
        return Exclusion.ABORTED
    if session.reward is None:
        return Exclusion.NO_REWARD
    if isinstance(session, Trajectory) and not session.streams:
        return Exclusion.NO_STREAM
    return Exclusion.HELD_BACK if group_is_waiting else None
