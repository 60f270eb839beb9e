"""Reading an archive as a store. The records are fetched first, and a session's turns when they are asked for."""

import io
import math
import sqlite3
import tempfile
import threading
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

from recorder.archive import prune, schema
from recorder.archive.files import MODELS, PRUNED, RECEIPTS, SESSIONS, SHIPPED, TAKES, ArchiveFiles
from recorder.archive.index import Index
from recorder.archive.parts import Parts, Place
from recorder.errors import DamagedStore, StoreError
from recorder.files import atomic_write
from recorder.session import SessionRecord
from recorder.store.prune import Removal
from recorder.store.reader import OnDamage, Snapshot, Store, report
from recorder.store.rows import read_image
from recorder.store.schema import damaged, decoding, explained
from recorder.store.shard_files import connect_for_reading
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
        self._prunes: list[str] = []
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
                    shards.append(_ArchivedShard(db, path, self._files, self._parts, self._index.images))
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

    def index_path(self) -> Path:
        return self._scratch / "search.db"

    def read_note(self, name: str) -> bytes | None:
        return self._files.read(name) if self._files.has(name) else None

    def write_note(self, name: str, content: bytes) -> None:
        self._files.put(name, io.BytesIO(content))

    def size(self) -> int:
        return sum(self._files.sizes().values())

    def remove(self, groups: Sequence[Removal], take_over: bool, unshipped: bool) -> tuple[int, int]:
        before = self.size()
        prune.remove(self._files, [group.remains for group in groups])
        return sum(len(group.places) for group in groups), max(0, before - self.size())

    def _catch_up(self, on_damage: OnDamage | None) -> None:
        shipped = [f"{SESSIONS}/{PurePosixPath(name).name}.parquet" for name in self._files.names_in(SHIPPED)]
        names = [name for name in self._files.names_in(SESSIONS) if name.endswith(".parquet")]
        for name in sorted(set(shipped) - set(names)):
            cause = f"it is missing. Put it back, or give it up by removing {SHIPPED}/{PurePosixPath(name).stem}"
            report(damaged(Path(name), cause), on_damage)
        if not names and not self._files.names_in(RECEIPTS):
            raise StoreError(f"There is no archive at {self._files.name}. Name what `tokentape serve --archive` got.")
        names += self._files.names_in(TAKES)
        prunes = self._files.names_in(PRUNED)
        if prunes != self._prunes or not self._indexed.issubset(names):  # A prune has moved or removed rows.
            for path in self._index.paths():
                path.unlink()
            self._index = Index(Path(tempfile.mkdtemp(dir=self._scratch)), *prune.read_remains(self._files))
            self._prunes, self._indexed = prunes, set()
        new = [name for name in names if name not in self._indexed]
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

    def __init__(
        self, db: sqlite3.Connection, path: Path, files: ArchiveFiles, parts: Parts, images: Mapping[str, Place]
    ) -> None:
        super().__init__(db, path, has_crashed=False)
        self._files = files
        self._parts = parts
        self._images = images

    def bytes_of(self, session_id: str) -> int:
        return self._shares[session_id]

    @cached_property
    def _shares(self) -> dict[str, int]:
        """Each session's equal share of its file."""
        sizes = self._files.sizes()
        rows = self.select("SELECT session, file, count(*) OVER (PARTITION BY file) FROM places")
        return {session_id: sizes.get(file, 0) // sharers for session_id, file, sharers in rows}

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
