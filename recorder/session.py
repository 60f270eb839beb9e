"""All that is recorded of a session apart from its turns, with their totals, so that an overview reads no tokens."""

import math
import zlib
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from enum import StrEnum, auto
from typing import Any

from msgspec import Struct, json

from recorder.requests import Cause, ClockMarks, Evidence
from recorder.run import LogPlace
from recorder.terms import DEFAULT_POLICY, GroupState, Outcome, Split
from recorder.timeline import REST_OF_GROUP, Activity, Stretch, spent_in, stretches_of_turns
from recorder.tree import Tree
from recorder.turn import Turn, version_number

COST_WORTH_A_WARNING = 1.5

_IGNORE_EDITS = 'The session option on_edit: "ignore" keeps one stream, for as long as that fits the context.'


class Change(StrEnum):
    """What a harness changed, so that a request forked. The turn's provenance has it under `fork`."""

    SYSTEM_MESSAGE = auto()
    USER_MESSAGE = auto()
    TOOL_RESULT = auto()
    REPLY = auto()
    TOOLS = auto()

    @property
    def subject(self) -> str:
        """What changes, as the object of a sentence."""
        return _SUBJECTS[self]

    @property
    def remedy(self) -> str:
        """A sentence that says what would prevent such forks."""
        return _REMEDIES.get(self, _IGNORE_EDITS)


_SUBJECTS = {
    Change.SYSTEM_MESSAGE: "a system message",
    Change.USER_MESSAGE: "an earlier message of the user's",
    Change.TOOL_RESULT: "earlier tool results",
    Change.REPLY: "or dropping the model's replies",
    Change.TOOLS: "the set of tools",
}
_REMEDIES = {
    Change.REPLY: "No option prevents that, not even on_edit: the harness has to replay each reply as it was given.",
    Change.TOOLS: "Not even on_edit prevents that: offer the same tools each time, or mark late ones defer_loading.",
}


class ForkTally(Struct, frozen=True):
    """The tokens of a session's streams, and how many of those are there only because of edits."""

    stream_tokens: int = 0
    repeated_tokens: int = 0
    changes: dict[str, int] = {}
    """How many forks each kind of change caused."""

    @property
    def cost(self) -> float:
        """The factor by which edits multiplied the tokens that a trainer reads."""
        return self.stream_tokens / max(1, self.stream_tokens - self.repeated_tokens)


def tally_forks(turns: Sequence[Turn]) -> ForkTally:
    """Sum up the forks of a session, given its trained turns."""
    parents = {turn.parent for turn in turns}
    forks = [turn.provenance["fork"] for turn in turns if "fork" in turn.provenance]
    return ForkTally(
        stream_tokens=sum(turn.end for turn in turns if turn.id not in parents),
        repeated_tokens=sum(fork["repeated_tokens"] for fork in forks),
        changes=dict(Counter(fork["changed"] for fork in forks)),
    )


class VersionRange(Struct, frozen=True):
    """The lowest and the highest version that may have sampled some tokens, as numbers on which a lag is measured."""

    oldest: int
    newest: int

    @staticmethod
    def of(turn: Turn) -> "VersionRange | None":
        """By a turn's own labels if those are integers, or else by the version that stood announced, if that is one."""
        own = {label for span in turn.versions for label in (span.oldest, span.newest)}
        for labels in (own, {turn.provenance.get("announced")}):
            numbers = [number for number in map(version_number, labels) if number is not None]
            if labels and len(numbers) == len(labels):
                return VersionRange(min(numbers), max(numbers))
        return None

    @staticmethod
    def spanning(ranges: "Iterable[VersionRange | None]") -> "VersionRange | None":
        """The range that covers several. None if there is none, or if one of them is unknown."""
        given = list(ranges)
        known = [each for each in given if each]
        if not known or len(known) < len(given):
            return None
        return VersionRange(min(each.oldest for each in known), max(each.newest for each in known))


