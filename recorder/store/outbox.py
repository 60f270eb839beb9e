"""A shard's outbox: one row for each session, which moves to the end whenever the session begins, ends or changes.

Triggers keep it, in the transaction of the change itself, so neither a crash nor a new way to change a session can get
past it. The coordinator reads on from the last change that it has seen. The archive takes what isn't marked as shipped.
The row of a session that is gone is forgotten an hour after both have had it. A reader from before that starts again.
"""

import json
import sqlite3
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from msgspec import Struct

from recorder.errors import DamagedStore
from recorder.groups import own_exclusion
from recorder.run import RunState
from recorder.session import SessionRecord
from recorder.store.reader import Snapshot, Store
from recorder.terms import GroupState

# A group with a size ships once its state is settled. One without may never be, and is held back by its open members.
_DUE = """
    SELECT json_group_array(number) FROM outbox LEFT JOIN sessions USING (number)
    WHERE NOT is_shipped AND (
        ? OR gone NOTNULL OR (group_state IS NOT 'filling' AND (outcome != 'open' OR outbox."group" NOTNULL))
    )
    GROUP BY outbox."group", CASE WHEN outbox."group" IS NULL THEN number END ORDER BY min(change) LIMIT ?
"""
_TOMBSTONE_SECONDS = 3600
_FORGETTABLE = """
    gone NOTNULL AND change <= ? AND since < ? AND (is_shipped OR (SELECT receipt FROM shipping) ISNULL)
"""


class Change(Struct):
    """A session as it now stands, without its settings, or else how it has `gone`."""

    session_id: str
    record: SessionRecord | None
    gone: Literal["deleted", "pruned"] | None
    group: str | None = None


class Played(Struct):
    """A pruned group that had a draw: one of its members, and the rewards of those that count."""

    member: SessionRecord
    rewards: list[float | None]


class Report(Struct):
    """What a shard tells its coordinator. `run` is its copy of the run's state, if that was asked for."""

    shard_id: str
    changes: list[Change]
    last_change: int
    run: RunState | None
    is_whole: bool = False
    """The changes couldn't be followed, so they are all that the shard has."""
    played: list[Played] = []
    """For a coordinator that is new to the shard, which would else deal those tasks again."""


@dataclass(frozen=True, slots=True)
class Shipping:
    """How a shard stands with its archive."""

    receipt: str | None
    """The name of a file that the archive has if it is the one to which the marks refer. None if there was none."""
    revision: int
    """The revision of the last file that was shipped."""


def report(shard: Snapshot, seen: dict[str, int], with_run: bool) -> Report:
    """The changes since the one that has been `seen` of the shard, by its id."""
    last = last_change(shard)
    after = seen.get(shard.id, 0)
    is_whole = not can_follow(shard, after)
    changes = list(_forgotten_prunes(shard)) if after < _forgotten(shard) else []
    query = 'SELECT session, gone, "group" FROM outbox WHERE change > ? ORDER BY change'
    for session_id, gone, group in shard.select(query, 0 if is_whole else after):
        try:
            changes.append(Change(session_id, None if gone else shard.outline(session_id), gone, group))
        except DamagedStore:  # It can't be trained, and mustn't hold up the others.
            changes.append(Change(session_id, None, "deleted"))
    played = [] if shard.id in seen else list(_played(shard))
    return Report(shard.id, changes, last, shard.run() if with_run else None, is_whole, played)


def _played(shard: Snapshot) -> Iterator[Played]:
    for members in Store([shard]).pruned_groups():
        counting = [member for member in members if not own_exclusion(member)]
        is_kept = all(each.group_state is GroupState.COMPLETE and not each.rolled_back for each in counting)
        if counting and counting[0].draw and is_kept:
            yield Played(counting[0], [member.reward for member in counting])


def can_follow(shard: Snapshot, after: int) -> bool:
    """Whether every change after this one is there. Some may be forgotten, or the shard put back from an older copy."""
    return _forgotten(shard) <= after <= last_change(shard)


def _forgotten(shard: Snapshot) -> int:
    return shard.number("SELECT change FROM forgotten")


