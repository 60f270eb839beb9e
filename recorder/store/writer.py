"""The one writer of a shard.

Writes run on one thread, off the event loop, in the order in which they were called, and those that are waiting share
a transaction. A write is queued by the call itself, and cancelling its awaiter doesn't withdraw it. Once it has been
awaited it survives `kill -9`. If it was synced it survives power loss too, as do all that came before it.
"""

import asyncio
import itertools
import math
import os
import shutil
import sqlite3
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO, TypeVar

import msgspec

from recorder.errors import DamagedStore, StoreError
from recorder.files import atomic_write
from recorder.messages import ImageBytes
from recorder.run import RunState
from recorder.session import Mark, SessionRecord
from recorder.store import locks, rows, schema, shard_files
from recorder.store.locks import Reserve, lock_as_stopping, unlock
from recorder.store.migration import migrate
from recorder.store.reader import Snapshot, check_shards, open_own_shard
from recorder.turn import Turn

T = TypeVar("T")
_Write = Callable[[sqlite3.Connection], object]
_Batch = dict[asyncio.Future[None], _Write]

_GATHERING_SECONDS = 0.01
_LEAST_FREE_BYTES = 256 << 10

# A writer that is still marked as running never closed the shard.
_MARK_INTERRUPTION = """
    UPDATE sessions SET evidence = json_set(
        evidence,
        '$.interruption',
        (SELECT CASE WHEN running THEN 'gateway_crashed' ELSE 'gateway_stopped' END FROM writer)
    )
    WHERE outcome = 'open' AND json_extract(evidence, '$.interruption') IS NOT 'gateway_crashed'
"""


