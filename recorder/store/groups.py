"""Groups of a declared size: who may join one, when it is complete, and when it enters the log that feeds read.

Each function runs in the writer's transaction, together with the write of the session that it is about. So no crash
can leave a last member finished and its group out of the log. A group's row owns its state. Its ended members carry a
copy of that, so that a reader who has only sessions can tell whether they count.
"""

import sqlite3
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from recorder.errors import GroupConflict
from recorder.images import ImageBytes
from recorder.session import SessionRecord
from recorder.store import group_log, rows
from recorder.store.reader import Snapshot
from recorder.terms import GroupState, Outcome, Split
from recorder.turn import Turn

_HAS_UNSCORED_MEMBER = """SELECT 1 FROM sessions WHERE "group" = ? AND outcome != 'aborted' AND reward IS NULL"""


@dataclass(frozen=True, slots=True)
class _Group:
    """A row of `groups`. `places` counts the members, but for those whose place was kept for a retry."""

    name: str
    size: int
    split: str
    state: str
    places: int
    open_members: int
    is_logged: bool


def begin(db: sqlite3.Connection, name: str, size: int, split: Split, stalls_at: float, owner: str | None) -> None:
    """Declare a group, unless it has been. Raises GroupConflict if this contradicts what is known of it.

    `stalls_at` is the time, less the gateway's held seconds, at which it is given up if nothing has happened in it.
    """
    if group := _find(db, name):
        _require_agreement(group, size, split)
    elif _has_sessions(db, name):
        raise GroupConflict(f"The group {name!r} has sessions that declared no group_size. Choose another name.")
    else:
        db.execute(
            "INSERT INTO groups (name, size, split, stalls_at, owner) VALUES (?, ?, ?, ?, ?)",
            (name, size, split, stalls_at, owner),
        )


def insert_member(
    db: sqlite3.Connection, record: SessionRecord, inherited: Sequence[Turn], images: ImageBytes | None
) -> None:
    """Write a new session, and give it a place in its group if that has a size. Raises GroupConflict if it can't.

    A branch starts with the `inherited` turns, and `images` has the files that those name.
    """
    if record.group and record.group_size:
        begin(db, record.group, record.group_size, record.split, _stalls_at(record), owner=None)
    if group := _find(db, record.group):
        _require_agreement(group, group.size, record.split)
        if group.places >= group.size:
            raise GroupConflict(f"The group {group.name!r} already has its {group.size} members. Choose another name.")
        db.execute(
            "UPDATE groups SET places = places + 1, open_members = open_members + 1 WHERE name = ?", (group.name,)
        )
    rows.insert_session(db, record)
    if inherited:
        rows.update_session(db, record, inherited, {}, images)


def update_member(
    db: sqlite3.Connection,
    record: SessionRecord,
    turns: Sequence[Turn],
    delivered: Mapping[str, bool],
    images: ImageBytes | None,
) -> None:
    """Write a session as `rows.update_session` does and, if it has ended, what follows for its group."""
    group = None if record.outcome is Outcome.OPEN else _find(db, record.group)
    if not group:
        rows.update_session(db, record, turns, delivered, images)
        return
    if group.is_logged and group.state == GroupState.COMPLETE and record.outcome is not Outcome.ABORTED:
        _refuse_change_to_training(db, record)
    if db.execute("SELECT 1 FROM sessions WHERE id = ? AND outcome = 'open'", (record.id,)).fetchone():
        db.execute(
            "UPDATE groups SET places = places - ?, open_members = open_members - 1 WHERE name = ?",
            (record.retried, group.name),
        )
    db.execute(
        "UPDATE groups SET stalls_at = ? WHERE name = ? AND stalls_at IS NOT NULL", (_stalls_at(record), group.name)
    )
    rows.update_session(db, _marked(record, group), turns, delivered, images)
    if record.is_abandoned:
        _give_up(db, group)
    else:
        _advance(db, group.name)


def delete_member(db: sqlite3.Connection, session_id: str) -> None:
    """Remove a session that has ended. Its group is no longer whole, unless its place was kept for another."""
    query = """SELECT "group", json_extract(additions, '$.retried') FROM sessions WHERE id = ?"""
    name, was_retried = db.execute(query, (session_id,)).fetchone() or (None, False)
    db.execute("DELETE FROM sessions WHERE id = ?", (session_id,))
    group = _find(db, name)
    if not group:
        return
    if not was_retried:
        _give_up(db, group)
        group_log.withdraw(db, group.name)
    _forget_if_empty(db, group.name)


def note_pruned(db: sqlite3.Connection, name: str | None) -> None:
    """Forget a group whose sessions have just been pruned. If one has joined it meanwhile, it is incomplete."""
    group = _find(db, name) if group_log.is_kept(db.execute) else None
    if group:
        group_log.remove(db, group.name)
        _give_up(db, group)
        _forget_if_empty(db, group.name)


