"""Tinker's datum. Position i holds what is needed to predict token i + 1, and masking is by an advantage of 0."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recorder.messages import ImageBytes, tinker_chunks
from recorder.trajectory import Stream
from trainer_bridge.groups import Member
from trainer_bridge.offline.exports.formats.source import RowSource


def rows(source: RowSource) -> Iterator[dict[str, Any]]:
    """Yield each stream as the JSON form of a datum. A teacher's logprobs come with a mask."""
    for index, stream in enumerate(source.session.streams):
        arrays = loss_inputs(stream, source.member, has_mask=bool(source.teacher_logprobs))
        if source.teacher_logprobs:
            arrays["teacher_logprobs"] = source.teacher_logprobs[index][1:].astype(np.float32)
        yield {
            "model_input": {"chunks": chunks(stream, source.session.image_bytes)},
            "loss_fn_inputs": {name: _tensor_data(array) for name, array in arrays.items()},
        }


def chunks(stream: Stream, image_bytes: ImageBytes) -> list[dict[str, Any]]:
    """Give a datum's `model_input`: all ids but the last, with each image's file in the place of its run."""
    return tinker_chunks(stream.token_ids[:-1].tolist(), stream.images, image_bytes)


def loss_inputs(stream: Stream, member: Member, has_mask: bool) -> dict[str, NDArray[Any]]:
    """Give a datum's `loss_fn_inputs`, which are shifted by one against the stream. In an image, targets are 0."""
    targets = stream.token_ids.astype(np.int64)
    for image in stream.images:
        targets[image.start : image.end] = 0
    arrays: dict[str, NDArray[Any]] = {
        "target_tokens": targets[1:],
        "logprobs": stream.logprobs[1:].astype(np.float32),
        "advantages": member.advantages(stream)[1:].astype(np.float32),
    }
    if has_mask:
        arrays["mask"] = stream.loss_mask[1:].astype(np.float32)
    return arrays


def _tensor_data(array: NDArray[Any]) -> dict[str, Any]:
    return {"data": array, "dtype": array.dtype.name, "shape": array.shape}
