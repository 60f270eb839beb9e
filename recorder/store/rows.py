"""Turning sessions and turns into a shard's rows, and back.

SQLite doesn't notice a changed byte inside a value, so everything that is trained on has a checksum.
"""

import sqlite3
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
import numpy as np
import safetensors.numpy

from recorder.messages import Message, Tool
from recorder.session import SessionRecord
from recorder.terms import FinishReason, Origin, Reason
from recorder.turn import LOGPROB, TOKEN_ID, Context, RequestMark, Turn, VersionSpan

_INSERT_SESSION = """
    INSERT INTO sessions (
        id, "group", model, created_at, implicit, key_hash,
        expires_at, evidence, clock, outcome, reason, reward, finished_at, counters, tally, checksum
    ) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)
"""
_UPDATE_SESSION = """
    UPDATE sessions SET
        expires_at = ?, evidence = ?, clock = ?, outcome = ?, reason = ?, reward = ?, finished_at = ?,
        counters = ?, tally = ?, checksum = ?
    WHERE id = ?
"""
_JSON_COLUMNS = ("sampling", "options", "metadata", "counters", "tally", "evidence", "clock")


class _Details(msgspec.Struct):
    """The fields of a turn that no query needs."""

    origin: Origin | None
    request: RequestMark
    versions: tuple[VersionSpan, ...]
    finish_reason: FinishReason
    stop_string: str | None
    reply: Message
    provenance: dict[str, Any]
    created_at: float
    flaw: Reason | None = None


def insert_session(db: sqlite3.Connection, record: SessionRecord) -> None:
    """Write the rows of a new session, in the caller's transaction."""
    identity = (record.id, record.group, record.model, record.created_at, record.implicit, record.key_hash)
    db.execute(_INSERT_SESSION, (*identity, *_state(record)))
    db.execute(
        "INSERT INTO settings VALUES (?, ?, ?, ?)",
        (record.id, _json(record.sampling), _json(record.options), _json(record.metadata)),
    )


def update_session(
    db: sqlite3.Connection, record: SessionRecord, turns: Sequence[Turn], delivered: Mapping[str, bool]
) -> None:
    """Write a session's state with its new turns and deliveries, in the caller's transaction."""
    db.execute(_UPDATE_SESSION, (*_state(record), record.id))
    for turn in turns:
        db.execute("INSERT OR IGNORE INTO contexts VALUES (?, ?, ?, ?, ?, ?)", context_row(record.id, turn.context))
        db.execute("INSERT INTO turns VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", turn_row(record.id, turn))
    for turn_id, arrived in delivered.items():
        db.execute("INSERT OR REPLACE INTO deliveries VALUES (?, ?, ?)", (record.id, turn_id, arrived))


def context_row(session_id: str, context: Context) -> tuple[object, ...]:
    """The values of a row of `contexts`, in the order of its columns."""
    token_ids = context.token_ids.tobytes()
    return _with_checksum(session_id, context.id, token_ids, _json(context.replayed), _json(context.tools))


def turn_row(session_id: str, turn: Turn) -> tuple[object, ...]:
    """The values of a row of `turns`, in the order of its columns. SQLite supplies the first, `number`."""
    details = _Details(
        origin=turn.origin,
        request=turn.request,
        versions=turn.versions,
        finish_reason=turn.finish_reason,
        stop_string=turn.stop_string,
        reply=turn.reply,
        provenance=turn.provenance,
        created_at=turn.created_at,
        flaw=turn.flaw,
    )
    extras = safetensors.numpy.save(turn.extras) if turn.extras else None
    return _with_checksum(
        session_id,
        turn.id,
        turn.parent,
        turn.context.id,
        turn.start,
        turn.token_ids.tobytes(),
        turn.logprobs.tobytes(),
        _json(details),
        extras,
    )


def read_session(row: sqlite3.Row) -> SessionRecord:
    """Decode a row of `sessions` joined with its `settings`. Raises ValueError if it is damaged."""
    columns = dict(row)
    if "evidence" not in columns:  # Format 1.
        columns["evidence"] = _json({"last_request": columns["last_request"]})
        columns["clock"] = "{}"
    for name in _JSON_COLUMNS:
        columns[name] = msgspec.json.decode(columns[name])
    record = msgspec.convert(columns, SessionRecord, strict=False)
    _verify(_checked_fields(record), row)
    return record


def read_context(row: sqlite3.Row) -> Context:
    """Decode a row of `contexts`. Raises ValueError if it is damaged."""
    _verify(row[:-1], row)
    return Context(
        id=row["id"],
        token_ids=np.frombuffer(row["token_ids"], TOKEN_ID),
        replayed=msgspec.json.decode(row["messages"], type=tuple[Message, ...]),
        tools=msgspec.json.decode(row["tools"], type=tuple[Tool, ...]),
    )


def read_turn(row: sqlite3.Row, contexts: Mapping[str, Context]) -> Turn:
    """Decode a row of `turns`, given the session's contexts by id. Raises ValueError if it is damaged."""
    _verify(row[1:-1], row)
    details = msgspec.json.decode(row["details"], type=_Details)
    return Turn(
        id=row["id"],
        parent=row["parent"],
        context=contexts[row["context"]],
        start=row["start"],
        token_ids=np.frombuffer(row["token_ids"], TOKEN_ID),
        logprobs=np.frombuffer(row["logprobs"], LOGPROB),
        extras=safetensors.numpy.load(row["replay"]) if row["replay"] else {},
        **msgspec.structs.asdict(details),
    )


def _state(record: SessionRecord) -> tuple[object, ...]:
    """The values of the columns that change during a session, in the order that both statements have them."""
    return (
        record.expires_at,
        _json(record.evidence),
        _json(record.clock),
        record.outcome,
        record.reason,
        record.reward,
        record.finished_at,
        _json(record.counters),
        _json(record.tally),
        _checksum(_checked_fields(record)),
    )


def _checked_fields(record: SessionRecord) -> tuple[object, ...]:
    """The fields that a session's checksum covers."""
    reward = record.reward
    if reward is not None:
        reward += 0.0  # This gives what SQLite will give back: a float, and never a negative zero.
    return record.id, record.group, record.outcome, reward


def _json(value: object) -> str:
    return msgspec.json.encode(value).decode()


def _with_checksum(*values: object) -> tuple[object, ...]:
    return *values, _checksum(values)


def _checksum(values: Sequence[object]) -> int:
    pieces = [value if isinstance(value, bytes) else str(value).encode() for value in values]
    return zlib.crc32(b"".join(pieces))


def _verify(values: Sequence[object], row: sqlite3.Row) -> None:
    if _checksum(values) != row["checksum"]:
        raise ValueError(f"the row {row['id']!r} doesn't match its checksum")
