"""Reading from wherever sessions were recorded: a store's folder, or an archive."""

import os
from collections.abc import Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from recorder.files import atomic_write, cache_folder, is_uri
from recorder.store import prune, schema, shard_files
from recorder.store.reader import OnDamage, Store, open_store
from recorder.trajectory import Trajectory


class Source(Hashable, Protocol):
    """A store or an archive, of which any thread can open a snapshot."""

    def open(self, on_damage: OnDamage | None = None) -> AbstractContextManager[Store]:
        """Open a snapshot. With `on_damage`, what can't be listed is reported to it and skipped."""

    def model_folder(self, digest: str) -> Path:
        """A folder on this machine with the tokenizer and template that have this digest."""

    def index_path(self) -> Path:
        """Where on this machine the search index is to lie."""

    def read_note(self, name: str) -> bytes | None:
        """A small file that is kept beside the sessions, or None if there is none."""

    def write_note(self, name: str, content: bytes) -> None:
        """Write such a file, whole or not at all."""

    def size(self) -> int:
        """The bytes of its files."""

    def remove(self, groups: Sequence[prune.Removal], take_over: bool, unshipped: bool) -> tuple[int, int]:
        """Prune these groups, and finish any earlier prune. Gives how many sessions went, and the bytes freed."""


@dataclass(frozen=True, slots=True)
class StoreFolder:
    """A store as a `Source`."""

    folder: Path

    def open(self, on_damage: OnDamage | None = None) -> AbstractContextManager[Store]:
        return open_store(self.folder, on_damage)

    def model_folder(self, digest: str) -> Path:
        return schema.model_folder(self.folder, digest)

    def index_path(self) -> Path:
        is_writable = os.access(self.folder, os.W_OK)
        return (self.folder if is_writable else cache_folder(str(self.folder))) / "search.db"

    def read_note(self, name: str) -> bytes | None:
        with schema.explained("read", self.folder / name):
            return (self.folder / name).read_bytes() if (self.folder / name).exists() else None

    def write_note(self, name: str, content: bytes) -> None:
        with schema.explained("write to", self.folder / name), atomic_write(self.folder / name) as file:
            file.write(content)

    def size(self) -> int:
        return prune.settled_size(self.folder)

    def remove(self, groups: Sequence[prune.Removal], take_over: bool, unshipped: bool) -> tuple[int, int]:
        return prune.remove(self.folder, groups, take_over, unshipped)


@contextmanager
def source_at(location: str | os.PathLike[str]) -> Iterator[Source]:
    """The store or the archive at a path or URI, for a reader that opens it many times."""
    location = os.fspath(location)
    if _is_archive(location):
        from recorder.archive.reader import ArchiveReader  # It brings pyarrow, which a store doesn't need.

        yield ArchiveReader(location)
    else:
        yield StoreFolder(Path(location))


@contextmanager
def open_source(location: str | os.PathLike[str], on_damage: OnDamage | None = None) -> Iterator[Store]:
    """Open one snapshot of the store or the archive at a path or URI. `on_damage` is as for `Source.open`."""
    with source_at(location) as source, source.open(on_damage) as store:
        yield store


def _is_archive(location: str) -> bool:
    if is_uri(location):
        return True
    folder = Path(location)
    has_archive_folders = (folder / "sessions").is_dir() or (folder / "receipts").is_dir()
    return has_archive_folders and not shard_files.shard_paths(folder)


def read_trajectories(store: str | os.PathLike[str]) -> Iterator[Trajectory]:
    """Read every session in a store or an archive, open or finished. Gateways may be writing to it meanwhile.

    Args:
        store: The folder that the gateway recorded into, or the path or URI of its archive.

    Yields:
        One trajectory at a time, so that a large store needn't fit in memory. A group's members come together.

    Raises:
        StoreError: There is no store there, or one that is damaged or in a newer format.
    """
    with open_source(store) as opened:
        for members in opened.groups():
            for member in members:
                yield member.trajectory()
