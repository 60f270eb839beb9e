"""What trainers replay besides ids and logprobs: routed experts, the sampler's kept set and top-k logprobs.

A turn holds packed arrays for its own positions only. A stream's arrays are indexed by position, like its ids.
"""

from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

ExtraArrays = dict[str, NDArray[Any]]

MISSING = -1  # In place of an expert or a token id. Zero would be a real one.


def pack_extras(
    experts: NDArray[np.int16] | None, kept: Sequence[Sequence[int]], top: Sequence[Sequence[tuple[int, float]]]
) -> ExtraArrays:
    replay: ExtraArrays = {} if experts is None else {"routed_experts": experts}
    if kept:
        replay["kept_counts"] = np.fromiter(map(len, kept), np.int32)
        replay["kept_ids"] = np.fromiter(chain.from_iterable(kept), np.int32)
    if top:
        replay["top_ids"] = np.array([[token_id for token_id, _ in row] for row in top], np.int32)
        replay["top_logprobs"] = np.array([[logprob for _, logprob in row] for row in top], np.float64)
    return replay


def stream_routes(length: int, turns: Iterable[tuple[int, ExtraArrays]]) -> ExtraArrays:
    """`turns` gives each turn's end. A token is routed when it is read, so a turn's routes begin with its
    parent's last token, and a stream's last token has none.
    """
    routes, start = None, 0
    for end, replay in turns:
        if (own := replay.get("routed_experts")) is not None:
            routes = np.full((length - 1, *own.shape[1:]), MISSING, np.int16) if routes is None else routes
            routes[start : start + len(own)] = own
        start = end - 1
    if routes is None:
        return {}
    edges = np.flatnonzero(np.diff((routes == MISSING).all(axis=(1, 2)), prepend=False, append=False))
    return {"routed_experts": routes, "routed_experts_gaps": edges.astype(np.int32).reshape(-1, 2)}


def stream_choices(length: int, trained: Sequence[tuple[int, ExtraArrays]]) -> ExtraArrays:
    """`trained` gives the start of each turn that the stream trains."""
    arrays: ExtraArrays = {}
    for name, blank in (("top_ids", MISSING), ("top_logprobs", 0), ("kept_counts", 0)):
        for start, replay in trained:
            if (own := replay.get(name)) is not None:
                if name not in arrays:
                    arrays[name] = np.full((length, *own.shape[1:]), blank, own.dtype)
                arrays[name][start : start + len(own)] = own
    if "kept_counts" in arrays:
        arrays["kept_ids"] = np.concatenate([replay["kept_ids"] for _, replay in trained if "kept_ids" in replay])
    return arrays


def turns_part(stream: ExtraArrays, parents_end: int, start: int, end: int) -> ExtraArrays:
    """What the turn that a stream trains from `start` to `end` contributed to the stream's arrays."""
    part: ExtraArrays = {
        name: stream[name][start:end] for name in ("top_ids", "top_logprobs", "kept_counts") if name in stream
    }
    if "kept_ids" in stream:
        part["kept_ids"] = stream["kept_ids"][stream["kept_counts"][:start].sum() :][: part["kept_counts"].sum()]
    if "routed_experts" in stream:
        part["routed_experts"] = stream["routed_experts"][parents_end - 1 : end - 1]
    return part
