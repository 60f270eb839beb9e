"""Working on a shard on another disk, as a last resort when its own is full and it has no reserve to spend."""

import logging
import os
import shutil
import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from recorder.errors import StoreError
from recorder.files import atomic_write
from recorder.store import connections

log = logging.getLogger("tokentape")


def fits_elsewhere(shard: Path) -> bool:
    """Whether `TMPDIR` names a folder on another disk, with room for the shard and for work on it.

    The default folder is never used. It often vanishes with the job, and for a while it would hold the only copy.
    """
    if not os.environ.get("TMPDIR"):
        return False
    folder = Path(tempfile.gettempdir())
    if shard.is_symlink() or folder.stat().st_dev == shard.stat().st_dev:
        return False
    size = sum(path.stat().st_size for path in (shard, *connections.log_files(shard)) if path.exists())
    return shutil.disk_usage(folder).free > 2 * size


@contextmanager
def moved_elsewhere(shard: Path) -> Iterator[None]:
    """Move a shard that has no writer into the folder for temporary files, while the block lasts.

    A link takes its place, so the store is whole at every moment, even if this process is killed.
    """
    moved = Path(tempfile.mkdtemp(prefix="tokentape-")).absolute() / shard.name
    log.warning("The disk is full, so %s is pruned at %s and then moved back.", shard, moved)
    old_log_files = connections.log_files(shard)
    _copy(shard, moved)
    link = shard.with_name(f".{shard.name}.link")
    link.unlink(missing_ok=True)
    link.symlink_to(moved)
    link.replace(shard)
    for path in old_log_files:
        path.unlink(missing_ok=True)
    try:
        yield
    finally:
        _move_back(moved, shard)


def _copy(shard: Path, copy: Path) -> None:
    source = connections.connect_for_reading(shard, is_used_elsewhere=False, is_damaged=False)
    with closing(source), closing(sqlite3.connect(copy)) as target:
        source.backup(target)


def _move_back(moved: Path, shard: Path) -> None:
    try:
        with closing(connections.connect_for_writing(moved)) as db:
            is_busy, _, _ = db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()
        if is_busy:
            raise OSError("another program is reading it")
        with moved.open("rb") as source, atomic_write(shard) as target:
            shutil.copyfileobj(source, target)
    except (OSError, sqlite3.Error) as error:
        raise StoreError(
            f"Can't move {moved} back: {error}. {shard} is a link to it. Move the files of that folder into the store."
        ) from error
    shutil.rmtree(moved.parent)
