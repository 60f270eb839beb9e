"""Removing old sessions from a store. Gateways may be running, since they hold no finished session in memory."""

import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import msgspec

from recorder.errors import StoreError
from recorder.run import Log, LogPlace, RunState
from recorder.store import locks, outbox, schema, shard_files
from recorder.store.locks import Reserve, reserve_file, wanted_bytes, writers_kept_out
from recorder.store.migration import migrate
from recorder.store.reader import open_shard, open_store
from recorder.terms import GroupState

_MOST_PAGES_AT_A_TIME = 2048
_TOO_FULL = "its disk is too full even for that. Free a few megabytes there, and prune again."
_DELETE = "DELETE FROM sessions WHERE id = ? RETURNING number, logged, group_state"


class Removal(NamedTuple):
    """A group that is to go: the shard and the id of each member, and the packed `PrunedGroup` that stays."""

    places: list[tuple[Path, str]]
    remains: bytes


def remove(store: Path, groups: Sequence[Removal], take_over: bool, unshipped: bool) -> tuple[int, int]:
    """Remove groups, also on a full disk. Gives how many sessions went, and how many bytes that freed.

    Without `unshipped`, a group stays after all if it has changed meanwhile and has to be shipped again.
    """
    with schema.explained("prune", store), ExitStack() as stack:
        for path in shard_files.shard_paths(store):
            stack.callback(locks.claim(path, "pruner", take_over).unlink, missing_ok=True)
        groups = [*_half_removed(store), *groups]
        paths = {path for group in groups for path, _ in group.places}
        paths.update(filter(_has_space_to_give, set(shard_files.shard_paths(store)) - paths))
        shards = {path: stack.enter_context(closing(_Shard(path, unshipped))) for path in sorted(paths)}
        try:
            _remove(shards, groups)
        except sqlite3.OperationalError as error:
            if schema.is_full(error):
                raise StoreError(f"Can't prune {store}: {_TOO_FULL}") from error
            raise
        return sum(shard.removed for shard in shards.values()), sum(shard.bytes_freed for shard in shards.values())


def _half_removed(folder: Path) -> Iterator[Removal]:
    """What a kill has left in other shards of the group that one pruned last. Its remains are written already."""
    with open_store(folder) as store:
        for members in store.pruned_groups([max(0, shard.last_pruned() - 1) for shard in store.shards]):
            places = [
                (found.shard.path, member.id)
                for member in members
                for found in store.sessions_named(member.id)
                if found.record.created_at == member.created_at
            ]
            yield Removal(places, b"")


def settled_size(store: Path) -> int:
    """The bytes that a store takes once its free pages are given back and its logs are empty.

    Any reader puts that off, and the files then grow with each removal. So their sizes are nothing to prune by.
    """
    sizes = {}
    for path in shard_files.shard_paths(store):
        pages, free, page_size = _pragmas(path, "page_count", "freelist_count", "page_size")
        sizes[path] = (pages - free) * page_size
        sizes[reserve_file(path)] = wanted_bytes(sizes[path])
    for path in (*store.glob("*"), *schema.model_folder(store, "").glob("*/*")):
        with suppress(FileNotFoundError):  # SQLite's files come and go.
            sizes.setdefault(path, 0 if path.is_dir() or path.name.endswith("-wal") else path.lstat().st_size)
    return sum(sizes.values())


def _has_space_to_give(path: Path) -> bool:
    """A shard of an earlier release isn't migrated just for that."""
    version, pages, free, page_size = _pragmas(path, "user_version", "page_count", "freelist_count", "page_size")
    return version == schema.FORMAT_VERSION and path.stat().st_size > (pages - free) * page_size


def _pragmas(path: Path, *names: str) -> list[int]:
    with open_shard(path, migrates=False) as shard:
        return [shard.number(f"PRAGMA {name}") for name in names]


class _Shard:
    """A shard that is being pruned. Each step is short and takes its turn, so that a gateway can write in between."""

    def __init__(self, path: Path, removes_unshipped: bool) -> None:
        self.path = path
        self.bytes_freed = 0
        self.removed = 0
        self._removes_unshipped = removes_unshipped
        self._reserve = Reserve(path)
        self._db: sqlite3.Connection

    def connect(self, stack: ExitStack) -> None:
        """Spend the reserve on emptying the log, whose space can then be used again. `stack` disconnects."""
        shard_files.require_present(self.path)
        shard_files.commits_file(
            self.path
        ).touch()  # Without it, the log of a crashed writer would be missed from now on.
        with self._reserve.turn():
            self._reserve.spend()
            self._db = shard_files.connect_for_writing(self.path)
            stack.callback(self._db.close)
            # Some builds overwrite what is deleted, which takes as much room in the log as it frees.
            self._db.executescript("PRAGMA secure_delete = FAST; PRAGMA synchronous = NORMAL")
            self._checkpoint()
        if schema.format_of(self._db, self.path) < schema.FORMAT_VERSION:
            with writers_kept_out(self.path) as has_no_writer:
                if not has_no_writer:
                    raise StoreError(f"An earlier release is writing to {self.path}. Stop it, or prune with that one.")
                migrate(self._db, self.path)

    def delete(self, session_ids: list[str], remains: bytes | None) -> bool:
        """False if they stay. The archive keeps its copy, and the coordinator finds in the outbox that they went."""
        with self._reserve.turn(), self._db:
            self._db.execute("BEGIN IMMEDIATE")
            is_unshipped = any(self._db.execute(outbox.IS_UNSHIPPED, (each,)).fetchone() for each in session_ids)
            if is_unshipped and not self._removes_unshipped:
                return False
            rows = [row for each in session_ids for row in self._db.execute(_DELETE, (each,)).fetchall()]
            for number, logged, state in rows:
                self._db.execute("UPDATE outbox SET gone = 'pruned', is_shipped = TRUE WHERE number = ?", (number,))
                if logged and state != GroupState.INCOMPLETE:
                    self._note_pruned(msgspec.json.decode(logged, type=LogPlace))
            if rows and remains:  # Without rows, another prune has been quicker.
                self._db.execute("INSERT INTO pruned (remains) VALUES (?)", (remains,))
        self.removed += len(rows)
        return True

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
        timeout = self._pragma("busy_timeout")
        self._pragma("busy_timeout = 200")
        try:
            self._pragma(f"wal_checkpoint({mode})")
        except sqlite3.OperationalError as error:
            if not schema.is_full(error):
                raise
        finally:
            self._pragma(f"busy_timeout = {timeout}")

    def _pragma(self, text: str) -> int:
        return int(self._db.execute(f"PRAGMA {text}").fetchall()[0][0])


def _remove(shards: dict[Path, _Shard], groups: Sequence[Removal]) -> None:
    with ExitStack() as stack:
        for shard in shards.values():
            shard.connect(stack)
        for group in groups:
            _remove_group(shards, group)
        for shard in shards.values():
            shard.give_back_space("TRUNCATE")


def _remove_group(shards: dict[Path, _Shard], group: Removal) -> None:
    """The shards of one group commit one after the other, and the first keeps what stays of it."""
    for index, path in enumerate(sorted({path for path, _ in group.places})):
        session_ids = [session_id for home, session_id in group.places if home == path]
        delete = partial(shards[path].delete, session_ids, None if index else group.remains)
        try:
            is_gone = delete()
        except sqlite3.OperationalError as error:
            if not schema.is_full(error):
                raise
            for shard in shards.values():
                shard.give_back_space()
            is_gone = delete()
        if not is_gone:
            return
