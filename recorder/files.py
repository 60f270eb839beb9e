"""Files: writing one that readers see whole or not at all, naming one by a path or a URI, and caching."""

import hashlib
import os
import re
import shutil
import socket
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import BinaryIO

_CACHED_SECONDS = 14 * 86_400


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


def cache_folder(location: str, *variant: str) -> Path:
    """The folder in which this host keeps what it has derived from an archive or a read-only store.

    The folders of other places are removed once they haven't been used for two weeks.
    """
    home = os.path.expanduser("~")  # noqa: PTH111 (pathlib raises for a user without a home)
    caches = Path(os.environ.get("XDG_CACHE_HOME") or f"{home}/.cache")
    root = Path(os.environ.get("TOKENTAPE_CACHE") or caches / "tokentape")
    with suppress(OSError):
        root.mkdir(parents=True, exist_ok=True)
    if not (root.is_dir() and os.access(root, os.W_OK)):
        root = Path(_cache_of_the_process().name)
    # Hosts may share a home, and SQLite's locks don't reliably cross them.
    key = socket.gethostname(), location if is_uri(location) else os.path.realpath(location), variant
    own = root / f"{hashlib.sha256(ascii(key).encode()).hexdigest()[:32]}.tokentape-index"
    with suppress(OSError):  # On a full disk, whoever writes there says so.
        own.mkdir(0o700, exist_ok=True)
        os.utime(own)
    for folder in root.glob(f"*{own.suffix}"):
        with suppress(OSError):  # Another process may be at it too.
            if folder.stat().st_mtime < time.time() - _CACHED_SECONDS:
                shutil.rmtree(folder)
    return own


@cache
def _cache_of_the_process() -> TemporaryDirectory[str]:
    return TemporaryDirectory(prefix="tokentape-")
