"""The one chain that brings what an earlier release stored up to the current format. No other code knows of those.

A writer migrates its shard in place, in one transaction. A reader migrates a scratch copy.
"""

import sqlite3
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from recorder.run import Feed, Log, PolicyState, RunState
from recorder.store import schema
from recorder.turn import version_number

_TO_FORMAT_2 = """
    ALTER TABLE writer ADD COLUMN held_seconds REAL NOT NULL DEFAULT 0;
    ALTER TABLE writer ADD COLUMN saved_at REAL;
    ALTER TABLE contexts ADD COLUMN rewritten TEXT;
    ALTER TABLE sessions ADD COLUMN clock TEXT NOT NULL DEFAULT '{}';
    ALTER TABLE sessions ADD COLUMN additions TEXT NOT NULL DEFAULT '{}';
    UPDATE sessions SET last_request = CASE
        WHEN last_request IS NULL THEN '{}'
        WHEN last_request = 'gateway_crashed' THEN json_object('interruption', last_request)
        ELSE json_object('last_request', last_request)
    END;
    ALTER TABLE sessions RENAME COLUMN last_request TO evidence
"""

_TO_FORMAT_3 = """
    DROP TRIGGER IF EXISTS note_new_session;
    DROP TRIGGER IF EXISTS note_changed_session;
    DROP TRIGGER IF EXISTS note_changed_settings;
    DROP TRIGGER IF EXISTS note_deleted_session;
    DROP INDEX IF EXISTS sessions_by_group;
    ALTER TABLE writer ADD COLUMN commits INTEGER NOT NULL DEFAULT 0;
    ALTER TABLE sessions ADD COLUMN group_id TEXT NOT NULL DEFAULT '';
    ALTER TABLE sessions ADD COLUMN task TEXT;
    ALTER TABLE sessions ADD COLUMN split TEXT NOT NULL DEFAULT 'train';
    ALTER TABLE sessions ADD COLUMN environment TEXT;
    ALTER TABLE sessions ADD COLUMN policy TEXT NOT NULL DEFAULT 'default';
    ALTER TABLE sessions ADD COLUMN owner TEXT;
    ALTER TABLE sessions ADD COLUMN group_state TEXT;
    ALTER TABLE sessions ADD COLUMN version TEXT;
    ALTER TABLE sessions ADD COLUMN logged TEXT
"""
_FILL_COLUMNS = """
    UPDATE sessions SET task = ?, split = ?, owner = ?, group_state = ?, version = ?, evidence = ?, clock = ?
    WHERE number = ?
"""
_FILL_OUTBOX = """
    INSERT INTO outbox (number, session, "group", created_at, since, is_shipped)
    SELECT number, id, "group", created_at, coalesce(finished_at, created_at), outcome != 'open' FROM sessions
    ORDER BY number
"""
_CARRY_OVER_BACKLOG = """
    INSERT INTO shipping SELECT * FROM old_shipping;
    DELETE FROM shipping WHERE receipt IS NULL;
    UPDATE outbox SET is_shipped = FALSE WHERE number IN (SELECT number FROM unshipped);
    INSERT OR REPLACE INTO outbox (number, session, "group", created_at, since, gone)
    SELECT number, session, "group", created_at, since, 'deleted' FROM unshipped WHERE deleted
"""
_NOTE_LOG_PLACES = """
    UPDATE sessions SET logged = (
        SELECT json_array(log_marks.id, group_log.number, logged_at) FROM group_log, log_marks WHERE name = "group"
    ) WHERE "group" IN (SELECT name FROM group_log)
"""
_GONE_IN_FORMAT_3 = ("groups", "group_log", "log_marks", "feeds", "passed_over", "unshipped", "old_shipping")


def migrate(db: sqlite3.Connection, path: Path) -> None:
    """Give the shard that lies at `path`, or a copy of it, the current format and all its tables, all or nothing."""
    with db:
        db.execute("BEGIN IMMEDIATE")
        version = schema.format_of(db, path)
        if version == 1:
            _run(db, _TO_FORMAT_2)
        if version in (1, 2):
            _to_format_3(db, path)
        _run(db, schema.TABLES)
        for trigger in schema.TRIGGERS:
            db.execute(trigger)
        db.execute(f"PRAGMA user_version = {schema.FORMAT_VERSION}")


