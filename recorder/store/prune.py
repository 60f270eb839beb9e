"""Removing old sessions from a store. Gateways may be running, since they hold no finished session in memory."""

import sqlite3
from collections import Counter
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

import msgspec

from recorder.errors import StoreError
from recorder.run import Log, LogPlace, RunState
from recorder.store import claims, connections, outbox, roster, schema
from recorder.store.locks import writers_kept_out
from recorder.store.migration import migrate
from recorder.store.reader import StoredSession, open_store
from recorder.store.reserve import Reserve
from recorder.terms import GroupState, Split

_MOST_PAGES_AT_A_TIME = 2048
_DELETE = "DELETE FROM sessions WHERE id = ? RETURNING number, logged, group_state"

_Group = list[tuple[Path, str]]
"""The shard and the id of each member."""


@dataclass(frozen=True, slots=True)
class Pruned:
    """How many sessions a prune removed, how much disk space that freed, and what it has to tell of the rest."""

    sessions: int
    bytes_freed: int
    kept_unshipped: int
    """How many sessions were old enough, and were kept because the archive lacks some of their group."""
    uncommitted: Counter[str]
    """For each feed, how many groups were old enough although it hasn't committed them."""


def prune(
    store: Path,
    finished_before: float,
    dry_run: bool = False,
    take_over: bool = False,
    unshipped: bool = False,
    *,
    committed: bool = False,
    uncommitted: bool = False,
) -> Pruned:
    """Remove each group whose members were all finished before a given time. It works on a full disk too.

    A group is removed whole or not at all, since a part of it would have another baseline.

    Args:
        store: The store's folder.
        finished_before: The time, in seconds since the epoch.
        dry_run: Count the sessions, and remove nothing.
        take_over: Prune also the shards that another host left open. Whatever ran there has to have ended.
        unshipped: Remove also the groups that are waiting to be shipped to an archive.
        committed: Remove only the groups that every feed has committed.
        uncommitted: Remove also the groups that some feed hasn't committed.
    """
    groups: list[_Group] = []
    kept_unshipped = 0
    owed_to_feeds: Counter[str] = Counter()
    with open_store(store) as opened:
        runs = opened.runs()
        for members in opened.groups():
            if not _is_old(members, finished_before):
                continue
            owed_to, is_committed = _progress(members, runs)
            owed_to_feeds.update(owed_to)
            if (owed_to and not uncommitted) or (committed and not is_committed):
                continue
            if not unshipped and any(any(each.shard.select(outbox.IS_UNSHIPPED, each.record.id)) for each in members):
                kept_unshipped += len(members)
            else:
                groups.append([(member.shard.path, member.record.id) for member in members])
    sessions = sum(map(len, groups))
    if dry_run:
        return Pruned(sessions, 0, kept_unshipped, owed_to_feeds)

    with schema.explained("prune", store), ExitStack() as stack:
        for path in runs:
            stack.callback(claims.claim(path, "pruner", take_over).unlink, missing_ok=True)
        paths = sorted({path for group in groups for path, _ in group})
        shards = {path: stack.enter_context(closing(_Shard(path, unshipped))) for path in paths}
        _remove(store, shards, groups)
        spared = sum(len(shard.spared) for shard in shards.values())
        bytes_freed = sum(shard.bytes_freed for shard in shards.values())
        return Pruned(sessions - spared, bytes_freed, kept_unshipped + spared, owed_to_feeds)


def _is_old(members: list[StoredSession], finished_before: float) -> bool:
    """A group that was scored late is as young as its entry, so that the log is pruned from its start."""
    times = [member.record.finished_at for member in members]
    times += [member.record.logged.at for member in members if member.record.logged]
    return all(time is not None and time < finished_before for time in times)


def _progress(members: list[StoredSession], runs: dict[Path, RunState]) -> tuple[set[str], bool]:
    """The feeds that haven't committed a group, and whether there are feeds and each of them has."""
    records = [member.record for member in members]
    is_given_up = any(record.group_state is GroupState.INCOMPLETE for record in records)
    if is_given_up or not records[0].group_size or records[0].split is not Split.TRAIN:
        return set(), False
    place = next((record.logged for record in records if record.logged), None)
    own_runs = [runs[path] for path in {member.shard.path for member in members}]
    policy = records[0].policy
    owed_to = {feed for run in own_runs for feed in run.owed_to(policy, place)}
    return owed_to, not owed_to and any(run.owed_to(policy, None) for run in own_runs)


