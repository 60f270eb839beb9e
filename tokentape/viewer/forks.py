"""The difference that caused a fork."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from os.path import commonprefix

import msgspec

from gateway.sessions.matching import same_message, same_tools
from recorder.images import Image
from recorder.messages import Message, Tool
from recorder.terms import Origin
from recorder.tree import Tree, path_messages
from recorder.turn import Turn

_SIBLINGS_COMPARED = 20
_MARGIN_CHARACTERS = 120
_CHARACTERS_COMPARED = 2000
_DIGEST_CHARACTERS = 12
_NOT_FROM_AN_EDIT = (None, Origin.FIRST, Origin.COMPACTION, Origin.TEMPLATE_HISTORY)


@dataclass(frozen=True, slots=True)
class Difference:
    """How a turn's request differs from that of an earlier turn with the same parent."""

    place: str
    """What changed, in words, such as "the user message"."""
    other_turn: int
    """The number of the earlier turn, counted from 1."""
    pieces: list[tuple[str, str]]
    """Text that is in both ("span"), only in the earlier turn ("del"), or only in this one ("ins")."""


@dataclass(frozen=True, slots=True)
class _Change:
    """The first thing in which a turn differs from the `earlier` one, as text before and after."""

    earlier: Turn
    equal_messages: int
    """How many messages agree before it. It is -1 for the tools, which come before them all."""
    place: str
    before: str
    after: str


def difference(tree: Tree, turn: Turn) -> Difference | None:
    """Explain a fork by comparing its turn with the older sibling that agrees with it for longest.

    Returns None for a turn that is no fork, or one that the gateway made itself.
    """
    if turn.origin in _NOT_FROM_AN_EDIT:
        return None
    parent = tree[turn.parent] if turn.parent else None
    older = [sibling for sibling in tree.children(parent) if tree.number(sibling) < tree.number(turn)]
    older = [sibling for sibling in older if sibling.is_helpers == turn.is_helpers]
    if not older:
        return None
    changes = [_first_change(sibling, turn) for sibling in older[-_SIBLINGS_COMPARED:]]
    closest = max(changes, key=lambda change: change.equal_messages)
    pieces = [(tag, text) for tag, text in _pieces(closest.before, closest.after) if text]
    return Difference(closest.place, tree.number(closest.earlier) + 1, pieces)


def _first_change(old: Turn, new: Turn) -> _Change:
    if not same_tools(old.context.tools, new.context.tools):
        return _Change(old, -1, "the tools", _tools_text(old.context.tools), _tools_text(new.context.tools))
    pairs = list(zip(path_messages([old]), path_messages([new]), strict=False))
    differing = (index for index, pair in enumerate(pairs) if not same_message(*pair))
    index = next(differing, len(pairs) - 1)
    old_message, new_message = pairs[index]
    before = _visible_text(old_message)
    after = _visible_text(new_message)
    if old_message.role != new_message.role:
        return _Change(
            old, index, "the next message", f"[{old_message.role}] {before}", f"[{new_message.role}] {after}"
        )
    if before == after:
        place = "the reasoning or the call ids"
        return _Change(old, index, place, _reasoning_and_ids(old_message), _reasoning_and_ids(new_message))
    return _Change(old, index, f"the {new_message.role} message", before, after)


def _tools_text(tools: Sequence[Tool]) -> str:
    return json.dumps(msgspec.to_builtins(tools), indent=1, ensure_ascii=False)


def _visible_text(message: Message) -> str:
    calls = [f"{call.name} {call.arguments}" for call in message.calls]
    content = "".join(map(_part_as_text, message.parts()))
    return "\n".join(filter(None, [content, *calls]))


def _part_as_text(part: str | Image) -> str:
    if isinstance(part, str):
        return part
    return f"[image {part.digest[:_DIGEST_CHARACTERS]}]"


def _reasoning_and_ids(message: Message) -> str:
    call_ids = [call.id for call in message.calls]
    return "\n".join(filter(None, [message.reasoning, message.call_id, *call_ids]))


def _pieces(old: str, new: str) -> Iterator[tuple[str, str]]:
    """Compare two texts word by word, from a little before their first change.

    Comparing takes quadratic time, so it covers only one stretch. An ellipsis stands for what is left out.
    """
    equal_characters = len(commonprefix([old, new]))  # noqa: RUF071
    start = max(0, equal_characters - _MARGIN_CHARACTERS)
    end = start + _CHARACTERS_COMPARED
    before = _words(old[start:end])
    after = _words(new[start:end])
    if start > 0:
        yield "span", "…"
    for kind, old_start, old_end, new_start, new_end in SequenceMatcher(None, before, after).get_opcodes():
        old_text = "".join(before[old_start:old_end])
        if kind == "equal":
            yield "span", _without_the_middle(old_text)
        else:
            yield "del", old_text
            yield "ins", "".join(after[new_start:new_end])
    if max(len(old), len(new)) > end:
        yield "span", "…"


def _words(text: str) -> list[str]:
    return re.findall(r"\w+|\s+|.", text)


def _without_the_middle(text: str) -> str:
    if len(text) <= 2 * _MARGIN_CHARACTERS:
        return text
    return f"{text[:_MARGIN_CHARACTERS]} … {text[-_MARGIN_CHARACTERS:]}"
