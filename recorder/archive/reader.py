"""Reading an archive as a store. The records are fetched first, and a session's turns when they are asked for."""

import fcntl
import io
import math
import sqlite3
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import TypeVar

import pyarrow as pa
import pyarrow.parquet as pq

from recorder.archive import prune, schema
from recorder.archive.files import MODELS, PRUNED, RECEIPTS, SESSIONS, SHIPPED, TAKES, ArchiveFiles, Listing
from recorder.archive.index import Index, Place
from recorder.errors import DamagedStore, StoreError
from recorder.files import atomic_write, cache_folder
from recorder.session import SessionRecord
from recorder.store import rows
from recorder.store.locks import unlock
from recorder.store.prune import Removal
from recorder.store.reader import OnDamage, Snapshot, Store, report
from recorder.store.schema import TABLES, damaged, decoding, explained
from recorder.store.shard_files import connect_for_reading
from recorder.tree import Tree

T = TypeVar("T")
_Records = tuple[list[tuple[Place, rows.Columns]], bytes | None]

FRESH_SECONDS = 10.0

_FILES_AT_ONCE = 16
_CACHE_BYTES = 128 << 20
_IMAGE_DIGESTS = "images.list.element.digest"


class ArchiveReader:
    """The archive at a path or URI, which any thread or process opens at the cost of only its new files."""

    def __init__(self, location: str) -> None:
        self._files = ArchiveFiles(location)
        self._parquet = _Parquet(self._files)
        # Releases that differ in what they keep of a session have a cache each.
        self._cache = cache_folder(location, TABLES, *SessionRecord.__struct_fields__)
        self._index = Index(self._cache)
        self._listed_at = -math.inf

    @contextmanager
    def open(self, on_damage: OnDamage | None = None) -> Iterator[Store]:
        """Open a snapshot that is at most `FRESH_SECONDS` behind. With `on_damage`, a damaged file is skipped."""
        with ExitStack() as stack:
            shards: list[Snapshot] = []
            with self._locked():
                if not self._index.load() or time.monotonic() - self._listed_at >= FRESH_SECONDS:
                    self._catch_up(on_damage)
                for name in self._index.catalog.shard_names():
                    with explained("read", self._cache / name):
                        db = stack.enter_context(closing(connect_for_reading(self._cache / name)))
                    shards.append(_ArchivedShard(db, self._cache / name, self._parquet, self._index.catalog.images))
            yield Store(shards)

    def model_folder(self, digest: str) -> Path:
        """Download the tokenizer and template with this digest, and give their folder."""
        folder = self._cache / MODELS / digest.encode().hex()  # A file from elsewhere mustn't choose a path here.
        names = self._files.names_in(f"{MODELS}/{digest}")
        if not names:
            raise StoreError(f"The archive {self._files.name} has lost the tokenizer in {MODELS}/{digest}.")
        for name in names:
            with explained("write to", folder), atomic_write(folder / PurePosixPath(name).name) as file:
                file.write(self._files.read(name))
        return folder

    def index_path(self) -> Path:
        return self._cache / "search.db"

    def read_note(self, name: str) -> bytes | None:
        return self._files.read(name) if self._files.has(name) else None

    def write_note(self, name: str, content: bytes) -> None:
        self._files.put(name, io.BytesIO(content))

    def size(self) -> int:
        return sum(self._files.sizes().values())

    def remove(self, groups: Sequence[Removal], take_over: bool, unshipped: bool) -> tuple[int, int]:
        before = self.size()
        prune.remove(self._files, [group.remains for group in groups])
        self._listed_at = -math.inf
        return sum(len(group.places) for group in groups), max(0, before - self.size())

    @contextmanager
    def _locked(self) -> Iterator[None]:
        with explained("keep the index of an archive (TOKENTAPE_CACHE) in", self._cache):
            self._cache.mkdir(0o700, parents=True, exist_ok=True)
            lock = (self._cache / "lock").open("ab")
            try:
                fcntl.flock(lock, fcntl.LOCK_EX)
                yield
            except BaseException:
                self._index.roll_back()
                raise
            finally:
                unlock(lock)

    def _catch_up(self, on_damage: OnDamage | None) -> None:
        files, prunes = self._listing(on_damage), self._files.names_in(PRUNED)
        if (prunes, files) != (self._index.catalog.prunes, self._index.catalog.files):
            # A prune moves and removes rows, and another archive may have taken this one's place.
            if prunes != self._index.catalog.prunes or not self._index.catalog.files.items() <= files.items():
                self._index.start_anew(prunes, *prune.read_remains(self._files))
            self._add_files(files, on_damage)
            self._index.commit()
        self._listed_at = time.monotonic()

    def _listing(self, on_damage: OnDamage | None) -> Listing:
        """The files of sessions and takes."""
        shipped = [f"{SESSIONS}/{PurePosixPath(name).name}.parquet" for name in self._files.names_in(SHIPPED)]
        sessions = self._files.session_files()
        for name in sorted(shipped - sessions.keys()):
            cause = f"it is missing. Put it back, or give it up by removing {SHIPPED}/{PurePosixPath(name).stem}"
            report(damaged(Path(name), cause), on_damage)
        if not sessions and not self._files.names_in(RECEIPTS):
            raise StoreError(f"There is no archive at {self._files.name}. Name what `tokentape serve --archive` got.")
        return sessions | self._files.names_in(TAKES)

    def _add_files(self, files: Listing, on_damage: OnDamage | None) -> None:
        def fetch(name: str) -> bytes | _Records:
            return self._files.read(name) if name.startswith(TAKES) else self._parquet.records(name)

        new = [name for name in files if name not in self._index.catalog.files]
        with ThreadPoolExecutor(_FILES_AT_ONCE) as pool:
            for start in range(0, len(new), _FILES_AT_ONCE):
                downloads = {name: pool.submit(fetch, name) for name in new[start : start + _FILES_AT_ONCE]}
                for name, download in downloads.items():
                    try:
                        self._add_file(name, download.result())
                        self._index.catalog.files[name] = files[name]
                    except DamagedStore as damage:
                        report(damage, on_damage)

    def _add_file(self, name: str, content: bytes | _Records) -> None:
        with decoding(Path(name)):
            if isinstance(content, bytes):
                self._index.add_takes(content)
            else:
                self._index.add_sessions(*content)


