"""How a trajectory is sent: as JSON, or as safetensors with the arrays packed and the rest in the header."""

from dataclasses import fields
from typing import Any

import msgspec
import numpy as np
import orjson
import safetensors.numpy
from numpy.typing import NDArray

from recorder.extras import ExtraArrays, cut_turn_extras
from recorder.images import PlacedImage
from recorder.terms import FinishReason, GroupState, Origin, Outcome, Purpose, Split
from recorder.trajectory import PlacedTurn, Stream, Trajectory
from recorder.turn import VersionSpan

SAFETENSORS = "application/x-safetensors"

_TURN_FIELDS = ("id", "parent", "start", "end", "finish_reason", "delivered", "provenance", "reply_id", "messages")
_IMAGES = "images."
_HEADER_LENGTH_BYTES = 8  # Safetensors begins with the length of its JSON header.


def _array_json(array: NDArray[Any]) -> msgspec.Raw:
    """Write an array with orjson, which needs no Python object for each number."""
    return msgspec.Raw(orjson.dumps(np.ascontiguousarray(array), option=orjson.OPT_SERIALIZE_NUMPY))


encode_json = msgspec.json.Encoder(enc_hook=_array_json).encode
"""Encodes any value as JSON, numpy arrays included."""


def stream_fields(stream: Stream) -> dict[str, Any]:
    """A stream as the routes and exports show it, where each of its extras is a field of its own."""
    own = {field.name: getattr(stream, field.name) for field in fields(stream) if field.name != "replay"}
    return own | stream.replay


def trajectory_json(trajectory: Trajectory) -> bytes:
    """Encode a trajectory as the JSON that `docs/data.md` shows. It names images, and doesn't hold their bytes."""
    return encode_json(_trajectory_fields(trajectory))


def trajectory_safetensors(trajectory: Trajectory) -> bytes:
    """Encode a trajectory as safetensors, with arrays named like `streams.0.token_ids` and the rest as metadata.

    Each image's file is an array of bytes named `images.<digest>`.
    """
    document = _trajectory_fields(trajectory)
    tensors = {}
    for index, stream in enumerate(document["streams"]):
        for name in list(stream):
            if isinstance(stream[name], np.ndarray):
                tensors[f"streams.{index}.{name}"] = stream.pop(name)
    for digest, data in trajectory.image_bytes.items():
        tensors[_IMAGES + digest] = np.frombuffer(data, np.uint8)
    return safetensors.numpy.save(tensors, metadata={"trajectory": encode_json(document).decode()})


def read_trajectory(packed: bytes) -> Trajectory:
    """Decode what `trajectory_safetensors` wrote.

    Fields that a later gateway adds are ignored, and those that an earlier one lacks take their defaults.
    """
    document = _read_document(packed)
    arrays: list[ExtraArrays] = [{} for _ in document["streams"]]
    document["image_bytes"] = {}
    for key, array in safetensors.numpy.load(packed).items():
        if key.startswith(_IMAGES):
            document["image_bytes"][key.removeprefix(_IMAGES)] = array.tobytes()
        else:
            _, index, name = key.split(".")
            arrays[int(index)][name] = array
    streams = tuple(map(_read_stream, document["streams"], arrays))
    document["streams"] = streams
    document["turns"] = _read_turns(document["turns"], streams)
    document["outcome"] = Outcome(document["outcome"])
    document["split"] = Split(document.get("split", Split.TRAIN))
    document["group_state"] = msgspec.convert(document.get("group_state"), GroupState | None)
    document["untrained"] = tuple(document.get("untrained", ()))
    return Trajectory(**{field.name: document[field.name] for field in fields(Trajectory) if field.name in document})


def _read_document(packed: bytes) -> dict[str, Any]:
    """Read the JSON in the header. The safetensors library gives metadata only for a file, not for bytes."""
    length = int.from_bytes(packed[:_HEADER_LENGTH_BYTES], "little")
    header = msgspec.json.decode(packed[_HEADER_LENGTH_BYTES : _HEADER_LENGTH_BYTES + length])
    return msgspec.json.decode(header["__metadata__"]["trajectory"], type=dict[str, Any])


def _read_stream(stream: dict[str, Any], arrays: ExtraArrays) -> Stream:
    token_ids = arrays.pop("token_ids")
    loss_mask = arrays.pop("loss_mask")
    logprobs = arrays.pop("logprobs")
    return Stream(
        token_ids=token_ids,
        loss_mask=loss_mask,
        logprobs=logprobs,
        versions=msgspec.convert(stream["versions"], tuple[VersionSpan, ...]),
        origin=Origin(stream["origin"]),
        purpose=Purpose(stream["purpose"]),
        turn_ids=tuple(stream["turn_ids"]),
        replay=arrays,
        images=msgspec.convert(stream.get("images", ()), tuple[PlacedImage, ...]),
    )


def _read_turns(turns: list[dict[str, Any]], streams: tuple[Stream, ...]) -> tuple[PlacedTurn, ...]:
    trained_in: dict[str, Stream] = {}
    for stream in streams:
        for turn_id in stream.turn_ids:
            trained_in.setdefault(turn_id, stream)
    ends = {turn["id"]: turn["end"] for turn in turns}
    placed = []
    for turn in turns:
        parent_end = ends.get(turn["parent"], 1)
        placed.append(_read_turn(turn, trained_in.get(turn["id"]), parent_end))
    return tuple(placed)


def _read_turn(turn: dict[str, Any], stream: Stream | None, parent_end: int) -> PlacedTurn:
    """Rebuild a turn. Its arrays are cut out of the stream that trains it, so that masks can be derived again."""
    sent = {name: turn[name] for name in _TURN_FIELDS if name in turn}
    sent["messages"] = tuple(turn.get("messages", ()))
    sent["finish_reason"] = FinishReason(turn["finish_reason"])
    if stream is None:
        return PlacedTurn(**sent, logprobs=np.zeros(0), versions=(), replay={})
    start = turn["start"]
    end = turn["end"]
    return PlacedTurn(
        **sent,
        logprobs=stream.logprobs[start:end],
        versions=tuple(span for span in stream.versions if start <= span.start < end),
        replay=cut_turn_extras(stream.replay, parent_end, start, end),
    )


def _trajectory_fields(trajectory: Trajectory) -> dict[str, Any]:
    document = {field.name: getattr(trajectory, field.name) for field in fields(trajectory)}
    del document["image_bytes"]
    document["streams"] = [stream_fields(stream) for stream in trajectory.streams]
    document["turns"] = [_turn_fields(turn) for turn in trajectory.turns]
    return document


def _turn_fields(turn: PlacedTurn) -> dict[str, Any]:
    return {name: getattr(turn, name) for name in _TURN_FIELDS}
