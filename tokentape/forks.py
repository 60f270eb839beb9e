"""The difference that caused a fork."""

import json
import re
from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from itertools import islice, takewhile
from operator import eq
from typing import Literal, NamedTuple

import msgspec

from gateway.sessions.matching import same_message, same_tools
from recorder.messages import Call, Image, Message, Tool
from recorder.terms import Origin, Purpose
from recorder.tree import Tree, path_messages
from recorder.turn import Turn

_SIBLINGS_COMPARED = 20
_MOST_CHANGES = 4
_DIGEST_CHARACTERS = 12
_VISIBLE_WHITESPACE = str.maketrans(" \t\r\n", "·→␍↵")
_NOT_FROM_AN_EDIT = (None, Origin.FIRST, Origin.COMPACTION, Origin.TEMPLATE_HISTORY, Origin.SAMPLED_PLACEHOLDER)
_MOST_COMPARED = 12_000  # Words or lines. A comparison keeps the square of this in bits.
_MARGIN_CHARACTERS = 120
_CHANGED_CHARACTERS = 400
_MOST_PIECES = 120
_NO_ACCIDENT_CHARACTERS = 40
_WORD = re.compile(r"\w+|\s+|.")
_LINE = re.compile(r".*\n|.+")


class Piece(NamedTuple):
    """Text that is in both (`span`), only in the old one (`del`) or only in the new one (`ins`)."""

    tag: Literal["span", "del", "ins"]
    text: str


class Run(NamedTuple):
    """A stretch of each sequence. The two are equal, or else one has replaced the other, and either may be empty."""

    is_equal: bool
    old: slice
    new: slice


def runs(old: Sequence[Hashable], new: Sequence[Hashable]) -> Iterator[Run]:
    """Cut two sequences into runs, in order, so that as much as possible is equal.

    difflib doesn't do that, so it reports deletions that never happened, and repetitive text takes it cubic time.
    This is the usual table of a longest common subsequence, with each row held as an integer. Row `i` is for `old[i:]`,
    and its bit for a position of `new` is 0 if the subsequence needs that position. Bits count from the end of `new`.
    """
    places: dict[Hashable, int] = {}
    for bit, item in enumerate(reversed(new)):
        places[item] = places.get(item, 0) | 1 << bit
    ones = (1 << len(new)) - 1
    rows = [ones]
    for item in reversed(old):
        matches = rows[-1] & places.get(item, 0)
        rows.append(((rows[-1] + matches) | (rows[-1] - matches)) & ones)
    rows.reverse()

    i = j = 0
    while i < len(old) or j < len(new):
        old_start, new_start = i, j
        while i < len(old) and j < len(new) and old[i] == new[j]:
            i, j = i + 1, j + 1
        if i > old_start:
            yield Run(True, slice(old_start, i), slice(new_start, j))
            continue
        while i < len(old) and j < len(new) and old[i] != new[j]:
            if rows[i] >> (len(new) - 1 - j) & 1:
                j += 1
            else:
                i += 1
        if i == len(old) or j == len(new):
            i, j = len(old), len(new)
        yield Run(False, slice(old_start, i), slice(new_start, j))


def text_difference(old: str, new: str) -> list[Piece]:
    """Compare two texts word by word, or line by line if they are long. An ellipsis stands for what isn't shown."""
    pieces = [piece for piece in _compare(old, new) if piece.text]
    shown = [_shortened(piece, index == 0, index == len(pieces) - 1) for index, piece in enumerate(pieces)]
    if len(shown) > _MOST_PIECES:
        return [*shown[:_MOST_PIECES], Piece("span", " … (more changes follow)")]
    return shown


def _compare(old: str, new: str) -> list[Piece]:
    if len(old) > _MARGIN_CHARACTERS and old in new:
        start, _, end = new.partition(old)
        return [Piece("ins", start), Piece("span", old), Piece("ins", end)]
    if len(new) > _MARGIN_CHARACTERS and new in old:
        start, _, end = old.partition(new)
        return [Piece("del", start), Piece("span", new), Piece("del", end)]
    for unit in (_WORD, _LINE):
        head, before, after, tail = _without_shared_ends(unit.findall(old), unit.findall(new))
        if max(len(before), len(after)) <= _MOST_COMPARED:
            pieces = _pieces(before, after)
            is_replaced = len(pieces) == 2 and before and after and max(len(old), len(new)) > _NO_ACCIDENT_CHARACTERS
            if is_replaced and len(head + tail) < min(len(old) / 4, len(new) / 4, _NO_ACCIDENT_CHARACTERS):
                return [Piece("del", old), Piece("ins", new)]
            break
    else:
        too_long = Piece("span", "(too long to compare more closely) ")
        pieces = [too_long, Piece("del", "".join(before)), Piece("ins", "".join(after))]
    return [Piece("span", head), *pieces, Piece("span", tail)]


