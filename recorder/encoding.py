"""How a session is sent: as JSON, as safetensors with the arrays packed, or to a Recorder as its rows of the store."""

from collections.abc import Iterable, Iterator
from dataclasses import fields
from typing import Any

import msgspec
import numpy as np
import orjson
from msgspec import structs
from numpy.typing import NDArray

from recorder.errors import DamagedStore
from recorder.messages import digest_of
from recorder.requests import Evidence
from recorder.session import SessionRecord
from recorder.store import rows
from recorder.store.reader import Snapshot
from recorder.trajectory import SESSION_FIELDS, PlacedTurn, Stream, Trajectory, build_trajectory, each_stream

SAFETENSORS = "application/x-safetensors"

_TURN_FIELDS = (
    *("id", "parent", "start", "end", "finish_reason", "delivered", "provenance", "reply_id", "cached_tokens"),
    *("started_at", "finished_at", "held_seconds", "engine_seconds"),
)
_DTYPES = {"float64": "F64", "int32": "I32", "int16": "I16", "uint8": "U8"}
_STREAMS_HELD = 2  # Safetensors takes five passes over the streams. More than these are derived anew for each.
_IMAGES = "images."
_HEADER_LENGTH_BYTES = 8  # Safetensors begins with the length of its JSON header.
TURNS_FORM = "application/x-tokentape-turns-2"
_SIGNATURE = TURNS_FORM.encode()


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
    """Encode a trajectory as JSON. It names images, and doesn't hold their bytes."""
    return b"".join(json_pieces(trajectory))


def json_pieces(trajectory: Trajectory) -> Iterator[bytes]:
    """Encode a trajectory as JSON, with only one of its streams in memory at a time."""
    yield encode_json(_session_fields(trajectory)).removesuffix(b"}") + b',"streams":['
    yield from _json_items(map(stream_fields, each_stream(trajectory)))
    yield b'],"turns":['
    yield from _json_items(_turn_fields(turn) | {"messages": turn.messages} for turn in trajectory.turns)
    yield b"]}"


def _json_items(items: Iterable[object]) -> Iterator[bytes]:
    separator = b""
    for item in items:
        yield separator + encode_json(item)
        separator = b","


def safetensors_pieces(trajectory: Trajectory) -> Iterator[bytes]:
    """Encode a trajectory as safetensors piece by piece, which the library can't.

    The arrays are named like `streams.0.token_ids`, each image's file is `images.<digest>`, and the rest is metadata.
    Turns come without their messages, since readers limit the size of the header. The arrays with the widest numbers
    come first, so that each is aligned.
    """

    def streams() -> Iterable[Stream]:
        return each_stream(trajectory) if len(trajectory.tree.leaves()) > _STREAMS_HELD else trajectory.streams

    layout = [(name, array.dtype, array.shape, array.nbytes) for name, array in _arrays(trajectory, streams())]
    widths = sorted({dtype.itemsize for _, dtype, _, _ in layout}, reverse=True)
    document = _session_fields(trajectory)
    document["streams"] = [_without_arrays(stream) for stream in streams()]
    document["turns"] = list(map(_turn_fields, trajectory.turns))

    header: dict[str, Any] = {"__metadata__": {"trajectory": encode_json(document).decode()}}
    offset = 0
    for name, dtype, shape, size in sorted(layout, key=lambda entry: -entry[1].itemsize):
        header[name] = {"dtype": _DTYPES[dtype.name], "shape": shape, "data_offsets": (offset, offset + size)}
        offset += size
    encoded = encode_json(header)
    encoded += b" " * (-len(encoded) % _HEADER_LENGTH_BYTES)
    yield len(encoded).to_bytes(_HEADER_LENGTH_BYTES, "little") + encoded

    for width in widths:
        for _, array in _arrays(trajectory, streams()):
            if array.itemsize == width:
                yield array.tobytes()


def _arrays(trajectory: Trajectory, streams: Iterable[Stream]) -> Iterator[tuple[str, NDArray[Any]]]:
    for index, stream in enumerate(streams):
        for name, value in stream_fields(stream).items():
            if isinstance(value, np.ndarray):
                yield f"streams.{index}.{name}", value
    for digest, data in trajectory.image_bytes.items():
        yield _IMAGES + digest, np.frombuffer(data, np.uint8)


def _without_arrays(stream: Stream) -> dict[str, Any]:
    return {name: value for name, value in stream_fields(stream).items() if not isinstance(value, np.ndarray)}


def _session_fields(trajectory: Trajectory) -> dict[str, Any]:
    return {name: getattr(trajectory, name) for name in SESSION_FIELDS}


def _turn_fields(turn: PlacedTurn) -> dict[str, Any]:
    return {name: getattr(turn, name) for name in _TURN_FIELDS}


class _Packed(msgspec.Struct):
    record: bytes
    """It is JSON, since metadata may hold integers that are too long for MessagePack."""
    contexts: list[dict[str, Any]]
    turns: list[dict[str, Any]]
    delivered: dict[str, bool]
    image_bytes: dict[str, bytes]


def pack_turns(shard: Snapshot, record: SessionRecord) -> bytes:
    """Encode a session as a Recorder fetches it: its rows of the store, each turn once. The receiver derives streams.

    The gateway decodes none of it, and the checksums are verified on arrival. The media type names the store's format,
    so a gateway and a Recorder that differ in that can tell.
    """
    contexts, turns, delivered = shard.turn_rows(record.id)
    images = shard.image_bytes(shard.image_digests(record.id))
    public = msgspec.json.encode(structs.replace(record, key_hash=None, owner=None, evidence=Evidence()))
    return _SIGNATURE + msgspec.msgpack.encode(_Packed(public, contexts, turns, delivered, images))


def is_in_turns_form(answer: bytes) -> bool:
    """Tell what `pack_turns` wrote from what another release of the gateway sends."""
    return answer.startswith(_SIGNATURE)


def unpack_turns(packed: bytes) -> Trajectory:
    """Decode what `pack_turns` wrote. Raises DamagedStore if it isn't what the gateway once committed."""
    try:
        sent = msgspec.msgpack.decode(packed.removeprefix(_SIGNATURE), type=_Packed)
        record = msgspec.json.decode(sent.record, type=SessionRecord)
        tree = rows.read_tree(record, sent.contexts, sent.turns, sent.delivered)
        if tree.image_digests() != set(map(digest_of, sent.image_bytes.values())):
            raise ValueError("it hasn't the images that its turns name")
    except (ValueError, KeyError, TypeError) as error:
        raise DamagedStore(f"A session from the gateway's store is damaged: {error}.") from error
    return build_trajectory(record, tree, sent.image_bytes)
