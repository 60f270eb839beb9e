"""Opening a shard's file with SQLite: to read it wherever it lies, to write to it, and to make it."""

import os
import sqlite3
from contextlib import closing
from pathlib import Path

from recorder.store import schema
from recorder.store.migration import migrate

_BUSY_SECONDS = 60  # Pruning writes to a shard too, a little at a time.
_WAL_BYTES_KEPT = 64 << 20
_WITHOUT_INDEX = "mode=ro&vfs=unix-none"


def connect_for_reading(path: Path, is_used_elsewhere: bool, is_damaged: bool) -> sqlite3.Connection:
    """Connect to a shard, in a transaction that holds a snapshot of it.

    Even a reader writes to SQLite's index of the write-ahead log. It keeps the index in memory instead if the disk is
    full or read-only, or if the shard `is_used_elsewhere`, since it would rebuild the index under that host's writer.
    """
    if is_used_elsewhere or not os.access(path.parent, os.W_OK):
        return _begin_reading(path, _touching_nothing(path), is_damaged)
    try:
        return _begin_reading(path, "mode=ro", is_damaged)
    except sqlite3.OperationalError as error:
        if not (schema.is_full(error) or error.sqlite_errorcode == sqlite3.SQLITE_CANTOPEN):
            raise
    return _begin_reading(path, _touching_nothing(path), is_damaged)


def _touching_nothing(path: Path) -> str:
    log, index = log_files(path)
    if not log.exists():
        return "immutable=1"
    if index.exists():
        return "mode=ro&readonly_shm=1"
    return "mode=ro" if os.access(path.parent, os.W_OK) else _WITHOUT_INDEX  # It has no writer.


def _begin_reading(path: Path, options: str, is_damaged: bool) -> sqlite3.Connection:
    db = sqlite3.connect(f"{path.absolute().as_uri()}?{options}", uri=True, isolation_level=None)
    try:
        db.row_factory = sqlite3.Row
        if options == _WITHOUT_INDEX:  # Only in this mode does SQLite read a log without making a file for its index.
            db.execute("PRAGMA locking_mode = EXCLUSIVE")
        if is_damaged:
            db.execute("PRAGMA writable_schema = ON")  # Without it, SQLite refuses a file that has lost its end.
        db.execute("BEGIN")
        db.execute("PRAGMA user_version").fetchone()  # The first read fixes the snapshot.
    except BaseException:
        db.close()
        raise
    return db


def log_files(path: Path) -> tuple[Path, Path]:
    """Where SQLite keeps a shard's write-ahead log, and its index of that log."""
    real = path.resolve()
    return real.with_name(f"{real.name}-wal"), real.with_name(f"{real.name}-shm")


def connect_for_writing(path: Path) -> sqlite3.Connection:
    """Connect to a shard without becoming its writer. Each commit is on the disk when it returns."""
    db = sqlite3.connect(path, timeout=_BUSY_SECONDS, check_same_thread=False)
    try:
        db.executescript(
            f"PRAGMA journal_mode = WAL; PRAGMA journal_size_limit = {_WAL_BYTES_KEPT}; PRAGMA foreign_keys = ON;"
            "PRAGMA synchronous = FULL;"
        )
    except BaseException:
        db.close()
        raise
    return db


def create(path: Path) -> None:
    """Make a new shard, which the caller has locked. It appears with its tables, so an empty one is always damage."""
    unfinished = path.with_name(f".{path.name}.partial")
    unfinished.unlink(missing_ok=True)
    with closing(sqlite3.connect(unfinished)) as db:
        db.execute("PRAGMA journal_mode = OFF")
        db.execute("PRAGMA auto_vacuum = INCREMENTAL")  # It can't be switched on later.
        migrate(db, path)
        db.execute("PRAGMA journal_mode = WAL")
    unfinished.replace(path)
