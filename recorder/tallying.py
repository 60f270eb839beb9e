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
    policys = [turn for turn in in_streams if not turn.is_helpers]
    streams = sum(not leaf.is_helpers for leaf in tree.leaves())
    return _tally(len(in_streams), streams, policys, set(untrained))


def tally_of_trajectory(session: Trajectory) -> Tally:
    """Sum up a session from its streams, which may be a selection."""
    policys_streams = [stream for stream in session.streams if stream.purpose is not Purpose.HELPER]
    in_streams = {turn_id for stream in session.streams for turn_id in stream.turn_ids}
    policys_ids = {turn_id for stream in policys_streams for turn_id in stream.turn_ids}
    policys = [turn for turn in session.turns if turn.id in policys_ids]
    return _tally(len(in_streams), len(policys_streams), policys, set(session.untrained))


def _tally(turns: int, streams: int, policys: Sequence[_CountableTurn], untrained: set[str]) -> Tally:
    trained = [turn for turn in policys if turn.id not in untrained]
    spans: list[VersionSpan] = []
    for turn in trained:
        spans += turn.versions
    return Tally(
        turns=turns,
        streams=streams,
        trained_tokens=sum(turn.end - turn.start for turn in trained),
        longest_stream=max((turn.end for turn in policys), default=0),
        finish_reasons=dict(Counter(str(turn.finish_reason) for turn in policys)),
        versions=tuple(dict.fromkeys(span.oldest for span in spans)),
        version_range=VersionRange.of(spans),
        forks=tally_forks(policys),
        cached_tokens=sum(turn.cached_tokens or 0 for turn in policys),
        uncached_tokens=sum(turn.start - turn.cached_tokens for turn in policys if turn.cached_tokens is not None),
    )
