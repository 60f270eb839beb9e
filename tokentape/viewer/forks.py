"""The difference that caused a fork."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from difflib import SequenceMatcher
from os.path import commonprefix

import msgspec

from gateway.sessions.matching import same_message
from recorder.messages import Message
from recorder.terms import Origin
from recorder.tree import Tree
from recorder.turn import Turn

_SIBLINGS = 20
_MARGIN, _LONGEST = 120, 2000


@dataclass(frozen=True, slots=True)
class Difference:
    place: str
    other_turn: int
    pieces: list[tuple[str, str]]
    """Text that is in both ("span"), only in the earlier turn ("del"), or only in this one ("ins")."""


def difference(tree: Tree, turn: Turn) -> Difference | None:
    """From the earlier sibling that stays the same for longest."""
    siblings = tree.children(tree[turn.parent] if turn.parent else None)
    earlier = [each for each in siblings if tree.number(each) < tree.number(turn)][-_SIBLINGS:]
    if turn.origin in (None, Origin.FIRST, Origin.COMPACTION, Origin.TEMPLATE_HISTORY) or not earlier:
        return None
    _, place, old, new, other = max((_first_change(each, turn) for each in earlier), key=lambda change: change[0])
    return Difference(place, tree.number(other) + 1, [piece for piece in _pieces(old, new) if piece[1]])


def _first_change(old: Turn, new: Turn) -> tuple[int, str, str, str, Turn]:
    if old.context.tools != new.context.tools:
        before, after = (
            json.dumps(msgspec.to_builtins(t.context.tools), indent=1, ensure_ascii=False) for t in (old, new)
        )
        return -1, "the tools", before, after, old
    pairs = list(zip((*old.context.replayed, old.reply), (*new.context.replayed, new.reply), strict=False))
    at = next((at for at, pair in enumerate(pairs) if not same_message(*pair)), len(pairs) - 1)
    one, other = pairs[at]
    if one.role != other.role:
        return at, "the next message", f"[{one.role}] {_spelled(one)}", f"[{other.role}] {_spelled(other)}", old
    if _spelled(one) == _spelled(other):
        return at, "the reasoning or the call ids", _unseen(one), _unseen(other), old
    return at, f"the {other.role} message", _spelled(one), _spelled(other), old


def _spelled(message: Message) -> str:
    return "\n".join(filter(None, [message.text, *(f"{call.name} {call.arguments}" for call in message.calls)]))


def _unseen(message: Message) -> str:
    return "\n".join(filter(None, [message.reasoning, message.call_id, *(call.id for call in message.calls)]))


def _pieces(old: str, new: str) -> Iterator[tuple[str, str]]:
    """Word by word, from a little before the first change. Comparing is quadratic, so it covers only so much."""
    start = max(0, len(commonprefix([old, new])) - _MARGIN)  # noqa: RUF071
    before, after = (re.findall(r"\w+|\s+|.", text[start : start + _LONGEST]) for text in (old, new))
    yield "span", "…" * bool(start)
    for kind, i1, i2, j1, j2 in SequenceMatcher(None, before, after).get_opcodes():
        if kind == "equal":
            same = "".join(before[i1:i2])
            yield "span", same if len(same) <= 2 * _MARGIN else f"{same[:_MARGIN]} … {same[-_MARGIN:]}"
        else:
            yield from (("del", "".join(before[i1:i2])), ("ins", "".join(after[j1:j2])))
    yield "span", "…" * (max(len(old), len(new)) > start + _LONGEST)
