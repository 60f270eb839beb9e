"""Turning sessions and turns into a shard's rows, and back.

SQLite doesn't notice a changed byte inside a value, so everything that is trained on has a checksum.
"""

import sqlite3
import zlib
from collections.abc import Mapping, Sequence
from operator import attrgetter, itemgetter
from typing import Any

import msgspec
import numpy as np
import safetensors.numpy

from recorder.messages import ImageBytes, Message, PlacedImage, Tool, digest_of
from recorder.requests import Cause
from recorder.session import Mark, SessionRecord
from recorder.terms import FinishReason, Origin, Outcome, Reason
from recorder.tree import Tree
from recorder.turn import LOGPROB, TOKEN_ID, Context, KindRuns, RequestMark, Turn, TurnTimes, VersionSpan

Columns = dict[str, Any]
"""One row's values, by the name of their column."""

_CHANGING_COLUMNS = (
    *("expires_at", "evidence", "clock", "outcome", "reason", "reward", "finished_at", "counters", "tally"),
    *("additions", "checksum", "owner", "group_state", "version"),
)
_LABELS = ("group_id", "task", "environment", "policy", "split")
_FIXED_COLUMNS = ("id", '"group"', "model", "created_at", "implicit", "key_hash", *_LABELS)
_INSERT_SESSION = f"""
    INSERT INTO sessions (number, {", ".join(_FIXED_COLUMNS + _CHANGING_COLUMNS)})
    VALUES (?{", ?" * len(_FIXED_COLUMNS + _CHANGING_COLUMNS)})
"""
_UPDATE_SESSION = f"UPDATE sessions SET {' = ?, '.join(_CHANGING_COLUMNS)} = ? WHERE id = ?"
_CHECKED_OF_A_TURN = ("session", "id", "parent", "context", "start", "token_ids", "logprobs", "details", "replay")
_UPDATE_METADATA = "UPDATE settings SET metadata = :metadata WHERE session = :id AND metadata != :metadata"
_INSERT_CONTEXT = "INSERT OR IGNORE INTO contexts VALUES (?, ?, ?, ?, ?, ?, ?, ?)"
_JSON_COLUMNS = ("sampling", "options", "metadata", "counters", "tally", "evidence", "clock", "logged")
_PLAIN_COLUMNS = (
    *("id", "group", "model", "created_at", "implicit", "key_hash"),
    *("expires_at", "outcome", "reason", "reward", "finished_at"),
)
# The other fields are in the JSON object `additions`, which the checksum covers, and older rows read as their default.
# Those that queries filter on are written to columns too.
_ADDED_FIELDS = [name for name in SessionRecord.__struct_fields__ if name not in _JSON_COLUMNS + _PLAIN_COLUMNS]

OUTLINE = """
    id, "group", created_at, outcome, reason, reward, finished_at, additions,
    '{"id":"","model":"","created_at":0,"expires_at":0,"counters":' || counters || ',"tally":' || tally
    || ',"logged":' || coalesce(logged, 'null') || iif(additions = '{}', '', ',') || substr(additions, 2), checksum
"""
_RECORDS = msgspec.json.Decoder(SessionRecord)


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
    cached_tokens: int | None = None
    ids_digest: str | None = None
    times: TurnTimes = TurnTimes()
    kinds: KindRuns = ()
    held_for: Cause | None = None


_DETAILS_OF = attrgetter(*_Details.__struct_fields__)


def insert_session(db: sqlite3.Connection, record: SessionRecord, number: int | None = None) -> None:
    """Write the rows of a new session, in the caller's transaction. By default it gets the next `number`."""
    identity = (record.id, record.group, record.model, record.created_at, record.implicit, record.key_hash)
    labels = [getattr(record, name) for name in _LABELS]
    db.execute(_INSERT_SESSION, (number, *identity, *labels, *_state(record)))
    db.execute(
        "INSERT INTO settings VALUES (?, ?, ?, ?)",
        (record.id, _json(record.sampling), _json(record.options), _json(record.metadata)),
    )