class ShardWriter:
    """Records sessions into one shard, which it keeps locked until it is closed.

    Args:
        store: The store's folder, which is made if it is missing.
        shard: The number of the shard to take. By default it is the first that no other writer holds.
        fsync: Whether each turn is synced. A finish always is.
        take_over: Take the shard even if another host left it open.
        address: The fixed address of the gateway, by which it will find this shard again.
    """

    def __init__(
        self,
        store: Path,
        shard: int | None = None,
        fsync: bool = False,
        *,
        take_over: bool = False,
        address: str | None = None,
    ) -> None:
        self.store = store
        with ExitStack() as held:
            self.number = _take_shard(store, shard, take_over, held)
            self.path = schema.shard_path(store, self.number)
            with schema.explained("write to", self.path):
                self._reserve = held.enter_context(closing(Reserve(self.path)))
                held.callback(self._reserve.fill)
                with self._reserve.turn():
                    self._db = _open_for_writing(self.path, held)
                    self.last_address = shard_files.last_address(self.path)
                    """The fixed address of the gateway that had the shard before, if it had one."""
                    shard_files.enter(self.path, address)
                    self.held_seconds_at_start = _begin_writing(self._db)
                    """The held seconds that the last writer saved, plus the time since."""
                    self.held_longer_at_start = dict[str, float](self._db.execute("SELECT * FROM held_longer"))
                    """For each named policy, by how many seconds its own total exceeded that."""
                    self._reserve.fill()
                    self._commits_file = os.open(shard_files.commits_file(self.path), os.O_CREAT | os.O_WRONLY, 0o666)
                    held.callback(os.close, self._commits_file)
            self._held = held.pop_all()
        self._claim = locks.own_claim(self.path, "writer")
        self._pruner = locks.own_claim(self.path, "pruner")
        self._loss: StoreError | None = None
        self._stopping: BinaryIO | None = None
        self.problem: str | None = None
        """Why the shard can't be written to, as the last beat found. None if it can."""
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="tokentape-store")
        self._syncs_turns = fsync
        self._waiting: _Batch = {}
        self._must_sync = False
        self._is_syncing = True
        self._unsaved: dict[str, SessionRecord] = {}
        """The states that nobody awaited, until they or later ones are written. The close tries them once more."""
        self._is_writing = False
        self._is_closing = False
        self._timer: asyncio.TimerHandle | None = None
        self._last_turn = ("", -math.inf)
        """Its session, and when it was saved."""

    def keep_model(self, digest: str, files: Mapping[str, bytes]) -> None:
        """Copy a tokenizer's and a template's files into the store, so that it can be read without the model."""
        folder = schema.model_folder(self.store, digest)
        with schema.explained("write to", folder):
            for name, content in files.items():
                if not (folder / name).exists():
                    with atomic_write(folder / name) as file:
                        file.write(content)

    def create(
        self, record: SessionRecord, inherited: Sequence[Turn] = (), images: ImageBytes | None = None
    ) -> asyncio.Future[None]:
        """Write a new session, with the turns that it starts from."""

        def write(db: sqlite3.Connection) -> None:
            rows.insert_session(db, record)
            if inherited:
                rows.update_session(db, record, inherited, {}, images)

        return self._write(write, sync=self._syncs_turns)

    def save(
        self,
        record: SessionRecord,
        turns: Sequence[Turn] = (),
        delivered: Mapping[str, bool] | None = None,
        *,
        images: ImageBytes | None = None,
        hurry: bool = True,
    ) -> asyncio.Future[None]:
        """Write a session's state with its new turns and deliveries, all or nothing.

        `images` has the files of those of the turns' images that the session hasn't saved before. Without `hurry` it
        waits a moment for another write, whose transaction it can share.
        """
        deliveries = dict(delivered or {})  # A copy, since the caller's may change before the thread reads it.
        write = partial(rows.update_session, record=record, turns=turns, delivered=deliveries, images=images)
        sync = hurry and (self._syncs_turns or record.finished_at is not None)
        done = self._write(write, hurry and not (turns and self._follows_another_closely(record.id)), sync)
        if not hurry:
            self._unsaved[record.id] = record
        elif record.id not in self._unsaved:
            return done
        done.add_done_callback(partial(self._forget_if_saved, self._unsaved[record.id]))
        return done

    def _follows_another_closely(self, session_id: str) -> bool:
        """Whether a turn comes just after another session's. Then more are likely, and they can share a commit."""
        last_session, last_at = self._last_turn
        now = time.monotonic()
        self._last_turn = session_id, now
        return session_id != last_session and now - last_at < _GATHERING_SECONDS

    def _forget_if_saved(self, record: SessionRecord, done: asyncio.Future[None]) -> None:
        has_failed = not done.cancelled() and done.exception()  # Cancelling withdraws no write.
        if not has_failed and self._unsaved.get(record.id) is record:
            del self._unsaved[record.id]

    def rekey(self, record: SessionRecord) -> asyncio.Future[None]:
        """Write a session's state, with the hash of its new API key."""
        return self._write(partial(rows.rekey_session, record=record))

    def beat(self, held_seconds: float, held_longer: Iterable[tuple[str, float]] = ()) -> asyncio.Future[None]:
        """Save the gateway's held seconds, and bring `problem` up to date. A failure shows there and isn't raised."""
        now = time.time()

        def save(db: sqlite3.Connection) -> None:
            db.execute("UPDATE writer SET held_seconds = ?, saved_at = ?", (held_seconds, now))
            db.executemany("INSERT OR REPLACE INTO held_longer VALUES (?, ?)", held_longer)

        return asyncio.ensure_future(self._look_for_problem(self._write(save)))

    async def _look_for_problem(self, saved: asyncio.Future[None]) -> None:
        results = await asyncio.gather(asyncio.to_thread(self._check_surroundings), saved, return_exceptions=True)
        self.problem = next((str(result) for result in results if result), None)

    def _check_surroundings(self) -> None:
        """SQLite goes on writing to a file that is gone, and a beat may fit where the disk has no room for a turn."""
        with schema.explained("write to", self.path):
            self._loss = self._find_loss()
            if self._loss:
                raise self._loss
            if shutil.disk_usage(self.path).free < _LEAST_FREE_BYTES:
                raise StoreError(f"Can't write to {self.path}: the disk is full. {schema.MAKE_ROOM}")

    def _find_loss(self) -> StoreError | None:
        """The error that every write gets once the shard is no longer this writer's, or None while it is."""
        try:
            shard_files.require_present(self.path)
        except DamagedStore as damage:
            return damage
        if not self._claim.exists() and (host := locks.other_host(self.path)):
            return StoreError(f"Can't write to {self.path}: the host {host} has taken it over. Stop this gateway.")
        return None

    def delete(self, session_id: str) -> asyncio.Future[None]:
        """Remove a session that has ended, and all its turns."""
        return self.transact(_statement("DELETE FROM sessions WHERE id = ?", session_id))

    def mark(self, marks: Sequence[Mark]) -> asyncio.Future[None]:
        """Write what the coordinator has found out about finished sessions."""
        return self.transact(partial(rows.mark_sessions, marks=marks))

    def keep_run(self, run: RunState) -> asyncio.Future[None]:
        """Replace the shard's copy of the run's state."""
        return self.transact(_statement("UPDATE run SET state = ?", msgspec.json.encode(run).decode()))

    def transact(self, write: _Write) -> asyncio.Future[None]:
        """Run a function that writes in a transaction, and sync that."""
        return self._write(write, sync=True)

    async def read(self, query: Callable[[Snapshot], T]) -> T:
        """Run `query` on a snapshot that holds every write called so far. It doesn't hold up later writes."""

        def run() -> T:
            with open_own_shard(self.path) as snapshot:
                return query(snapshot)

        await self.flush()
        return await asyncio.to_thread(run)

    async def flush(self) -> None:
        """Wait for every write that has been called so far."""
        if self._waiting or self._is_writing:
            await self._write(lambda _: None)

    def announce_stop(self) -> None:
        """Let a gateway that starts from now on know that this shard will soon be free, so that it waits for it."""
        with suppress(OSError):
            self._stopping = lock_as_stopping(self.path)

    async def close(self) -> None:
        """Finish the queued writes, mark the shard as cleanly closed, and release it."""
        try:
            with suppress(StoreError):
                await self._write(lambda _: None)  # Once this is through, `_unsaved` holds only what has failed.
            await self.transact(partial(self._mark_as_closed, list(self._unsaved.values())))
        finally:
            await asyncio.wrap_future(self._thread.submit(self._held.close))
            self._thread.shutdown()
            if self._stopping:
                unlock(self._stopping)

    def _mark_as_closed(self, unsaved: list[SessionRecord], db: sqlite3.Connection) -> None:
        """The reserve is spent first, or on a full disk this stop would pass for a crash.

        An `unsaved` state may be the only evidence that the full disk failed a turn. If it can't be written, the stop
        has to pass for a crash, so that the session isn't scored.
        """
        self._is_closing = True
        self._reserve.spend()
        for record in unsaved:
            rows.update_session(db, record, (), {})
        db.execute("UPDATE writer SET running = 0")

    def _write(self, write: _Write, hurry: bool = True, sync: bool = False) -> asyncio.Future[None]:
        loop = asyncio.get_running_loop()
        done = loop.create_future()
        self._waiting[done] = write
        self._must_sync |= sync
        if hurry:
            loop.call_soon(self._begin)  # The other writes of this round of the loop then share the transaction.
        elif not self._timer:
            self._timer = loop.call_later(_GATHERING_SECONDS, self._begin)
        return done

    def _begin(self) -> None:
        """Hand the waiting writes to the thread as one batch, unless it is busy with another."""
        if self._timer:
            self._timer.cancel()
            self._timer = None
        if self._is_writing or not self._waiting:
            return
        batch = self._waiting
        self._waiting = {}
        self._is_writing = True
        sync, self._must_sync = self._must_sync, False
        self._thread.submit(self._run, batch, sync, asyncio.get_running_loop())

    def _run(self, batch: _Batch, sync: bool, loop: asyncio.AbstractEventLoop) -> None:
        """Write a batch, on the thread. If it fails, each write is tried alone, so that one can't fail the others."""
        errors: list[Exception | None] = [None] * len(batch)
        if self._transact(batch.values(), sync) is not None:
            errors = [self._transact([write], sync) for write in batch.values()]
        loop.call_soon_threadsafe(self._settle, batch, errors)
        if self._reserve.missing_bytes() and not (self._is_closing or self._pruner.exists()):
            self._reserve.fill()

    def _transact(self, writes: Iterable[_Write], sync: bool) -> Exception | None:
        """Run writes in one transaction, and return the error if it failed."""
        if self._loss:
            return self._loss
        try:
            with schema.explained("write to", self.path), self._reserve.turn():
                if sync != self._is_syncing:
                    self._db.execute(f"PRAGMA synchronous = {'FULL' if sync else 'NORMAL'}")
                    self._is_syncing = sync
                with self._db:
                    for write in writes:
                        write(self._db)
                    if sync:
                        ((commits,),) = self._db.execute("UPDATE writer SET commits = commits + 1 RETURNING commits")
        except Exception as error:
            return error
        if sync:
            with suppress(OSError):
                os.pwrite(self._commits_file, commits.to_bytes(8, "little"), 0)
        return None

    def _settle(self, batch: Iterable[asyncio.Future[None]], errors: list[Exception | None]) -> None:
        """Tell each awaiter how its write went, on the event loop, and start the next batch."""
        self._is_writing = False
        if not self._timer:
            asyncio.get_running_loop().call_soon(self._begin)
        for done, error in zip(batch, errors, strict=True):
            if done.cancelled():
                continue
            if error:
                done.set_exception(error)
            else:
                done.set_result(None)


