"""A trajectory on the wire: JSON, or safetensors with the arrays packed and the rest in its header."""

from dataclasses import fields
from typing import Any

import msgspec
import numpy as np
import safetensors.numpy

from recorder.trajectory import Stream, Trajectory

_TURN_FIELDS = ("id", "parent", "start", "end", "finish_reason", "delivered", "provenance")

encode_json = msgspec.json.Encoder(enc_hook=lambda array: array.tolist()).encode


def stream_fields(stream: Stream) -> dict[str, Any]:
    own = {field.name: getattr(stream, field.name) for field in fields(stream) if field.name != "replay"}
    return own | stream.replay


def trajectory_json(trajectory: Trajectory) -> bytes:
    return encode_json(_trajectory_fields(trajectory))


def trajectory_safetensors(trajectory: Trajectory) -> bytes:
    document = _trajectory_fields(trajectory)
    tensors = {
        f"streams.{index}.{name}": stream.pop(name)
        for index, stream in enumerate(document["streams"])
        for name in list(stream)
        if isinstance(stream[name], np.ndarray)
    }
    return safetensors.numpy.save(tensors, metadata={"trajectory": encode_json(document).decode()})


def _trajectory_fields(trajectory: Trajectory) -> dict[str, Any]:
    document = {field.name: getattr(trajectory, field.name) for field in fields(trajectory)}
    document["streams"] = [stream_fields(stream) for stream in trajectory.streams]
    document["turns"] = [{name: getattr(turn, name) for name in _TURN_FIELDS} for turn in trajectory.turns]
    return document