class _Shard:
    """A shard that is being pruned. Each step is short and takes its turn, so that a gateway can write in between."""

    def __init__(self, path: Path, removes_unshipped: bool) -> None:
        self.path = path
        self.bytes_freed = 0
        self.spared: set[str] = set()
        """The sessions that stay after all, since their group changed during the prune and has to be shipped again."""
        self._removes_unshipped = removes_unshipped
        self._reserve = Reserve(path)
        self._db: sqlite3.Connection

    def connect(self, stack: ExitStack) -> None:
        """Spend the reserve on emptying the log, whose space can then be used again. `stack` disconnects."""
        roster.require_present(self.path)
        roster.commits_file(self.path).touch()  # Without it, the log of a crashed writer would be missed from now on.
        with self._reserve.turn():
            self._reserve.spend()
            self._db = connections.connect_for_writing(self.path)
            stack.callback(self._db.close)
            # Some builds overwrite what is deleted, which takes as much room in the log as it frees.
            self._db.executescript("PRAGMA secure_delete = FAST; PRAGMA synchronous = NORMAL")
            self._checkpoint()
        if schema.format_of(self._db, self.path) < schema.FORMAT_VERSION:
            with writers_kept_out(self.path) as has_no_writer:
                if not has_no_writer:
                    raise StoreError(f"An earlier release is writing to {self.path}. Stop it, or prune with that one.")
                migrate(self._db, self.path)

    def delete(self, session_ids: list[str]) -> None:
        """The archive keeps its copy, and the coordinator finds in the outbox that they are gone."""
        with self._reserve.turn(), self._db:
            self._db.execute("BEGIN IMMEDIATE")
            is_unshipped = any(self._db.execute(outbox.IS_UNSHIPPED, (each,)).fetchone() for each in session_ids)
            if is_unshipped and not self._removes_unshipped:
                self.spared.update(session_ids)
                return
            for session_id in session_ids:
                for number, logged, state in self._db.execute(_DELETE, (session_id,)).fetchall():
                    self._db.execute("UPDATE outbox SET gone = 'pruned', is_shipped = TRUE WHERE number = ?", (number,))
                    if logged and state != GroupState.INCOMPLETE:
                        self._note_pruned(msgspec.json.decode(logged, type=LogPlace))

    def _note_pruned(self, place: LogPlace) -> None:
        """This is for a coordinator that has never seen the group."""
        run = msgspec.json.decode(self._db.execute("SELECT state FROM run").fetchone()[0], type=RunState)
        run = run.with_log(place.log, Log(pruned=place.number, last=place.number))
        self._db.execute("UPDATE run SET state = ?", (msgspec.json.encode(run).decode(),))

    def give_back_space(self, checkpoint: str = "RESTART") -> None:
        """Shrink the file by its free pages, in steps that are as large as the room allows, and then empty the log."""
        step = _MOST_PAGES_AT_A_TIME
        pages_left = self._pragma("freelist_count")
        while pages_left > 0:
            try:
                self._shrink(min(step, pages_left))
            except sqlite3.OperationalError as error:
                if step == 1 or not schema.is_full(error):
                    raise
                step //= 2
            else:
                pages_left -= step
                step = min(2 * step, _MOST_PAGES_AT_A_TIME)
        with self._reserve.turn():
            self._checkpoint(checkpoint)

    def close(self) -> None:
        self._reserve.fill()
        self._reserve.close()

    def _shrink(self, pages: int) -> None:
        with self._reserve.turn():
            self._checkpoint()
            pages = min(pages, self._pragma("freelist_count"))
            if pages:
                self._db.executescript(f"PRAGMA incremental_vacuum({pages})")
        self.bytes_freed += pages * self._pragma("page_size")

    def _checkpoint(self, mode: str = "RESTART") -> None:
        """Copy the log into the shard, unless there is no room for that yet or a reader needs the log."""
        patience = self._pragma("busy_timeout")
        self._pragma("busy_timeout = 200")
        try:
            self._pragma(f"wal_checkpoint({mode})")
        except sqlite3.OperationalError as error:
            if not schema.is_full(error):
                raise
        finally:
            self._pragma(f"busy_timeout = {patience}")

    def _pragma(self, text: str) -> int:
        return int(self._db.execute(f"PRAGMA {text}").fetchall()[0][0])


def _remove(store: Path, shards: dict[Path, _Shard], groups: list[_Group]) -> None:
    try:
        with ExitStack() as stack:
            for shard in shards.values():
                shard.connect(stack)
            for group in groups:
                _remove_group(shards, group)
            for shard in shards.values():
                shard.give_back_space("TRUNCATE")
    except sqlite3.OperationalError as error:
        if not schema.is_full(error):
            raise
        raise StoreError(
            f"Can't prune {store}: its disk is too full even for that. Free a few megabytes there, and prune again."
        ) from error


def _remove_group(shards: dict[Path, _Shard], group: _Group) -> None:
    """The shards of one group commit one after the other."""
    for path in sorted({path for path, _ in group}):
        session_ids = [session_id for home, session_id in group if home == path]
        try:
            shards[path].delete(session_ids)
        except sqlite3.OperationalError as error:
            if not schema.is_full(error):
                raise
            for shard in shards.values():
                shard.give_back_space()
            shards[path].delete(session_ids)
