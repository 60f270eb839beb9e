"""Who is using a shard: lock files show that on this host, and claims show it to the others.

The writer holds a lock exclusively, and the operating system releases it however the writer ends. A reader holds it
shared for a moment, to learn that there is no writer. A writer that meets only readers waits for them.

Locks and SQLite's shared memory may not cross hosts, but a file's name does. A claim is an empty file beside the shard,
such as `shard-000.writer@node-7`, so it can be made on a full disk. Whoever ends cleanly removes its own. One that is
left over binds other hosts only, since on its own host the lock tells more.
"""

import fcntl
import math
import os
import socket
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, Literal
from urllib.parse import quote, unquote

from recorder.errors import StoreError

_RETRY_SECONDS = 0.005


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


Role = Literal["writer", "pruner"]


class ShardTaken(StoreError):
    """Another gateway or another host has the shard."""


def own_claim(shard: Path, role: Role) -> Path:
    """The file with which this host claims a shard, whether or not it exists."""
    return shard.with_name(f"{shard.stem}.{role}@{quote(socket.gethostname(), safe='')}")


def has_writers_claim(shard: Path) -> bool:
    """Whether a writer on any host has opened the shard, and hasn't closed it."""
    return any(shard.parent.glob(f"{shard.stem}.writer@*"))


def other_host(shard: Path) -> str | None:
    """The name of another host that may be using the shard, if there is one."""
    return next(map(_host_of, _claims_of_others(shard)), None)


def refuse_other_hosts(shard: Path) -> None:
    """Raise ShardTaken if another host may be using the shard."""
    if host := other_host(shard):
        raise ShardTaken(
            f"{shard} was opened on the host {host} and hasn't been closed, so it may still be in use there. "
            f"Using it from {socket.gethostname()} too would lose turns. Run this on {host}, or give --take-over if "
            "you are sure that what ran there has ended."
        )


def claim(shard: Path, role: Role, take_over: bool) -> Path:
    """Claim a shard for this host until the returned file is removed. `take_over` ends the claims of other hosts.

    The claim is made before the others are looked for, so of two hosts that come at once, at most one gets the shard.
    """
    own = own_claim(shard, role)
    own.touch()
    if take_over:
        for path in _claims_of_others(shard):
            path.unlink(missing_ok=True)
    try:
        refuse_other_hosts(shard)
    except ShardTaken:
        own.unlink(missing_ok=True)
        raise
    return own


def _claims_of_others(shard: Path) -> list[Path]:
    this_host = socket.gethostname()
    return [path for path in shard.parent.glob(f"{shard.stem}.*@*") if _host_of(path) != this_host]


def _host_of(claim_file: Path) -> str:
    return unquote(claim_file.name.partition("@")[2])


def try_to_take(path: Path, take_over: bool, held: ExitStack) -> bool:
    """Become the one writer of a file until `held` is closed. Returns False if this host has another."""
    if not take_over:
        refuse_other_hosts(path)  # This comes first, since a lock that does cross hosts wouldn't name the host.
    lock = _lock(path.with_suffix(".lock"))
    if not lock:
        return False
    held.callback(unlock, lock)
    held.callback(claim(path, "writer", take_over).unlink, missing_ok=True)
    return True


_STEP_BYTES = 64 << 10
_LEAST_BYTES = 256 << 10
_MOST_BYTES = 64 << 20
_SHARD_TO_WORKING_ROOM = 16


class Reserve:
    """Disk space that is set aside beside a shard, since SQLite needs room even to delete. Close it after use.

    It is as large as the write-ahead log, which has to be copied into the shard before its space can be reused, plus
    some room to work in. Pruning spends it, and so does a writer that closes its shard. Its file is also the lock by
    which those two take turns.
    """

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
