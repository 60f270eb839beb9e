"""An archive's sessions without their turns, rebuilt as shards on this machine, where the store's SQL can run.

The shards stay in a cache from one process to the next, with a catalog of what they hold. The catalog is missing while
they are being committed, so after a crash they are built again.
"""

import sqlite3
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec

from recorder.archive import schema
from recorder.archive.files import Listing
from recorder.files import atomic_write
from recorder.session import SessionRecord
from recorder.store import queries, rows, shard_files

_PLACES = """
    CREATE TABLE places (
        session TEXT PRIMARY KEY REFERENCES sessions (id) ON DELETE CASCADE, file TEXT, row_group INTEGER, row INTEGER
    )
"""

Identity = tuple[str, float]
"""A session's id, and when it was created."""

_Origin = tuple[str, str]
"""The name and the id of a shard that was shipped, which sort as a store's shards do."""


class Place(NamedTuple):
    """Where one revision of a session lies."""

    file: str
    row_group: int
    row: int


class Catalog(msgspec.Struct):
    """What the rebuilt shards hold.

    Attributes:
        prunes: The archive's files of pruned groups, as they were when the shards were begun.
        pruned: The sessions of those groups.
        files: The files that have been taken in whole.
        shards: The names of the rebuilt shards.
        newest: By a session's shard id, id and time of creation: its revision, and the rebuilt shard that has it.
        images: A row that holds each image, by its digest. This only grows, so snapshots can share it.
    """

    prunes: Listing | None = None
    pruned: set[Identity] = set()
    files: Listing = {}
    shards: dict[_Origin, list[str]] = {}
    newest: dict[tuple[str, str, float], tuple[int, str | None]] = {}
    images: dict[str, Place] = {}

    def shard_names(self) -> list[str]:
        """The rebuilt shards, in the order in which their store lists them."""
        return [name for origin in sorted(self.shards) for name in self.shards[origin]]


class Index:
    """The newest revision of each session that it has been given. The caller keeps others out of the `folder`.

    An id can be used again once its session has been pruned, and the archive then has both sessions. So a shard that
    was shipped is rebuilt as a list of shards, and a session goes into the first in which its id and number are free.
    """

    def __init__(self, folder: Path) -> None:
        self.catalog = Catalog()
        self._folder = folder
        self._catalog_file = folder / "catalog"
        self._loaded: object = None
        self._connections: dict[str, sqlite3.Connection] = {}

    def load(self) -> bool:
        """Read the catalog, which another process may have changed. False if the shards have to be built."""
        try:
            if self._loaded != (stamp := self._stamp()):
                self.catalog = msgspec.msgpack.decode(self._catalog_file.read_bytes(), type=Catalog)
                self._loaded = stamp
            if all((self._folder / name).exists() for name in self.catalog.shard_names()):
                return True
        except (FileNotFoundError, msgspec.DecodeError):
            pass
        self.catalog, self._loaded = Catalog(), None
        return False

    def start_anew(self, prunes: Listing, remains: Sequence[bytes], pruned: set[Identity]) -> None:
        """Begin other shards, with only the `remains` of the groups that were pruned."""
        self.catalog = Catalog(prunes, pruned)
        if remains:
            db = self._connect(self._new_shard(("pruned", "")))
            db.executemany("INSERT INTO pruned (remains) VALUES (?)", zip(remains))

    def add_takes(self, lines: bytes) -> None:
        """Take in a file of takes. They get a shard of their own, since their sessions may never have been shipped."""
        (name,) = self.catalog.shards.get(("takes", "")) or [self._new_shard(("takes", ""))]
        queries.keep_takes(self._connect(name), map(queries.decode_take, lines.splitlines()))

    def add_sessions(self, records: Sequence[tuple[Place, rows.Columns]], run: bytes | None) -> None:
        """Take in the rows of a file, and the state of the run that it has."""
        for place, values in records:
            self._add(place, values)
        for origin in {(values["shard"], values["shard_id"]) for _, values in records} if run else ():
            for name in self.catalog.shards.get(origin, ()):
                self._connect(name).execute("UPDATE run SET state = ?", (run,))

    def commit(self) -> None:
        """Let the snapshots that are opened from now on see what has been added."""
        self._catalog_file.unlink(missing_ok=True)
        for db in self._connections.values():
            db.commit()
        with atomic_write(self._catalog_file) as file:
            file.write(msgspec.msgpack.encode(self.catalog))
        self._loaded = self._stamp()
        self._close()

    def roll_back(self) -> None:
        """Give up what hasn't been committed."""
        self._loaded = None
        self.load()
        self._close()

    def _close(self) -> None:
        """Disconnect, and remove the shards that aren't in the catalog."""
        while self._connections:
            self._connections.popitem()[1].close()
        for path in self._folder.glob("index-*"):
            if not path.name.startswith(tuple(self.catalog.shard_names())):
                path.unlink(missing_ok=True)

    def _stamp(self) -> object:
        stat = self._catalog_file.stat()
        return stat.st_ino, stat.st_size, stat.st_mtime_ns

    def _add(self, place: Place, values: rows.Columns) -> None:
        for image in values["images"] or ():  # Other rows may rely on them, even if this one is outdated.
            self.catalog.images[image["digest"]] = place
        key = (values["shard_id"], values["id"], values["created_at"])
        revision, shard = self.catalog.newest.get(key, (-1, None))
        if revision >= values["revision"]:
            return
        is_gone = values["deleted"] or key[1:] in self.catalog.pruned
        record = None if is_gone else schema.read_record(values)
        if shard:
            self._connect(shard).execute("DELETE FROM sessions WHERE id = ?", (values["id"],))
        self.catalog.newest[key] = values["revision"], self._insert(record, place, values) if record else None

    def _insert(self, record: SessionRecord, place: Place, values: rows.Columns) -> str:
        """Gives the name of the shard that had room."""
        origin = values["shard"], values["shard_id"]
        taken = "SELECT 1 FROM sessions WHERE id = ? OR number = ?"
        for shard in self.catalog.shards.get(origin, ()):
            if not self._connect(shard).execute(taken, (record.id, values["number"])).fetchone():
                break
        else:
            shard = self._new_shard(origin)
        rows.insert_session(self._connect(shard), record, values["number"])
        self._connect(shard).execute("INSERT INTO places VALUES (?, ?, ?, ?)", (record.id, *place))
        return shard

    def _new_shard(self, origin: _Origin) -> str:
        name = f"index-{uuid.uuid4().hex[:8]}.db"
        shard_files.create(self._folder / name)
        self._connect(name).execute(_PLACES)
        self.catalog.shards.setdefault(origin, []).append(name)
        return name

    def _connect(self, name: str) -> sqlite3.Connection:
        if name not in self._connections:
            self._connections[name] = shard_files.connect_for_writing(self._folder / name)
            self._connections[name].execute("PRAGMA temp_store = MEMORY")  # Else each insert writes a journal.
        return self._connections[name]
