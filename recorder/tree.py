"""A session's turns, linked to their parents, and whether each reached the harness."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recorder.messages import Message, PlacedImage, Tool
from recorder.terms import Purpose, TokenKind
from recorder.turn import TOKEN_ID, TokenIds, Turn


class Tree:
    """The turns of one session, in which each path from a root to a leaf is a stream.

    A tree only grows, and iterating over it gives the oldest turn first.
    """

    def __init__(self, turns: Iterable[Turn] = (), delivered: Mapping[str, bool] | None = None) -> None:
        self._turns: dict[str, Turn] = {}
        self._numbers: dict[str, int] = {}
        self._children: dict[str | None, list[Turn]] = {}
        self.delivered = dict(delivered or {})
        """Whether each turn reached the harness, by its id. A turn has no entry until its reply has been sent."""
        self.has_tools = False
        """Whether any request of the policy's offered tools."""
        self.forks = 0
        """How many turns have an older sibling."""
        for turn in turns:
            self.add(turn)

    def __iter__(self) -> Iterator[Turn]:
        return iter(self._turns.values())

    def __reversed__(self) -> Iterator[Turn]:
        return reversed(self._turns.values())

    def __len__(self) -> int:
        return len(self._turns)

    def __getitem__(self, turn_id: str) -> Turn:
        return self._turns[turn_id]

    def add(self, turn: Turn) -> None:
        """Add the session's newest turn. Its parent has to be in the tree already."""
        self._numbers[turn.id] = len(self._turns)
        self._turns[turn.id] = turn
        if turn.parent in self._children:
            self.forks += 1
        self._children.setdefault(turn.parent, []).append(turn)
        if turn.context.tools and not turn.is_helpers:
            self.has_tools = True

    def record_deliveries(self, deliveries: Mapping[str, bool]) -> None:
        """Record whether these turns, by their ids, reached the harness."""
        self.delivered |= deliveries

    def number(self, turn: Turn) -> int:
        """The turn's place in the order of commits, counted from 0."""
        return self._numbers[turn.id]

    def children(self, parent: Turn | None) -> Sequence[Turn]:
        """The turns that follow `parent`, oldest first. The children of None are the roots."""
        return self._children.get(parent.id if parent else None, ())

    def roots(self, of_helpers: bool) -> list[Turn]:
        """The roots with ids of the helpers' streams, or of the policy's. No stream has turns of both."""
        return [root for root in self.children(None) if root.is_helpers == of_helpers and not root.helper]

    def path(self, leaf: Turn | None) -> list[Turn]:
        """The turns from a root down to `leaf`."""
        path = []
        while leaf:
            path.append(leaf)
            leaf = self._turns[leaf.parent] if leaf.parent else None
        return path[::-1]

    def is_trained(self, turn: Turn) -> bool:
        """Whether a turn belongs in a stream. Every turn does, unless it is known not to have reached the harness."""
        return self.delivered.get(turn.id, True)

    def sampled(self) -> list[Turn]:
        """The turns that were sampled in this session, which are all but the inherited ones, oldest first."""
        return [turn for turn in self if not turn.is_inherited]

    def trained(self) -> list[Turn]:
        """The sampled turns that belong in a stream, oldest first."""
        return [turn for turn in self.sampled() if self.is_trained(turn)]

    def trained_before(self, leaves: Iterable[Turn]) -> list[Turn]:
        """The sampled turns of the streams that end in these leaves, oldest first."""
        held: set[str] = set()
        for leaf in leaves:
            turn: Turn | None = leaf
            while turn and turn.id not in held:
                held.add(turn.id)
                turn = self._turns[turn.parent] if turn.parent else None
        return [turn for turn in self.trained() if turn.id in held]

    def leaves(self) -> list[Turn]:
        """The last turn of each stream, oldest first.

        A side call that follows a conversation has a stream of its own, or the conversation would count as a side call.
        """
        trained = self.trained()
        side_calls = {turn.id for turn in trained if turn.request.purpose is Purpose.SIDE_CALL}
        continued = {turn.parent for turn in trained if turn.id not in side_calls or turn.parent in side_calls}
        return [turn for turn in trained if turn.id not in continued]

    def image_digests(self) -> set[str]:
        """The digest of every image that any of the turns names."""
        return {digest for turn in self for digest in turn.context.image_digests()}

    def purpose(self, label: Purpose | None, messages: Sequence[Message], tools: Sequence[Tool]) -> Purpose:
        """Decide whose conversation a request belongs to.

        The harness's own label wins. Without one, a request that has neither tools nor earlier replies is a side call,
        provided that the session uses tools elsewhere.
        """
        if label:
            return label
        one_off = not tools and all(message.role != "assistant" for message in messages)
        if one_off and self.has_tools:
            return Purpose.SIDE_CALL
        return Purpose.MAIN

    def purpose_of(self, turn: Turn) -> Purpose:
        """Whose conversation a recorded turn belongs to."""
        history = [self._turns[turn.parent].reply] if turn.parent else turn.context.replayed
        return self.purpose(turn.request.purpose, history, turn.context.tools)


def path_ids(path: Iterable[Turn], *more: TokenIds) -> TokenIds:
    """Every id along a path, context and sampled alike, followed by `more`. All have to be packed as `TOKEN_ID`."""
    pieces: list[Any] = []  # Before Python 3.12, an array isn't typed as the buffer that it is.
    for turn in path:
        pieces.append(turn.context.token_ids)
        pieces.append(turn.token_ids)
    pieces += more
    return np.frombuffer(bytearray().join(pieces), TOKEN_ID)  # np.concatenate is slower for many pieces.


def path_kinds(path: Iterable[Turn]) -> NDArray[np.uint8]:
    """The kind of every id along a path."""
    kinds = bytearray()
    for turn in path:
        for kind, count in turn.kinds or [(TokenKind.UNKNOWN, turn.end - len(kinds))]:
            kinds += bytes([kind]) * count
    return np.frombuffer(kinds, np.uint8)


def path_images(path: Iterable[Turn]) -> tuple[PlacedImage, ...]:
    """Every image among the ids of a path, in their order."""
    return tuple(image for turn in path for image in turn.context.images)


def path_messages(path: Iterable[Turn]) -> list[Message]:
    """The conversation along a path as the harness replays it. `shown_messages` gives what the model read."""
    messages: list[Message] = []
    for turn in path:
        messages += turn.context.replayed
        messages.append(turn.reply)
    return messages


def shown_messages(path: Iterable[Turn]) -> list[Message]:
    """The conversation along a path as the model read it, which after a compaction isn't the harness's."""
    messages: list[Message] = []
    for turn in path:
        messages += turn.context.shown
        messages.append(turn.reply)
    return messages
