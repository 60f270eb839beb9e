"""Reading only the needed parts of an archive's files: all the records, or one session's turns or images."""

import threading
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import pyarrow as pa
import pyarrow.parquet as pq

from recorder.archive import schema
from recorder.archive.files import ArchiveFiles
from recorder.store.schema import damaged

T = TypeVar("T")

_CACHE_BYTES = 128 << 20
_IMAGE_DIGESTS = "images.list.element.digest"


class Place(NamedTuple):
    """Where one revision of a session lies."""

    file: str
    row_group: int
    row: int


class Parts:
    """Reads from the files of one archive. Several threads may share it."""

    def __init__(self, files: ArchiveFiles) -> None:
        self._files = files
        self._cache: OrderedDict[tuple[object, ...], pa.Table] = OrderedDict()
        self._cached_bytes = 0
        self._lock = threading.Lock()

    def records(self, name: str) -> list[tuple[Place, dict[str, Any]]]:
        """The place and the `RECORD_COLUMNS` of each row in a file, its `images` without bytes, and the `run`."""
        return self._read(name, partial(_records, name))

    def row(self, place: Place, columns: list[str]) -> pa.Table:
        """Some columns of one row. The row groups that were used last are kept, since a group's members share one."""
        key = (place.file, place.row_group, *columns)
        with self._lock:
            if key in self._cache:
                self._cache.move_to_end(key)
                return self._cache[key].slice(place.row, 1)
        row_group = self._read(place.file, lambda file: file.read_row_group(place.row_group, columns))
        with self._lock:
            if key not in self._cache:
                self._keep(key, row_group)
        return row_group.slice(place.row, 1)

    def _keep(self, key: tuple[object, ...], row_group: pa.Table) -> None:
        while self._cached_bytes > _CACHE_BYTES:
            _, oldest = self._cache.popitem(last=False)
            self._cached_bytes -= oldest.get_total_buffer_size()
        self._cache[key] = row_group
        self._cached_bytes += row_group.get_total_buffer_size()

    def _read(self, name: str, pick: Callable[[pq.ParquetFile], T]) -> T:
        """pyarrow raises alike for a bad file and a bad network. A file is damaged if it fails once it is all here."""
        try:
            with self._files.open(name) as source:
                return pick(_parquet(source))
        except (OSError, ValueError, pa.ArrowException):
            content = self._files.read(name)
        try:
            return pick(_parquet(pa.BufferReader(content)))
        except (OSError, ValueError, pa.ArrowException) as error:
            raise damaged(Path(name), str(error).strip().rstrip(".")) from error


def _parquet(source: pa.NativeFile) -> pq.ParquetFile:
    return pq.ParquetFile(source, pre_buffer=True, page_checksum_verification=True)


def _records(name: str, file: pq.ParquetFile) -> list[tuple[Place, dict[str, Any]]]:
    schema.check_version(file.schema_arrow, name)
    places = []
    for number in range(file.num_row_groups):
        places += [Place(name, number, row) for row in range(file.metadata.row_group(number).num_rows)]
    records = file.read([*schema.RECORD_COLUMNS, _IMAGE_DIGESTS], use_threads=False).to_pylist()
    run = {"run": file.schema_arrow.metadata.get(schema.RUN_KEY)}
    return [(place, record | run) for place, record in zip(places, records, strict=True)]