class Tally(Struct, frozen=True):
    """The totals of a session. `turns` counts all that are in a stream, and the other figures only the policy's."""

    turns: int = 0
    streams: int = 0
    trained_tokens: int = 0
    longest_stream: int = 0
    finish_reasons: dict[str, int] = {}
    versions: tuple[str | None, ...] = ()
    """Each version once, in order of appearance. A token that lies between two versions counts as the older one."""
    version_range: VersionRange | None = None
    forks: ForkTally = ForkTally()
    cached_tokens: int = 0
    uncached_tokens: int = 0
    """With `cached_tokens`, these are the prompts of the turns whose engine said what it had in its prefix cache."""
    first_sampled: tuple[tuple[int, float], ...] = ()
    """Each version that is the newest of some trained turn, and when the first such turn began."""
    reread_tokens: int = 0
    """Of the uncached ones, those that the same weights had read before, for the turn's parent."""
    longest_hold: float = 0.0
    """The most seconds for which a turn was kept waiting."""
    turns_span: tuple[float, float] | None = None
    """When the first turn was asked for, and when the last was whole. Earlier releases noted no times."""
    spent: dict[str, float] = {}
    """Where the time between the two went."""


def tally_of(tree: Tree, untrained: Collection[str], leaves: Sequence[Turn] | None = None) -> Tally:
    """Sum up a session's turns, or only those on the way to some `leaves`. `untrained` have been given mask 0."""
    leaves = tree.leaves() if leaves is None else leaves
    in_streams = tree.trained_before(leaves)
    policy_turns = [turn for turn in in_streams if not turn.is_helpers]
    masked_out = set(untrained)
    trained = [turn for turn in policy_turns if turn.id not in masked_out]
    ranges = list(map(VersionRange.of, trained))
    first_sampled: dict[int, float] = {}
    for turn, versions in zip(trained, ranges, strict=True):
        if versions:
            first_sampled.setdefault(versions.newest, turn.created_at)
    prompts = [turn for turn in tree.sampled() if turn.cached_tokens is not None and not turn.is_helpers]
    cached_tokens = sum(turn.cached_tokens or 0 for turn in prompts)
    stretches = list(stretches_of_turns(tree))
    return Tally(
        turns=len(in_streams),
        streams=sum(not leaf.is_helpers for leaf in leaves),
        trained_tokens=sum(len(turn.token_ids) for turn in trained),
        longest_stream=max((turn.end for turn in policy_turns), default=0),
        finish_reasons=dict(Counter(str(turn.finish_reason) for turn in policy_turns)),
        versions=tuple(dict.fromkeys(span.oldest for turn in trained for span in turn.versions)),
        version_range=VersionRange.spanning(ranges),
        forks=tally_forks(policy_turns),
        cached_tokens=cached_tokens,
        uncached_tokens=sum(turn.start for turn in prompts) - cached_tokens,
        first_sampled=tuple(first_sampled.items()),
        reread_tokens=sum(reread_tokens(tree, turn) for turn in prompts),
        longest_hold=max((turn.times.held_seconds or 0.0 for turn in policy_turns), default=0.0),
        turns_span=(stretches[0].start, stretches[-1].end) if stretches else None,
        spent={name: round(seconds, 6) for name, seconds in spent_in(stretches).items()},
    )


def reread_tokens(tree: Tree, turn: Turn) -> int:
    """How much of its parent's prompt an engine had evicted, and read again. New weights read it for the first time."""
    if turn.parent is None or turn.cached_tokens is None or turn.is_helpers:
        return 0
    parent = tree[turn.parent]
    labels = {label for span in (*parent.versions[-1:], *turn.versions[:1]) for label in (span.oldest, span.newest)}
    if parent.is_inherited or len(labels) > 1 or parent.provenance.get("announced") != turn.provenance.get("announced"):
        return 0
    return max(0, parent.start - turn.cached_tokens)


class Draw(Struct, frozen=True, array_like=True):
    """For which feed a session's task was drawn, and in which epoch. That of an evaluation is the version it names."""

    feed: str
    epoch: int


