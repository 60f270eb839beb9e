"""Tinker's datum. Position i holds what is needed to predict token i + 1, and masking is by an advantage of 0."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recorder.trajectory import Stream
from recorder.tree import Tree
from trainer_bridge.groups import Member


def rows(member: Member, _: Tree) -> Iterator[dict[str, Any]]:
    """Yield each of a member's streams as the JSON form of a datum."""
    for stream in member.trajectory.streams:
        arrays = loss_inputs(stream, member.advantage)
        yield {
            "model_input": {"chunks": [{"type": "encoded_text", "tokens": stream.token_ids[:-1]}]},
            "loss_fn_inputs": {name: _tensor_data(array) for name, array in arrays.items()},
        }


def loss_inputs(stream: Stream, advantage: float) -> dict[str, NDArray[Any]]:
    """Give a datum's `loss_fn_inputs`, which are shifted by one against the stream."""
    return {
        "target_tokens": stream.token_ids[1:].astype(np.int64),
        "logprobs": stream.logprobs[1:].astype(np.float32),
        "advantages": np.where(stream.loss_mask[1:], advantage, 0).astype(np.float32),
    }


def _tensor_data(array: NDArray[Any]) -> dict[str, Any]:
    return {"data": array, "dtype": array.dtype.name, "shape": array.shape}
