"""How a trajectory is sent: as JSON, or as safetensors with the arrays packed and the rest in the header."""

from collections.abc import Callable, Iterable, Iterator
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

_TURN_FIELDS = (
    *("id", "parent", "start", "end", "finish_reason", "delivered", "provenance", "reply_id", "cached_tokens"),
    *("started_at", "finished_at", "held_seconds", "engine_seconds"),
)
_DTYPES = {"float64": "F64", "int32": "I32", "int16": "I16", "uint8": "U8"}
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
    return b"".join(json_pieces(trajectory, trajectory.streams))


def json_pieces(outline: Trajectory, streams: Iterable[Stream]) -> Iterator[bytes]:
    """Encode a trajectory as JSON piece by piece, so that only one of its `streams` is in memory at a time."""
    yield encode_json(_session_fields(outline)).removesuffix(b"}") + b',"streams":['
    yield from _json_items(map(stream_fields, streams))
    yield b'],"turns":['
    yield from _json_items(_turn_fields(turn) | {"messages": turn.messages} for turn in outline.turns)
    yield b"]}"


def _json_items(items: Iterable[object]) -> Iterator[bytes]:
    separator = b""
    for item in items:
        yield separator + encode_json(item)
        separator = b","


def trajectory_safetensors(trajectory: Trajectory) -> bytes:
    """Encode a trajectory as safetensors, with arrays named like `streams.0.token_ids` and the rest as metadata.

    Each image's file is an array of bytes named `images.<digest>`. Turns come without their messages, since readers
    limit the size of the header.
    """
    return b"".join(safetensors_pieces(trajectory, lambda: trajectory.streams))


def safetensors_pieces(outline: Trajectory, streams: Callable[[], Iterable[Stream]]) -> Iterator[bytes]:
    """Encode a trajectory as safetensors piece by piece, which the library can't. `streams` is called several times.

    The header comes first and gives every array's place. The arrays with the widest numbers follow first, so that each
    is aligned.
    """
    layout = [(name, array.dtype, array.shape, array.nbytes) for name, array in _arrays(outline, streams())]
    widths = sorted({dtype.itemsize for _, dtype, _, _ in layout}, reverse=True)
    document = _session_fields(outline)
    document["streams"] = [_without_arrays(stream) for stream in streams()]
    document["turns"] = list(map(_turn_fields, outline.turns))

    header: dict[str, Any] = {"__metadata__": {"trajectory": encode_json(document).decode()}}
    offset = 0
    for name, dtype, shape, size in sorted(layout, key=lambda entry: -entry[1].itemsize):
        header[name] = {"dtype": _DTYPES[dtype.name], "shape": shape, "data_offsets": (offset, offset + size)}
        offset += size
    encoded = encode_json(header)
    encoded += b" " * (-len(encoded) % _HEADER_LENGTH_BYTES)
    yield len(encoded).to_bytes(_HEADER_LENGTH_BYTES, "little") + encoded

    for width in widths:
        for _, array in _arrays(outline, streams()):
            if array.itemsize == width:
                yield array.tobytes()


def _arrays(outline: Trajectory, streams: Iterable[Stream]) -> Iterator[tuple[str, NDArray[Any]]]:
    for index, stream in enumerate(streams):
        for name, value in stream_fields(stream).items():
            if isinstance(value, np.ndarray):
                yield f"streams.{index}.{name}", value
    for digest, data in outline.image_bytes.items():
        yield _IMAGES + digest, np.frombuffer(data, np.uint8)


def _without_arrays(stream: Stream) -> dict[str, Any]:
    return {name: value for name, value in stream_fields(stream).items() if not isinstance(value, np.ndarray)}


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


def _session_fields(trajectory: Trajectory) -> dict[str, Any]:
    names = [field.name for field in fields(trajectory) if field.name not in ("streams", "turns", "image_bytes")]
    return {name: getattr(trajectory, name) for name in names}


def _turn_fields(turn: PlacedTurn) -> dict[str, Any]:
    return {name: getattr(turn, name) for name in _TURN_FIELDS}
