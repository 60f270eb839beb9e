"""The shortest difference between two sequences, and between two texts.

difflib's isn't the shortest, so it reports deletions that never happened, and repetitive text takes it cubic time.
"""

import re
from collections.abc import Hashable, Iterator, Sequence
from itertools import takewhile
from operator import eq
from typing import Literal, NamedTuple

_MOST_COMPARED = 12_000  # Words or lines. A comparison keeps the square of this in bits.
_MARGIN_CHARACTERS = 120
_CHANGED_CHARACTERS = 400
_MOST_PIECES = 120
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
    """Cut two sequences into runs, in order, so that as much as possible is equal."""
    old_at = 0
    new_at = 0
    for old_start, new_start, length in [*_equal_stretches(old, new), (len(old), len(new), 0)]:
        if (old_start, new_start) != (old_at, new_at):
            yield Run(False, slice(old_at, old_start), slice(new_at, new_start))
        old_at = old_start + length
        new_at = new_start + length
        if length:
            yield Run(True, slice(old_start, old_at), slice(new_start, new_at))


def _equal_stretches(old: Sequence[Hashable], new: Sequence[Hashable]) -> list[tuple[int, int, int]]:
    """The two starts and the length of each stretch of a longest common subsequence.

    This is the usual table, with each row held as an integer. Row `i` is for `old[i:]`, and its bit for a position of
    `new` is 0 if the subsequence needs that position. Bits count from the end of `new`.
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

    stretches = []
    i = 0
    j = 0
    while i < len(old) and j < len(new):
        length = 0
        while i + length < len(old) and j + length < len(new) and old[i + length] == new[j + length]:
            length += 1
        if length:
            stretches.append((i, j, length))
            i += length
            j += length
        elif rows[i] >> (len(new) - 1 - j) & 1:
            j += 1
        else:
            i += 1
    return stretches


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
            return [Piece("span", head), *_pieces(before, after), Piece("span", tail)]
    too_long = Piece("span", "(too long to compare more closely) ")
    return [
        Piece("span", head),
        too_long,
        Piece("del", "".join(before)),
        Piece("ins", "".join(after)),
        Piece("span", tail),
    ]


def _without_shared_ends(old: list[str], new: list[str]) -> tuple[str, list[str], list[str], str]:
    """The text that both begin with, what is left of each, and the text that both end with."""
    head = _shared_length(old, new)
    tail = _shared_length(old[head:][::-1], new[head:][::-1])
    old_end = len(old) - tail
    return "".join(old[:head]), old[head:old_end], new[head : len(new) - tail], "".join(old[old_end:])


def _shared_length(old: list[str], new: list[str]) -> int:
    return sum(1 for _ in takewhile(bool, map(eq, old, new)))


def _pieces(before: list[str], after: list[str]) -> Iterator[Piece]:
    for run in runs(before, after):
        if run.is_equal:
            yield Piece("span", "".join(before[run.old]))
        else:
            yield Piece("del", "".join(before[run.old]))
            yield Piece("ins", "".join(after[run.new]))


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
