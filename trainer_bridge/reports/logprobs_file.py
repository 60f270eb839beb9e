"""Reads a trainer's logprobs: rows of an export, each with the further field `trainer_logprobs`."""

import json
from collections.abc import Iterator
from pathlib import Path

import msgspec
import numpy as np
import pyarrow.parquet as pq

from recorder.errors import TokentapeError
from recorder.files import shown
from recorder.sources import open_source
from recorder.store.reader import Store
from recorder.trajectory import Stream, Trajectory
from trainer_bridge.reports.off_policy import Differences


class _Row(msgspec.Struct):
    session_id: str
    turn_ids: tuple[str, ...]
    trainer_logprobs: list[float | None]


def differences_from(store: str, path: Path) -> Differences:
    """Compare the logprobs in the Parquet or JSON Lines file at `path` with those recorded in `store`."""
    differences = Differences()
    with open_source(store) as opened:
        for number, row in enumerate(_rows(path), 1):
            found = _find_stream(opened, row)
            if not found:
                raise TokentapeError(
                    f"Row {number} of {path} is no stream of session {row.session_id!r} in {shown(store)}."
                )
            session, stream = found
            logprobs = np.array(row.trainer_logprobs, np.float64)  # A None becomes NaN.
            differences.add(session, stream, logprobs)
    return differences


def _find_stream(store: Store, row: _Row) -> tuple[Trajectory, Stream] | None:
    for stored in store.sessions_named(row.session_id):
        session = stored.trajectory()
        for stream in session.streams:
            if stream.turn_ids == row.turn_ids:
                return session, stream
    return None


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
