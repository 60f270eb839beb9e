"""A trajectory on the wire: JSON, or safetensors with the arrays packed and the rest in its header."""

from dataclasses import fields
from typing import Any

import msgspec
import numpy as np
import orjson
import safetensors.numpy
from numpy.typing import NDArray

from recorder.extras import turns_part
from recorder.terms import FinishReason, Origin, Outcome, Purpose
from recorder.trajectory import PlacedTurn, Stream, Trajectory
from recorder.turn import VersionSpan

SAFETENSORS = "application/x-safetensors"

_TURN_FIELDS = ("id", "parent", "start", "end", "finish_reason", "delivered", "provenance")


def _array_json(array: NDArray[Any]) -> msgspec.Raw:
    """orjson writes an array without a Python object for each number."""
    return msgspec.Raw(orjson.dumps(np.ascontiguousarray(array), option=orjson.OPT_SERIALIZE_NUMPY))


encode_json = msgspec.json.Encoder(enc_hook=_array_json).encode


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


def read_trajectory(packed: bytes) -> Trajectory:
    """The inverse of `trajectory_safetensors`. Fields that a later gateway adds are passed over."""
    header = msgspec.json.decode(packed[8 : 8 + int.from_bytes(packed[:8], "little")])
    document = msgspec.json.decode(header["__metadata__"]["trajectory"])
    arrays: list[dict[str, Any]] = [{} for _ in document["streams"]]
    for key, array in safetensors.numpy.load(packed).items():
        _, index, name = key.split(".")
        arrays[int(index)][name] = array
    streams = tuple(map(_read_stream, document["streams"], arrays))
    training = {turn_id: stream for stream in reversed(streams) for turn_id in stream.turn_ids}
    ends = {turn["id"]: turn["end"] for turn in document["turns"]}
    turns = tuple(_read_turn(turn, training.get(turn["id"]), ends.get(turn["parent"], 1)) for turn in document["turns"])
    document |= {"outcome": Outcome(document["outcome"]), "streams": streams, "turns": turns}
    return Trajectory(**{field.name: document[field.name] for field in fields(Trajectory)})


def _read_stream(stream: dict[str, Any], arrays: dict[str, Any]) -> Stream:
    own = [arrays.pop(name) for name in ("token_ids", "loss_mask", "logprobs")]
    versions = msgspec.convert(stream["versions"], tuple[VersionSpan, ...])
    origin, purpose = Origin(stream["origin"]), Purpose(stream["purpose"])
    return Stream(own[0], own[1], own[2], versions, origin, purpose, tuple(stream["turn_ids"]), arrays)


def _read_turn(turn: dict[str, Any], stream: Stream | None, parents_end: int) -> PlacedTurn:
    """A turn's own arrays are cut out of the stream that trains it, so that masks can be derived again."""
    start, end = turn["start"], turn["end"]
    turn["finish_reason"] = FinishReason(turn["finish_reason"])
    return PlacedTurn(
        **{name: turn[name] for name in _TURN_FIELDS},
        logprobs=stream.logprobs[start:end] if stream else np.zeros(0),
        versions=tuple(span for span in stream.versions if start <= span.start < end) if stream else (),
        replay=turns_part(stream.replay, parents_end, start, end) if stream else {},
    )


def _trajectory_fields(trajectory: Trajectory) -> dict[str, Any]:
    document = {field.name: getattr(trajectory, field.name) for field in fields(trajectory)}
    document["streams"] = [stream_fields(stream) for stream in trajectory.streams]
    document["turns"] = [{name: getattr(turn, name) for name in _TURN_FIELDS} for turn in trajectory.turns]
    return document
