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
    last_request TEXT,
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
    return store / f"shard-{number:03}.sqlite"


def shard_paths(store: Path) -> list[Path]:
    return sorted(store.glob("shard-*.sqlite"))


def model_folder(store: Path, digest: str) -> Path:
    return store / "models" / digest


def has_tables(db: sqlite3.Connection, path: Path) -> bool:
    """False for a shard that its first writer has only just made. A newer format is refused."""
    (version,) = db.execute("PRAGMA user_version").fetchone()
    if version > FORMAT_VERSION:
        raise StoreError(
            f"{path} is in store format {version}, and this Tokentape reads formats up to {FORMAT_VERSION}. "
            "Upgrade Tokentape to open it."
        )
    return bool(version)


@contextmanager
def explained(action: str, path: Path) -> Iterator[None]:
    """Turn a failure of SQLite or the disk into an error that names the file."""
    try:
        yield
    except (sqlite3.Error, OSError) as error:
        # SQLite's module gives no code for text that isn't UTF-8.
        code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT * isinstance(error, sqlite3.OperationalError))
        if code & 0xFF in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
            raise damaged(path, error) from error
        raise StoreError(f"Can't {action} {path}: {error}.") from error


def damaged(path: Path, cause: object) -> DamagedStore:
    return DamagedStore(
        f"{path} is damaged: {str(cause)[:200]}. `tokentape export --skip-damaged` exports what is intact."
    )
