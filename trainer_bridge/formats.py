"""The files that an export can be. Each writer takes rows one at a time and holds few of them."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, BinaryIO

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from recorder.encoding import encode_json

Row = dict[str, Any]

_TOKENS_IN_A_ROW_GROUP = 1 << 20
_JSON_TEXT = ("sampling", "metadata")  # Their keys differ from row to row, which a Parquet column can't.
_SPAN = pa.struct([("version", pa.string()), ("start", pa.int32()), ("end", pa.int32())])
_SCHEMA = pa.schema(
    [
        ("session_id", pa.string()),
        ("group", pa.string()),
        ("outcome", pa.string()),
        ("reason", pa.string()),
        ("reward", pa.float64()),
        ("advantage", pa.float64()),
        ("sampling", pa.string()),
        ("metadata", pa.string()),
        ("token_ids", pa.list_(pa.int32())),
        ("loss_mask", pa.list_(pa.uint8())),
        ("logprobs", pa.list_(pa.float64())),
        ("versions", pa.list_(_SPAN)),
        ("origin", pa.string()),
        ("purpose", pa.string()),
        ("turn_ids", pa.list_(pa.string())),
    ],
    metadata={"tokentape_format": "1"},
)


def write_jsonl(rows: Iterable[Row], file: BinaryIO) -> None:
    file.writelines(encode_json(row) + b"\n" for row in rows)


def write_parquet(rows: Iterable[Row], file: BinaryIO) -> None:
    with pq.ParquetWriter(file, _SCHEMA, compression="zstd") as writer:
        for batch in _batches(map(_for_parquet, rows)):
            writer.write_table(pa.Table.from_pylist(batch, _SCHEMA))


def _for_parquet(row: Row) -> Row:
    as_text = {name: encode_json(row[name]).decode() for name in _JSON_TEXT}
    return row | as_text | {"versions": [msgspec.structs.asdict(span) for span in row["versions"]]}


def _batches(rows: Iterable[Row]) -> Iterator[list[Row]]:
    batch, tokens = [], 0
    for row in rows:
        batch.append(row)
        if (tokens := tokens + len(row["token_ids"])) >= _TOKENS_IN_A_ROW_GROUP:
            yield batch
            batch, tokens = [], 0
    if batch:
        yield batch


WRITERS: dict[str, Callable[[Iterable[Row], BinaryIO], None]] = {".parquet": write_parquet, ".jsonl": write_jsonl}
