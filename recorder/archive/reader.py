"""Reading an archive as a store. The records are fetched first, and a session's turns when they are asked for."""

import math
import sqlite3
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path, PurePosixPath

from recorder.archive import schema
from recorder.archive.files import MODELS, RECEIPTS, SESSIONS, ArchiveFiles
from recorder.archive.index import Index
from recorder.archive.parts import Parts, Place
from recorder.errors import DamagedStore, StoreError
from recorder.files import atomic_write
from recorder.session import SessionRecord
from recorder.store.connections import connect_for_reading
from recorder.store.reader import OnDamage, Snapshot, Store
from recorder.store.schema import damaged, explained
from recorder.tree import Tree

FRESH_SECONDS = 10.0

_FILES_AT_ONCE = 16


class ArchiveReader:
    """An archive that can be opened again and again, from any thread, at the cost of only its new files.

    Args:
        location: The archive's path or URI.
        scratch: An empty folder for the index and the tokenizers, which the caller removes afterwards.
    """

    def __init__(self, location: str, scratch: Path) -> None:
        self._files = ArchiveFiles(location)
        self._parts = Parts(self._files)
        self._scratch = scratch
        self._index = Index(scratch)
        self._indexed: set[str] = set()
        self._listed_at = -math.inf
        self._lock = threading.Lock()

    @contextmanager
    def open(self, on_damage: OnDamage | None = None) -> Iterator[Store]:
        """Open a snapshot that is at most `FRESH_SECONDS` behind. With `on_damage`, a damaged file is skipped."""
        with ExitStack() as stack:
            shards: list[Snapshot] = []
            with self._lock, explained("keep the index of an archive in", self._scratch):
                if time.monotonic() - self._listed_at >= FRESH_SECONDS:
                    self._catch_up(on_damage)
                workbench = stack.enter_context(closing(schema.empty_shard()))
                for path in self._index.paths():
                    db = connect_for_reading(path, is_used_elsewhere=False, is_damaged=False)
                    stack.callback(db.close)
                    shards.append(_ArchivedShard(db, path, self._parts, self._index.images, workbench))
            yield Store(shards)

    def model_folder(self, digest: str) -> Path:
        """Download the tokenizer and template with this digest, and give their folder."""
        folder = self._scratch / MODELS / digest.encode().hex()  # A file from elsewhere mustn't choose a path here.
        names = self._files.names_in(f"{MODELS}/{digest}")
        if not names:
            raise StoreError(f"The archive {self._files.name} has lost the tokenizer in {MODELS}/{digest}.")
        for name in names:
            with explained("write to", folder), atomic_write(folder / PurePosixPath(name).name) as file:
                file.write(self._files.read(name))
        return folder

    def _catch_up(self, on_damage: OnDamage | None) -> None:
        names = [name for name in self._files.names_in(SESSIONS) if name.endswith(".parquet")]
        if not names and not self._files.names_in(RECEIPTS):
            raise StoreError(f"There is no archive at {self._files.name}. Name what `tokentape serve --archive` got.")
        new = [name for name in names if name not in self._indexed]
        try:
            with ThreadPoolExecutor(_FILES_AT_ONCE) as pool:
                for start in range(0, len(new), _FILES_AT_ONCE):
                    self._add_files(new[start : start + _FILES_AT_ONCE], pool, on_damage)
        finally:
            self._index.commit()
        self._listed_at = time.monotonic()

    def _add_files(self, names: list[str], pool: ThreadPoolExecutor, on_damage: OnDamage | None) -> None:
        downloads = {name: pool.submit(self._parts.records, name) for name in names}
        for name, download in downloads.items():
            try:
                records = download.result()
            except DamagedStore as damage:
                if not on_damage:
                    raise
                on_damage(damage)
                continue
            for place, values in records:
                self._index.add(place, values)
            self._indexed.add(name)


class _ArchivedShard(Snapshot):
    """A rebuilt shard. Turns and images are put on the `workbench`, an empty shard, for as long as they are read."""

    def __init__(
        self,
        db: sqlite3.Connection,
        path: Path,
        parts: Parts,
        images: Mapping[str, Place],
        workbench: sqlite3.Connection,
    ) -> None:
        super().__init__(db, path, has_crashed=False)
        self._parts = parts
        self._images = images
        self._workbench = workbench

    def tree(self, record: SessionRecord) -> Tree:
        place = self._place_of(record.id)
        with self._at_the_workbench(place) as shard:
            schema.restore_turns(self._workbench, record.id, self._parts.row(place, schema.NESTED_TABLES))
            return shard.tree(record)

    def image_bytes(self, digests: Iterable[str]) -> dict[str, bytes]:
        files: dict[str, bytes] = {}
        for digest in sorted(digests):
            if digest not in self._images:
                raise damaged(Path(SESSIONS), f"the image {digest} is missing")
            place = self._images[digest]
            with self._at_the_workbench(place) as shard:
                schema.restore_image(self._workbench, digest, self._parts.row(place, ["images"]))
                files |= shard.image_bytes([digest])
        return files

    def image(self, session_id: str, digest: str) -> bytes | None:
        record = self.session(session_id)
        if record and digest in self.tree(record).image_digests():
            return self.image_bytes([digest])[digest]
        return None

    def _place_of(self, session_id: str) -> Place:
        (row,) = self.select("SELECT file, row_group, row FROM places WHERE session = ?", session_id)
        return Place(*row)

    @contextmanager
    def _at_the_workbench(self, place: Place) -> Iterator[Snapshot]:
        """The snapshot bears the name of the archive's file, so that damage is blamed on that."""
        try:
            yield Snapshot(self._workbench, Path(place.file), has_crashed=False)
        finally:
            self._workbench.rollback()
