"""A shard's lock file, which shows whether its writer is alive on this host.

The writer holds the lock exclusively, and the operating system releases it however the writer ends. A reader holds it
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
    file = shard.with_suffix(".lock").open("a+b")
    while not _try_lock(file, fcntl.LOCK_EX):
        if not _try_lock(file, fcntl.LOCK_SH):
            file.close()
            return None
        fcntl.flock(file, fcntl.LOCK_UN)
        time.sleep(_RETRY_SECONDS)
    return file


def unlock(file: BinaryIO) -> None:
    """Release a lock. Closing its file wouldn't do that while a forked child still has the file open."""
    with file:
        fcntl.flock(file, fcntl.LOCK_UN)


@contextmanager
def writers_kept_out(shard: Path) -> Iterator[bool]:
    """Tell whether a shard has no writer on this host. If it has none, none starts until the block has ended."""
    path = shard.with_suffix(".lock")
    if not path.exists():
        yield True
        return
    file = path.open("rb")
    try:
        yield _try_lock(file, fcntl.LOCK_SH)
    finally:
        unlock(file)


def _try_lock(file: BinaryIO, kind: int) -> bool:
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
