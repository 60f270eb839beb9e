"""A session as a trainer sees it: streams of ids with masks, logprobs and versions.

Masks are never stored. They are derived here, for whichever streams were chosen, by one rule: a turn is
trained in the first stream that holds it.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recorder.extras import ExtraArrays, stream_choices, stream_routes
from recorder.session import SessionRecord
from recorder.terms import FinishReason, Origin, Outcome, Purpose
from recorder.tree import Tree, path_ids, path_messages
from recorder.turn import LOGPROB, Logprobs, TokenIds, Turn, VersionSpan


@dataclass(frozen=True, slots=True, eq=False)
class PlacedTurn:
    """A turn's place in the streams that hold it."""

    id: str
    parent: str | None
    start: int
    end: int
    finish_reason: FinishReason
    delivered: bool | None
    provenance: dict[str, Any]
    logprobs: Logprobs = field(repr=False)
    versions: tuple[VersionSpan, ...] = field(repr=False)
    replay: ExtraArrays = field(repr=False)


@dataclass(frozen=True, slots=True, eq=False)
class Stream:
    """One training row. The three arrays have one length and are not shifted.

    token_ids  11   12   13    14
    loss_mask   0    0    1     1     the policy sampled 13 and 14
    logprobs   0.0  0.0  -0.2  -1.3   log p(13 | 11 12), log p(14 | 11 12 13)
    """

    token_ids: TokenIds
    loss_mask: NDArray[np.uint8]
    logprobs: Logprobs
    versions: tuple[VersionSpan, ...]
    origin: Origin
    purpose: Purpose
    turn_ids: tuple[str, ...]
    replay: ExtraArrays
    """Routed experts, kept sets and top-k logprobs, where the session asked for them."""


@dataclass(frozen=True, slots=True, eq=False)
class Trajectory:
    """Everything recorded for a session. `docs/data.md` describes the fields."""

    id: str
    group: str | None
    outcome: Outcome
    reason: str | None
    reward: float | None
    sampling: dict[str, Any]
    options: dict[str, Any]
    metadata: dict[str, Any]
    streams: tuple[Stream, ...]
    turns: tuple[PlacedTurn, ...]
    counters: dict[str, int]

    def select(self, keep: Callable[[Stream], bool]) -> "Trajectory":
        """A copy with only some streams, masked afresh so that a turn they share with the others stays trained."""
        kept = [(s.token_ids, s.origin, s.purpose, s.turn_ids) for s in self.streams if keep(s)]
        return replace(self, streams=tuple(_mask_once(kept, self.turns)))


_Path = tuple[TokenIds, Origin, Purpose, tuple[str, ...]]


def build_trajectory(record: SessionRecord, tree: Tree) -> Trajectory:
    turns = tuple(_place(turn, tree.delivered.get(turn.id)) for turn in tree)
    return Trajectory(
        id=record.id,
        group=record.group,
        outcome=record.outcome,
        reason=record.reason,
        reward=record.reward,
        sampling=record.sampling,
        options=record.options,
        metadata=record.metadata,
        streams=tuple(_mask_once((_path_to(leaf, tree) for leaf in tree.leaves()), turns)),
        turns=turns,
        counters=record.counters,
    )


def _place(turn: Turn, delivered: bool | None) -> PlacedTurn:
    versions = tuple(span.shifted(turn.start) for span in turn.versions)
    return PlacedTurn(
        turn.id, turn.parent, turn.start, turn.end, turn.finish_reason, delivered, turn.provenance,
        turn.logprobs, versions, turn.extras,
    )  # fmt: skip


def _path_to(leaf: Turn, tree: Tree) -> _Path:
    path = tree.path(leaf)
    origin = next(turn.origin for turn in reversed(path) if turn.origin)
    purpose = tree.purpose(leaf.request.purpose, path_messages(path)[:-1], path[0].context.tools)
    return path_ids(path), origin, purpose, tuple(turn.id for turn in path)


def _mask_once(paths: Iterable[_Path], turns: Sequence[PlacedTurn]) -> Iterator[Stream]:
    by_id = {turn.id: turn for turn in turns}
    untrained = dict(by_id)
    for token_ids, origin, purpose, turn_ids in paths:
        length = len(token_ids)
        loss_mask, logprobs = np.zeros(length, np.uint8), np.zeros(length, LOGPROB)
        trained = [untrained.pop(turn_id) for turn_id in turn_ids if turn_id in untrained]
        for turn in trained:
            loss_mask[turn.start : turn.end] = 1
            logprobs[turn.start : turn.end] = turn.logprobs
        versions = tuple(span for turn in trained for span in turn.versions)
        replay = stream_routes(length, ((by_id[turn_id].end, by_id[turn_id].replay) for turn_id in turn_ids))
        replay |= stream_choices(length, [(turn.start, turn.replay) for turn in trained])
        yield Stream(token_ids, loss_mask, logprobs, versions, origin, purpose, turn_ids, replay)
