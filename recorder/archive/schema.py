"""An archive's Parquet schema, which users query: one row for each session, with its turns. It outlasts the store's.

Its columns are those of the store's rows that it names, checksums included, so one decoder reads both.
"""

import sqlite3
from collections.abc import Container
from typing import Any

import numpy as np
import pyarrow as pa

from recorder.errors import StoreError
from recorder.session import SessionRecord
from recorder.store import rows
from recorder.store.migration import with_request_records
from recorder.store.reader import Snapshot
from recorder.turn import LOGPROB, TOKEN_ID

ARCHIVE_VERSION = 1
"""It changes only if a reader of the last version would misread the files. Columns are added within a version."""

VERSION_KEY = b"tokentape.archive"
RUN_KEY = b"tokentape.run"
"""A file's metadata has the run's rollbacks so far, since a session that was pruned before one gets no new revision."""

_TEXT, _INTEGER, _REAL, _FLAG = pa.string(), pa.int64(), pa.float64(), pa.bool_()
_ARRAYS: dict[str, np.dtype[Any]] = {"token_ids": TOKEN_ID, "logprobs": LOGPROB}

_RECORD = {
    "shard": _TEXT,
    "shard_id": _TEXT,
    "revision": _INTEGER,
    "deleted": _FLAG,
    "number": _INTEGER,
    "id": _TEXT,
    "group": _TEXT,
    "model": _TEXT,
    "created_at": _REAL,
    "implicit": _FLAG,
    "key_hash": _TEXT,
    "expires_at": _REAL,
    "evidence": _TEXT,
    "outcome": _TEXT,
    "reason": _TEXT,
    "reward": _REAL,
    "finished_at": _REAL,
    "counters": _TEXT,
    "tally": _TEXT,
    "checksum": _INTEGER,
    "clock": _TEXT,
    "additions": _TEXT,
    "sampling": _TEXT,
    "options": _TEXT,
    "metadata": _TEXT,
}
_CONTEXT = {
    "id": _TEXT,
    "token_ids": pa.list_(pa.int32()),
    "messages": _TEXT,
    "tools": _TEXT,
    "checksum": _INTEGER,
    "rewritten": _TEXT,
    "images": _TEXT,
}
_TURN = {
    "number": _INTEGER,
    "id": _TEXT,
    "parent": _TEXT,
    "context": _TEXT,
    "start": _INTEGER,
    "token_ids": pa.list_(pa.int32()),
    "logprobs": pa.list_(_REAL),
    "details": _TEXT,
    "replay": pa.binary(),
    "checksum": _INTEGER,
}
_LISTS = {
    "contexts": _CONTEXT,
    "turns": _TURN,
    "deliveries": {"turn": _TEXT, "delivered": _FLAG},
    "image_uses": {"digest": _TEXT},
    "images": {"digest": _TEXT, "bytes": pa.binary()},
}

SCHEMA = pa.schema(
    _RECORD | {name: pa.list_(pa.struct(fields)) for name, fields in _LISTS.items()},
    metadata={VERSION_KEY: str(ARCHIVE_VERSION)},
)
"""Within a version, columns, fields and keys may be added, and none is changed. Times are seconds since the epoch.

A file's metadata has the version under `tokentape.archive`, and the run's rollbacks under `tokentape.run`.

Columns:
    shard, shard_id: The shard's name in its store, and what tells it from every other.
    revision, deleted: Of a session's rows, the highest revision holds. A deleted one only identifies the session.
    number: Its place in its shard, by creation. A turn's is its place by commit.
    id, group, created_at, finished_at, outcome, reason, reward: As in a trajectory.
    sampling, options, metadata, counters: Likewise, as JSON.
    additions: JSON of every field without a column, such as `task`, `split`, `group_size` and `rolled_back`.
    tally: JSON of its totals, such as `turns`, `streams`, `trained_tokens`, `finish_reasons` and `versions`.
    model: The digest that names its folder in `models/`.
    expires_at, evidence, clock: When it would have expired, and JSON of what its outcome and time limit follow from.
    implicit, key_hash: Whether its first request opened it, and the SHA-256 of its key.
    checksum: The store's, here and in the structs. Readers check these and Parquet's own.
    contexts: What each request added: its `token_ids`, and as JSON the `messages` as they were sent, what was
        `rewritten` in their place, where its `images` lie, and at the start of a stream its `tools`.
    turns: The replies, oldest first. Each names its `parent` and its `context`, and has the `token_ids` and `logprobs`
        that were sampled from `start` on, its extras as safetensors in `replay`, and all else as JSON in `details`.
    deliveries: For the `turn` with that id, whether it was `delivered`.
    image_uses, images: The `digest` of each of its images, and the `bytes` of those that no earlier row has.
"""