class _Parquet:
    """Reads only the needed parts of an archive's files. Several threads may share it."""

    def __init__(self, files: ArchiveFiles) -> None:
        self.files = files
        self._cache: OrderedDict[tuple[object, ...], schema.RowGroup] = OrderedDict()
        self._cached_bytes = 0
        self._lock = threading.Lock()

    def records(self, name: str) -> _Records:
        """The place and the `RECORD_COLUMNS` of each row in a file, with its images' digests; and the run's state."""

        def pick(file: pq.ParquetFile) -> _Records:
            schema.check_version(file.schema_arrow, name)
            sizes = [file.metadata.row_group(number).num_rows for number in range(file.num_row_groups)]
            places = [Place(name, number, row) for number, size in enumerate(sizes) for row in range(size)]
            records = file.read([*schema.RECORD_COLUMNS, _IMAGE_DIGESTS], use_threads=False).to_pylist()
            return list(zip(places, records, strict=True)), file.schema_arrow.metadata.get(schema.RUN_KEY)

        return self._read(name, pick)

    def row_group(self, place: Place, columns: list[str]) -> schema.RowGroup:
        """Some columns around one row. Those that were used last are kept, since a group's members lie together."""
        key = (place.file, place.row_group, *columns)
        with self._lock:
            if key in self._cache:
                self._cache.move_to_end(key)
                return self._cache[key]
        table = self._read(place.file, lambda file: file.read_row_group(place.row_group, columns, use_threads=False))
        found = schema.RowGroup(table)
        with self._lock:
            while self._cached_bytes > _CACHE_BYTES:
                self._cached_bytes -= self._cache.popitem(last=False)[1].size
            if self._cache.setdefault(key, found) is found:
                self._cached_bytes += found.size
        return found

    def _read(self, name: str, pick: Callable[[pq.ParquetFile], T]) -> T:
        """pyarrow raises alike for a bad file and a bad network. A file is damaged if it fails once it is all here."""
        try:
            with self.files.open(name) as source:
                return pick(pq.ParquetFile(source, pre_buffer=True, page_checksum_verification=True))
        except (OSError, ValueError, pa.ArrowException):
            content = self.files.read(name)
        try:
            return pick(pq.ParquetFile(pa.BufferReader(content), page_checksum_verification=True))
        except (OSError, ValueError, pa.ArrowException) as error:
            raise damaged(Path(name), str(error).strip().rstrip(".")) from error


class _ArchivedShard(Snapshot):
    """A rebuilt shard, whose turns and images are read from the archive's files."""

    keeps_pruned_groups = True

    def __init__(self, db: sqlite3.Connection, path: Path, parquet: _Parquet, images: Mapping[str, Place]) -> None:
        super().__init__(db, path)
        self._parquet = parquet
        self._images = images

    def bytes_of(self, session_id: str) -> int:
        return self._shares[session_id]

    @cached_property
    def _shares(self) -> dict[str, int]:
        """Each session's equal share of its file."""
        sizes = self._parquet.files.sizes()
        places = self.select("SELECT session, file, count(*) OVER (PARTITION BY file) FROM places")
        return {session_id: sizes.get(file, 0) // sharers for session_id, file, sharers in places}

    def tree(self, record: SessionRecord) -> Tree:
        (row,) = self.select("SELECT file, row_group, row FROM places WHERE session = ?", record.id)
        place = Place(*row)
        with decoding(Path(place.file)):
            group = self._parquet.row_group(place, schema.TREE_COLUMNS)
            contexts, turns, deliveries = (group.rows_of(name, place.row, record.id) for name in schema.TREE_COLUMNS)
            return rows.read_tree(record, contexts, turns, {each["turn"]: each["delivered"] for each in deliveries})

    def image_bytes(self, digests: Iterable[str]) -> dict[str, bytes]:
        files = {}
        for digest in sorted(digests):
            if digest not in self._images:
                raise damaged(Path(SESSIONS), f"the image {digest} is missing")
            place = self._images[digest]
            with decoding(Path(place.file)):
                images = self._parquet.row_group(place, ["images"]).rows_of("images", place.row, "")
                files[digest] = rows.read_image(next(each for each in images if each["digest"] == digest))
        return files

    def image_digests(self, session_id: str) -> set[str]:
        record = self.session(session_id)
        return self.tree(record).image_digests() if record else set()
