"""Records to rows and back. SQLite doesn't notice a changed byte inside a value, so what is trained has a checksum."""

import sqlite3
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
import numpy as np
import safetensors.numpy

from recorder.messages import Message, Tool
from recorder.session import SessionRecord
from recorder.terms import FinishReason, Origin
from recorder.turn import LOGPROB, TOKEN_ID, Context, RequestMark, Turn, VersionSpan

_SETTINGS = ("sampling", "options", "metadata")
_FIXED = ("id", "group", "model", "created_at", "implicit", "key_hash")
_CHANGING = (
    "expires_at",
    "last_request",
    "outcome",
    "reason",
    "reward",
    "finished_at",
    "counters",
    "tally",
    "checksum",
)

_INSERT_SESSION = "INSERT INTO sessions ({}) VALUES ({})".format(
    ", ".join(f'"{column}"' for column in _FIXED + _CHANGING), ", ".join("?" * len(_FIXED + _CHANGING))
)
_UPDATE_SESSION = "UPDATE sessions SET {} WHERE id = ?".format(", ".join(f"{column} = ?" for column in _CHANGING))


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


def insert_session(db: sqlite3.Connection, record: SessionRecord) -> None:
    db.execute(_INSERT_SESSION, (*(getattr(record, name) for name in _FIXED), *_state(record)))
    db.execute("INSERT INTO settings VALUES (?, ?, ?, ?)", (record.id, *(_json(getattr(record, n)) for n in _SETTINGS)))


def update_session(
    db: sqlite3.Connection, record: SessionRecord, turns: Sequence[Turn], delivered: Mapping[str, bool]
) -> None:
    db.execute(_UPDATE_SESSION, (*_state(record), record.id))
    for turn in turns:
        db.execute("INSERT OR IGNORE INTO contexts VALUES (?, ?, ?, ?, ?, ?)", context_row(record.id, turn.context))
        db.execute("INSERT INTO turns VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", turn_row(record.id, turn))
    for delivery in delivered.items():
        db.execute("INSERT OR REPLACE INTO deliveries VALUES (?, ?, ?)", (record.id, *delivery))


def context_row(session_id: str, context: Context) -> tuple[object, ...]:
    return _sealed(session_id, context.id, context.token_ids.tobytes(), _json(context.replayed), _json(context.tools))


def turn_row(session_id: str, turn: Turn) -> tuple[object, ...]:
    details = _json(_Details(*(getattr(turn, name) for name in _Details.__struct_fields__)))
    arrays = turn.token_ids.tobytes(), turn.logprobs.tobytes()
    replay = safetensors.numpy.save(turn.extras) if turn.extras else None
    return _sealed(session_id, turn.id, turn.parent, turn.context.id, turn.start, *arrays, details, replay)


def read_session(row: sqlite3.Row) -> SessionRecord:
    columns = dict(row) | {column: msgspec.json.decode(row[column]) for column in (*_SETTINGS, "counters", "tally")}
    record = msgspec.convert(columns, SessionRecord, strict=False)
    _verify(_verdict(record), row)
    return record


def read_context(row: sqlite3.Row) -> Context:
    _verify(row[:-1], row)
    return Context(
        id=row["id"],
        token_ids=np.frombuffer(row["token_ids"], TOKEN_ID),
        replayed=msgspec.json.decode(row["messages"], type=tuple[Message, ...]),
        tools=msgspec.json.decode(row["tools"], type=tuple[Tool, ...]),
    )


def read_turn(row: sqlite3.Row, contexts: Mapping[str, Context]) -> Turn:
    _verify(row[1:-1], row)
    return Turn(
        id=row["id"],
        parent=row["parent"],
        context=contexts[row["context"]],
        start=row["start"],
        token_ids=np.frombuffer(row["token_ids"], TOKEN_ID),
        logprobs=np.frombuffer(row["logprobs"], LOGPROB),
        extras=safetensors.numpy.load(row["replay"]) if row["replay"] else {},
        **msgspec.structs.asdict(msgspec.json.decode(row["details"], type=_Details)),
    )


def _state(record: SessionRecord) -> tuple[object, ...]:
    plain = (getattr(record, name) for name in _CHANGING[:-3])
    return *plain, _json(record.counters), _json(record.tally), _checksum(_verdict(record))


def _verdict(record: SessionRecord) -> tuple[object, ...]:
    """Adding 0.0 makes of a reward what SQLite does: a float, and never a negative zero."""
    return record.id, record.group, record.outcome, None if record.reward is None else record.reward + 0.0


def _json(value: object) -> str:
    return msgspec.json.encode(value).decode()


def _sealed(*values: object) -> tuple[object, ...]:
    return *values, _checksum(values)


def _checksum(values: Sequence[object]) -> int:
    return zlib.crc32(b"".join(value if isinstance(value, bytes) else str(value).encode() for value in values))


def _verify(values: Sequence[object], row: sqlite3.Row) -> None:
    if _checksum(values) != row["checksum"]:
        raise ValueError(f"the row {row['id']!r} doesn't match its checksum")