RECORD_COLUMNS = list(_RECORD)
"""The columns that describe a session. They are small, since they hold no turn."""
TREE_COLUMNS = ["contexts", "turns", "deliveries"]


def check_version(schema: pa.Schema, file_name: str) -> None:
    """Raise StoreError for a file of a newer version, and ValueError for one that no gateway wrote."""
    version = (schema.metadata or {}).get(VERSION_KEY)
    if version is None:
        raise ValueError("no gateway shipped it")
    if int(version) > ARCHIVE_VERSION:
        raise StoreError(
            f"{file_name} is in archive version {int(version)}, and this Tokentape reads versions up to "
            f"{ARCHIVE_VERSION}. Upgrade Tokentape to open it."
        )


def session_values(shard: Snapshot, number: int, packed_images: Container[str]) -> rows.Columns:
    """Gather the store's rows of the session with this number, as the values of one row of the archive.

    The images whose digests are in `packed_images` are left out, since an earlier row of the file has them.
    """
    gone = """SELECT session AS id, number, "group", created_at FROM outbox WHERE number = ? AND gone NOTNULL"""
    for deletion in shard.select(gone, number):
        return dict(deletion, deleted=True)
    (session,) = shard.select("SELECT * FROM sessions JOIN settings ON session = id WHERE number = ?", number)
    values = _unpacked(session)
    values["deleted"] = False
    for table in (*TREE_COLUMNS, "image_uses"):
        values[table] = list(map(_unpacked, shard.select(f"SELECT * FROM {table} WHERE session = ?", session["id"])))
    values["turns"].sort(key=lambda turn: turn["number"])
    values["images"] = []
    for use in values["image_uses"]:
        if use["digest"] not in packed_images:
            values["images"] += map(dict, shard.select("SELECT * FROM images WHERE digest = ?", use["digest"]))
    return values


def _unpacked(row: sqlite3.Row) -> rows.Columns:
    values = dict(row)
    for name, value in values.items():
        if name in _ARRAYS:
            values[name] = np.frombuffer(value, _ARRAYS[name])
        elif name in ("implicit", "delivered"):
            values[name] = bool(value)
    return values


def read_record(values: rows.Columns) -> SessionRecord:
    """Decode the `RECORD_COLUMNS` of a row. Raises ValueError if it is damaged."""
    evidence, clock = with_request_records(values["evidence"], values["clock"])
    return rows.read_session(values | {"evidence": evidence, "clock": clock})


class RowGroup:
    """Some of the columns of lists, such as `turns`, of one row group. Arrow takes far longer to give single rows."""

    def __init__(self, table: pa.Table) -> None:
        self.size: int = table.get_total_buffer_size()
        self._lists = {}
        for name in table.column_names:
            lists = table[name].combine_chunks()
            fields = [field.name for field in lists.type.value_type]
            structs = zip(*map(_packed, fields, lists.values.flatten()), strict=True)
            self._lists[name] = fields, list(structs), lists.offsets.to_numpy().tolist()

    def rows_of(self, name: str, row: int, session_id: str) -> list[rows.Columns]:
        """One session's part of a column, as the store's table of that name had it."""
        fields, structs, offsets = self._lists[name]
        own = structs[offsets[row] : offsets[row + 1]]
        return [dict(zip(fields, values, strict=True), session=session_id) for values in own]


def _packed(name: str, column: pa.Array) -> list[Any]:
    values = column.to_numpy(zero_copy_only=False).tolist()
    return [np.asarray(each, _ARRAYS[name]).tobytes() for each in values] if name in _ARRAYS else list(values)
