"""Reading an archive as a store. The records are fetched first, and a session's turns when they are asked for."""

import math
import sqlite3
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

from recorder.archive import schema
from recorder.archive.files import MODELS, RECEIPTS, SESSIONS, SHIPPED, TAKES, ArchiveFiles
from recorder.archive.index import Index
from recorder.archive.parts import Parts, Place
from recorder.errors import DamagedStore, StoreError
from recorder.files import atomic_write
from recorder.session import SessionRecord
from recorder.store.connections import connect_for_reading
from recorder.store.reader import OnDamage, Snapshot, Store, report
from recorder.store.rows import read_image
from recorder.store.schema import damaged, decoding, explained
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
                for path in self._index.paths():
                    db = connect_for_reading(path, is_used_elsewhere=False, is_damaged=False)
                    stack.callback(db.close)
                    shards.append(_ArchivedShard(db, path, self._parts, self._index.images))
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
        shipped = [f"{SESSIONS}/{PurePosixPath(name).name}.parquet" for name in self._files.names_in(SHIPPED)]
        names = [name for name in self._files.names_in(SESSIONS) if name.endswith(".parquet")]
        for name in sorted(set(shipped) - set(names)):
            cause = f"it is missing. Put it back, or give it up by removing {SHIPPED}/{PurePosixPath(name).stem}"
            report(damaged(Path(name), cause), on_damage)
        if not names and not self._files.names_in(RECEIPTS):
            raise StoreError(f"There is no archive at {self._files.name}. Name what `tokentape serve --archive` got.")
        new = [name for name in names + self._files.names_in(TAKES) if name not in self._indexed]
        try:
            with ThreadPoolExecutor(_FILES_AT_ONCE) as pool:
                for start in range(0, len(new), _FILES_AT_ONCE):
                    self._add_files(new[start : start + _FILES_AT_ONCE], pool, on_damage)
        finally:
            self._index.commit()
        self._listed_at = time.monotonic()

    def _add_files(self, names: list[str], pool: ThreadPoolExecutor, on_damage: OnDamage | None) -> None:
        def fetch(name: str) -> bytes | list[tuple[Place, dict[str, Any]]]:
            return self._files.read(name) if name.startswith(TAKES) else self._parts.records(name)

        for name, download in [(name, pool.submit(fetch, name)) for name in names]:
            try:
                content = download.result()
                with decoding(Path(name)):
                    if isinstance(content, bytes):
                        self._index.add_takes(content)
                    else:
                        for place, values in content:
                            self._index.add(place, values)
            except DamagedStore as damage:
                report(damage, on_damage)
            else:
                self._indexed.add(name)


class _ArchivedShard(Snapshot):
    """A rebuilt shard, whose turns and images are read from the archive's files."""

    keeps_pruned_groups = True

    def __init__(self, db: sqlite3.Connection, path: Path, parts: Parts, images: Mapping[str, Place]) -> None:
        super().__init__(db, path, has_crashed=False)
        self._parts = parts
        self._images = images

    def tree(self, record: SessionRecord) -> Tree:
        (row,) = self.select("SELECT file, row_group, row FROM places WHERE session = ?", record.id)
        place = Place(*row)
        with decoding(Path(place.file)):
            return schema.read_tree(record, self._parts.row(place, schema.TREE_COLUMNS))

    def image_bytes(self, digests: Iterable[str]) -> dict[str, bytes]:
        files = {}
        for digest in sorted(digests):
            if digest not in self._images:
                raise damaged(Path(SESSIONS), f"the image {digest} is missing")
            place = self._images[digest]
            (images,) = self._parts.row(place, ["images"])["images"]
            with decoding(Path(place.file)):
                files[digest] = read_image(next(each.as_py() for each in images if each["digest"].as_py() == digest))
        return files

    def image(self, session_id: str, digest: str) -> bytes | None:
        record = self.session(session_id)
        if record and digest in self.tree(record).image_digests():
            return self.image_bytes([digest])[digest]
        return None