def _without_shared_ends(old: list[str], new: list[str]) -> tuple[str, list[str], list[str], str]:
    """The text that both begin with, what is left of each, and the text that both end with."""
    head = _shared_length(old, new)
    tail = _shared_length(old[head:][::-1], new[head:][::-1])
    old_end = len(old) - tail
    return "".join(old[:head]), old[head:old_end], new[head : len(new) - tail], "".join(old[old_end:])


def _shared_length(old: list[str], new: list[str]) -> int:
    return sum(takewhile(bool, map(eq, old, new)))


def _pieces(before: list[str], after: list[str]) -> list[Piece]:
    """Unrelated texts share words by accident. So a short match between two longer changes counts as part of them."""
    pieces: list[Piece] = []
    for run in runs(before, after):
        old, new = "".join(before[run.old]), "".join(after[run.new])
        if run.is_equal:
            pieces.append(Piece("span", old))
            continue
        while pieces:
            (_, earlier_old), (_, earlier_new), (_, match) = pieces[-3:]
            shorter_change = min(max(len(earlier_old), len(earlier_new)), max(len(old), len(new)))
            if len(match) > min(shorter_change, _NO_ACCIDENT_CHARACTERS):
                break
            old, new = earlier_old + match + old, earlier_new + match + new
            del pieces[-3:]
        pieces += [Piece("del", old), Piece("ins", new)]
    return pieces


def _shortened(piece: Piece, is_first: bool, is_last: bool) -> Piece:
    """Of text that is unchanged, only what borders on a change is kept."""
    is_unchanged = piece.tag == "span"
    kept = _MARGIN_CHARACTERS if is_unchanged else _CHANGED_CHARACTERS
    head = "" if is_unchanged and is_first else piece.text[:kept]
    tail = "" if is_unchanged and is_last else piece.text[-kept:]
    left_out = len(piece.text) - len(head) - len(tail)
    if left_out < kept:
        return piece
    return Piece(piece.tag, f"{head} … ({left_out:,} characters) … {tail}")


_Edit = tuple[str, str, str]
"""One thing that differs: in words, such as "changed the user message", and as the old text and the new."""


class Difference(NamedTuple):
    """How a turn's request differs from the conversation that went on from an `earlier` turn with the same parent."""

    earlier: Turn
    changes: list[tuple[str, list[Piece]]]
    has_more: bool


def difference(tree: Tree, turn: Turn) -> Difference | None:
    """Explain a fork by comparing its turn with the latest older sibling that agrees with it for longest.

    Returns None for a turn that is no fork, one that the gateway made itself, and the start of another's conversation.
    """
    if turn.origin in _NOT_FROM_AN_EDIT:
        return None
    siblings = tree.children(tree[turn.parent] if turn.parent else None)
    older = [sibling for sibling in siblings if tree.number(sibling) < tree.number(turn)]
    comparable = list(
        islice((each for each in reversed(older) if _is_comparable(tree, each, turn)), _SIBLINGS_COMPARED)
    )
    if not comparable:
        return None
    earlier = max(comparable, key=lambda sibling: _agreement(sibling, turn))
    edits = _changes(tree, earlier, turn)
    changes = [(what, text_difference(old, new)) for what, old, new in islice(edits, _MOST_CHANGES)]
    return Difference(earlier, changes, has_more=any(edits))


def visible_text(message: Message) -> str:
    """A message's words, images and calls as one text."""
    calls = [f"{call.name} {_arguments(call)}" for call in message.calls]
    content = "".join(map(_part_as_text, message.parts())).strip()
    return "\n".join(filter(None, [content, *calls]))


def identity(message: Message) -> tuple[str, str]:
    """What a replay keeps of a message."""
    return message.role, visible_text(message)


def are_instructed_alike(root: Turn, other: Turn) -> bool:
    """Whether two conversations' system prompts share most of their words, as they do if only a date has changed."""
    words = _system_words(root)
    other_words = _system_words(other)
    return 2 * len(words & other_words) >= len(words | other_words)


def _system_words(root: Turn) -> set[str]:
    prompt = takewhile(lambda message: message.role == "system", root.context.replayed)
    return set(" ".join(message.text for message in prompt).split())


def _is_comparable(tree: Tree, sibling: Turn, turn: Turn) -> bool:
    if turn.origin is Origin.NEW_CONVERSATION:
        return tree.purpose_of(sibling) is tree.purpose_of(turn) and are_instructed_alike(sibling, turn)
    return (sibling.request.purpose or Purpose.MAIN) is (turn.request.purpose or Purpose.MAIN) or bool(turn.parent)


def _agreement(old: Turn, new: Turn) -> tuple[int, bool]:
    pairs = zip(old.context.replayed, new.context.replayed, strict=False)
    equal = takewhile(lambda pair: pair[0] == pair[1] or same_message(*pair), pairs)
    return len(list(equal)), same_tools(old.context.tools, new.context.tools)