def with_request_records(evidence: str, clock: str) -> tuple[str, str]:
    """Two columns of a session, of a shard or an archive. Up to 0.2.0 they held only endings, and three sums."""
    old, sums = (msgspec.json.decode(text, type=dict[str, Any]) for text in (evidence, clock))
    if "requests" in old:
        return evidence, clock
    moment = {"started_at": 0, "ended_at": 0}
    requests = [
        {"kind": "main", "ending": old.get("last_request"), **moment},
        {"kind": "side_call", "ending": old.get("side_call"), **moment},
        {"kind": "stray", "flaw": old.get("refusal"), **moment},
    ]
    held = sums.get("held_at_last_use", 0)
    uncharged = held - sums.get("held_at_start", 0) + sums.get("excused_seconds", 0)
    new_evidence = {"requests": requests, "interruption": old.get("interruption")}
    return _json(new_evidence), _json({"uncharged_seconds": uncharged, "held_at_last_use": held})


def _to_format_3(db: sqlite3.Connection, path: Path) -> None:
    """Format 2 gained tables and one column as it went, so a shard may lack any of them."""
    tables = {name for (name,) in db.execute("SELECT name FROM sqlite_master")}
    if not db.execute("SELECT * FROM pragma_table_info('contexts') WHERE name = 'images'").fetchall():
        db.execute("ALTER TABLE contexts ADD COLUMN images TEXT")
    if "shipping" in tables:
        db.execute("ALTER TABLE shipping RENAME TO old_shipping")
    _run(db, _TO_FORMAT_3)
    rows = db.execute("SELECT number, additions, tally, evidence, clock FROM sessions").fetchall()
    for number, additions, tally, evidence, clock in rows:
        with suppress(ValueError, TypeError):  # A damaged row stays as it is, and is reported when it is read.
            fields = {"split": "train"} | msgspec.json.decode(additions)
            versions = (msgspec.json.decode(tally) or {}).get("versions") or [None]
            columns = [fields.get(name) for name in ("task", "split", "owner", "group_state")]
            db.execute(_FILL_COLUMNS, (*columns, versions[0], *with_request_records(evidence, clock), number))

    _run(db, schema.TABLES)
    db.execute(_FILL_OUTBOX)
    if "shipping" in tables:
        _run(db, _CARRY_OVER_BACKLOG)
    run = _saved_policy(path)
    if "group_log" in tables:
        db.execute(_NOTE_LOG_PLACES)
        run = _with_own_log(db, run)
    db.execute("UPDATE run SET state = ?", (_json(run),))
    for table in _GONE_IN_FORMAT_3:
        db.execute(f'DROP TABLE IF EXISTS "{table}"')


def _saved_policy(shard: Path) -> RunState:
    """It lay beside the first shard of a run, whose state is therefore made the newest."""
    saved = shard.with_name(shard.stem.replace("shard", "policy", 1) + ".json")
    if not saved.exists():
        return RunState(saved_at=1)
    try:
        policy = msgspec.json.decode(saved.read_bytes(), type=PolicyState)
    except ValueError as error:
        raise schema.damaged(saved, f"{error}. Remove it, and tell the gateway its pause and version again") from None
    return RunState(saved_at=2, policy=msgspec.structs.replace(policy, step=version_number(policy.version)))


def _with_own_log(db: sqlite3.Connection, run: RunState) -> RunState:
    """Each shard had a log of its own, and its own part of each feed's position."""
    log, pruned = db.execute("SELECT id, pruned FROM log_marks").fetchone()
    (last,) = db.execute("SELECT coalesce(max(seq), 0) FROM sqlite_sequence WHERE name = 'group_log'").fetchone()
    feeds = {
        name: Feed({} if committed is None else {log: committed}, ahead)
        for name, committed, ahead in db.execute("SELECT name, committed, ahead FROM feeds")
    }
    return msgspec.structs.replace(run, logs={log: Log(pruned, last)}, feeds=feeds)


def _run(db: sqlite3.Connection, statements: str) -> None:
    """`executescript` would commit the transaction."""
    for statement in statements.split(";"):
        db.execute(statement)


def _json(value: object) -> str:
    return msgspec.json.encode(value).decode()
