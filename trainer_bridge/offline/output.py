"""Writes an export's rows as Parquet or JSON Lines, to a path or any URI that pyarrow has a file system for."""

import math
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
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
from trainer_bridge.offline.formats import SESSIONS, Row

_UPLOAD_BYTES = 8 << 20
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


def writer_to(output: str, format: str) -> Callable[[Iterable[Row]], None]:
    """What writes a format's rows to `output`. The file appears whole, or after an error is left as it was."""
    writers = {".jsonl": _write_jsonl}
    if schema := {"streams": _STREAMS, SESSIONS: _SESSIONS}.get(format):
        writers = {".parquet": partial(_write_parquet, schema=schema), **writers}
    suffix = PurePath(shown(output)).suffix.lower()
    if suffix not in writers:
        raise TokentapeError(f"Can't write {format} to {shown(output)}. End its name in {' or '.join(writers)}.")

    def write(rows: Iterable[Row]) -> None:
        try:
            with _staged(output) as file:
                writers[suffix](rows, file)
        except (OSError, pa.ArrowInvalid) as error:
            cause = getattr(error, "strerror", None) or str(error).replace(output, shown(output))
            raise TokentapeError(f"Can't write {shown(output)}: {cause}.") from None

    return write


@contextmanager
def _staged(output: str) -> Iterator[BinaryIO]:
    system, path = fs.FileSystem.from_uri(output) if is_uri(output) else (fs.LocalFileSystem(), output)
    if system.type_name == "local":
        with atomic_write(Path(path)) as file:
            yield file
        return
    # Closing an upload completes it, even after an error, so the export is made on this machine first.
    with tempfile.TemporaryFile() as file:
        yield file
        file.seek(0)
        with system.open_output_stream(path, compression=None) as target:
            shutil.copyfileobj(file, target, _UPLOAD_BYTES)


def _write_jsonl(rows: Iterable[Row], file: BinaryIO) -> None:
    file.writelines(encode_json(row) + b"\n" for row in rows)


def _write_parquet(rows: Iterable[Row], file: BinaryIO, schema: Any) -> None:
    with pq.ParquetWriter(file, schema, compression="zstd") as writer:
        for batch in _row_groups(map(_for_parquet, rows)):
            columns = [_column(batch, field) for field in schema]
            writer.write_table(pa.Table.from_arrays(columns, schema=schema))


def _column(batch: list[Row], field: Any) -> Any:
    values = [row.get(field.name) for row in batch]
    if not any(isinstance(value, np.ndarray) and value.ndim > 1 for value in values):
        return pa.array(values, field.type)
    # pyarrow takes only flat numpy arrays, so each deeper one becomes a chunk of one row.
    chunks = [pa.nulls(1, field.type) if value is None else _nested(value[np.newaxis]) for value in values]
    return pa.chunked_array(chunks, field.type)


def _nested(array: NDArray[Any]) -> Any:
    """An array as nested lists, without a Python object for each number."""
    nested = pa.array(array.ravel())
    for axis in range(array.ndim - 1, 0, -1):
        offsets = np.arange(math.prod(array.shape[:axis]) + 1, dtype=np.int32) * array.shape[axis]
        nested = pa.ListArray.from_arrays(offsets, nested)
    return nested


def _for_parquet(row: Row) -> Row:
    row = row | {name: encode_json(row[name]).decode() for name in _JSON_TEXT if name in row}
    if "image_files" in row:
        row |= {name: list(map(msgspec.structs.asdict, row[name])) for name in ("versions", "images")}
        row["image_files"] = [{"bytes": file, "path": None} for file in row["image_files"]]
    return row


def _row_groups(rows: Iterable[Row]) -> Iterator[list[Row]]:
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
