"""A shard's tables, its format version, and where things lie in a store's folder."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from recorder.errors import DamagedStore, StoreError

FORMAT_VERSION = 1

TABLES = f"""
BEGIN IMMEDIATE;
CREATE TABLE writer (running INTEGER NOT NULL);
INSERT INTO writer VALUES (0);

CREATE TABLE sessions (
    number INTEGER PRIMARY KEY AUTOINCREMENT,
    id TEXT NOT NULL UNIQUE,
    "group" TEXT,
    model TEXT NOT NULL,
    created_at REAL NOT NULL,
    implicit INTEGER NOT NULL,
    key_hash TEXT UNIQUE,
    expires_at REAL NOT NULL,
    evidence TEXT NOT NULL,
    clock TEXT NOT NULL,
    outcome TEXT NOT NULL,
    reason TEXT,
    reward REAL,
    finished_at REAL,
    counters TEXT NOT NULL,
    tally TEXT NOT NULL,
    checksum INTEGER NOT NULL
);
CREATE INDEX sessions_by_group ON sessions ("group");
CREATE INDEX open_sessions ON sessions (expires_at) WHERE outcome = 'open';

CREATE TABLE settings (
    session TEXT PRIMARY KEY REFERENCES sessions (id) ON DELETE CASCADE,
    sampling TEXT NOT NULL,
    options TEXT NOT NULL,
    metadata TEXT NOT NULL
);

CREATE TABLE contexts (
    session TEXT NOT NULL REFERENCES sessions (id) ON DELETE CASCADE,
    id TEXT NOT NULL,
    token_ids BLOB NOT NULL,
    messages TEXT NOT NULL,
    tools TEXT NOT NULL,
    checksum INTEGER NOT NULL,
    UNIQUE (session, id)
);

CREATE TABLE turns (
    number INTEGER PRIMARY KEY,
    session TEXT NOT NULL REFERENCES sessions (id) ON DELETE CASCADE,
    id TEXT NOT NULL,
    parent TEXT,
    context TEXT NOT NULL,
    start INTEGER NOT NULL,
    token_ids BLOB NOT NULL,
    logprobs BLOB NOT NULL,
    details TEXT NOT NULL,
    replay BLOB,
    checksum INTEGER NOT NULL,
    UNIQUE (session, id)
);

CREATE TABLE deliveries (
    session TEXT NOT NULL REFERENCES sessions (id) ON DELETE CASCADE,
    turn TEXT NOT NULL,
    delivered INTEGER NOT NULL,
    PRIMARY KEY (session, turn)
) WITHOUT ROWID;

PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""


def shard_path(store: Path, number: int) -> Path:
    """Where the shard with this number lies, whether or not it exists yet."""
    return store / f"shard-{number:03}.sqlite"


def shard_paths(store: Path) -> list[Path]:
    """The shards that a store has, in the order of their names."""
    return sorted(store.glob("shard-*.sqlite"))


def model_folder(store: Path, digest: str) -> Path:
    """Where a store keeps its copy of the tokenizer and template with this digest."""
    return store / "models" / digest


def has_tables(db: sqlite3.Connection, path: Path) -> bool:
    """Whether a shard has been set up, which it hasn't if its first writer has only just made the file.

    Raises StoreError for a shard in a newer format.
    """
    (version,) = db.execute("PRAGMA user_version").fetchone()
    if version > FORMAT_VERSION:
        raise StoreError(
            f"{path} is in store format {version}, and this Tokentape reads formats up to {FORMAT_VERSION}. "
            "Upgrade Tokentape to open it."
        )
    return bool(version)


@contextmanager
def explained(action: str, path: Path) -> Iterator[None]:
    """Turn a failure of SQLite or the disk into an error that names the file.

    `action` is the verb in the message "Can't <action> <path>", such as "read" or "write to".
    """
    try:
        yield
    except (sqlite3.Error, OSError) as error:
        if _is_damage(error):
            raise damaged(path, error) from error
        raise StoreError(f"Can't {action} {path}: {error}.") from error


def _is_damage(error: Exception) -> bool:
    code = getattr(error, "sqlite_errorcode", None)
    if code is None:
        return isinstance(error, sqlite3.OperationalError)  # The module gives no code for text that isn't UTF-8.
    primary_code = code & 0xFF
    return primary_code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


def damaged(path: Path, cause: object) -> DamagedStore:
    """Make the error for a damaged shard, which says how to save what is left."""
    return DamagedStore(
        f"{path} is damaged: {str(cause)[:200]}. `tokentape export --skip-damaged` exports what is intact."
    )
