"""Writes an export's rows as Parquet or JSON Lines, to a path or any URI that pyarrow has a file system for."""

import math
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path, PurePath
from typing import Any, BinaryIO

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray
from pyarrow import fs

from recorder.encoding import encode_json
from recorder.errors import TokentapeError
from recorder.files import atomic_write, is_uri, shown

_CHUNK_BYTES = 8 << 20


def suffix(output: str) -> str:
    """Give the ending of a destination's file name in lower case, such as `.jsonl`."""
    return PurePath(shown(output)).suffix.lower()


@contextmanager
def replacing(output: str) -> Iterator[BinaryIO]:
    """Open a file that takes the place of `output` when the block ends. After an error, `output` is as it was."""
    try:
        with _staged(output) as file:
            yield file
    except (OSError, pa.ArrowInvalid) as error:
        cause = getattr(error, "strerror", None) or str(error).replace(output, shown(output))
        raise TokentapeError(f"Can't write {shown(output)}: {cause}.") from None


def _staged(output: str) -> AbstractContextManager[BinaryIO]:
    if not is_uri(output):
        return atomic_write(Path(output))
    system, path = fs.FileSystem.from_uri(output)
    if system.type_name == "local":
        return atomic_write(Path(path))
    return _uploaded(system, path)


@contextmanager
def _uploaded(system: fs.FileSystem, path: str) -> Iterator[BinaryIO]:
    """Closing an upload completes it, even after an error, so the export is made on this machine first."""
    with tempfile.TemporaryFile() as file:
        yield file
        file.seek(0)
        with system.open_output_stream(path, compression=None) as target:
            while chunk := file.read(_CHUNK_BYTES):
                target.write(chunk)


Fields = dict[str, Any]

_ROW_GROUP_BYTES = 16 << 20
_SMALLEST_ROW_BYTES = 1000
# Their keys differ from row to row, which those of a struct can't, and `datasets` reads no map.
_JSON_TEXT = ("sampling", "metadata", "rewards", "turn_rewards", "counters")
_SPAN = pa.struct(
    [("version", pa.string()), ("start", pa.int32()), ("end", pa.int32()), ("between", pa.list_(pa.string()))]
)
_IMAGE = pa.struct(
    [
        ("digest", pa.string()),
        ("start", pa.int32()),
        ("end", pa.int32()),
        ("width", pa.int32()),
        ("height", pa.int32()),
    ]
)
_IMAGE_FILE = pa.struct([("bytes", pa.binary()), ("path", pa.string())])
_FEATURES = {"info": {"features": {"image_files": [{"_type": "Image"}]}}}  # With this, `datasets` decodes them.
_TURN = pa.struct(
    [
        ("id", pa.string()),
        ("start", pa.int32()),
        ("end", pa.int32()),
        ("trained", pa.bool_()),
        ("finish_reason", pa.string()),
        ("reward", pa.float64()),
        ("text", pa.string()),
    ]
)
_VERDICT = [
    ("session_id", pa.string()),
    ("group", pa.string()),
    ("outcome", pa.string()),
    ("reason", pa.string()),
    ("reward", pa.float64()),
    ("advantage", pa.float64()),
    ("sampling", pa.string()),
    ("metadata", pa.string()),
]
_LABELS = [("task", pa.string()), ("split", pa.string()), ("environment", pa.string()), ("policy", pa.string())]
_SIGNALS = [("rewards", pa.string()), ("turn_rewards", pa.string()), ("untrained", pa.list_(pa.string()))]
_SESSIONS = pa.schema(
    [
        *_VERDICT,
        *_LABELS,
        *_SIGNALS,
        ("left_out", pa.string()),
        ("group_size", pa.int32()),
        ("group_state", pa.string()),
        *((name, pa.int64()) for name in ("turns", "streams", "trained_tokens", "longest_stream")),
        ("versions", pa.list_(pa.string())),
        ("counters", pa.string()),
        ("created_at", pa.float64()),
        ("finished_at", pa.float64()),
    ],
    metadata={"tokentape_format": "1"},
)
_STREAMS = pa.schema(
    [
        *_VERDICT,
        ("token_ids", pa.list_(pa.int32())),
        ("loss_mask", pa.list_(pa.uint8())),
        ("logprobs", pa.list_(pa.float64())),
        ("versions", pa.list_(_SPAN)),
        ("origin", pa.string()),
        ("purpose", pa.string()),
        ("turn_ids", pa.list_(pa.string())),
        ("routed_experts", pa.list_(pa.list_(pa.list_(pa.int16())))),
        ("routed_experts_gaps", pa.list_(pa.list_(pa.int32()))),
        ("kept_counts", pa.list_(pa.int32())),
        ("kept_ids", pa.list_(pa.int32())),
        ("top_ids", pa.list_(pa.list_(pa.int32()))),
        ("top_logprobs", pa.list_(pa.list_(pa.float64()))),
        *_LABELS,
        ("images", pa.list_(_IMAGE)),
        ("image_files", pa.list_(_IMAGE_FILE)),
        *_SIGNALS,
        ("turns", pa.list_(_TURN)),
        ("text", pa.string()),
        ("teacher_logprobs", pa.list_(pa.float64())),
        ("advantages", pa.list_(pa.float64())),
        ("kinds", pa.list_(pa.uint8())),
    ],
    metadata={"tokentape_format": "1", "huggingface": encode_json(_FEATURES)},
)


