"""The one writer of a shard.

Writes run on one thread, off the event loop, one transaction each, in the order in which they were called.
A write is queued by the call itself, and cancelling its awaiter doesn't withdraw it. Once it has been awaited
it survives `kill -9`.
"""

import asyncio
import itertools
import sqlite3
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from filelock import BaseFileLock, FileLock, Timeout

from recorder.session import SessionRecord
from recorder.store import rows, schema
from recorder.store.reader import Snapshot, open_shard
from recorder.terms import Reason
from recorder.turn import Turn

T = TypeVar("T")
_Statement = tuple[str, Iterable[Sequence[object] | Mapping[str, object]]]

_COLUMNS = SessionRecord.__struct_fields__
_CHANGING = ("key_hash", "expires_at", "last_request", "counters", "outcome", "reason", "reward")
_INSERT_SESSION = "INSERT INTO sessions ({}) VALUES ({})".format(
    ", ".join(f'"{column}"' for column in _COLUMNS), ", ".join(f":{column}" for column in _COLUMNS)
)
_UPDATE_SESSION = "UPDATE sessions SET {} WHERE id = :id".format(", ".join(f"{c} = :{c}" for c in _CHANGING))
_INSERT_CONTEXT = "INSERT OR IGNORE INTO contexts VALUES (?, ?, ?, ?, ?)"
_INSERT_TURN = "INSERT INTO turns VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?)"
_SET_DELIVERY = "INSERT OR REPLACE INTO deliveries VALUES (?, ?, ?)"


class ShardWriter:
    """Takes the first shard of `store` that no other writer holds, and makes the store if need be."""

    def __init__(self, store: Path) -> None:
        self.store = store
        for path in schema.shard_paths(store):
            _refuse_newer_format(path)
        with schema.explained("write to", store):
            store.mkdir(parents=True, exist_ok=True)
            self.path, self._lock = _take_free_shard(store)
            self._db = _open_for_writing(self.path)
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="tokentape-store")

    def keep_model(self, digest: str, files: Mapping[str, bytes]) -> None:
        """Keep a tokenizer and template, so that the store can be read without the model."""
        folder = schema.model_folder(self.store, digest)
        with schema.explained("write to", folder):
            folder.mkdir(parents=True, exist_ok=True)
            for name, content in files.items():
                if not (folder / name).exists():
                    partial = folder / f".{uuid.uuid4().hex}"
                    partial.write_bytes(content)
                    partial.replace(folder / name)

    def create(self, record: SessionRecord) -> asyncio.Future[None]:
        return self._write((_INSERT_SESSION, [rows.session_row(record)]))

    def save(
        self, record: SessionRecord, turns: Sequence[Turn] = (), delivered: Mapping[str, bool] | None = None
    ) -> asyncio.Future[None]:
        """Write a session's state with its new turns and deliveries, all or nothing."""
        contexts = {turn.context.id: turn.context for turn in turns}
        return self._write(
            (_UPDATE_SESSION, [rows.session_row(record)]),
            (_INSERT_CONTEXT, (rows.context_row(record.id, context) for context in contexts.values())),
            (_INSERT_TURN, (rows.turn_row(record.id, turn) for turn in turns)),
            (_SET_DELIVERY, [(record.id, *delivery) for delivery in (delivered or {}).items()]),
        )

    def delete(self, session_id: str) -> asyncio.Future[None]:
        return self._write(("DELETE FROM sessions WHERE id = ?", [(session_id,)]))

    async def read(self, query: Callable[[Snapshot], T]) -> T:
        """Run `query` on a snapshot that holds every write called so far. It doesn't hold up later writes."""

        def run() -> T:
            with open_shard(self.path) as snapshot:
                return query(snapshot)

        await self._write()
        return await asyncio.to_thread(run)

    async def close(self) -> None:
        try:
            await self._write(("UPDATE writer SET running = 0", [()]))
        finally:
            await asyncio.wrap_future(self._thread.submit(self._db.close))
            self._thread.shutdown()
            self._lock.release()

    def _write(self, *statements: _Statement) -> asyncio.Future[None]:
        return asyncio.shield(asyncio.wrap_future(self._thread.submit(self._transact, statements)))

    def _transact(self, statements: Iterable[_Statement]) -> None:
        with schema.explained("write to", self.path), self._db:
            for sql, values in statements:
                self._db.executemany(sql, values)


def _refuse_newer_format(path: Path) -> None:
    with open_shard(path):
        pass


def _take_free_shard(store: Path) -> tuple[Path, BaseFileLock]:
    paths = (schema.shard_path(store, number) for number in itertools.count())
    while True:
        path = next(paths)
        lock = FileLock(path.with_suffix(".lock"), thread_local=False)
        try:
            lock.acquire(blocking=False)
        except Timeout:
            continue
        return path, lock


def _open_for_writing(path: Path) -> sqlite3.Connection:
    db = sqlite3.connect(path, check_same_thread=False)
    is_new = not schema.has_tables(db, path)
    if is_new:
        db.execute("PRAGMA auto_vacuum = INCREMENTAL")  # It can't be switched on once there are tables.
    db.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA foreign_keys = ON;")
    if is_new:
        db.executescript(schema.TABLES)
    with db:
        # A writer that is still marked as running never closed the shard.
        db.execute(
            "UPDATE sessions SET last_request = ? WHERE outcome = 'open' AND (SELECT running FROM writer)",
            (Reason.GATEWAY_CRASHED,),
        )
        db.execute("UPDATE writer SET running = 1")
    return db
