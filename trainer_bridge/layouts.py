"""Deals a step's streams out to batches, and lays each batch out as padded rows, packed rows or a prefix tree.

A tree is written depth first, so a token's subtree is the run from itself up to `ends` of it:

    streams   a b c d        tokens     a b c d e f
              a b e f        positions  0 1 2 3 2 3
                             ends       6 6 4 4 6 6

Packed rows are a tree in which nothing is shared. No torch is needed here, so that a report can count a layout's cost.
"""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Literal, NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

from recorder.errors import TokentapeError
from recorder.trajectory import Stream
from recorder.turn import TokenIds

Layout = Literal["padded", "packed", "tree"]


class Placed(NamedTuple):
    """A stream in a batch: its number among the step's, and how many of its first tokens the one before it supplies."""

    number: int
    shared: int = 0


def plan(streams: Sequence[Stream], layout: Layout, max_tokens: int | None, rows: int | None) -> list[list[Placed]]:
    """Deal streams out to batches that forward at most `max_tokens`. A stream that is longer gets one of its own."""
    if layout not in get_args(Layout):
        raise TokentapeError(f"There is no layout {layout!r}. Choose from: {', '.join(get_args(Layout))}.")
    if max_tokens is not None and max_tokens < 1:
        raise TokentapeError(f"max_tokens is the most tokens in a batch, and can't be {max_tokens}.")
    if not streams:
        return []
    lengths = [len(stream.token_ids) for stream in streams]
    budget = max_tokens or max(lengths) * len(lengths)
    rows = rows or len(lengths)
    if layout == "tree":
        return _trees(streams, budget, rows)
    longest_first = sorted(range(len(lengths)), key=lambda number: -lengths[number])
    if layout == "packed":
        return _packed(longest_first, lengths, budget, rows)
    return _padded(longest_first if max_tokens else range(len(lengths)), lengths, budget, rows)


def forwarded_tokens(streams: Sequence[Stream], layout: Layout) -> int:
    """How many tokens the model reads to train these streams as one batch, padding included."""
    (batch,) = plan(streams, layout, None, None)
    lengths = [len(streams[each.number].token_ids) - each.shared for each in batch]
    return max(lengths) * len(lengths) if layout == "padded" else sum(lengths)


def _padded(order: Iterable[int], lengths: list[int], budget: int, rows: int) -> list[list[Placed]]:
    batches: list[list[Placed]] = []
    room = 0
    for number in order:
        if not room:
            batches.append([])
            room = min(rows, max(1, budget // lengths[number]))
        batches[-1].append(Placed(number))
        room -= 1
    return batches


def _packed(longest_first: list[int], lengths: list[int], budget: int, rows: int) -> list[list[Placed]]:
    """First fit, decreasing."""
    batches: list[list[Placed]] = [[] for _ in lengths]
    room = np.full(len(lengths), budget)
    for number in longest_first:
        length = min(lengths[number], budget)
        first = int((room >= length).argmax())
        batches[first].append(Placed(number))
        room[first] = room[first] - length if len(batches[first]) < rows else 0
    return [batch for batch in batches if batch]


def _trees(streams: Sequence[Stream], budget: int, rows: int) -> list[list[Placed]]:
    """Sorted streams are a trie's leaves in depth-first order. That order is cut where the least is read again."""
    keys = list(map(_key, streams))
    order = sorted(range(len(keys)), key=lambda number: keys[number].tobytes())
    shared = np.array([0, *(_common_length(keys[a], keys[b]) for a, b in pairwise(order))])
    written = np.cumsum([0, *(len(keys[number]) for number in order)]) - np.cumsum([0, *shared])

    # A batch from `start` up to `end` forwards written[end] - written[start], and reads shared[start] again.
    cost = np.zeros(len(order) + 1, np.int64)
    best_start = [0]
    for end in range(1, len(order) + 1):
        earliest = max(end - rows, int(np.searchsorted(written, written[end] - budget)))
        starts = np.arange(min(earliest, end - 1), end)
        starts = starts[(written[end] - written[starts] + shared[starts] <= budget) | (starts == end - 1)]
        costs = cost[starts] + shared[starts] + 1  # Of two ways that read as much, that with fewer batches wins.
        best_start.append(int(starts[costs.argmin()]))
        cost[end] = costs.min()

    batches = []
    end = len(order)
    while end:
        start = best_start[end]
        batches.append([Placed(order[n], int(shared[n]) if n > start else 0) for n in range(start, end)])
        end = start
    return batches[::-1]


def _key(stream: Stream) -> TokenIds:
    """A stream's ids, with each image's digest in the place of its run, since all pictures have the same ids."""
    key = stream.token_ids.copy() if stream.images else stream.token_ids
    for image in stream.images:
        run = key[image.start : image.end]
        run[:] = np.resize(np.frombuffer(bytes.fromhex(image.digest), key.dtype), len(run)) | np.iinfo(key.dtype).min
    return key


def _common_length(first: TokenIds, second: TokenIds) -> int:
    length = min(len(first), len(second))
    return int(np.append(first[:length] != second[:length], True).argmax())


def paths_and_ends(lengths: Sequence[int], shared: Sequence[int]) -> tuple[list[NDArray[np.int64]], NDArray[np.int64]]:
    """Write a batch depth first. Gives where each stream's tokens lie, and where each token's subtree ends."""
    ends = np.zeros(sum(lengths) - sum(shared), np.int64)
    paths = []
    path = np.zeros(0, np.int64)
    written = 0
    for length, common in zip(lengths, shared, strict=True):
        path = np.concatenate([path[:common], np.arange(written, written + length - common)])
        written += length - common
        ends[path] = written
        paths.append(path)
    return paths, ends