def update_session(
    db: sqlite3.Connection,
    record: SessionRecord,
    turns: Sequence[Turn],
    delivered: Mapping[str, bool],
    images: ImageBytes | None = None,
) -> None:
    """Write a session's state with its new turns and deliveries, in the caller's transaction.

    An image that a turn names has to be in `images`, or in the shard already.
    """
    db.execute(_UPDATE_SESSION, (*_state(record), record.id))
    if record.finished_at is not None:  # Only a finish adds to the metadata.
        db.execute(_UPDATE_METADATA, {"id": record.id, "metadata": _json(record.metadata)})
    if images:
        db.executemany("INSERT OR IGNORE INTO images VALUES (?, ?)", images.items())
    for turn in turns:
        for digest in turn.context.image_digests():
            db.execute("INSERT OR IGNORE INTO image_uses VALUES (?, ?)", (record.id, digest))
        db.execute(_INSERT_CONTEXT, context_row(record.id, turn.context))
        db.execute("INSERT INTO turns VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", turn_row(record.id, turn))
    for turn_id, arrived in delivered.items():
        db.execute("INSERT OR REPLACE INTO deliveries VALUES (?, ?, ?)", (record.id, turn_id, arrived))


def rekey_session(db: sqlite3.Connection, record: SessionRecord) -> None:
    """Write a session's state and the hash of its new key, in the caller's transaction."""
    db.execute(_UPDATE_SESSION, (*_state(record), record.id))
    db.execute("UPDATE sessions SET key_hash = ? WHERE id = ?", (record.key_hash, record.id))


def mark_sessions(db: sqlite3.Connection, marks: Sequence[Mark]) -> None:
    """Write a coordinator's marks on those of these sessions that the shard has, in the caller's transaction."""
    cursor = db.cursor()
    cursor.row_factory = sqlite3.Row
    for mark in marks:
        row = cursor.execute("SELECT * FROM sessions WHERE id = ? AND outcome != 'open'", (mark.session_id,)).fetchone()
        if not row:
            continue
        record = msgspec.structs.replace(read_session(row), group_state=mark.group_state, rolled_back=mark.rolled_back)
        db.execute(_UPDATE_SESSION, (*_state(record), record.id))
        if mark.logged:
            db.execute("UPDATE sessions SET logged = ? WHERE id = ?", (_json(mark.logged), record.id))


def context_row(session_id: str, context: Context) -> tuple[object, ...]:
    """The values of a row of `contexts`, in the order of its columns."""
    values = (session_id, context.id, context.token_ids.tobytes(), _json(context.replayed), _json(context.tools))
    rewritten = None if context.rewritten is None else _json(context.rewritten)
    images = _json(context.images) if context.images else None
    return *values, _checksum((*values, rewritten or "", images or "")), rewritten, images


def turn_row(session_id: str, turn: Turn) -> tuple[object, ...]:
    """The values of a row of `turns`, in the order of its columns. SQLite supplies the first, `number`."""
    details = _Details(*_DETAILS_OF(turn))
    encoded = _json(details)
    msgspec.json.decode(encoded, type=_Details)  # A turn that couldn't be read back would spoil its whole session.
    extras = safetensors.numpy.save(turn.extras) if turn.extras else None
    return _with_checksum(
        session_id,
        turn.id,
        turn.parent,
        turn.context.id,
        turn.start,
        turn.token_ids.tobytes(),
        turn.logprobs.tobytes(),
        encoded,
        extras,
    )


def read_session(row: sqlite3.Row | Columns) -> SessionRecord:
    """Decode a row of `sessions`, with or without its `settings`. Raises ValueError if it is damaged."""
    columns = dict(row)
    fields = {name: columns[name] for name in _PLAIN_COLUMNS}
    fields |= {name: msgspec.json.decode(columns[name]) for name in _JSON_COLUMNS if columns.get(name)}
    fields |= msgspec.json.decode(columns["additions"], type=dict)
    record = msgspec.convert(fields, SessionRecord, strict=False)
    _verify(_checked_fields(record, columns["additions"]), columns)
    return record


