"""A shard's lock files, which show whether its writer is alive on this host, and whether it is about to stop.

The writer holds a lock exclusively, and the operating system releases it however the writer ends. A reader holds it
shared for a moment, to learn that there is no writer. A writer that meets only readers waits for them.
"""

import fcntl
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

_RETRY_SECONDS = 0.005


def lock_for_writing(shard: Path) -> BinaryIO | None:
    """Lock a shard until the returned file is given to `unlock`. Returns None if another writer has it."""
    return _lock(shard.with_suffix(".lock"))


def lock_as_stopping(shard: Path) -> BinaryIO | None:
    """Show that a shard's writer is about to let it go, until the returned file is given to `unlock`."""
    return _lock(shard.with_suffix(".stopping"))


def unlock(file: BinaryIO) -> None:
    """Release a lock. Closing its file wouldn't do that while a forked child still has the file open."""
    with file:
        fcntl.flock(file, fcntl.LOCK_UN)


@contextmanager
def writers_kept_out(shard: Path, lock: str = ".lock") -> Iterator[bool]:
    """Tell whether no writer on this host has a shard's `lock`. If so, none takes it until the block has ended."""
    if not shard.with_suffix(lock).exists():
        yield True
        return
    file = shard.with_suffix(lock).open("rb")
    try:
        yield _try_lock(file, fcntl.LOCK_SH)
    finally:
        unlock(file)


def has_writer(shard: Path) -> bool:
    """Whether a shard's writer is alive on this host."""
    with writers_kept_out(shard) as has_none:
        return not has_none


def is_stopping(shard: Path) -> bool:
    """Whether a shard's writer is only finishing what it has begun."""
    with writers_kept_out(shard, ".stopping") as is_free:
        return not is_free


def _lock(path: Path) -> BinaryIO | None:
    file = path.open("a+b")
    while not _try_lock(file, fcntl.LOCK_EX):
        if not _try_lock(file, fcntl.LOCK_SH):
            file.close()
            return None
        fcntl.flock(file, fcntl.LOCK_UN)
        time.sleep(_RETRY_SECONDS)
    return file


def _try_lock(file: BinaryIO, kind: int) -> bool:
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