def close(db: sqlite3.Connection, name: str) -> None:
    """Take it that no more sessions will join a group. If it still has a free place, it is incomplete."""
    group = _find(db, name)
    if group and group.places < group.size:
        _give_up(db, group)
    db.execute("UPDATE groups SET owner = NULL WHERE name = ?", (name,))
    _forget_if_empty(db, name)


def stall(db: sqlite3.Connection, name: str, now: float) -> None:
    """Stop waiting for a group if its time has run out by `now`, which leaves out the gateway's held seconds.

    One that is complete lacks only rewards. It holds no producer back any longer, and is logged if they do come.
    """
    overdue = "UPDATE groups SET stalls_at = NULL WHERE name = ? AND open_members = 0 AND stalls_at <= ?"
    if db.execute(overdue, (name, now)).rowcount:
        close(db, name)


def is_declared(shard: Snapshot, name: str) -> bool:
    """Tell whether the shard has a group of this name with a size."""
    return any(shard.select("SELECT 1 FROM groups WHERE name = ?", name))


def overdue(shard: Snapshot, now: float) -> list[str]:
    """The groups that `stall` would stop waiting for."""
    return [name for (name,) in shard.select("SELECT name FROM groups WHERE stalls_at <= ? AND open_members = 0", now)]


def owned_by(shard: Snapshot, owner: str) -> list[str]:
    """The groups that a client has begun, and hasn't closed."""
    query = "SELECT name FROM groups WHERE stalls_at IS NOT NULL AND owner = ?"
    return [name for (name,) in shard.select(query, owner)]


def _advance(db: sqlite3.Connection, name: str) -> None:
    """Mark a group as complete once all its members have ended, and log it once each is aborted or has a reward."""
    group = _find(db, name)
    if not group or group.open_members or group.places < group.size or group.state == GroupState.INCOMPLETE:
        return
    if group.state == GroupState.FILLING:
        _set_state(db, group, GroupState.COMPLETE)
    if group.is_logged or group.split != Split.TRAIN or db.execute(_HAS_UNSCORED_MEMBER, (name,)).fetchone():
        return
    group_log.append(db, name, _read(db, "group", name))
    db.execute("UPDATE groups SET is_logged = 1, stalls_at = NULL, owner = NULL WHERE name = ?", (name,))


def _refuse_change_to_training(db: sqlite3.Connection, record: SessionRecord) -> None:
    """Feeds that took the group at different times have to get the same thing."""
    for stored in _read(db, "id", record.id):
        if (stored.untrained, stored.turn_rewards) != (record.untrained, record.turn_rewards):
            raise GroupConflict(
                f"The group {record.group!r} has been offered to the feeds, so untrained and turn_rewards of session "
                f"{record.id} can't change. Send them before the group's last reward, or with it."
            )


def _forget_if_empty(db: sqlite3.Connection, name: str) -> None:
    if not _has_sessions(db, name):
        db.execute("DELETE FROM groups WHERE name = ?", (name,))


def _has_sessions(db: sqlite3.Connection, name: str) -> bool:
    return bool(db.execute('SELECT 1 FROM sessions WHERE "group" = ?', (name,)).fetchone())


def _give_up(db: sqlite3.Connection, group: _Group) -> None:
    if group.state != GroupState.INCOMPLETE:
        _set_state(db, group, GroupState.INCOMPLETE)
        db.execute("UPDATE groups SET stalls_at = NULL, owner = NULL WHERE name = ?", (group.name,))


def _set_state(db: sqlite3.Connection, group: _Group, state: GroupState) -> None:
    """Members that are open get the state when they end, since until then the gateway owns their rows."""
    db.execute("UPDATE groups SET state = ? WHERE name = ?", (state, group.name))
    for member in _read(db, "group", group.name):
        if member.outcome is not Outcome.OPEN:
            rows.update_session(db, replace(member, group_state=state), (), {})


def _marked(record: SessionRecord, group: _Group) -> SessionRecord:
    return replace(record, group_size=group.size, group_state=GroupState(group.state))


def _require_agreement(group: _Group, size: int, split: Split) -> None:
    if size != group.size:
        raise GroupConflict(f"The group {group.name!r} has the group_size {group.size}, which can't become {size}.")
    if split != group.split:
        raise GroupConflict(f"The group {group.name!r} is of the split {group.split}, and can't take one of {split}.")


def _stalls_at(record: SessionRecord) -> float:
    return record.expires_at - record.clock.held_at_last_use


def _find(db: sqlite3.Connection, name: str | None) -> _Group | None:
    query = "SELECT name, size, split, state, places, open_members, is_logged FROM groups WHERE name = ?"
    row = db.execute(query, (name,)).fetchone()
    return _Group(*row) if row else None


def _read(db: sqlite3.Connection, column: str, value: str) -> list[SessionRecord]:
    query = f'SELECT * FROM sessions JOIN settings ON session = id WHERE "{column}" = ? ORDER BY number'
    cursor = db.cursor()
    cursor.row_factory = sqlite3.Row
    return [rows.read_session(row) for row in cursor.execute(query, (value,))]
