"""Where an export goes: a path, or any URI that pyarrow has a file system for. It appears whole or not at all."""

import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path, PurePath
from typing import BinaryIO

import pyarrow as pa
from pyarrow import fs

from recorder.errors import TokentapeError
from recorder.files import atomic_write, is_uri, shown

_CHUNK_BYTES = 8 << 20


def suffix(output: str) -> str:
    """Give the ending of a destination's file name in lower case, such as `.jsonl`."""
    return PurePath(shown(output)).suffix.lower()


@contextmanager
def replacing(output: str) -> Iterator[BinaryIO]:
    """Open a file that takes the place of `output` when the block ends. After an error, `output` is as it was."""
    try:
        with _staged(output) as file:
            yield file
    except (OSError, pa.ArrowInvalid) as error:
        cause = getattr(error, "strerror", None) or str(error).replace(output, shown(output))
        raise TokentapeError(f"Can't write {shown(output)}: {cause}.") from None


def _staged(output: str) -> AbstractContextManager[BinaryIO]:
    if not is_uri(output):
        return atomic_write(Path(output))
    system, path = fs.FileSystem.from_uri(output)
    if system.type_name == "local":
        return atomic_write(Path(path))
    return _uploaded(system, path)


@contextmanager
def _uploaded(system: fs.FileSystem, path: str) -> Iterator[BinaryIO]:
    """Closing an upload completes it, even after an error, so the export is made on this machine first."""
    with tempfile.TemporaryFile() as file:
        yield file
        file.seek(0)
        with system.open_output_stream(path, compression=None) as target:
            while chunk := file.read(_CHUNK_BYTES):
                target.write(chunk)
