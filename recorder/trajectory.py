"""A session as a trainer sees it: streams of ids with masks, logprobs and versions.

Masks are never stored. They are derived here, for whichever streams were chosen, by one rule: a turn is
trained in the first stream that holds it.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from recorder.extras import ExtraArrays, join_routed_experts, join_sampler_extras
from recorder.images import ImageBytes, PlacedImage
from recorder.session import SessionRecord
from recorder.terms import FinishReason, GroupState, Origin, Outcome, Purpose, Split
from recorder.tree import Tree, path_ids, path_images
from recorder.turn import LOGPROB, Logprobs, TokenIds, Turn, VersionSpan


@dataclass(frozen=True, slots=True, eq=False)
class PlacedTurn:
    """One reply of a trajectory, and where it lies in the streams that hold it.

    Args:
        id: The turn's id, as `Stream.turn_ids` lists it.
        parent: The id of the turn that it follows, or None for the first turn of a stream.
        start: The position of its first sampled token, which is the same in every stream that holds it.
        end: The position after its last sampled token.
        finish_reason: Why sampling ended: `stop`, `length` or `loop`.
        delivered: Whether the reply reached the harness. A turn that didn't is in no stream. None means that the
            gateway stopped between recording the reply and sending it, and such a turn is trained.
        provenance: Where and how it was sampled. `docs/data.md` lists the keys.
        logprobs: The logprob of each sampled token.
        versions: The weights that sampled it, by position in the stream.
        replay: The turn's own part of `Stream.replay`.
    """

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
    """One training row: a sequence of ids, with the positions that the policy sampled marked for training.

    The three arrays have the same length and are not shifted:

        token_ids  11   12   13    14
        loss_mask   0    0    1     1     the policy sampled 13 and 14
        logprobs   0.0  0.0  -0.2  -1.3   log p(13 | 11 12), log p(14 | 11 12 13)

    Args:
        token_ids: The ids that the engine read and sampled, in order.
        loss_mask: 1 at each sampled token that this stream trains, and 0 elsewhere.
        logprobs: The engine's logprob for each trained token. Where the mask is 0, so is the logprob.
        versions: The weights that sampled the trained tokens, as half-open ranges of positions.
        origin: Why the stream began, such as `first` or `edited_reply`.
        purpose: Whose conversation it is: `main`, `subagent` or `side_call`.
        turn_ids: The ids of its turns, from the first.
        replay: The extras that the session asked for, by name: routed experts, kept sets and top logprobs.
            `docs/data.md` gives their shapes.
        images: The images that the model saw, in their order, each with the positions of its run in `token_ids`.
            `Trajectory.image_bytes` has their files.
    """

    token_ids: TokenIds
    loss_mask: NDArray[np.uint8]
    logprobs: Logprobs
    versions: tuple[VersionSpan, ...]
    origin: Origin
    purpose: Purpose
    turn_ids: tuple[str, ...]
    replay: ExtraArrays
    images: tuple[PlacedImage, ...] = ()


@dataclass(frozen=True, slots=True, eq=False)
class Trajectory:
    """Everything that was recorded for one session.

    Args:
        id: The session's id.
        group: The name of the group in which its reward is compared, if it has one.
        outcome: How the session ended, or `open` if it hasn't.
        reason: Why it ended so, in the gateway's terms or the caller's words.
        reward: The reward that it was finished with, if any.
        sampling: Its sampling values, such as `temperature`.
        options: Its other options, as `POST /sessions` takes them.
        metadata: The caller's own data about the session.
        streams: Its training rows, oldest first. A turn that several streams share is trained in the first of them.
        turns: Its replies, oldest first, including those that never reached the harness.
        counters: How often each event happened, such as `sampling_overridden`. `docs/data.md` lists them.
        task: What the groups of one task share, over epochs and checkpoints, if the caller named it.
        split: `train`, or `eval` for a session that only measures the policy.
        group_size: How many members its group was declared to have, if it was.
        group_state: For such a group, how it stood when this was read: `filling`, `complete` or `incomplete`.
        retried: Whether it was aborted, and its place in the group was kept for another session.
        image_bytes: The PNG or JPEG file of each of its images, by digest. The engine was given these very bytes.
    """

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
    task: str | None = None
    split: Split = Split.TRAIN
    group_size: int | None = None
    group_state: GroupState | None = None
    retried: bool = False
    image_bytes: ImageBytes = field(default_factory=dict, repr=False)

    def select(self, keep: Callable[[Stream], bool]) -> "Trajectory":
        """Make a copy that has only some of the streams.

        The masks are derived again, so a turn that was trained in a dropped stream is now trained in the first
        remaining stream that holds it.

            main_only = trajectory.select(lambda stream: stream.purpose == "main")

        Args:
            keep: Is called with each stream, and says whether the copy has it.
        """
        kept = [
            _UnmaskedStream(stream.token_ids, stream.origin, stream.purpose, stream.turn_ids, stream.images)
            for stream in self.streams
            if keep(stream)
        ]
        return replace(self, streams=tuple(_mask_once(kept, self.turns)))


class _UnmaskedStream(NamedTuple):
    """The fields of a stream that don't depend on which other streams there are."""

    token_ids: TokenIds
    origin: Origin
    purpose: Purpose
    turn_ids: tuple[str, ...]
    images: tuple[PlacedImage, ...]