def read_outline(row: sqlite3.Row) -> SessionRecord:
    """Decode the columns `OUTLINE`, in one pass of the decoder. Raises ValueError if they are damaged."""
    session_id, group, created_at, outcome, reason, reward, finished_at, additions, text, _ = row
    fields = {"id": session_id, "group": group, "created_at": created_at, "finished_at": finished_at}
    record = msgspec.structs.replace(
        _RECORDS.decode(text), **fields, outcome=Outcome(outcome), reason=reason, reward=reward
    )
    _verify(_checked_fields(record, additions), row)
    return record


def read_tree(
    record: SessionRecord, contexts: list[Columns], turns: list[Columns], delivered: Mapping[str, bool]
) -> Tree:
    """Decode a session's rows. Raises ValueError if one is damaged, or if they don't fit the session's tally."""
    by_id = {row["id"]: read_context(row) for row in contexts}
    tree = Tree([read_turn(row, by_id) for row in sorted(turns, key=itemgetter("number"))], delivered)
    if record.tally and record.tally.turns != len(tree.trained()):
        raise ValueError(f"session {record.id} hasn't the turns that it was finished with")
    return tree


def read_context(row: Columns) -> Context:
    """Decode a row of `contexts`. Raises ValueError if it is damaged."""
    rewritten = row["rewritten"] or ""
    images = row["images"] or ""
    _verify((row["session"], row["id"], row["token_ids"], row["messages"], row["tools"], rewritten, images), row)
    return Context(
        id=row["id"],
        token_ids=np.frombuffer(row["token_ids"], TOKEN_ID),
        replayed=msgspec.json.decode(row["messages"], type=tuple[Message, ...]),
        tools=msgspec.json.decode(row["tools"], type=tuple[Tool, ...]),
        rewritten=msgspec.json.decode(rewritten, type=tuple[Message, ...]) if rewritten else None,
        images=msgspec.json.decode(images, type=tuple[PlacedImage, ...]) if images else (),
    )


def read_image(row: sqlite3.Row | Columns) -> bytes:
    """The file in a row of `images`. Raises ValueError if it is damaged."""
    data: bytes = row["bytes"]
    if digest_of(data) != row["digest"]:
        raise ValueError(f"the image {row['digest']} doesn't match its digest")
    return data


def read_turn(row: Columns, contexts: Mapping[str, Context]) -> Turn:
    """Decode a row of `turns`, given the session's contexts by id. Raises ValueError if it is damaged."""
    _verify([row[name] for name in _CHECKED_OF_A_TURN], row)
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
    """The values of the columns that change during a session, in their order."""
    additions = _json({name: getattr(record, name) for name in _ADDED_FIELDS})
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
        additions,
        _checksum(_checked_fields(record, additions)),
        record.owner,
        record.group_state,
        record.tally.versions[0] if record.tally and record.tally.versions else None,
    )


def _checked_fields(record: SessionRecord, additions: str) -> tuple[object, ...]:
    """The fields that a session's checksum covers."""
    reward = record.reward
    if reward is not None:
        reward += 0.0  # This gives what SQLite will give back: a float, and never a negative zero.
    if additions == "{}":
        additions = ""  # So a checksum that was made before there were any still holds.
    return record.id, record.group, record.outcome, reward, additions


def _json(value: object) -> str:
    return msgspec.json.encode(value).decode()


def _with_checksum(*values: object) -> tuple[object, ...]:
    return *values, _checksum(values)


def _checksum(values: Sequence[object]) -> int:
    pieces = [value if isinstance(value, bytes) else str(value).encode() for value in values]
    return zlib.crc32(b"".join(pieces))


def _verify(values: Sequence[object], row: sqlite3.Row | Columns) -> None:
    if _checksum(values) != row["checksum"]:
        raise ValueError(f"the row {row['id']!r} doesn't match its checksum")