def _statement(sql: str, *values: object) -> _Write:
    return lambda db: db.execute(sql, values)


def _take_shard(store: Path, wanted: int | None, take_over: bool, held: ExitStack) -> int:
    """Take the `wanted` shard, or for None the first that is free on this host, until `held` is closed.

    Returns its number. Raises ShardTaken if it isn't free, or if another host has it and `take_over` isn't given.
    """
    with schema.explained("write to", store):
        check_shards(store, wanted)
        shard_files.begin(store)
        for number in itertools.count() if wanted is None else [wanted]:
            path = schema.shard_path(store, number)
            shard_files.commits_file(path).touch()  # Without it, a claim that is left over would speak of a lost log.
            if locks.try_to_take(path, take_over, held):
                return number
    raise locks.ShardTaken(f"Another gateway is writing to {path}. Stop it, or choose another --shard.")


def _open_for_writing(path: Path, held: ExitStack) -> sqlite3.Connection:
    """Connect to a shard that is `held`. It is made if it is new, and brought up to the current format."""
    if path not in shard_files.shard_paths(path.parent):
        shard_files.create(path)
    db = held.enter_context(closing(shard_files.connect_for_writing(path)))
    migrate(db, path)
    return db


def _begin_writing(db: sqlite3.Connection) -> float:
    """Mark a shard as having a writer, and note on each open session how the last one ended.

    Returns the held seconds that were last saved, plus the time since.
    """
    with db:
        db.execute(_MARK_INTERRUPTION)
        held_seconds, saved_at = db.execute("SELECT held_seconds, saved_at FROM writer").fetchone()
        now = time.time()
        if saved_at is not None:
            held_seconds += max(0.0, now - saved_at)
        db.execute("UPDATE writer SET running = 1, held_seconds = ?, saved_at = ?", (held_seconds, now))
    db.execute("PRAGMA wal_checkpoint(PASSIVE)")  # So even a copy without the log shows that it needs one.
    return float(held_seconds)
