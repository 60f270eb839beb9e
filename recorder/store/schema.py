"""A shard's tables, its format version, and where things lie in a store's folder."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from recorder.errors import DamagedStore, StoreError

FORMAT_VERSION = 3

MAKE_ROOM = "Make room on its disk, as `tokentape prune` does."
_WANT_OF_ROOM = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_SHMSIZE, sqlite3.SQLITE_IOERR_WRITE)

# Each writer runs these statements when it takes a shard, so a table or an index can be added within a format.
TABLES = """
CREATE TABLE IF NOT EXISTS writer (
    running INTEGER NOT NULL,
    held_seconds REAL NOT NULL DEFAULT 0,
    saved_at REAL,
    commits INTEGER NOT NULL DEFAULT 0
);
INSERT INTO writer (running) SELECT 0 WHERE NOT EXISTS (SELECT * FROM writer);

CREATE TABLE IF NOT EXISTS held_longer (policy TEXT PRIMARY KEY, seconds REAL NOT NULL);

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
    additions TEXT NOT NULL DEFAULT '{}',
    group_id TEXT NOT NULL DEFAULT '',
    task TEXT,
    split TEXT NOT NULL DEFAULT 'train',
    environment TEXT,
    policy TEXT NOT NULL DEFAULT 'default',
    owner TEXT,
    group_state TEXT,
    version TEXT,
    logged TEXT
);
CREATE INDEX IF NOT EXISTS sessions_by_group ON sessions ("group", group_id);
CREATE INDEX IF NOT EXISTS sessions_by_task ON sessions (task) WHERE task NOTNULL;
CREATE INDEX IF NOT EXISTS given_up_sessions ON sessions (created_at) WHERE group_state = 'incomplete';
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

CREATE TABLE IF NOT EXISTS outbox (
    change INTEGER PRIMARY KEY AUTOINCREMENT,
    number INTEGER NOT NULL UNIQUE,
    session TEXT NOT NULL,
    "group" TEXT,
    created_at REAL NOT NULL,
    since REAL NOT NULL,
    gone TEXT,
    is_shipped INTEGER NOT NULL DEFAULT FALSE
);
CREATE INDEX IF NOT EXISTS waiting_to_ship ON outbox (change) WHERE NOT is_shipped;
CREATE INDEX IF NOT EXISTS tombstones ON outbox (change) WHERE gone NOTNULL;

CREATE TABLE IF NOT EXISTS forgotten (change INTEGER NOT NULL);
INSERT INTO forgotten SELECT 0 WHERE NOT EXISTS (SELECT * FROM forgotten);

CREATE TABLE IF NOT EXISTS pruned (number INTEGER PRIMARY KEY, remains BLOB NOT NULL);

CREATE TABLE IF NOT EXISTS shipping (
    shard_id TEXT NOT NULL,
    receipt TEXT,
    revision INTEGER NOT NULL
);
INSERT INTO shipping SELECT lower(hex(randomblob(16))), NULL, 0 WHERE NOT EXISTS (SELECT * FROM shipping);

CREATE TABLE IF NOT EXISTS run (state TEXT NOT NULL);
INSERT INTO run SELECT '{}' WHERE NOT EXISTS (SELECT * FROM run);

CREATE TABLE IF NOT EXISTS takes (
    change INTEGER PRIMARY KEY AUTOINCREMENT,
    feed TEXT NOT NULL,
    began_at REAL NOT NULL,
    ended_at REAL NOT NULL,
    record TEXT NOT NULL,
    is_shipped INTEGER NOT NULL DEFAULT FALSE,
    UNIQUE (feed, began_at)
);
CREATE INDEX IF NOT EXISTS unshipped_takes ON takes (change) WHERE NOT is_shipped;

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

_NOTE = """
    INSERT OR REPLACE INTO outbox (number, session, "group", created_at, since, gone) VALUES (
        {0}.number, {0}.id, {0}."group", {0}.created_at, (julianday('now') - julianday('1970-01-01')) * 86400, {1}
    );
"""
TRIGGERS = (
    f"CREATE TRIGGER IF NOT EXISTS note_new AFTER INSERT ON sessions BEGIN {_NOTE.format('new', 'NULL')} END",
    f"""
    CREATE TRIGGER IF NOT EXISTS note_changed AFTER UPDATE ON sessions
    WHEN new.outcome != 'open' OR new.owner IS NOT old.owner BEGIN {_NOTE.format("new", "NULL")} END
    """,
    f"CREATE TRIGGER IF NOT EXISTS note_gone AFTER DELETE ON sessions BEGIN {_NOTE.format('old', repr('deleted'))} END",
    # Sessions share an image, which goes with the last of them.
    """
    CREATE TRIGGER IF NOT EXISTS forget_unused_images AFTER DELETE ON image_uses
    WHEN NOT EXISTS (SELECT * FROM image_uses WHERE digest = old.digest)
    BEGIN DELETE FROM images WHERE digest = old.digest; END
    """,
)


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


@contextmanager
def decoding(path: Path) -> Iterator[None]:
    """Report a row that can't be decoded as damage to its file."""
    try:
        yield
    except (ValueError, KeyError, TypeError) as error:
        raise damaged(path, error) from error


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
    """Make the error for a damaged file of a store or an archive, which says how to save what is left."""
    remedy = "`tokentape export --skip-damaged` exports what is intact."
    if path.suffix == ".db":
        remedy = "Remove it, and it is made anew from the shards."
    return DamagedStore(f"{path} is damaged: {str(cause)[:200]}. {remedy}")
