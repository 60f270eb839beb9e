"""Disk space that is set aside beside a shard, since SQLite needs room even to delete.

The reserve is as large as the write-ahead log, which has to be copied into the shard before its space can be reused,
plus some room to work in. Pruning spends it, and so does a writer that closes its shard.
"""

import fcntl
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_STEP_BYTES = 64 << 10
_LEAST_BYTES = 256 << 10
_MOST_BYTES = 64 << 20
_SHARD_TO_WORKING_ROOM = 16


class Reserve:
    """A shard's reserve file, which is also the lock by which its writer and a prune take turns. Close it after use."""

    def __init__(self, shard: Path) -> None:
        self._shard = shard
        self._log = shard.with_name(f"{shard.name}-wal")
        self._file = reserve_file(shard).open("ab", buffering=0)

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Keep the shard's other users from writing while the block lasts.

        SQLite before 3.51.3 can lose a commit that one process makes just as another begins a checkpoint.
        """
        fcntl.flock(self._file, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.flock(self._file, fcntl.LOCK_UN)

    def missing_bytes(self) -> int:
        """How much smaller the reserve is than it should be."""
        return max(0, wanted_bytes(_size(self._shard), _size(self._log)) - os.fstat(self._file.fileno()).st_size)

    def fill(self) -> None:
        """Grow the reserve to its size, or as far as the disk allows."""
        with suppress(OSError):
            for _ in range(0, self.missing_bytes(), _STEP_BYTES):
                self._file.write(os.urandom(_STEP_BYTES))  # Zeros take no space on a disk that compresses.

    def spend(self) -> None:
        """Give the space back to the disk."""
        self._file.truncate(0)

    def close(self) -> None:
        """Close the file, which stays as large as it is."""
        self._file.close()


def reserve_file(shard: Path) -> Path:
    """Where a shard's reserve lies."""
    return shard.with_name(shard.stem.replace("shard", "reserve", 1))


def wanted_bytes(shard_bytes: int, log_bytes: int = 0) -> int:
    """How large the reserve of a shard should be."""
    wanted = min(_LEAST_BYTES + log_bytes + shard_bytes // _SHARD_TO_WORKING_ROOM, _MOST_BYTES)
    return math.ceil(wanted / _STEP_BYTES) * _STEP_BYTES


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0