def write_streams(rows: Iterable[Fields], file: BinaryIO) -> None:
    """Write rows of the format `streams` to an open file, one row group at a time."""
    _write(map(_stream_for_parquet, rows), file, _STREAMS)


def write_sessions(rows: Iterable[Fields], file: BinaryIO) -> None:
    """Write rows of the format `sessions` to an open file, one row group at a time."""
    _write(rows, file, _SESSIONS)


def _write(rows: Iterable[Fields], file: BinaryIO, schema: Any) -> None:
    with pq.ParquetWriter(file, schema, compression="zstd") as writer:
        for batch in _batches(map(_with_json_text, rows)):
            columns = [_column(batch, field) for field in schema]
            writer.write_table(pa.Table.from_arrays(columns, schema=schema))


def _column(batch: list[Fields], field: Any) -> Any:
    values = [row.get(field.name) for row in batch]
    if not any(isinstance(value, np.ndarray) and value.ndim > 1 for value in values):
        return pa.array(values, field.type)
    # pyarrow takes only flat numpy arrays, so each deeper one becomes a chunk of one row.
    chunks = []
    for value in values:
        if value is None:
            chunks.append(pa.nulls(1, field.type))
        else:
            chunks.append(_nested(value[np.newaxis]))
    return pa.chunked_array(chunks, field.type)


def _nested(array: NDArray[Any]) -> Any:
    """An array as nested lists, without a Python object for each number."""
    nested = pa.array(array.ravel())
    for axis in range(array.ndim - 1, 0, -1):
        offsets = np.arange(math.prod(array.shape[:axis]) + 1, dtype=np.int32) * array.shape[axis]
        nested = pa.ListArray.from_arrays(offsets, nested)
    return nested


def _with_json_text(row: Fields) -> Fields:
    return row | {name: encode_json(row[name]).decode() for name in _JSON_TEXT if name in row}


def _stream_for_parquet(row: Fields) -> Fields:
    as_dicts = {name: list(map(msgspec.structs.asdict, row[name])) for name in ("versions", "images")}
    files = [{"bytes": file, "path": None} for file in row["image_files"]]
    return row | as_dicts | {"image_files": files}


def _batches(rows: Iterable[Fields]) -> Iterator[list[Fields]]:
    batch = []
    size = 0
    for row in rows:
        batch.append(row)
        size += sum(value.nbytes for value in row.values() if isinstance(value, np.ndarray))
        size += sum(len(file["bytes"]) for file in row.get("image_files", ()))
        size += _SMALLEST_ROW_BYTES + len(row["metadata"])
        if size >= _ROW_GROUP_BYTES:
            yield batch
            batch = []
            size = 0
    if batch:
        yield batch
