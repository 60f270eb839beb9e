"""An archive's Parquet schema: one row for each session, which holds that session's rows of every table in the store.

The schema is derived from the store's, so whatever is added there is archived too. Values are copied as they are,
checksums included, and only the store's own code ever decodes them.
"""

import sqlite3
from collections.abc import Container, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from recorder.errors import StoreError
from recorder.store.backlog import Select
from recorder.store.migration import migrate
from recorder.turn import LOGPROB, TOKEN_ID

ARCHIVE_VERSION = 1
"""It changes only if a reader of the last version would misread the files. Columns are added within a version."""

VERSION_KEY = b"tokentape.archive"

_SHIPMENT_COLUMNS = [
    pa.field("shard", pa.string()),
    pa.field("shard_id", pa.string()),
    pa.field("revision", pa.int64()),
    pa.field("deleted", pa.bool_()),
]
_TYPES = {"TEXT": pa.string(), "INTEGER": pa.int64(), "REAL": pa.float64(), "BLOB": pa.binary()}
_ARRAYS: dict[str, np.dtype[Any]] = {"token_ids": TOKEN_ID, "logprobs": LOGPROB}
_FLAGS = ("implicit", "delivered")
_ONE_ROW_A_SESSION = ("sessions", "settings")


def empty_shard() -> sqlite3.Connection:
    """A shard in memory, with every table of the current format."""
    db = sqlite3.connect(":memory:")
    migrate(db, Path(":memory:"))
    db.row_factory = sqlite3.Row
    return db


def _fields_by_table() -> dict[str, list[pa.Field]]:
    """The columns of `sessions` and of each table that belongs to a session, without the one that says to which."""
    belonging = """
        SELECT name FROM sqlite_master, pragma_foreign_key_list(name) AS link
        WHERE type = 'table' AND link."table" = 'sessions' AND link."from" = 'session'
    """
    fields = {}
    with closing(empty_shard()) as db:
        for table in ["sessions", *(row["name"] for row in db.execute(belonging))]:
            columns = db.execute("SELECT name, type FROM pragma_table_info(?) WHERE name != 'session'", (table,))
            fields[table] = [pa.field(name, _type_of(name, declared)) for name, declared in columns]
    return fields


def _type_of(column: str, declared: str) -> pa.DataType:
    if column in _ARRAYS:
        return pa.list_(pa.from_numpy_dtype(_ARRAYS[column]))
    if column in _FLAGS:
        return pa.bool_()
    return _TYPES[declared]


_FIELDS = _fields_by_table()

NESTED_TABLES = [table for table in _FIELDS if table not in _ONE_ROW_A_SESSION]
"""The tables of which a session has several rows. Each is one column, a list of structs."""

SCHEMA = pa.schema(
    [
        *_SHIPMENT_COLUMNS,
        *_FIELDS["sessions"],
        *_FIELDS["settings"],
        *(pa.field(table, pa.list_(pa.struct(_FIELDS[table]))) for table in NESTED_TABLES),
        pa.field("images", pa.list_(pa.struct([("digest", pa.string()), ("bytes", pa.binary())]))),
    ],
    metadata={VERSION_KEY: str(ARCHIVE_VERSION)},
)

RECORD_COLUMNS = [name for name in SCHEMA.names if name not in (*NESTED_TABLES, "images")]
"""The columns that describe a session. They are small, since they hold no turn."""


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


def session_values(select: Select, number: int, packed_images: Container[str]) -> dict[str, Any]:
    """Gather the store's rows of the session with this number, as the values of one row of the archive.

    The images whose digests are in `packed_images` are left out, since an earlier row of the file has them.
    """
    (session,) = select("SELECT * FROM sessions JOIN settings ON session = id WHERE number = ?", number)
    values = _unpacked(session)
    for table in NESTED_TABLES:
        rows = select(f'SELECT * FROM "{table}" WHERE session = ?', session["id"])
        values[table] = [_unpacked(row) for row in rows]
    values["turns"].sort(key=lambda turn: turn["number"])
    values["images"] = []
    for use in values["image_uses"]:
        if use["digest"] not in packed_images:
            values["images"] += map(dict, select("SELECT * FROM images WHERE digest = ?", use["digest"]))
    return values


def _unpacked(row: sqlite3.Row) -> dict[str, Any]:
    values = dict(row)
    for name, value in values.items():
        if name in _ARRAYS:
            values[name] = np.frombuffer(value, _ARRAYS[name])
        elif name in _FLAGS:
            values[name] = bool(value)
    return values


def restore_record(db: sqlite3.Connection, values: Mapping[str, Any]) -> None:
    """Write a session into a shard without its turns, given the `RECORD_COLUMNS` of its row."""
    _insert(db, "sessions", _known_to("sessions", values))
    _insert(db, "settings", _known_to("settings", values) | {"session": values["id"]})


def restore_turns(db: sqlite3.Connection, session_id: str, row: pa.Table) -> None:
    """Write the rest of a session into a shard, given the `NESTED_TABLES` of its one row."""
    for table in row.column_names:
        structs = row[table][0].values
        columns = {field.name: _packed(field.name, structs.field(field.name)) for field in structs.type}
        for index in range(len(structs)):
            values = {name: column[index] for name, column in columns.items()}
            _insert(db, table, _known_to(table, values) | {"session": session_id})


def restore_image(db: sqlite3.Connection, digest: str, row: pa.Table) -> None:
    """Write an image into a shard, given the column `images` of the one row that holds it."""
    for image in row["images"][0]:
        if image["digest"].as_py() == digest:
            _insert(db, "images", image.as_py())


def _packed(name: str, column: pa.Array) -> list[Any]:
    if name in _ARRAYS:
        return [array.values.to_numpy().astype(_ARRAYS[name]).tobytes() for array in column]
    return list(column.to_pylist())


_COLUMN_NAMES = {table: [field.name for field in fields] for table, fields in _FIELDS.items()}


def _known_to(table: str, values: Mapping[str, Any]) -> dict[str, Any]:
    """A column that an older file lacks takes its default, and one that a newer file adds is passed over."""
    return {name: values[name] for name in _COLUMN_NAMES[table] if name in values}


def _insert(db: sqlite3.Connection, table: str, values: Mapping[str, Any]) -> None:
    names = ", ".join(f'"{name}"' for name in values)
    placeholders = ", ".join("?" * len(values))
    db.execute(f'INSERT INTO "{table}" ({names}) VALUES ({placeholders})', list(values.values()))
