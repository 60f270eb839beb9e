"""Extras are the arrays that some trainers need besides ids and logprobs: routed experts, kept sets and top logprobs.

A turn holds the extras of its own positions only. A stream's extras are indexed by position, like its ids.
`docs/data.md` gives each array's name and shape.
"""

from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

ExtraArrays = dict[str, NDArray[Any]]

MISSING = -1  # In place of an expert or a token id. Zero would be a real one.

# The arrays that have a row for each sampled token, and what a stream holds at its other positions.
_BLANKS = {"top_ids": MISSING, "top_logprobs": 0, "kept_counts": 0}


def pack_extras(
    experts: NDArray[np.int16] | None, kept: Sequence[Sequence[int]], top: Sequence[Sequence[tuple[int, float]]]
) -> ExtraArrays:
    """Pack what an engine reported for one turn into arrays, and leave out the kinds that it didn't report.

    Args:
        experts: The experts that each position was routed to, shaped (positions, layers, k).
        kept: For each sampled token, the ids that the sampler chose from.
        top: For each sampled token, the likeliest ids and their logprobs.
    """
    extras: ExtraArrays = {}
    if experts is not None:
        extras["routed_experts"] = experts
    if kept:
        extras["kept_counts"] = np.fromiter(map(len, kept), np.int32)
        extras["kept_ids"] = np.fromiter(chain.from_iterable(kept), np.int32)
    if top:
        top_ids = []
        top_logprobs = []
        for row in top:
            top_ids.append([token_id for token_id, _ in row])
            top_logprobs.append([logprob for _, logprob in row])
        extras["top_ids"] = np.array(top_ids, np.int32)
        extras["top_logprobs"] = np.array(top_logprobs, np.float64)
    return extras


def join_routed_experts(length: int, turns: Iterable[tuple[int, ExtraArrays]]) -> ExtraArrays:
    """Join the routed experts of a stream's turns, and list the ranges for which there are none.

    A token is routed when the model reads it. So a turn's experts begin at its parent's last token, and the last token
    of a stream has none.

    Args:
        length: How many tokens the stream has.
        turns: The end and the extras of every turn in the stream, from the root.
    """
    experts = None
    start = 0
    for end, extras in turns:
        own = extras.get("routed_experts")
        if own is not None:
            if experts is None:
                experts = np.full((length - 1, *own.shape[1:]), MISSING, np.int16)
            experts[start : start + len(own)] = own
        start = end - 1
    if experts is None:
        return {}
    return {"routed_experts": experts, "routed_experts_gaps": _gaps(experts)}


def _gaps(experts: NDArray[np.int16]) -> NDArray[np.int32]:
    """The half-open ranges of positions that have no experts, one range in each row."""
    is_missing = (experts == MISSING).all(axis=(1, 2))
    edges = np.flatnonzero(np.diff(is_missing, prepend=False, append=False))
    return edges.astype(np.int32).reshape(-1, 2)


def join_sampler_extras(length: int, trained: Sequence[tuple[int, ExtraArrays]]) -> ExtraArrays:
    """Join the kept sets and top logprobs of the turns that a stream trains.

    Args:
        length: How many tokens the stream has.
        trained: The start and the extras of each of those turns, from the root.
    """
    joined: ExtraArrays = {}
    for name, blank in _BLANKS.items():
        for start, extras in trained:
            own = extras.get(name)
            if own is None:
                continue
            if name not in joined:
                joined[name] = np.full((length, *own.shape[1:]), blank, own.dtype)
            joined[name][start : start + len(own)] = own
    if "kept_counts" in joined:
        kept_ids = [extras["kept_ids"] for _, extras in trained if "kept_ids" in extras]
        joined["kept_ids"] = np.concatenate(kept_ids)
    return joined
