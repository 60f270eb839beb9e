"""An archive's sessions without their turns, rebuilt as shards on this machine, where the store's SQL can run."""

import itertools
import sqlite3
from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from recorder.archive import schema
from recorder.archive.parts import Place
from recorder.store import queries, rows, shard_files

_PLACES = """
    CREATE TABLE places (
        session TEXT PRIMARY KEY REFERENCES sessions (id) ON DELETE CASCADE, file TEXT, row_group INTEGER, row INTEGER
    )
"""


class _Newest(NamedTuple):
    revision: int
    shard: Path | None
    """The rebuilt shard that has the session, or None if it was deleted."""


class Index:
    """The newest revision of each session that it has been given. It is for one thread at a time.

    An id can be used again once its session has been pruned, and the archive then has both sessions. So a shard that
    was shipped is rebuilt as a list of shards, and a session goes into the first in which its id and number are free.
    """

    def __init__(self, folder: Path, remains: Sequence[bytes] = (), pruned: Container[tuple[str, float]] = ()) -> None:
        """`remains` are those of the groups that were pruned, whose sessions had these ids and times of creation."""
        self.images: dict[str, Place] = {}
        """A row that holds each image, by its digest. This only grows, so snapshots can share it."""
        self._folder = folder
        self._serial = itertools.count()
        self._shards: dict[tuple[str, str], list[Path]] = defaultdict(list)
        """By the name and the id of the shard that was shipped, which sort as a store's shards do."""
        self._newest: dict[tuple[str, str, float], _Newest] = {}
        self._new_runs: dict[tuple[str, str], bytes] = {}
        self._connections: dict[Path, sqlite3.Connection] = {}
        self._pruned = pruned
        if remains:
            db = self._connect(self._new_shard(self._shards["pruned", ""]))
            db.executemany("INSERT INTO pruned (remains) VALUES (?)", zip(remains))

    def paths(self) -> list[Path]:
        """The rebuilt shards, in the order in which their store lists them."""
        return [path for origin in sorted(self._shards) for path in self._shards[origin]]

    def add_takes(self, lines: bytes) -> None:
        """Take in a file of takes. They get a shard of their own, since their sessions may never have been shipped."""
        (path,) = self._shards["takes", ""] or [self._new_shard(self._shards["takes", ""])]
        queries.keep_takes(self._connect(path), map(queries.decode_take, lines.splitlines()))

    def add(self, place: Place, values: rows.Columns) -> None:
        """Take in one row of the archive, unless a newer revision of its session is here. `commit` makes it show."""
        for image in values["images"] or ():  # Other rows may rely on them, even if this one is outdated.
            self.images[image["digest"]] = place
        if values["run"]:
            self._new_runs[values["shard"], values["shard_id"]] = values["run"]
        key = (values["shard_id"], values["id"], values["created_at"])
        known = self._newest.get(key)
        if known and known.revision >= values["revision"]:
            return
        is_gone = values["deleted"] or key[1:] in self._pruned
        record = None if is_gone else schema.read_record(values)
        if known and known.shard:
            self._connect(known.shard).execute("DELETE FROM sessions WHERE id = ?", (values["id"],))
        shard = None
        if record:
            shard = self._shard_with_room(values)
            db = self._connect(shard)
            rows.insert_session(db, record, values["number"])
            db.execute("INSERT INTO places VALUES (?, ?, ?, ?)", (values["id"], *place))
        self._newest[key] = _Newest(values["revision"], shard)

    def commit(self) -> None:
        """Let the snapshots that are opened from now on see what has been added."""
        while self._new_runs:
            origin, state = self._new_runs.popitem()
            for path in self._shards[origin]:
                self._connect(path).execute("UPDATE run SET state = ?", (state,))
        while self._connections:
            _, db = self._connections.popitem()
            db.commit()
            db.close()

    def _shard_with_room(self, values: Mapping[str, Any]) -> Path:
        shards = self._shards[values["shard"], values["shard_id"]]
        taken = "SELECT 1 FROM sessions WHERE id = ? OR number = ?"
        for path in shards:
            if not self._connect(path).execute(taken, (values["id"], values["number"])).fetchone():
                return path
        return self._new_shard(shards)

    def _new_shard(self, shards: list[Path]) -> Path:
        path = self._folder / f"index-{next(self._serial)}.sqlite"
        shard_files.create(path)
        self._connect(path).execute(_PLACES)
        shards.append(path)
        return path

    def _connect(self, path: Path) -> sqlite3.Connection:
        if path not in self._connections:
            self._connections[path] = shard_files.connect_for_writing(path)
            self._connections[path].execute("PRAGMA synchronous = OFF")
        return self._connections[path]
