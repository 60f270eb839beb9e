"""An archive's files, wherever they lie. Each appears whole or not at all, and none is ever changed.

| Path | Holds |
|---|---|
| `sessions/<revision>-<shard_id>.parquet` | A row for each session: whole groups, to about 5,000 sessions or 64 MiB |
| `models/<digest>/` | The tokenizer and template |
| `takes/<time>-<shard_id>.jsonl` | A line for each take. Of those with one `feed` and `began_at`, the last holds |
| `shipped/` | An empty mark for each file in `sessions/`, by which a missing one is noticed |
| `pruned/`, `tags.json` | The records of what a prune removed, and the saved searches |
| `receipts/` | A file for each shard, by which it knows an archive that it has shipped to |

A gateway has to list, read and create files there, and except on S3 and GCS to rename, or copy and delete, them.
"""

import copy
import io
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import BinaryIO

import pyarrow as pa
from pyarrow import fs

from recorder.errors import StoreError
from recorder.files import atomic_write, is_uri, shown

SESSIONS = "sessions"
PRUNED = "pruned"
MODELS = "models"
TAKES = "takes"
RECEIPTS = "receipts"
SHIPPED = "shipped"
"""Has an empty file for each in `SESSIONS`, so that one which goes missing is noticed."""

Listing = dict[str, tuple[int | None, int | None]]
"""The size and the time of some files, by name. They tell a file from another that has taken its place."""

_CHUNK_BYTES = 8 << 20
_OBJECT_STORES = ("s3", "gcs")  # An object appears there only once its upload is complete.
_TRIAL = f"{RECEIPTS}/.trial"


class BadLocation(StoreError):
    """The location can't be that of an archive, so trying again won't help."""


class ArchiveFiles:
    """The files under one path or URI, by names such as `sessions/1.parquet`. Every failure is a StoreError."""

    def __init__(self, location: str) -> None:
        self._location = location
        self.name = shown(location)
        """The location as a message may show it."""
        uri = location if is_uri(location) else Path(location).absolute().as_uri()
        with self.explained("reach"):
            try:
                system, root = fs.FileSystem.from_uri(uri)
            except (ValueError, NotImplementedError, ImportError) as error:
                raise BadLocation(f"{self.name} can't be an archive: {self._cause(error)}.") from None
        if system.type_name == "s3":
            # Made from a URI, it tries a silent server for minutes, and no process can exit. A copy tries three times.
            system = copy.copy(system)
        self._system = system
        self._root = PurePosixPath(root)

    def names_in(self, folder: str) -> Listing:
        """The files in a folder, in order, without those that are still being written."""
        with self.explained("read"):
            found = self._system.get_file_info(fs.FileSelector(self._path(folder), allow_not_found=True))
        finished = [each for each in found if each.is_file and not each.base_name.startswith(".")]
        return dict(sorted((f"{folder}/{each.base_name}", (each.size, each.mtime_ns)) for each in finished))

    def session_files(self) -> Listing:
        """The Parquet files, oldest first."""
        return {name: stamp for name, stamp in self.names_in(SESSIONS).items() if name.endswith(".parquet")}

    def sizes(self) -> dict[str, int]:
        """The bytes of each file in the archive, by its name."""
        with self.explained("read"):
            found = self._system.get_file_info(fs.FileSelector(str(self._root), recursive=True))
        return {str(PurePosixPath(each.path).relative_to(self._root)): each.size for each in found if each.is_file}

    def remove(self, name: str) -> None:
        """Remove a file, if it exists."""
        with self.explained("prune"), suppress(FileNotFoundError):
            self._system.delete_file(self._path(name))

    def has(self, name: str) -> bool:
        """Whether a file exists."""
        with self.explained("reach"):
            return bool(self._system.get_file_info(self._path(name)).is_file)

    def open(self, name: str) -> pa.NativeFile:
        """Open a file for reading at any position. Its errors are pyarrow's own."""
        return self._system.open_input_file(self._path(name))

    def read(self, name: str) -> bytes:
        """Download a whole file."""
        with self.explained("read"), self.open(name) as file:
            return bytes(file.read())

    def put(self, name: str, content: BinaryIO) -> None:
        """Upload a file."""
        path = self._path(name)
        with self.explained("write to"):
            if self._system.type_name == "local":
                with atomic_write(Path(path)) as target:
                    shutil.copyfileobj(content, target, _CHUNK_BYTES)
            elif self._system.type_name in _OBJECT_STORES:
                self._upload(path, content)
            else:
                self._upload_and_rename(path, content)

    def check_writable(self) -> None:
        """Raise `BadLocation` if the file system lacks something that shipping needs, as one that only reads does."""
        if self._system.type_name not in ("local", *_OBJECT_STORES):
            self.put(_TRIAL, io.BytesIO(b"Tokentape has tried whether it can write here.\n"))
            self.names_in(RECEIPTS)

    @contextmanager
    def explained(self, action: str) -> Iterator[None]:
        """Turn a failure of the file system into the error "Can't <action> the archive", with no secret in it."""
        try:
            yield
        except NotImplementedError as error:
            raise BadLocation(
                f"{self.name} can't be an archive, since its file system lacks an operation: {self._cause(error)}. "
                "Use one that can list, write and rename files, such as a shared folder, or else an object store."
            ) from None
        except (OSError, pa.ArrowException) as error:
            raise StoreError(f"Can't {action} the archive {self.name}: {self._cause(error)}.") from None

    def _upload_and_rename(self, path: str, content: BinaryIO) -> None:
        folder = PurePosixPath(path).parent
        unfinished = str(folder / f".{uuid.uuid4().hex}.partial")
        self._system.create_dir(str(folder))
        self._upload(unfinished, content)
        try:
            self._system.move(unfinished, path)
        except NotImplementedError:
            if self._system.type_name != "abfs":
                raise
            # A flat namespace has no rename, and shows an empty blob during an upload. But it copies one whole.
            self._system.copy_file(unfinished, path)
            self._system.delete_file(unfinished)

    def _upload(self, path: str, content: BinaryIO) -> None:
        with self._system.open_output_stream(path, compression=None) as target:
            shutil.copyfileobj(content, target, _CHUNK_BYTES)

    def _path(self, name: str) -> str:
        return str(self._root / name)

    def _cause(self, error: Exception) -> str:
        return str(error).replace(self._location, self.name).strip().rstrip(".")
