"""Who counts in a group, and with what advantage. Feeds, exports, reports and the viewer all ask here."""

import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum, auto
from functools import cache
from typing import Literal

from recorder.run import RunState
from recorder.session import SessionRecord, VersionRange
from recorder.terms import GroupState, Outcome, Split
from recorder.tree import Tree

EPSILON = 1e-6
LARGEST_REWARD = 1e30
"""Its square is still finite."""

Estimator = Literal["grpo", "leave_one_out", "reward_to_go"]

Returns = list[dict[str, float]]
"""For each request of a session, in order, what each of its choices and all that followed earned, by the turn's id.

A last entry, for the end of the session, has only its reward.
"""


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
    """Another member of its group hasn't ended, hasn't begun, or awaits its reward."""
    INCOMPLETE = auto()
    """Its group was given up before all of it had ended."""
    TOO_SMALL = auto()
    """Its group declared no size, and fewer of its sessions count than were asked for."""
    ROLLED_BACK = auto()
    """A member of its group was sampled by weights that the trainer has since discarded."""
    UNKNOWN_VERSION = auto()
    """A lag is limited, and a member of its group has a version that isn't an integer, or none."""
    FUTURE_VERSION = auto()
    """A lag is limited, and a member of its group has a version above the current one."""
    STALE = auto()
    """A member of its group was sampled by weights that are too old."""
    NO_SPREAD = auto()
    """Spread was asked for, and its group's rewards are all equal."""
    FILTERED = auto()
    """An export's filter didn't pick it."""
    OTHER_SPLIT = auto()
    """It is for evaluation and the export is of training sessions, or the other way round."""


@dataclass(frozen=True, slots=True, kw_only=True)
class GroupRules:
    """What a group has to meet as a whole.

    Attributes:
        versions: The oldest and the newest that may have sampled it, if its lag is limited.
        min_size: How many sessions have to count, if it declared no size.
        takes_incomplete: What has ended of it will do, although it was given up or is short of members or rewards.
        takes_rolled_back: Weights that were discarded may have sampled it.
        awaits_rewards: A reward that is missing may yet come.
    """

    versions: VersionRange | None = None
    min_size: int = 0
    takes_incomplete: bool = False
    takes_rolled_back: bool = False
    awaits_rewards: bool = True


USUAL_RULES = GroupRules()


def exclusions_of(members: Sequence[SessionRecord], rules: GroupRules = USUAL_RULES) -> list[Exclusion | None]:
    """For each of one group's sessions, why it is left out, or None if it counts."""
    of_the_group = group_exclusion(members, rules)
    return [own_exclusion(member) or of_the_group for member in members]


def own_exclusion(session: SessionRecord) -> Exclusion | None:
    """Why a session can't count, whatever the rest of its group did."""
    if session.outcome is Outcome.OPEN:
        return Exclusion.OPEN
    if session.outcome is Outcome.ABORTED:
        return Exclusion.ABORTED
    if session.reward is None:
        return Exclusion.NO_REWARD
    if session.tally and not session.tally.streams:
        return Exclusion.NO_STREAM
    return None


def group_exclusion(members: Sequence[SessionRecord], rules: GroupRules = USUAL_RULES) -> Exclusion | None:
    """Why a whole group is left out, from the first row that fits. Part of one would be its quick sessions."""
    own = list(map(own_exclusion, members))
    counting = [member for member, exclusion in zip(members, own, strict=True) if not exclusion]
    states = {member.group_state for member in members}
    size = max((member.group_size or 0 for member in members), default=0)
    # The mark `complete` is believed, so that a caller may leave sessions out on purpose.
    lacks_members = GroupState.COMPLETE not in states and sum(not member.retried for member in members) < size
    lacks_rewards = size and rules.awaits_rewards and Exclusion.NO_REWARD in own
    is_rolled_back = any(member.rolled_back and member.split is Split.TRAIN for member in counting)

    table: list[tuple[object, Exclusion]] = [
        (GroupState.INCOMPLETE in states and not rules.takes_incomplete, Exclusion.INCOMPLETE),
        (Exclusion.OPEN in own, Exclusion.HELD_BACK),
        ((lacks_members or lacks_rewards) and not rules.takes_incomplete, Exclusion.HELD_BACK),
        (is_rolled_back and not rules.takes_rolled_back, Exclusion.ROLLED_BACK),
        *_lag_rows(counting, rules.versions),
        (not size and len(counting) < rules.min_size, Exclusion.TOO_SMALL),
    ]
    return next((exclusion for fits, exclusion in table if fits), None)


