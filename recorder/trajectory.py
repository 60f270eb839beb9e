"""A session as a trainer sees it: streams of ids with masks, logprobs and versions.

Masks are never stored. They are derived here, for whichever streams were chosen, by one rule: a turn is
trained in the first stream that holds it, unless it is a helper's or the caller has marked it as untrained.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any

import numpy as np
from msgspec import structs
from numpy.typing import NDArray

from recorder.messages import ChatMessage, ImageBytes, PlacedImage, chat_message
from recorder.session import SessionRecord, Tally, tally_of, timeline_of
from recorder.terms import DEFAULT_POLICY, FinishReason, GroupState, Origin, Outcome, Purpose, Split
from recorder.timeline import Stretch
from recorder.tree import Tree, path_ids, path_images, path_kinds, shown_messages
from recorder.turn import (
    LOGPROB,
    ExtraArrays,
    Logprobs,
    TokenIds,
    Turn,
    VersionSpan,
    join_routed_experts,
    join_sampler_extras,
)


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
        provenance: Where and how it was sampled.
        logprobs: The logprob of each sampled token.
        versions: The weights that sampled it, by position in the stream.
        replay: The turn's own part of `Stream.replay`.
        reply_id: The id of its reply, as the harness's SDK showed it. It works wherever a turn is named.
        messages: The messages that the model read after the parent turn, and then the reply.
        cached_tokens: How many of the ids before `start` came from the engine's prefix cache, if it said.
        started_at: When its request arrived, in seconds since the epoch. The time since the last turn is the agent's.
        finished_at: When its reply was whole.
        held_seconds: How long it was kept from an engine: by a pause, an outage, a queue or a call that was repeated.
        engine_seconds: How long an engine worked on it. These four are None for a turn of 0.2.0 or before.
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
    reply_id: str | None = None
    messages: tuple[ChatMessage, ...] = field(default=(), repr=False)
    cached_tokens: int | None = None
    started_at: float | None = None
    finished_at: float | None = None
    held_seconds: float | None = None
    engine_seconds: float | None = None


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
        purpose: Whose conversation it is: `main`, `subagent`, `side_call` or `helper`.
        turn_ids: The ids of its turns, from the first.
        replay: The extras that the session asked for, by name: routed experts, sampling masks and top logprobs.
        images: The images that the model saw, in their order, each with the positions of its run in `token_ids`.
            `Trajectory.image_bytes` has their files.
        kinds: The `TokenKind` of each token, such as `TOOL_RESULT` or `REASONING`.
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
    kinds: NDArray[np.uint8] = field(default_factory=lambda: np.zeros(0, np.uint8))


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
        counters: How often each event happened, such as `sampling_overridden`.
        task: What the groups of one task share, over epochs and checkpoints, if the caller named it.
        environment: The source of tasks that it was drawn from, if the caller named one.
        policy: The name of the policy that sampled it.
        split: `train`, or `eval` for a session that only measures the policy.
        group_size: How many members its group was declared to have, if it was.
        group_state: For such a group, how it stood when this was read: `filling`, `complete` or `incomplete`.
        retried: Whether it was aborted, and its place in the group was kept for another session.
        rewards: The parts of its reward, by name. They are reported, and only `reward` is trained.
        turn_rewards: Rewards for single turns, by the turn's id. The estimator `reward_to_go` trains on them.
        untrained: The ids of the turns that the caller has taken out of the loss.
        created_at: When it was created, in seconds since the epoch.
        admitted_at: When its agent was let start, if it had to wait for room in a cache.
        finished_at: When it was finished, if it has been.
        scored_at: When it got its reward, if that came after its finish.
        group_id: Tells its group from others that have had the same name.
        rolled_back: Whether it has a trained token of weights that the trainer has since discarded.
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
    counters: dict[str, int]
    _derived: "_Derived" = field(repr=False)
    task: str | None = None
    split: Split = Split.TRAIN
    group_size: int | None = None
    group_state: GroupState | None = None
    retried: bool = False
    rewards: dict[str, float] = field(default_factory=dict)
    turn_rewards: dict[str, float] = field(default_factory=dict)
    untrained: tuple[str, ...] = ()
    created_at: float = 0.0
    finished_at: float | None = None
    group_id: str = ""
    rolled_back: bool = False
    image_bytes: ImageBytes = field(default_factory=dict, repr=False)
    admitted_at: float | None = None
    scored_at: float | None = None
    environment: str | None = None
    policy: str = DEFAULT_POLICY

    @property
    def streams(self) -> tuple[Stream, ...]:
        """Its training rows, oldest first. A turn that several streams share is trained in the first of them."""
        return self._derived.streams

    @property
    def turns(self) -> tuple[PlacedTurn, ...]:
        """Its replies, oldest first, including those that never reached the harness."""
        return self._derived.turns

    @property
    def timeline(self) -> list[Stretch]:
        """Where its time went, from its creation to its reward: to setup, engines, holds, tools and the scorer."""
        return timeline_of(record_of(self), self.tree)

    @property
    def tree(self) -> Tree:
        """Its turns as they were recorded, from which the streams are derived when they are first asked for."""
        return self._derived.tree

    def select(self, keep: Callable[[Stream], bool]) -> "Trajectory":
        """Make a copy that has only some of the streams.

        The masks are derived again, so a turn that was trained in a dropped stream is now trained in the first
        remaining stream that holds it.

            main_only = trajectory.select(lambda stream: stream.purpose == "main")

        Args:
            keep: Is called with each stream, and says whether the copy has it.
        """
        leaves = [self.tree[stream.turn_ids[-1]] for stream in self.streams if keep(stream)]
        if leaves == self._derived.leaves:
            return self
        return replace(self, _derived=replace(self._derived, leaves=leaves))

    def messages(self, stream: Stream | None = None) -> list[ChatMessage]:
        """Give a stream's conversation as the model read and wrote it, in the shape of Chat Completions.

        Reasoning is under `reasoning_content`, and an image is the part `{"type": "image", "digest": ...}`.

        Args:
            stream: One of the session's streams. By default it is the main one that reached the end.
        """
        stream = stream or final_stream(self)
        turns = {turn.id: turn for turn in self.turns}
        messages: list[ChatMessage] = []
        for turn_id in stream.turn_ids if stream else ():
            messages += turns[turn_id].messages
        return messages


def final_stream(session: Trajectory) -> Stream | None:
    """The conversation that reached the end: of the main streams, the one whose last turn is the newest."""
    return next((stream for stream in reversed(session.streams) if stream.purpose is Purpose.MAIN), None)


def without_idle_streams(session: Trajectory) -> Trajectory:
    """A session without the streams that train nothing, such as a helper's. No trainer is given those."""
    return session.select(lambda stream: bool(stream.loss_mask.any()))


