"""Removing old sessions from a store. Gateways may be running, since they hold no finished session in memory."""

import sqlite3
from collections import Counter
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

from recorder.errors import StoreError
from recorder.store import backlog, claims, connections, roster, schema
from recorder.store.elsewhere import fits_elsewhere, moved_elsewhere
from recorder.store.groups import note_pruned
from recorder.store.locks import writers_kept_out
from recorder.store.migration import migrate
from recorder.store.prune_choice import OldGroup, PruneChoice
from recorder.store.reader import open_store
from recorder.store.reserve import Reserve

_MOST_PAGES_AT_A_TIME = 2048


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
    choice = PruneChoice(finished_before, unshipped, committed, uncommitted)
    with open_store(store) as opened:
        paths = [shard.path for shard in opened.shards]
        for members in opened.groups():
            choice.consider(members)
    sessions = sum(len(group.members) for group in choice.groups)
    if dry_run:
        return Pruned(sessions, 0, choice.kept_unshipped, choice.owed_to_feeds)
    with schema.explained("prune", store), ExitStack() as stack:
        for path in paths:
            stack.callback(claims.claim(path, "pruner", take_over).unlink, missing_ok=True)
        shards = {path: stack.enter_context(closing(_Shard(path, unshipped))) for path in paths}
        _remove_with_little_room(store, shards, choice.groups)
        spared = sum(len(shard.spared) for shard in shards.values())
        bytes_freed = sum(shard.bytes_freed for shard in shards.values())
        return Pruned(sessions - spared, bytes_freed, choice.kept_unshipped + spared, choice.owed_to_feeds)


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
        with self._reserve.turn():
            self._reserve.spend()
            self._db = connections.connect_for_writing(self.path)
            stack.callback(self._db.close)
            # Some builds overwrite what is deleted, which takes as much room in the log as it frees.
            self._db.executescript("PRAGMA secure_delete = FAST")
            self._checkpoint()

    def delete(self, group: str | None, session_ids: list[str]) -> None:
        with self._reserve.turn(), self._db:
            select = backlog.select_on(self._db)
            if not self._removes_unshipped and any(backlog.has_session(select, each) for each in session_ids):
                self.spared.update(session_ids)
            else:
                backlog.delete_unnoted(self._db, session_ids)
                note_pruned(self._db, group)

    def give_back_space(self) -> None:
        """Shrink the file by its free pages, in steps that are as large as the room allows."""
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
            self._checkpoint()

    def finish(self, migrates: bool) -> None:
        """Give back the space of the free pages and of the log. A shard that has a writer is never migrated."""
        self.give_back_space()
        with writers_kept_out(self.path) as has_no_writer:
            if migrates and has_no_writer:  # A gateway of an earlier release goes on writing its own format.
                migrate(self._db, self.path)
        with self._reserve.turn():
            self._checkpoint("TRUNCATE")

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


def _remove_with_little_room(store: Path, shards: dict[Path, _Shard], groups: list[OldGroup]) -> None:
    """Delete groups where they lie. If the disk is too full for that, try again with the idle shards on another.

    The second try migrates nothing, since a shard that gains tables may no longer fit where it came from.
    """
    if _try_to_remove(shards, groups, migrates=True):
        return
    with ExitStack() as stack:
        for path in shards:
            has_no_writer = stack.enter_context(writers_kept_out(path))
            if has_no_writer and fits_elsewhere(path):
                stack.enter_context(moved_elsewhere(path))
        if _try_to_remove(shards, groups, migrates=False):
            return
    raise StoreError(
        f"Can't prune {store}: its disk is too full even for that. Free a few megabytes there, or stop the gateways "
        "and set TMPDIR to a folder on another disk that outlasts this job and has room for a shard twice over. "
        "Then prune again."
    )


def _try_to_remove(shards: dict[Path, _Shard], groups: list[OldGroup], migrates: bool) -> bool:
    """Delete groups and give their space back. Returns False if the disk was too full to finish."""
    try:
        with ExitStack() as stack:
            for shard in shards.values():
                shard.connect(stack)
            for group in groups:
                _remove_group(shards, group)
            for shard in shards.values():
                shard.finish(migrates)
    except sqlite3.OperationalError as error:
        if not schema.is_full(error):
            raise
        return False
    return True


def _remove_group(shards: dict[Path, _Shard], group: OldGroup) -> None:
    """The shards of one group commit one after the other."""
    for path in sorted({path for path, _ in group.members}):
        session_ids = [session_id for home, session_id in group.members if home == path]
        try:
            shards[path].delete(group.name, session_ids)
        except sqlite3.OperationalError as error:
            if not schema.is_full(error):
                raise
            for shard in shards.values():
                shard.give_back_space()
            shards[path].delete(group.name, session_ids)