def _lag_rows(counting: Sequence[SessionRecord], allowed: VersionRange | None) -> list[tuple[object, Exclusion]]:
    tallies = [member.tally for member in counting if member.tally and member.tally.trained_tokens]
    if not (allowed and tallies):
        return []
    versions = VersionRange.spanning(tally.version_range for tally in tallies)
    return [
        (not versions, Exclusion.UNKNOWN_VERSION),
        (versions and versions.newest > allowed.newest, Exclusion.FUTURE_VERSION),
        (versions and versions.oldest < allowed.oldest, Exclusion.STALE),
    ]


def first_version(members: Iterable[SessionRecord]) -> str | None:
    """The version under which a group began to sample."""
    for session in sorted(members, key=lambda session: session.created_at):
        if session.tally and session.tally.versions:
            return session.tally.versions[0]
    return None


def was_rolled_back(session: SessionRecord, run: RunState) -> bool:
    """Whether a finished session has a trained token of weights that one of its policy's rollbacks discarded."""
    if not session.tally:
        return False
    policy = run.policy_named(session.policy)
    sampled = session.tally.first_sampled
    if not sampled and session.tally.version_range:  # An earlier release noted no times.
        sampled = ((session.tally.version_range.newest, session.created_at),)
    return any(
        version > rollback.to and policy.since <= time < rollback.at
        for version, time in sampled
        for rollback in policy.rollbacks
    )


def advantages(rewards: Sequence[float], scale: bool = True, estimator: Estimator = "grpo") -> list[float]:
    """Centre one group's rewards on their mean and, with `scale`, divide them by their sample deviation.

    With `leave_one_out`, each is instead compared with the mean of the others, and never scaled.
    A lone reward has nothing to be compared with, and gets 0.
    """
    if len(rewards) < 2:
        return [0.0] * len(rewards)
    mean = statistics.mean(rewards)  # It sums exactly, so equal rewards equal their mean.
    if estimator == "leave_one_out":
        return [(reward - mean) * len(rewards) / (len(rewards) - 1) for reward in rewards]
    divisor = statistics.stdev(rewards) + EPSILON if scale else 1
    return [(reward - mean) / divisor for reward in rewards]


def returns_of(tree: Tree, reward: float, turn_rewards: Mapping[str, float]) -> Returns:
    """Each turn's reward to go: its own reward, those of all later requests in any stream, and the session's.

    The choices of one request are alternatives, so none gets another's reward, and earlier turns get their mean.
    """
    requests: dict[str, list[str]] = {}
    for turn in tree.trained():
        requests.setdefault(turn.request.id, []).append(turn.id)
    returns = [{"end": reward}]
    later = reward
    for choices in reversed(requests.values()):
        earned = {turn: later + turn_rewards.get(turn, 0.0) for turn in choices}
        later = statistics.mean(earned.values())
        if not tree[choices[0]].is_helpers:
            returns.append(earned)
    return returns[::-1]


def turn_advantages(group: Sequence[Returns], scale: bool = True) -> list[dict[str, float]]:
    """Compare each turn's reward to go with the other members' at the same request, counted from the first.

    A member that has ended by then is compared by its reward alone. So without turn rewards this is GRPO.
    """
    compared = cache(lambda column: advantages(column, scale))
    means = [[statistics.mean(request.values()) for request in returns] for returns in group]
    by_member: list[dict[str, float]] = [{} for _ in group]
    for member, returns in enumerate(group):
        for number, request in enumerate(returns[:-1]):
            column = [each[min(number, len(each) - 1)] for each in means]
            for turn, earned in request.items():
                column[member] = earned
                by_member[member][turn] = compared(tuple(column))[member]
    return by_member


def lacks_spread(rewards: Iterable[float | None]) -> bool:
    """Tell whether a group has rewards and they are all equal, so that it gives no gradient."""
    return len(set(rewards)) == 1
