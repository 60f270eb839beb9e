"""A shard's tables, its format version, and where things lie in a store's folder."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from recorder.errors import DamagedStore, StoreError

FORMAT_VERSION = 2

MAKE_ROOM = "Make room on its disk, as `tokentape prune` does."
_WANT_OF_ROOM = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_SHMSIZE, sqlite3.SQLITE_IOERR_WRITE)

# Each writer runs these statements when it takes a shard, so a table or an index can be added within a format.
TABLES = """
CREATE TABLE IF NOT EXISTS writer (
    running INTEGER NOT NULL,
    held_seconds REAL NOT NULL DEFAULT 0,
    saved_at REAL
);
INSERT INTO writer (running) SELECT 0 WHERE NOT EXISTS (SELECT * FROM writer);

CREATE TABLE IF NOT EXISTS sessions (
    number INTEGER PRIMARY KEY AUTOINCREMENT,
    id TEXT NOT NULL UNIQUE,
    "group" TEXT,
    model TEXT NOT NULL,
    created_at REAL NOT NULL,
    implicit INTEGER NOT NULL,
    key_hash TEXT UNIQUE,
    expires_at REAL NOT NULL,
    evidence TEXT NOT NULL,
    outcome TEXT NOT NULL,
    reason TEXT,
    reward REAL,
    finished_at REAL,
    counters TEXT NOT NULL,
    tally TEXT NOT NULL,
    checksum INTEGER NOT NULL,
    clock TEXT NOT NULL DEFAULT '{}',
    additions TEXT NOT NULL DEFAULT '{}'
);
CREATE INDEX IF NOT EXISTS sessions_by_group ON sessions ("group");
CREATE INDEX IF NOT EXISTS open_sessions ON sessions (expires_at) WHERE outcome = 'open';

CREATE TABLE IF NOT EXISTS settings (
    session TEXT PRIMARY KEY REFERENCES sessions (id) ON DELETE CASCADE,
    sampling TEXT NOT NULL,
    options TEXT NOT NULL,
    metadata TEXT NOT NULL
);

CREATE TABLE IF NOT EXISTS contexts (
    session TEXT NOT NULL REFERENCES sessions (id) ON DELETE CASCADE,
    id TEXT NOT NULL,
    token_ids BLOB NOT NULL,
    messages TEXT NOT NULL,
    tools TEXT NOT NULL,
    checksum INTEGER NOT NULL,
    rewritten TEXT,
    images TEXT,
    UNIQUE (session, id)
);

CREATE TABLE IF NOT EXISTS turns (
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

CREATE TABLE IF NOT EXISTS deliveries (
    session TEXT NOT NULL REFERENCES sessions (id) ON DELETE CASCADE,
    turn TEXT NOT NULL,
    delivered INTEGER NOT NULL,
    PRIMARY KEY (session, turn)
) WITHOUT ROWID;

CREATE TABLE IF NOT EXISTS groups (
    name TEXT PRIMARY KEY,
    size INTEGER NOT NULL,
    split TEXT NOT NULL,
    state TEXT NOT NULL DEFAULT 'filling',
    places INTEGER NOT NULL DEFAULT 0,
    open_members INTEGER NOT NULL DEFAULT 0,
    is_logged INTEGER NOT NULL DEFAULT 0,
    stalls_at REAL,
    owner TEXT
);
CREATE INDEX IF NOT EXISTS awaited_groups ON groups (stalls_at, split) WHERE stalls_at IS NOT NULL;

CREATE TABLE IF NOT EXISTS group_log (
    number INTEGER PRIMARY KEY AUTOINCREMENT,
    name TEXT UNIQUE,
    logged_at REAL NOT NULL,
    entry TEXT,
    checksum INTEGER NOT NULL
);

CREATE TABLE IF NOT EXISTS log_marks (
    id TEXT NOT NULL,
    pruned INTEGER NOT NULL DEFAULT 0
);
INSERT INTO log_marks (id) SELECT lower(hex(randomblob(6))) WHERE NOT EXISTS (SELECT * FROM log_marks);

CREATE TABLE IF NOT EXISTS feeds (
    name TEXT PRIMARY KEY,
    committed INTEGER,
    ahead INTEGER
);

CREATE TABLE IF NOT EXISTS passed_over (
    feed TEXT NOT NULL,
    number INTEGER NOT NULL,
    PRIMARY KEY (feed, number)
) WITHOUT ROWID;

CREATE TABLE IF NOT EXISTS images (
    digest TEXT PRIMARY KEY,
    bytes BLOB NOT NULL
);

CREATE TABLE IF NOT EXISTS image_uses (
    session TEXT NOT NULL REFERENCES sessions (id) ON DELETE CASCADE,
    digest TEXT NOT NULL REFERENCES images (digest),
    PRIMARY KEY (session, digest)
) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS uses_by_image ON image_uses (digest);
"""

# Sessions share an image, which goes with the last of them.
FORGET_UNUSED_IMAGES = """
CREATE TRIGGER IF NOT EXISTS forget_unused_images AFTER DELETE ON image_uses
WHEN NOT EXISTS (SELECT * FROM image_uses WHERE digest = old.digest)
BEGIN
    DELETE FROM images WHERE digest = old.digest;
END
"""

# Format 1 has the column `last_request` where later ones have `evidence`. This expression makes one from the other.
EVIDENCE_IN_FORMAT_1 = """
    CASE
        WHEN last_request IS NULL THEN '{}'
        WHEN last_request = 'gateway_crashed' THEN json_object('interruption', last_request)
        ELSE json_object('last_request', last_request)
    END
"""


def shard_path(store: Path, number: int) -> Path:
    """Where the shard with this number lies, whether or not it exists yet."""
    return store / f"shard-{number:03}.sqlite"


def model_folder(store: Path, digest: str) -> Path:
    """Where a store keeps its copy of the tokenizer and template with this digest."""
    return store / "models" / digest


def format_of(db: sqlite3.Connection, path: Path) -> int:
    """A shard's format version, which is 0 if it has no tables.

    Raises StoreError for a shard in a newer format.
    """
    (version,) = db.execute("PRAGMA user_version").fetchone()
    if version > FORMAT_VERSION:
        raise StoreError(
            f"{path} is in store format {version}, and this Tokentape reads formats up to {FORMAT_VERSION}. "
            "Upgrade Tokentape to open it."
        )
    return int(version)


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
        if isinstance(error, sqlite3.Error) and is_full(error):
            raise StoreError(f"Can't {action} {path}: {error}. {MAKE_ROOM}") from error
        raise StoreError(f"Can't {action} {path}: {error}.") from error


def is_full(error: sqlite3.Error) -> bool:
    """Whether SQLite failed for want of room. It reports a used-up quota only as a write that failed."""
    return getattr(error, "sqlite_errorcode", None) in _WANT_OF_ROOM


def _is_damage(error: Exception) -> bool:
    code = getattr(error, "sqlite_errorcode", None)
    if code is None:
        return isinstance(error, sqlite3.OperationalError)  # The module gives no code for text that isn't UTF-8.
    if str(error).startswith("no such table"):  # Every format has the tables that are read without asking first.
        return True
    primary_code = code & 0xFF
    return primary_code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


def damaged(path: Path, cause: object) -> DamagedStore:
    """Make the error for a damaged shard, which says how to save what is left."""
    return DamagedStore(
        f"{path} is damaged: {str(cause)[:200]}. `tokentape export --skip-damaged` exports what is intact."
    )
