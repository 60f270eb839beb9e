"""The changes to a shard that its archive hasn't got yet.

A shard has these tables from the first time that a gateway with an archive takes it. Triggers fill the backlog, in the
transaction of the change itself, so neither a crash nor a new way to change a session can get past it.
"""

import json
import sqlite3
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

Select = Callable[..., Iterator[sqlite3.Row]]
"""Runs a query with the values for its placeholders, as `Snapshot.select` does."""

_NOW = "(julianday('now') - julianday('1970-01-01')) * 86400"
_NOTE = f"""
    INSERT INTO unshipped (number, session, "group", created_at, since, deleted)
    SELECT number, id, "group", created_at, {_NOW}, FALSE FROM sessions
"""
_TABLES = f"""
CREATE TABLE IF NOT EXISTS shipping (shard_id TEXT NOT NULL, receipt TEXT NOT NULL, revision INTEGER NOT NULL);

CREATE TABLE IF NOT EXISTS unshipped (
    change INTEGER PRIMARY KEY AUTOINCREMENT,
    number INTEGER NOT NULL,
    session TEXT NOT NULL,
    "group" TEXT,
    created_at REAL NOT NULL,
    since REAL NOT NULL,
    deleted INTEGER NOT NULL
);

CREATE INDEX IF NOT EXISTS unshipped_by_number ON unshipped (number);

CREATE TRIGGER IF NOT EXISTS note_new_session AFTER INSERT ON sessions WHEN new.outcome != 'open'
BEGIN {_NOTE} WHERE number = new.number; END;

CREATE TRIGGER IF NOT EXISTS note_changed_session AFTER UPDATE ON sessions WHEN new.outcome != 'open'
BEGIN {_NOTE} WHERE number = new.number; END;

CREATE TRIGGER IF NOT EXISTS note_changed_settings AFTER UPDATE ON settings
BEGIN {_NOTE} WHERE id = new.session AND outcome != 'open'; END;

CREATE TRIGGER IF NOT EXISTS note_deleted_session AFTER DELETE ON sessions
BEGIN
    INSERT INTO unshipped (number, session, "group", created_at, since, deleted)
    VALUES (old.number, old.id, old."group", old.created_at, {_NOW}, TRUE);
END;
""".split("\n\n")

_DUE = """
    SELECT numbers FROM (
        SELECT "group" AS name, json_group_array(DISTINCT number) AS numbers, min(change) AS first, min(since) AS since
        FROM unshipped GROUP BY "group", CASE WHEN "group" IS NULL THEN number END
    )
    WHERE ? OR NOT EXISTS (
        SELECT * FROM sessions WHERE "group" = name
        AND (json_extract(additions, '$.group_state') = 'filling' OR (outcome = 'open' AND since > ?))
    )
    ORDER BY first LIMIT ?
"""

GROUP_PATIENCE_SECONDS = 300.0
"""How long the finished members of a group without a size wait for its open ones. It may never stop growing."""


@dataclass(frozen=True, slots=True)
class Shipping:
    """How a shard stands with its archive."""

    shard_id: str
    """Tells the shard from every other, including one that takes its name after it is lost."""
    receipt: str
    """The name of a file that the archive has if it is the one to which the backlog refers."""
    revision: int
    """The revision of the last file that was shipped."""


def begin(db: sqlite3.Connection, receipt: str) -> None:
    """Begin the backlog for an archive that has nothing of this shard, with every finished session."""
    if not db.in_transaction:
        db.execute("BEGIN IMMEDIATE")  # Python begins none for a CREATE.
    for statement in _TABLES:
        db.execute(statement)
    db.execute("INSERT INTO shipping SELECT ?, '', 0 WHERE NOT EXISTS (SELECT * FROM shipping)", (uuid.uuid4().hex,))
    db.execute("UPDATE shipping SET receipt = ?", (receipt,))
    db.execute(f"{_NOTE} WHERE outcome != 'open' AND number NOT IN (SELECT number FROM unshipped) ORDER BY number")


def add_open_sessions(db: sqlite3.Connection) -> None:
    """Put the open sessions into the backlog, which the triggers don't."""
    db.execute(f"{_NOTE} WHERE outcome = 'open'")


def mark_shipped(db: sqlite3.Connection, numbers: Iterable[int], last_change: int, revision: int) -> None:
    """Take sessions out of the backlog, as far as `last_change`. A change that came during the upload stays."""
    db.executemany("DELETE FROM unshipped WHERE number = ? AND change <= ?", [(each, last_change) for each in numbers])
    db.execute("UPDATE shipping SET revision = ?", (revision,))


def delete_unnoted(db: sqlite3.Connection, session_ids: list[str]) -> None:
    """Delete sessions in the caller's transaction, and leave the archive its copy of them."""
    numbers = []
    for session_id in session_ids:
        numbers += db.execute("SELECT number FROM sessions WHERE id = ?", (session_id,)).fetchall()
    db.executemany("DELETE FROM sessions WHERE number = ?", numbers)
    if is_kept(select_on(db)):
        db.executemany("DELETE FROM unshipped WHERE number = ?", numbers)


def select_on(db: sqlite3.Connection) -> Select:
    """Run the queries of this module on a connection that isn't a snapshot."""
    return lambda query, *values: db.execute(query, values)


def is_kept(select: Select) -> bool:
    """Whether the shard has ever had an archive, and so keeps a backlog."""
    return bool(list(select("SELECT 1 FROM sqlite_master WHERE name = 'unshipped'")))


def shipping(select: Select) -> Shipping:
    """How a shard that keeps a backlog stands with its archive."""
    (row,) = select("SELECT shard_id, receipt, revision FROM shipping")
    return Shipping(*row)


def last_change(select: Select) -> int:
    """The number of the newest change in the backlog, or 0."""
    (row,) = select("SELECT coalesce(max(change), 0) FROM unshipped")
    return int(row[0])


def due(select: Select, everything: bool, most: int) -> list[list[int]]:
    """The numbers of the sessions to ship, as a list for each of at `most` so many groups, oldest first.

    A group is due once all its members have come and ended. With `everything`, every group in the backlog is.
    """
    waited_since = time.time() - GROUP_PATIENCE_SECONDS
    return [sorted(json.loads(row[0])) for row in select(_DUE, everything, waited_since, most)]


def deletion(select: Select, number: int) -> sqlite3.Row | None:
    """The `id`, `number`, `group` and `created_at` of a session, if it has been deleted."""
    query = 'SELECT session AS id, number, "group", created_at FROM unshipped WHERE number = ? AND deleted'
    return next(select(query, number), None)


def size(select: Select) -> tuple[int, float]:
    """How many sessions the backlog has, and for how many seconds the oldest has been in it."""
    ((sessions, since),) = select("SELECT count(DISTINCT number), min(since) FROM unshipped")
    if since is None:
        return 0, 0.0
    return sessions, max(0.0, time.time() - since)


def has_session(select: Select, session_id: str) -> bool:
    """Whether the shard has an archive, and that lacks this session or its latest change."""
    query = "SELECT 1 FROM sessions JOIN unshipped USING (number) WHERE id = ?"
    return is_kept(select) and bool(list(select(query, session_id)))
