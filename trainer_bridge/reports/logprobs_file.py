"""Reads a trainer's logprobs: rows of an export, each with the further field `trainer_logprobs`."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import pyarrow.parquet as pq

from recorder.errors import TokentapeError
from recorder.store.reader import open_store
from trainer_bridge.reports.off_policy import Differences


class _Row(msgspec.Struct):
    session_id: str
    turn_ids: tuple[str, ...]
    trainer_logprobs: list[float | None]


def differences_from(store: Path, path: Path) -> Differences:
    differences = Differences()
    with open_store(store) as opened:
        for number, row in enumerate(_rows(path), 1):
            sessions = (each.trajectory() for each in opened.sessions_named(row.session_id))
            found = [(each, stream) for each in sessions for stream in each.streams if stream.turn_ids == row.turn_ids]
            if not found:
                raise TokentapeError(f"Row {number} of {path} is no stream of session {row.session_id!r} in {store}.")
            logprobs: Any = row.trainer_logprobs  # numpy makes NaN of None.
            differences.add(*found[0], logprobs)
    return differences


def _rows(path: Path) -> Iterator[_Row]:
    try:
        if path.suffix.lower() == ".parquet":
            for batch in pq.ParquetFile(path).iter_batches(16, columns=_Row.__struct_fields__):
                yield from msgspec.convert(batch.to_pylist(), list[_Row])
        else:
            with path.open(encoding="utf-8-sig") as lines:
                yield from (msgspec.convert(json.loads(line), _Row) for line in lines if line.strip())
    except (OSError, ValueError) as error:
        raise TokentapeError(f"Can't read session_id, turn_ids and trainer_logprobs from {path}: {error}.") from None