def _changes(tree: Tree, earlier: Turn, turn: Turn) -> Iterator[_Edit]:
    if not same_tools(earlier.context.tools, turn.context.tools):
        yield "changed the tools", _tools_text(earlier.context.tools), _tools_text(turn.context.tools)
    if turn.origin is Origin.RESAMPLED:
        yield "sampled another reply", visible_text(earlier.reply), visible_text(turn.reply)
    elif turn.origin is Origin.NEW_CONVERSATION:  # It has no history, and so has dropped none.
        yield from _changed_messages(earlier.context.replayed, turn.context.replayed)
    elif turn.origin is not Origin.CHANGED_TOOLS:
        yield from _changed_messages(path_messages(_continuation(tree, earlier, turn)), turn.context.replayed)


def _continuation(tree: Tree, earlier: Turn, fork: Turn) -> list[Turn]:
    """The turns from `earlier` on, as far as they had come when the fork was made."""
    turns = [earlier]
    while children := [child for child in tree.children(turns[-1]) if tree.number(child) < tree.number(fork)]:
        turns.append(children[-1])
    return turns


def _changed_messages(old: Sequence[Message], new: Sequence[Message]) -> Iterator[_Edit]:
    """Whole messages are lined up first, so that one which is dropped doesn't make its neighbours look edited."""
    for run in runs(list(map(identity, old)), list(map(identity, new))):
        before = old[run.old]
        after = new[run.new]
        is_in_the_middle = run.old.stop < len(old) or run.new.stop < len(new)
        has_lost_steps = _replies_in(before) > _replies_in(after) + 1  # The harness went back, or summarised.
        if run.is_equal:
            yield from _unseen_changes(before, after)
        elif is_in_the_middle or has_lost_steps:
            yield from _replaced(before, after)
        elif before and after and before[0].role == after[0].role:
            yield from _replaced(before[:1], after[:1])  # From there on, the two conversations go their own ways.
        elif before and before[0].role == "assistant" and not after and run.old.start:
            continue  # The request ends where a reply is due, and so has dropped none.
        elif before:
            yield from _replaced(before, after[:1])


def _unseen_changes(before: Sequence[Message], after: Sequence[Message]) -> Iterator[_Edit]:
    """What differs between messages whose visible text is equal."""
    for old, new in zip(before, after, strict=True):
        if new.reasoning.strip() not in ("", old.reasoning.strip()):
            yield "changed the reasoning", old.reasoning, new.reasoning
        elif old.role != "assistant" and old != new and not same_message(old, new):
            what = f"changed the whitespace around the {old.role} message"
            yield what, _with_visible_ends(old), _with_visible_ends(new)


def _replaced(before: Sequence[Message], after: Sequence[Message]) -> Iterator[_Edit]:
    pairs = list(takewhile(lambda pair: pair[0].role == pair[1].role, zip(before, after, strict=False)))
    if len(before) > len(after) > 1:  # Which of them were edited and which dropped can't be told.
        pairs = []
    for old, new in pairs:
        if visible_text(old) != visible_text(new):
            yield f"changed the {new.role} message", visible_text(old), visible_text(new)
    if dropped := before[len(pairs) :]:
        yield f"dropped {_counted(dropped)}", _transcript(dropped), ""
    if added := after[len(pairs) :]:
        yield f"added {_counted(added)}", "", _transcript(added)


def _replies_in(messages: Sequence[Message]) -> int:
    return sum(message.role == "assistant" for message in messages)


def _with_visible_ends(message: Message) -> str:
    text = "".join(map(_part_as_text, message.parts()))
    start = len(text) - len(text.lstrip())
    end = max(start, len(text.rstrip()))
    return text[:start].translate(_VISIBLE_WHITESPACE) + text[start:end] + text[end:].translate(_VISIBLE_WHITESPACE)


def _counted(messages: Sequence[Message]) -> str:
    return f"{len(messages)} messages" if len(messages) > 1 else f"the {messages[0].role} message"


def _transcript(messages: Sequence[Message]) -> str:
    return "\n".join(f"[{message.role}] {visible_text(message)}" for message in messages)


def _arguments(call: Call) -> str:
    """Harnesses write the same arguments again with other spacing and escapes, and in another order."""
    with suppress(ValueError, RecursionError):
        return msgspec.json.format(
            msgspec.json.encode(msgspec.json.decode(call.arguments), order="sorted"), indent=0
        ).decode()
    return call.arguments


def _tools_text(tools: Sequence[Tool]) -> str:
    in_order = sorted(tools, key=lambda tool: tool.name)
    return "\n".join(json.dumps(msgspec.to_builtins(tool), ensure_ascii=False) for tool in in_order)


def _part_as_text(part: str | Image) -> str:
    if isinstance(part, str):
        return part
    return f"[image {part.digest[:_DIGEST_CHARACTERS]}]"
