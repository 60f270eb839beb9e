"""A shard's log of complete groups, and each feed's place in it.

Entries are numbered from 1, without gaps. Each holds all that a take needs, so a take reads no session.
"""

import sqlite3
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import msgspec

from recorder.session import SessionRecord
from recorder.store import schema
from recorder.store.reader import Snapshot
from recorder.terms import Outcome
from recorder.versions import VersionRange

_LAST_NUMBER = "(SELECT coalesce(max(seq), 0) FROM sqlite_sequence WHERE name = 'group_log')"


class LoggedGroup(msgspec.Struct, frozen=True):
    """A complete group, as the log keeps it."""

    name: str
    rewards: dict[str, float]
    """Those of the members that count, by session id, in the order in which they joined."""
    aborted: list[str]
    """The ids of the other members."""
    versions: VersionRange | None
    """None unless every trained token has a version that is an integer."""


class Entry(NamedTuple):
    """One place in the log. Its `group` is None if a member has been deleted since."""

    number: int
    logged_at: float
    group: LoggedGroup | None


class FeedMarks(NamedTuple):
    """How far one log reaches, and where one feed stands in it."""

    log_id: str
    """A random name, by which a position shows which log it belongs to."""
    pruned: int
    """The highest number that was pruned, or 0."""
    last: int
    committed: int | None
    ahead: int | None
    unlogged: int
    """How many training groups have begun, and may yet enter the log."""
    passed_over: int
    """How many entries of the backlog hold no producer back, since `pass_over` was told of them."""


class Progress(NamedTuple):
    """How far a group has come. The defaults are those of a group that no feed will ever get."""

    logged_at: float | None = None
    owed_to: tuple[str, ...] = ()
    """The feeds that haven't committed it."""
    is_committed: bool = False
    """There are feeds, and each has committed it."""


def append(db: sqlite3.Connection, name: str, members: Sequence[SessionRecord]) -> None:
    """Add a group, all of whose members are aborted or have a reward, in the caller's transaction."""
    rewards = {}
    aborted = []
    ranges = []
    for member in members:
        if member.outcome is not Outcome.ABORTED and member.reward is not None and member.tally:
            rewards[member.id] = member.reward
            if member.tally.trained_tokens:
                ranges.append(member.tally.version_range)
        elif not member.retried:
            aborted.append(member.id)
    entry = msgspec.json.encode(LoggedGroup(name, rewards, aborted, VersionRange.spanning(ranges)))
    db.execute(
        "INSERT INTO group_log (name, logged_at, entry, checksum) VALUES (?, ?, ?, ?)",
        (name, time.time(), entry.decode(), zlib.crc32(entry)),
    )


def withdraw(db: sqlite3.Connection, name: str) -> None:
    """Empty a group's entry, if it has one. The number stays, so that every position keeps its meaning."""
    db.execute("UPDATE group_log SET name = NULL, entry = NULL WHERE name = ?", (name,))


def remove(db: sqlite3.Connection, name: str) -> None:
    """Remove the entry of a group that is being pruned. A position before it can no longer be served."""
    db.execute(
        "UPDATE log_marks SET pruned = max(pruned, (SELECT coalesce(max(number), 0) FROM group_log WHERE name = ?))",
        (name,),
    )
    db.execute("DELETE FROM group_log WHERE name = ?", (name,))
    db.execute("DELETE FROM group_log WHERE name IS NULL AND number <= (SELECT pruned FROM log_marks)")


def save_feed(db: sqlite3.Connection, name: str, committed: int | None, ahead: int | None) -> None:
    """Write a feed's row. `committed` is None for a feed that starts with the oldest entry, whichever that is."""
    db.execute("INSERT OR REPLACE INTO feeds VALUES (?, ?, ?)", (name, committed, ahead))
    db.execute("DELETE FROM passed_over WHERE feed = ? AND number <= ?", (name, committed))


def pass_over(db: sqlite3.Connection, feed: str, numbers: Iterable[int]) -> None:
    """Note entries that a feed has skipped, so that they take none of its room until they are committed."""
    db.executemany("INSERT OR IGNORE INTO passed_over VALUES (?, ?)", [(feed, number) for number in numbers])


def delete_feed(db: sqlite3.Connection, name: str) -> None:
    """Remove a feed's row, if it has one."""
    db.execute("DELETE FROM feeds WHERE name = ?", (name,))
    db.execute("DELETE FROM passed_over WHERE feed = ?", (name,))


def marks(shard: Snapshot, feed: str) -> FeedMarks:
    """Read where a feed stands. One that the shard doesn't know has committed nothing."""
    query = f"""
        SELECT id, pruned, {_LAST_NUMBER}, committed, ahead,
            (SELECT count(*) FROM groups WHERE stalls_at IS NOT NULL AND split = 'train'),
            (SELECT count(*) FROM passed_over WHERE feed = name AND number > max(coalesce(committed, 0), pruned))
        FROM log_marks LEFT JOIN feeds ON name = ?
    """
    (row,) = shard.select(query, feed)
    return FeedMarks(*row)


def progress(shard: Snapshot, name: str | None) -> Progress:
    """Tell how far a group has come on its way to the feeds."""
    if not is_kept(shard.select):
        return Progress()
    query = """
        SELECT number, logged_at FROM groups LEFT JOIN group_log USING (name)
        WHERE name = ? AND split = 'train' AND state != 'incomplete'
    """
    for number, logged_at in shard.select(query, name):
        feeds = dict(map(tuple, shard.select("SELECT name, coalesce(committed, 0) FROM feeds")))
        owed_to = [feed for feed, committed in feeds.items() if number is None or number > committed]
        return Progress(logged_at, tuple(owed_to), is_committed=bool(feeds) and not owed_to)
    return Progress()


def is_kept(select: Callable[[str], Iterator[object]]) -> bool:
    """Tell whether a shard has a log, which it hasn't if only earlier releases have written to it."""
    return bool(list(select("SELECT 1 FROM sqlite_master WHERE name = 'group_log'")))


def backlogs(shard: Snapshot) -> dict[str, int]:
    """How many entries each feed hasn't committed."""
    query = f"SELECT name, {_LAST_NUMBER} - max(coalesce(committed, 0), pruned) FROM feeds, log_marks"
    return dict(map(tuple, shard.select(query)))


def entries(shard: Snapshot, after: int) -> Iterator[Entry]:
    """The entries with numbers above `after`, in order. Each is read only when it is asked for."""
    query = "SELECT number, logged_at, entry, checksum FROM group_log WHERE number > ? ORDER BY number"
    for number, logged_at, entry, checksum in shard.select(query, after):
        if entry is None:
            yield Entry(number, logged_at, None)
        elif zlib.crc32(entry.encode()) == checksum:
            yield Entry(number, logged_at, msgspec.json.decode(entry, type=LoggedGroup))
        else:
            raise schema.damaged(shard.path, f"entry {number} of its log of groups doesn't match its checksum")
