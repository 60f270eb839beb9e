"""What is kept of a session's tree so that matching a request costs no more than reading it.

A harness that edits its history each turn gives one parent a child for each turn, and their contexts begin alike.
Comparing a request with each in turn would be quadratic. So they are kept as a prefix tree, and what they share is
read once.
"""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple
from weakref import WeakKeyDictionary

from gateway.sessions.replay import Replay, run_at
from gateway.sessions.wording import bare_id
from recorder.messages import Message
from recorder.tree import Tree
from recorder.turn import Turn


class Agreement(NamedTuple):
    """How far a replay agrees with the contexts of some siblings."""

    turns: Sequence[Turn]
    """Oldest first."""
    equal_messages: int
    rest: Replay
    """The replay, from the first message that differs."""

    @property
    def is_whole(self) -> bool:
        """Whether the replay has all of their contexts."""
        return self.equal_messages == len(self.turns[0].context.replayed)


@dataclass(slots=True)
class _Node:
    """Siblings whose contexts have the same first `depth` messages. They are sorted further only once it is needed."""

    depth: int = 0
    turns: list[Turn] = field(default_factory=list)
    sorted_turns: int = 0
    ending_here: list[Turn] = field(default_factory=list)
    by_next_step: "dict[Hashable, _Node]" = field(default_factory=dict)

    def sort(self) -> None:
        for turn in self.turns[self.sorted_turns :]:
            messages = turn.context.replayed
            if self.depth == len(messages):
                self.ending_here.append(turn)
                continue
            step = run_at(messages, self.depth)
            end = self.depth + len(step)
            key = (end == len(messages), *map(_without_ids, step))
            if key not in self.by_next_step:
                self.by_next_step[key] = _Node(end)
            self.by_next_step[key].turns.append(turn)
        self.sorted_turns = len(self.turns)


class Index:
    """The index of one tree. Get it from `index_of`."""

    def __init__(self) -> None:
        self.call_ids: set[str] = set()
        """The bare id of each call that was sampled."""
        self._known_turns = 0
        self._children: dict[str | None, _Node] = {}

    def catch_up(self, tree: Tree) -> None:
        """Take in the turns that the tree has gained."""
        for turn in islice(reversed(tree), len(tree) - self._known_turns):
            self.call_ids.update(bare_id(call.id) for call in turn.reply.calls)
        self._known_turns = len(tree)

    def read(self, siblings: Sequence[Turn], replay: Replay) -> Iterator[Agreement]:
        """Compare a replay with the contexts of all the children of one parent. Each is in one of the agreements."""
        if not siblings:
            return
        root = self._children.setdefault(siblings[0].parent, _Node())
        root.turns += siblings[len(root.turns) :]
        waiting = [(root, replay)]
        while waiting:
            node, replay = waiting.pop()
            if len(node.turns) == 1:
                recorded = node.turns[0].context.replayed
                rest, at = replay.read_context(recorded, node.depth, len(recorded))
                yield Agreement(node.turns, at, rest)
                continue
            node.sort()
            if node.ending_here:
                yield Agreement(node.ending_here, node.depth, replay)
            for child in node.by_next_step.values():
                recorded = child.turns[0].context.replayed
                rest, at = replay.read_context(recorded, node.depth, child.depth)
                if at == child.depth:
                    waiting.append((child, rest))
                else:
                    yield Agreement(child.turns, at, rest)


_INDEXES: WeakKeyDictionary[Tree, Index] = WeakKeyDictionary()


def index_of(tree: Tree) -> Index:
    """The tree's index, which lasts as long as the tree does."""
    if tree not in _INDEXES:
        _INDEXES[tree] = Index()
    index = _INDEXES[tree]
    index.catch_up(tree)
    return index


def _without_ids(message: Message) -> Hashable:
    """All that reading a context depends on. Some harnesses give their calls new ids in each request."""
    calls = tuple((call.name, call.arguments) for call in message.calls)
    return message.role, message.text, message.reasoning, message.images, calls
