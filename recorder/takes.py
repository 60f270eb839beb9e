"""The record of a feed's takes: what each gave, skipped and waited for.

A take holds the few facts of its groups that reports need, so it stays whole when their sessions are pruned.
"""

import statistics
from collections.abc import Iterable, Sequence

from msgspec import Struct
from msgspec.structs import replace

from recorder.groups import Exclusion, own_exclusion
from recorder.run import LogEntry
from recorder.session import SessionRecord, spent_by
from recorder.terms import DEFAULT_POLICY
from recorder.timeline import duration, in_words


class DrawnGroup(Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    """A group that a take gave or skipped. One whose sessions were gone has only its `entry` and its cause.

    Attributes:
        entry: Its place in the log, which tells it from every other group.
        name: The group's.
        task: That of its sessions.
        environment: That of its sessions.
        skipped: Why it was skipped, such as `stale`. None if it was given.
        mean_reward: Of its members that count, if any does.
        tokens: The mean of its members' trained tokens.
        began_at: When its first member was created, in seconds since the epoch.
        ready_at: When its last member had ended and been scored.
        last_session: The id of the member that ended last.
        spent: Where that member's time went, in seconds by activity. Those of holds are under their causes.
        kept_a_place: Whether the take kept a place for it while it ran, so that it wouldn't go stale.
    """

    entry: LogEntry | None = None
    name: str | None = None
    task: str | None = None
    environment: str | None = None
    skipped: Exclusion | None = None
    mean_reward: float | None = None
    tokens: int = 0
    began_at: float = 0.0
    ready_at: float = 0.0
    last_session: str | None = None
    spent: dict[str, float] = {}
    kept_a_place: bool = False

    @property
    def seconds(self) -> float:
        """How long it took."""
        return self.ready_at - self.began_at

    @property
    def title(self) -> str:
        """Its name, with its environment and its task."""
        about = ", ".join(filter(None, [self.environment, self.task and f"task {self.task}"]))
        return (self.name or self.last_session or "a group that is gone") + (f" ({about})" if about else "")


class TakeRecord(Struct, frozen=True, kw_only=True):
    """One take of a feed. A trainer's repeats, and its polls for one batch, count as one.

    Attributes:
        feed: The feed's name. It is empty if the groups of a version stand for a take.
        policy: The one that the feed follows.
        began_at: When the trainer first asked, in seconds since the epoch.
        ended_at: When it got the last of these groups.
        version: The policy's version then, if that was an integer.
        count: How many groups it asked for.
        groups: Those that were given or skipped.
        waited_in_vain: The names of the groups for which it kept a place, and which it didn't get.
    """

    feed: str
    policy: str = DEFAULT_POLICY
    began_at: float
    ended_at: float
    version: int | None
    count: int
    groups: tuple[DrawnGroup, ...]
    waited_in_vain: tuple[str, ...] = ()

    @property
    def given(self) -> list[DrawnGroup]:
        """The groups that the trainer got."""
        return [group for group in self.groups if not group.skipped]

    @property
    def skipped(self) -> list[DrawnGroup]:
        """The groups that were passed over."""
        return [group for group in self.groups if group.skipped]

    @property
    def waited_for(self) -> list[DrawnGroup]:
        """The given groups that weren't ready when the take began, the latest first."""
        late = [group for group in self.given if group.ready_at > self.began_at]
        return sorted(late, key=lambda group: -group.ready_at)

    @property
    def waited_seconds(self) -> float:
        """How long the trainer waited for groups."""
        if self.waited_in_vain:
            return self.ended_at - self.began_at
        return max((group.ready_at - self.began_at for group in self.waited_for), default=0.0)

    @property
    def summary(self) -> str:
        """The take in a line."""
        step = f"Version {'none' if self.version is None else self.version}"
        if self.feed:
            step += f", feed {self.feed}"
        elif self.policy != DEFAULT_POLICY:
            step += f", policy {self.policy}"
        waited = f"waited {duration(self.waited_seconds)} for {len(self.waited_for) + len(self.waited_in_vain):,}"
        counts = f"{len(self.given):,} given, {len(self.skipped):,} skipped"
        return f"{step}: {counts}, {waited if self.waited_seconds else 'no wait'}"

    def why(self, group: DrawnGroup) -> str:
        """Say in words why a group that this take waited for wasn't ready."""
        sentences = [f"It was ready after {duration(group.ready_at - self.began_at)}."]
        if group.kept_a_place:
            sentences.append("A place was kept for it, so that it wouldn't go stale.")
        if (late := group.began_at - self.began_at) > group.seconds / 10:
            sentences.append(f"Its producer began it only after {duration(late)}.")
        if group.spent:
            last_began = group.ready_at - sum(group.spent.values()) - group.began_at
            if last_began > group.seconds / 10:
                sentences.append(f"Its last session began {duration(last_began)} after its first.")
            sentences.append(f"Its last session's time: {in_words(group.spent)}.")
        return " ".join(sentences)


def drawn_group(members: Sequence[SessionRecord]) -> DrawnGroup:
    """Sum up the sessions of a group that has ended."""
    if not members:
        return DrawnGroup()
    last = max(members, key=lambda member: member.finished_at or 0)
    rewards = [member.reward or 0.0 for member in members if not own_exclusion(member)]
    tokens = [member.tally.trained_tokens for member in members if member.tally and not member.retried]
    return DrawnGroup(
        name=last.group,
        task=last.task,
        environment=last.environment,
        mean_reward=statistics.fmean(rewards) if rewards else None,
        tokens=round(statistics.fmean(tokens or [0])),
        began_at=min(member.created_at for member in members),
        ready_at=max(member.ended_at for member in members),
        last_session=last.id,
        spent={name: round(seconds, 3) for name, seconds in spent_by(last).items()},
    )


def in_order(written: Iterable[TakeRecord]) -> list[TakeRecord]:
    """The takes that these records amount to, oldest first. One that grew may have been written several times."""
    newest = {(take.feed, take.began_at): take for take in sorted(written, key=lambda take: take.ended_at)}
    polls: list[list[TakeRecord]] = []
    for take in sorted(newest.values(), key=lambda take: (take.feed, take.began_at)):
        if polls and _goes_on(polls[-1][-1], take):
            polls[-1].append(take)
        else:
            polls.append([take])
    return sorted(map(_joined, polls), key=lambda take: take.ended_at)


def _goes_on(poll: TakeRecord, later: TakeRecord) -> bool:
    """Whether a trainer that got less than it asked for has asked for the rest."""
    return (poll.feed, poll.version, poll.count - len(poll.given)) == (later.feed, later.version, later.count)


def _joined(polls: list[TakeRecord]) -> TakeRecord:
    if len(polls) == 1:
        return polls[0]
    kept = dict.fromkeys(name for poll in polls for name in poll.waited_in_vain)
    groups = {group.entry: group for poll in polls for group in poll.groups}.values()
    given = {group.name for group in groups if not group.skipped}
    return replace(
        polls[0],
        ended_at=polls[-1].ended_at,
        groups=tuple(replace(group, kept_a_place=True) if group.name in kept else group for group in groups),
        waited_in_vain=tuple(name for name in kept if name not in given),
    )
