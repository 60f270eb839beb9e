"""Where an export goes: a path, or any URI that pyarrow has a file system for. It appears whole or not at all."""

import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePath
from typing import BinaryIO

import pyarrow as pa
from pyarrow import fs

from recorder.errors import TokentapeError
from recorder.files import atomic_write

_CHUNK_BYTES = 8 << 20


def shown(output: str) -> str:
    """Without the credentials and options that a URI may hold."""
    return re.sub(r"(?<=://).*@", "", output.partition("?")[0]) if "://" in output else output


def ending(output: str) -> str:
    return PurePath(shown(output)).suffix.lower()


@contextmanager
def replacing(output: str) -> Iterator[BinaryIO]:
    try:
        system, path = fs.FileSystem.from_uri(output) if "://" in output else (fs.LocalFileSystem(), output)
        with atomic_write(Path(path)) if system.type_name == "local" else _uploaded(system, path) as file:
            yield file
    except (OSError, pa.ArrowInvalid) as error:
        cause = getattr(error, "strerror", None) or str(error).replace(output, shown(output))
        raise TokentapeError(f"Can't write {shown(output)}: {cause}.") from None


@contextmanager
def _uploaded(system: fs.FileSystem, path: str) -> Iterator[BinaryIO]:
    """Closing an upload completes it, even after an error, so the export is made on this machine first."""
    with tempfile.TemporaryFile() as file:
        yield file
        file.seek(0)
        with system.open_output_stream(path, compression=None) as target:
            while chunk := file.read(_CHUNK_BYTES):
                target.write(chunk)