class SessionRecord(Struct, frozen=True, kw_only=True):
    """How a session was set up and how it stands, as the store keeps it. Times are in seconds since the epoch."""

    id: str
    group: str | None = None
    group_id: str = ""
    """Tells its group from others that have had the same name."""
    group_size: int | None = None
    group_state: GroupState | None = None
    """A copy of the group's, which the coordinator keeps current from when the session has ended."""
    task: str | None = None
    environment: str | None = None
    policy: str = DEFAULT_POLICY
    draw: Draw | None = None
    split: Split = Split.TRAIN
    model: str
    """The digest that names the session's tokenizer and template in the store."""
    created_at: float
    implicit: bool = False
    """The session was opened by its first request, not by a create call."""
    sampling: dict[str, Any] = {}
    options: dict[str, Any] = {}
    metadata: dict[str, Any] = {}

    key_hash: str | None = None
    """The hash of the session's API key. The key itself is never stored."""
    owner: str | None = None
    """The client that created it, and whose heartbeats keep it open."""
    expires_at: float
    evidence: Evidence = Evidence()
    clock: ClockMarks = ClockMarks()
    counters: dict[str, int] = {}
    outcome: Outcome = Outcome.OPEN
    reason: str | None = None
    reward: float | None = None
    rewards: dict[str, float] = {}
    turn_rewards: dict[str, float] = {}
    untrained: tuple[str, ...] = ()
    """The ids of the turns that the caller has taken out of the loss."""
    retried: bool = False
    """It was aborted, and its place in its group was kept for another session."""
    is_abandoned: bool = False
    """It was aborted, or left without its reward, because its owner was interrupted, died or let it expire."""
    rolled_back: bool = False
    """It has a trained token of weights that the trainer has since discarded."""
    logged: LogPlace | None = None
    """Where its group stands in the log that feeds read."""
    admitted_at: float | None = None
    """When its agent was let start, if it had to wait for room."""
    finished_at: float | None = None
    scored_at: float | None = None
    """When it got its reward, if that came after its finish."""
    tally: Tally | None = None
    """The totals of its turns, or None while the session is open."""

    @property
    def ended_at(self) -> float:
        """When it had been finished and scored, as far as it has."""
        return self.scored_at or self.finished_at or self.created_at

    def is_closed_to(self, caller: str | None) -> bool:
        """Whether a caller without the admin key has to be kept out, since it may be the session's own policy."""
        return self.outcome is Outcome.OPEN and self.owner not in (None, caller)


def timeline_of(session: SessionRecord, tree: Tree, group: Sequence[SessionRecord] = ()) -> list[Stretch]:
    """A session's time, from its creation to its reward. Its `group` tells a wait for the others from its scoring."""
    turns = list(stretches_of_turns(tree))
    if not turns:
        return []
    around = _around_turns(session, turns[0].start, turns[-1].end, last_finish(group))
    return sorted([*turns, *(Stretch(*each) for each in around if each[1] > each[0])], key=lambda each: each.start)


def last_finish(group: Iterable[SessionRecord]) -> float:
    """When all of a group's sessions had been finished."""
    return max((member.finished_at or math.inf for member in group), default=0.0)


def spent_by(session: SessionRecord, group_finished_at: float = 0.0) -> dict[str, float]:
    """The sums of a finished session's timeline, for which no turn has to be read."""
    if not (session.tally and session.tally.turns_span):
        return {}
    spent = dict(session.tally.spent)
    for start, end, activity, cause in _around_turns(session, *session.tally.turns_span, group_finished_at):
        if end > start:
            spent[cause or activity] = spent.get(cause or activity, 0.0) + end - start
    return spent


def _around_turns(
    session: SessionRecord, first: float, last: float, group_finished_at: float
) -> list[tuple[float, float, Activity, str | None]]:
    """The stretches before the `first` request and after the `last` reply. Some have no length."""
    admitted = min(session.admitted_at or session.created_at, first)
    finished = max(session.finished_at or last, last)
    scored = max(session.ended_at, finished)
    scoring_began = group_finished_at if finished < group_finished_at <= scored else finished
    return [
        (session.created_at, admitted, Activity.HOLD, Cause.CACHE),
        (admitted, first, Activity.SETUP, None),
        (last, finished, Activity.SCORER, None),
        (finished, scoring_began, Activity.HOLD, REST_OF_GROUP),
        (scoring_began, scored, Activity.SCORER, None),
    ]


class Mark(Struct, frozen=True):
    """What the coordinator has found out about a finished session, for its shard to keep."""

    session_id: str
    group_state: GroupState | None
    rolled_back: bool
    logged: LogPlace | None


class PrunedGroup(Struct, frozen=True):
    """What stays of a group that has been pruned, so that the run's curves do."""

    members: list[SessionRecord]
    tags: dict[str, list[str]]
    """For the query of each tag that there was then, the ids of the members that had it."""

    def packed(self) -> bytes:
        """The form in which it is stored."""
        return zlib.compress(json.encode(self))

    @staticmethod
    def unpack(packed: bytes) -> "PrunedGroup":
        """Undo `packed`. Raises ValueError if it is damaged."""
        try:
            return json.decode(zlib.decompress(packed), type=PrunedGroup)
        except zlib.error as error:
            raise ValueError(f"a pruned group can't be read: {error}") from None
