"""Records to rows and back."""

import sqlite3
from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np
import safetensors.numpy

from recorder.messages import Message, Tool
from recorder.session import SessionRecord
from recorder.terms import FinishReason, Origin
from recorder.turn import LOGPROB, TOKEN_ID, Context, RequestMark, Turn, VersionSpan

_JSON_COLUMNS = ("counters", "sampling", "options", "metadata")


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


def _json(value: object) -> str:
    return msgspec.json.encode(value).decode()


def session_row(record: SessionRecord) -> dict[str, Any]:
    row = msgspec.structs.asdict(record)
    return row | {column: _json(row[column]) for column in _JSON_COLUMNS}


def read_session(row: sqlite3.Row) -> SessionRecord:
    columns = dict(row) | {column: msgspec.json.decode(row[column]) for column in _JSON_COLUMNS}
    return msgspec.convert(columns, SessionRecord, strict=False)


def context_row(session_id: str, context: Context) -> tuple[object, ...]:
    return session_id, context.id, context.token_ids.tobytes(), _json(context.messages), _json(context.tools)


def read_context(row: sqlite3.Row) -> Context:
    return Context(
        id=row["id"],
        token_ids=np.frombuffer(row["token_ids"], TOKEN_ID),
        messages=msgspec.json.decode(row["messages"], type=tuple[Message, ...]),
        tools=msgspec.json.decode(row["tools"], type=tuple[Tool, ...]),
    )


def turn_row(session_id: str, turn: Turn) -> tuple[object, ...]:
    details = _json(msgspec.convert(turn, _Details, from_attributes=True))
    arrays = turn.token_ids.tobytes(), turn.logprobs.tobytes()
    replay = safetensors.numpy.save(turn.replay) if turn.replay else None
    return session_id, turn.id, turn.parent, turn.context.id, turn.start, *arrays, details, replay


def read_turn(row: sqlite3.Row, contexts: Mapping[str, Context]) -> Turn:
    return Turn(
        id=row["id"],
        parent=row["parent"],
        context=contexts[row["context"]],
        start=row["start"],
        token_ids=np.frombuffer(row["token_ids"], TOKEN_ID),
        logprobs=np.frombuffer(row["logprobs"], LOGPROB),
        replay=safetensors.numpy.load(row["replay"]) if row["replay"] else {},
        **msgspec.structs.asdict(msgspec.json.decode(row["details"], type=_Details)),
    )
