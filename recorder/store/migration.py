"""Bringing a shard up to the current format. Readers never need this: they read each format as it is."""

import sqlite3
from pathlib import Path

from recorder.store import schema

_FROM_FORMAT_1 = (
    "ALTER TABLE writer ADD COLUMN held_seconds REAL NOT NULL DEFAULT 0",
    "ALTER TABLE writer ADD COLUMN saved_at REAL",
    "ALTER TABLE contexts ADD COLUMN rewritten TEXT",
    "ALTER TABLE sessions ADD COLUMN clock TEXT NOT NULL DEFAULT '{}'",
    "ALTER TABLE sessions ADD COLUMN additions TEXT NOT NULL DEFAULT '{}'",
    f"UPDATE sessions SET last_request = {schema.EVIDENCE_IN_FORMAT_1}",
    "ALTER TABLE sessions RENAME COLUMN last_request TO evidence",
)


def migrate(db: sqlite3.Connection, path: Path) -> None:
    """Give a shard the current format, and any table, index or column that it lacks, all or nothing."""
    with db:
        db.execute("BEGIN IMMEDIATE")
        if schema.format_of(db, path) == 1:
            for statement in _FROM_FORMAT_1:
                db.execute(statement)
        for statement in schema.TABLES.split(";"):
            db.execute(statement)
        db.execute(schema.FORGET_UNUSED_IMAGES)
        if not db.execute("SELECT * FROM pragma_table_info('contexts') WHERE name = 'images'").fetchall():
            db.execute("ALTER TABLE contexts ADD COLUMN images TEXT")
        db.execute(f"PRAGMA user_version = {schema.FORMAT_VERSION}")
