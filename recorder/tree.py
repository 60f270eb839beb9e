"""A session's turns, linked to their parents, and whether each reached the harness."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from recorder.messages import Message, Tool
from recorder.terms import Purpose
from recorder.turn import TOKEN_ID, TokenIds, Turn


class Tree:
    """Iterates oldest first. It only grows."""

    def __init__(self, turns: Iterable[Turn] = (), delivered: Mapping[str, bool] | None = None) -> None:
        self._turns: dict[str, Turn] = {}
        self._numbers: dict[str, int] = {}
        self._children: dict[str | None, list[Turn]] = {}
        self.delivered = dict(delivered or {})
        """By turn id. A turn is missing from it between its commit and its sending."""
        self.has_tools = False
        self.forks = 0
        for turn in turns:
            self.add(turn)

    def __iter__(self) -> Iterator[Turn]:
        return iter(self._turns.values())

    def __len__(self) -> int:
        return len(self._turns)

    def __getitem__(self, turn_id: str) -> Turn:
        return self._turns[turn_id]

    def add(self, turn: Turn) -> None:
        self._numbers[turn.id] = len(self._turns)
        self._turns[turn.id] = turn
        self.forks += turn.parent in self._children
        self._children.setdefault(turn.parent, []).append(turn)
        self.has_tools |= bool(turn.context.tools)

    def number(self, turn: Turn) -> int:
        """How many turns are older."""
        return self._numbers[turn.id]

    def children(self, parent: Turn | None) -> Sequence[Turn]:
        """The turns that follow `parent`, oldest first; the roots for None."""
        return self._children.get(parent.id if parent else None, ())

    def path(self, leaf: Turn | None) -> list[Turn]:
        """The turns from a root down to `leaf`."""
        path = []
        while leaf:
            path.append(leaf)
            leaf = self._turns[leaf.parent] if leaf.parent else None
        return path[::-1]

    def is_trained(self, turn: Turn) -> bool:
        """Only a turn that is known not to have arrived is left out."""
        return self.delivered.get(turn.id, True)

    def leaves(self) -> list[Turn]:
        """The last turn of each stream, oldest first."""
        trained = [turn for turn in self if self.is_trained(turn)]
        parents = {turn.parent for turn in trained}
        return [turn for turn in trained if turn.id not in parents]

    def purpose(self, label: Purpose | None, messages: Sequence[Message], tools: Sequence[Tool]) -> Purpose:
        """The harness's label; failing that, a tool-less one-off in a session that uses tools is a side call."""
        if label:
            return label
        one_off = not tools and all(message.role != "assistant" for message in messages)
        return Purpose.SIDE_CALL if one_off and self.has_tools else Purpose.MAIN


def path_ids(path: Iterable[Turn], *more: TokenIds) -> TokenIds:
    """Every id along a path, context and sampled alike, followed by `more`."""
    pieces = [ids for turn in path for ids in (turn.context.token_ids, turn.token_ids)]
    return np.concatenate([*pieces, *more], dtype=TOKEN_ID)


def path_messages(path: Iterable[Turn]) -> list[Message]:
    """The conversation along a path."""
    return [message for turn in path for message in (*turn.context.replayed, turn.reply)]