def build_trajectory(record: SessionRecord, tree: Tree) -> Trajectory:
    """Derive a session's trajectory, which has a stream for each leaf of its tree.

    Its `image_bytes` are left empty, since a tree holds only digests. `Snapshot.trajectory` fills them in.
    """
    turns = tuple(_place(turn, tree.delivered.get(turn.id)) for turn in tree)
    unmasked = (_stream_to(leaf, tree) for leaf in tree.leaves())
    return Trajectory(
        id=record.id,
        group=record.group,
        outcome=record.outcome,
        reason=record.reason,
        reward=record.reward,
        sampling=record.sampling,
        options=record.options,
        metadata=record.metadata,
        streams=tuple(_mask_once(unmasked, turns)),
        turns=turns,
        counters=record.counters,
        task=record.task,
        split=record.split,
        group_size=record.group_size,
        group_state=record.group_state,
        retried=record.retried,
    )


def _place(turn: Turn, delivered: bool | None) -> PlacedTurn:
    return PlacedTurn(
        id=turn.id,
        parent=turn.parent,
        start=turn.start,
        end=turn.end,
        finish_reason=turn.finish_reason,
        delivered=delivered,
        provenance=turn.provenance,
        logprobs=turn.logprobs,
        versions=tuple(span.shifted(turn.start) for span in turn.versions),
        replay=turn.extras,
    )


def _stream_to(leaf: Turn, tree: Tree) -> _UnmaskedStream:
    path = tree.path(leaf)
    latest_origin = next(turn.origin for turn in reversed(path) if turn.origin)
    turn_ids = tuple(turn.id for turn in path)
    return _UnmaskedStream(path_ids(path), latest_origin, tree.purpose_of(leaf), turn_ids, path_images(path))


def _mask_once(streams: Iterable[_UnmaskedStream], turns: Sequence[PlacedTurn]) -> Iterator[Stream]:
    """Mask the streams so that each turn is trained in the first one that holds it."""
    by_id = {turn.id: turn for turn in turns}
    already_trained: set[str] = set()
    for stream in streams:
        held = [by_id[turn_id] for turn_id in stream.turn_ids]
        trained = [turn for turn in held if turn.id not in already_trained]
        already_trained.update(stream.turn_ids)
        yield _masked(stream, held, trained)


def _masked(stream: _UnmaskedStream, held: Sequence[PlacedTurn], trained: Sequence[PlacedTurn]) -> Stream:
    length = len(stream.token_ids)
    loss_mask = np.zeros(length, np.uint8)
    logprobs = np.zeros(length, LOGPROB)
    versions: list[VersionSpan] = []
    for turn in trained:
        loss_mask[turn.start : turn.end] = 1
        logprobs[turn.start : turn.end] = turn.logprobs
        versions += turn.versions
    extras = join_routed_experts(length, [(turn.end, turn.replay) for turn in held])
    extras |= join_sampler_extras(length, [(turn.start, turn.replay) for turn in trained])
    return Stream(
        token_ids=stream.token_ids,
        loss_mask=loss_mask,
        logprobs=logprobs,
        versions=tuple(versions),
        origin=stream.origin,
        purpose=stream.purpose,
        turn_ids=stream.turn_ids,
        replay=extras,
        images=stream.images,
    )