def _forgotten_prunes(shard: Snapshot) -> Iterator[Change]:
    """A coordinator counts these, so that a name which is used again stands for another group."""
    remembered = {session_id for (session_id,) in shard.select("SELECT session FROM outbox")}
    for _, group in shard.pruned_groups():
        yield from (Change(each.id, None, "pruned", each.group) for each in group.members if each.id not in remembered)


def has_forgettable(shard: Snapshot, seen: dict[str, int]) -> bool:
    """Whether `forget` has anything to do."""
    values = seen.get(shard.id, 0), time.time() - _TOMBSTONE_SECONDS
    return any(shard.select(f"SELECT 1 FROM outbox WHERE {_FORGETTABLE} LIMIT 1", *values))


def forget(db: sqlite3.Connection, seen: dict[str, int]) -> None:
    """Remove some old rows of sessions that are gone, if the coordinator has `seen` them and no archive needs them."""
    (shard_id,) = db.execute("SELECT shard_id FROM shipping").fetchone()
    oldest = f"SELECT change FROM outbox WHERE {_FORGETTABLE} ORDER BY change LIMIT 1000"
    values = seen.get(shard_id, 0), time.time() - _TOMBSTONE_SECONDS
    changes = db.execute(f"DELETE FROM outbox WHERE change IN ({oldest}) RETURNING change", values).fetchall()
    db.execute("UPDATE forgotten SET change = max(change, ?)", max(changes, default=(0,)))


def last_change(shard: Snapshot) -> int:
    """The number of the newest change, or 0."""
    return shard.number("SELECT coalesce(max(seq), 0) FROM sqlite_sequence WHERE name = 'outbox'")


def begin_shipping(db: sqlite3.Connection, receipt: str) -> None:
    """Mark everything as unshipped, for an archive that has nothing of this shard."""
    db.execute("UPDATE shipping SET receipt = ?", (receipt,))
    db.execute("UPDATE outbox SET is_shipped = FALSE WHERE is_shipped AND gone IS NULL")
    db.execute("UPDATE takes SET is_shipped = FALSE")


def ship_open_sessions_again(db: sqlite3.Connection) -> None:
    """Their turns move nothing in the outbox."""
    open_ones = "SELECT number FROM sessions WHERE outcome = 'open'"
    db.execute(f"UPDATE outbox SET is_shipped = FALSE WHERE number IN ({open_ones})")


def shipping(shard: Snapshot) -> Shipping:
    """How a shard stands with its archive."""
    (row,) = shard.select("SELECT receipt, revision FROM shipping")
    return Shipping(*row)


def due(shard: Snapshot, everything: bool, most: int) -> list[list[int]]:
    """The numbers of the sessions to ship, as a list for each of at `most` so many groups, oldest first."""
    return [json.loads(row[0]) for row in shard.select(_DUE, everything, most)]


def backlog(shard: Snapshot, with_open: bool = False) -> tuple[int, float]:
    """How many sessions are waiting to be shipped, and for how many seconds the oldest has been."""
    query = """
        SELECT count(*), min(since) FROM outbox LEFT JOIN sessions USING (number)
        WHERE NOT is_shipped AND (? OR outcome IS NOT 'open')
    """
    ((sessions, since),) = shard.select(query, with_open)
    return sessions, max(0.0, time.time() - since) if sessions else 0.0


IS_UNSHIPPED = """
    SELECT 1 FROM sessions JOIN outbox USING (number), shipping WHERE id = ? AND NOT is_shipped AND receipt NOTNULL
"""
"""Gives a row if the shard has an archive, and that lacks the session with this id or its latest change."""


def is_unshipped(shard: Snapshot, session_id: str) -> bool:
    """Whether the shard has an archive, and that lacks a session or its latest change."""
    return any(shard.select(IS_UNSHIPPED, session_id))


def unshipped_takes(shard: Snapshot, most: int) -> dict[int, str]:
    """The JSON of the oldest takes that the archive lacks, by the number of their change."""
    query = "SELECT change, record FROM takes WHERE NOT is_shipped ORDER BY change LIMIT ?"
    return dict(map(tuple, shard.select(query, most)))


def mark_takes_shipped(db: sqlite3.Connection, last_change: int) -> None:
    """Take note that the archive has the takes up to a change, in the caller's transaction."""
    db.execute("UPDATE takes SET is_shipped = TRUE WHERE NOT is_shipped AND change <= ?", (last_change,))
