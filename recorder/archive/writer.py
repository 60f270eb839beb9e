"""Shipping what is due in a shard's backlog, one file at a time. Everything here blocks, and only reads the shard."""

import io
import logging
import sqlite3
import tempfile
import time
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from recorder.archive import schema
from recorder.archive.files import MODELS, RECEIPTS, SESSIONS, SHIPPED, TAKES, ArchiveFiles
from recorder.errors import DamagedStore
from recorder.run import PolicyState, RunState
from recorder.store import outbox
from recorder.store.reader import Snapshot, open_own_shard
from recorder.store.schema import model_folder
from recorder.terms import DEFAULT_POLICY

log = logging.getLogger("tokentape")

_FULL_FILE_SESSIONS = 5000
_FULL_FILE_TAKES = 1000
_FULL_FILE_BYTES = 64 << 20
_FULL_ROW_GROUP_BYTES = 1 << 20  # A reader decodes a whole row group to get one session's turns.
_COLUMNS_WITH_STATISTICS = ["id", "group", "revision", "created_at", "finished_at", "outcome", "reward"]
_DAMAGED = "Session number %d of %s is damaged, and can't be archived. %s"
_ROW = pa.struct(schema.SCHEMA)


@dataclass(frozen=True, slots=True)
class Shipment:
    """What one file took out of the backlog: the sessions with these numbers, as they were after `last_change`."""

    numbers: list[int]
    last_change: int
    revision: int
    was_full: bool
    """More may be due than the file could take."""

    def mark_shipped(self, db: sqlite3.Connection) -> None:
        """Take the sessions out of the shard's backlog, in the caller's transaction, unless they have changed since."""
        rows = [(number, self.last_change) for number in self.numbers]
        db.executemany("UPDATE outbox SET is_shipped = TRUE WHERE number = ? AND change <= ?", rows)
        db.execute("UPDATE shipping SET revision = ?", (self.revision,))


class ArchiveWriter:
    """Ships one shard to one archive. Any number of them may share the archive, since no two name a file alike."""

    def __init__(self, shard: Path, location: str) -> None:
        self._shard = shard
        self._files = ArchiveFiles(location)
        self._files.check_writable()
        self._shipped_models: set[str] = set()
        self._damaged: set[int] = set()

    def has_receipt(self, receipt: str) -> bool:
        """Whether this is the archive that was given a receipt, and so has all that has left the backlog since."""
        return self._files.has(f"{RECEIPTS}/{receipt}")

    def leave_receipt(self, receipt: str) -> None:
        """Mark the archive as the one to which the shard's backlog refers from now on."""
        self._shipped_models.clear()
        self._files.put(f"{RECEIPTS}/{receipt}", io.BytesIO(f"{self._shard.name}\n".encode()))

    def ship(self, everything: bool) -> Shipment | None:
        """Ship one file of the groups that are due, as `outbox.due` picks them. Gives None if there is none."""
        with self._files.explained("pack a file for"), tempfile.TemporaryFile() as file:
            with open_own_shard(self._shard) as snapshot:
                state = outbox.shipping(snapshot)
                # By the clock, revisions keep growing even if the shard goes back in time, as after a power loss.
                revision = max(state.revision + 1, time.time_ns() // 1000)
                last_change = outbox.last_change(snapshot)
                stamp = {"shard": self._shard.stem, "shard_id": snapshot.id, "revision": revision}
                with closing(_Packer(file, stamp, snapshot.run())) as packer:
                    self._pack_due(snapshot, everything, packer)
            if not packer.numbers:
                return None
            for digest in packer.models - self._shipped_models:
                self._ship_model(digest)
            file.seek(0)
            self._files.put(f"{SESSIONS}/{revision}-{snapshot.id}.parquet", file)
            self._files.put(f"{SHIPPED}/{revision}-{snapshot.id}", io.BytesIO())
        return Shipment(packer.numbers, last_change, revision, packer.is_full)

    def ship_takes(self) -> int | None:
        """Ship one file of the takes that the archive lacks, and give the last change in it. None if there is none."""
        with open_own_shard(self._shard) as snapshot:
            due = outbox.unshipped_takes(snapshot, _FULL_FILE_TAKES)
            name = f"{TAKES}/{time.time_ns() // 1000}-{snapshot.id}.jsonl"
        if due:
            self._files.put(name, io.BytesIO("".join(f"{take}\n" for take in due.values()).encode()))
        return max(due, default=None)

    def _pack_due(self, snapshot: Snapshot, everything: bool, packer: "_Packer") -> None:
        """A session that can't be read stays in the backlog, and holds up no other."""
        for members in outbox.due(snapshot, everything, _FULL_FILE_SESSIONS + len(self._damaged)):
            if packer.is_full:
                return
            for number in sorted(set(members) - self._damaged):
                try:
                    values = schema.session_values(snapshot, number, packer.images) | packer.stamp
                    row = pa.array([values], _ROW)
                except (DamagedStore, ValueError, TypeError) as error:
                    log.error(_DAMAGED, number, self._shard, error)
                    self._damaged.add(number)
                else:
                    packer.add(values, row)

    def _ship_model(self, digest: str) -> None:
        for path in model_folder(self._shard.parent, digest).glob("[!.]*"):
            name = f"{MODELS}/{digest}/{path.name}"
            if not self._files.has(name):
                with path.open("rb") as content:
                    self._files.put(name, content)
        self._shipped_models.add(digest)


def parquet_writer(file: BinaryIO, columns: pa.Schema) -> pq.ParquetWriter:
    """Begin one of the files in `sessions`."""
    return pq.ParquetWriter(
        file,
        columns,
        compression="zstd",
        use_dictionary=False,
        write_statistics=_COLUMNS_WITH_STATISTICS,
        write_page_checksum=True,
    )


class _Packer:
    """Writes sessions to a Parquet file, a row group at a time, so that a file needn't fit in memory."""

    def __init__(self, file: BinaryIO, stamp: dict[str, Any], run: RunState) -> None:
        named = {name: PolicyState(since=each.since, rollbacks=each.rollbacks) for name, each in run.policies.items()}
        default = named.pop(DEFAULT_POLICY)
        state = msgspec.json.encode(RunState(saved_at=run.saved_at, logs=run.logs, policy=default, named=named))
        self.stamp = stamp
        self.numbers: list[int] = []
        self.models: set[str] = set()
        self.images: set[str] = set()
        self._rows: list[pa.StructArray] = []
        self._waiting_bytes = 0
        self._written_bytes = 0
        self._writer = parquet_writer(
            file, schema.SCHEMA.with_metadata(schema.SCHEMA.metadata | {schema.RUN_KEY: state})
        )

    @property
    def is_full(self) -> bool:
        return self._written_bytes >= _FULL_FILE_BYTES or len(self.numbers) >= _FULL_FILE_SESSIONS

    def add(self, values: dict[str, Any], row: pa.StructArray) -> None:
        self.numbers.append(values["number"])
        if digest := values.get("model"):
            self.models.add(digest)
        self.images.update(image["digest"] for image in values.get("images", ()))
        self._rows.append(row)
        self._waiting_bytes += row.get_total_buffer_size()
        if self._waiting_bytes >= _FULL_ROW_GROUP_BYTES:
            self._write_row_group()

    def close(self) -> None:
        with self._writer:
            if self._rows:
                self._write_row_group()

    def _write_row_group(self) -> None:
        self._writer.write_batch(pa.RecordBatch.from_struct_array(pa.concat_arrays(self._rows)))
        self._written_bytes += self._waiting_bytes
        self._waiting_bytes = 0
        self._rows = []
