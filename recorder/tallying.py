"""Works out the tally of a session, from its tree or from its trajectory."""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import Protocol

from recorder.forks import LinkedTurn, tally_forks
from recorder.tally import Tally
from recorder.terms import FinishReason, Purpose
from recorder.trajectory import Trajectory
from recorder.tree import Tree
from recorder.turn import VersionSpan
from recorder.versions import VersionRange


class _CountableTurn(LinkedTurn, Protocol):
    """What a tally reads of a turn. The turns of a tree and those of a trajectory both fit."""

    @property
    def start(self) -> int: ...

    @property
    def cached_tokens(self) -> int | None: ...

    @property
    def finish_reason(self) -> FinishReason: ...

    @property
    def versions(self) -> Sequence[VersionSpan]: ...


def tally_of_tree(tree: Tree, untrained: Collection[str]) -> Tally:
    """Sum up a session, given its turns and the ids of those that the caller has taken out of the loss."""
    in_streams = tree.trained()
    policy_turns = [turn for turn in in_streams if not turn.is_helpers]
    streams = sum(not leaf.is_helpers for leaf in tree.leaves())
    return _tally(len(in_streams), streams, policy_turns, set(untrained))


def tally_of_trajectory(session: Trajectory) -> Tally:
    """Sum up a session from its streams, which may be a selection."""
    policy_streams = [stream for stream in session.streams if stream.purpose is not Purpose.HELPER]
    in_streams = {turn_id for stream in session.streams for turn_id in stream.turn_ids}
    policy_ids = {turn_id for stream in policy_streams for turn_id in stream.turn_ids}
    policy_turns = [turn for turn in session.turns if turn.id in policy_ids]
    return _tally(len(in_streams), len(policy_streams), policy_turns, set(session.untrained))


def _tally(turns: int, streams: int, policy_turns: Sequence[_CountableTurn], untrained: set[str]) -> Tally:
    trained = [turn for turn in policy_turns if turn.id not in untrained]
    spans: list[VersionSpan] = []
    for turn in trained:
        spans += turn.versions
    return Tally(
        turns=turns,
        streams=streams,
        trained_tokens=sum(turn.end - turn.start for turn in trained),
        longest_stream=max((turn.end for turn in policy_turns), default=0),
        finish_reasons=dict(Counter(str(turn.finish_reason) for turn in policy_turns)),
        versions=tuple(dict.fromkeys(span.oldest for span in spans)),
        version_range=VersionRange.of(spans),
        forks=tally_forks(policy_turns),
        cached_tokens=sum(turn.cached_tokens or 0 for turn in policy_turns),
        uncached_tokens=sum(turn.start - turn.cached_tokens for turn in policy_turns if turn.cached_tokens is not None),
    )