def build_trajectory(record: SessionRecord, tree: Tree, image_bytes: ImageBytes | None = None) -> Trajectory:
    """A session's trajectory, which has a stream for each leaf of its tree."""
    shared = {name: getattr(record, name) for name in SESSION_FIELDS}
    return Trajectory(**shared, _derived=_Derived(tree, tree.leaves(), record.untrained), image_bytes=image_bytes or {})


def record_of(session: Trajectory) -> SessionRecord:
    """A session without its tokens. Its tally is of the streams that it has, which may be a selection."""
    shared = {name: getattr(session, name) for name in SESSION_FIELDS}
    return SessionRecord(**shared, model="", expires_at=0, tally=session._derived.tally)


def each_stream(session: Trajectory) -> Iterator[Stream]:
    """Derive a session's streams one at a time. Together they can be a thousand times the size of its turns."""
    return session._derived.each_stream()


SESSION_FIELDS = [each.name for each in fields(Trajectory) if each.name in SessionRecord.__struct_fields__]
"""What a trajectory has of its session's record."""


@dataclass(frozen=True, eq=False)
class _Derived:
    """What follows from a tree for the streams that end in these leaves. Copies of a trajectory share it."""

    tree: Tree
    leaves: list[Turn]
    untrained: tuple[str, ...]

    @cached_property
    def tally(self) -> Tally:
        return tally_of(self.tree, self.untrained, self.leaves)

    @cached_property
    def turns(self) -> tuple[PlacedTurn, ...]:
        return tuple(_place(turn, self.tree) for turn in self.tree.sampled())

    @cached_property
    def streams(self) -> tuple[Stream, ...]:
        return tuple(self.each_stream())

    def each_stream(self) -> Iterator[Stream]:
        """Each turn is trained in the first stream that holds it."""
        masked_out = set(self.untrained)
        for leaf in self.leaves:
            path = self.tree.path(leaf)
            held = [turn for turn in path if not turn.is_inherited]
            trained = [turn for turn in held if turn.id not in masked_out and not turn.is_helpers]
            masked_out.update(turn.id for turn in held)
            yield _stream(path, held, trained, self.tree.purpose_of(leaf))


def _place(turn: Turn, tree: Tree) -> PlacedTurn:
    """Inherited turns show only as the context of the turn that follows them."""
    follows_inherited = turn.parent is not None and tree[turn.parent].is_inherited
    shown = shown_messages(tree.path(turn) if follows_inherited else [turn])
    return PlacedTurn(
        id=turn.id,
        parent=None if follows_inherited else turn.parent,
        start=turn.start,
        end=turn.end,
        finish_reason=turn.finish_reason,
        delivered=tree.delivered.get(turn.id),
        provenance=turn.provenance,
        logprobs=turn.logprobs,
        versions=tuple(span.shifted(turn.start) for span in turn.versions),
        replay=turn.extras,
        reply_id=turn.request.reply_id,
        messages=tuple(map(chat_message, shown)),
        cached_tokens=turn.cached_tokens,
        **structs.asdict(turn.times),
    )


def _stream(path: Sequence[Turn], held: Sequence[Turn], trained: Sequence[Turn], purpose: Purpose) -> Stream:
    token_ids = path_ids(path)
    loss_mask = np.zeros(len(token_ids), np.uint8)
    logprobs = np.zeros(len(token_ids), LOGPROB)
    versions: list[VersionSpan] = []
    for turn in trained:
        loss_mask[turn.start : turn.end] = 1
        logprobs[turn.start : turn.end] = turn.logprobs
        versions += (span.shifted(turn.start) for span in turn.versions)
    extras = join_routed_experts(len(token_ids), [(turn.end, turn.extras) for turn in held])
    extras |= join_sampler_extras(len(token_ids), [(turn.start, turn.extras) for turn in trained])
    return Stream(
        token_ids=token_ids,
        loss_mask=loss_mask,
        logprobs=logprobs,
        versions=tuple(versions),
        origin=next(turn.origin for turn in reversed(path) if turn.origin),
        purpose=purpose,
        turn_ids=tuple(turn.id for turn in held),
        replay=extras,
        images=path_images(path),
        kinds=path_kinds(path),
    )
