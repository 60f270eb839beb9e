"""Files: writing one that readers see whole or not at all, and naming one by a path or a URI."""

import os
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Open a temporary file that takes the place of `path` once the block has ended and the file is on disk.

    Missing folders are made. If the block raises, `path` stays as it was and the temporary file is removed.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with unfinished.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)


def is_uri(location: str) -> bool:
    """Whether a location names a file system, as `s3://bucket/run` does."""
    return "://" in location


def shown(location: str | os.PathLike[str]) -> str:
    """Name a location for a message, without the credentials and options that a URI may hold."""
    location = os.fspath(location)
    if not is_uri(location):
        return location
    without_options = location.partition("?")[0]
    return re.sub(r"(?<=://).*@", "", without_options)
