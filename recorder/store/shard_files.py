"""A store's shards as files: which of them it ought to have, and how each is opened.

Each shard has an entry such as `shards/000`, made after the shard itself, so that a lost one is noticed. It holds the
address of the last gateway there. One file for each shard lets several writers, and stores that are copied into one
folder, keep all the entries.
"""

import os
import re
import sqlite3
from contextlib import closing, suppress
from pathlib import Path

from recorder.errors import DamagedStore
from recorder.files import atomic_write
from recorder.store import schema
from recorder.store.migration import migrate

_SMALLEST_DATABASE_BYTES = 512
_OWN_NAME = re.compile(r"shard-([0-9]{3}|[1-9][0-9]{3,})\.(sqlite(-wal|-shm)?|lock)")  # As a writer spells it.


def shard_numbers(store: Path) -> list[int]:
    """The numbers of the shards that a store has or has had, in order."""
    lock_names = [path.name for path in store.glob("shard-*.lock")]  # A writer makes the folder before its lock.
    names = [path.name for path in store.glob("shard-*.sqlite*")]
    if _folder(store).is_dir():
        names += [f"shard-{path.name}.sqlite" for path in _folder(store).iterdir()]
    else:  # Each writer leaves a lock file too.
        names += lock_names
    matches = (_OWN_NAME.fullmatch(name) for name in names)
    return sorted({int(match[1]) for match in matches if match})


def shard_paths(store: Path) -> list[Path]:
    """Every shard that a store has, under whatever name it was copied in, and the paths of those that it has lost."""
    expected = {schema.shard_path(store, number) for number in shard_numbers(store)}
    return sorted(expected.union(store.glob("shard-*.sqlite")))


def begin(store: Path) -> None:
    """Make a store's folder, and enter the shards that are already there or have been."""
    numbers = shard_numbers(store)
    _folder(store).mkdir(parents=True, exist_ok=True)
    for number in numbers:
        if not _entry(schema.shard_path(store, number)).exists():
            _entry(schema.shard_path(store, number)).touch()


def enter(shard: Path, address: str | None) -> None:
    """Note that a shard exists, and at which fixed address its gateway listens, if at any."""
    with atomic_write(_entry(shard)) as file:
        file.write((address or "").encode())


def last_address(shard: Path) -> str | None:
    """The fixed address of the gateway that last took a shard. None if it had none."""
    if not _entry(shard).exists():
        return None
    return _entry(shard).read_text(errors="replace") or None


def last_shard_at(store: Path, address: str) -> int | None:
    """The number of the shard that a gateway at this address last took, unless another has taken it since."""
    times = {}
    for number in shard_numbers(store):
        shard = schema.shard_path(store, number)
        if last_address(shard) == address:
            times[number] = _entry(shard).stat().st_mtime_ns
    return max(times, key=times.__getitem__, default=None)


def require_present(shard: Path) -> None:
    """Raise DamagedStore if a shard's file is missing or empty. SQLite would take either for a new database."""
    if not shard.exists():
        raise lost(shard, "it is missing")
    if shard.stat().st_size < _SMALLEST_DATABASE_BYTES:
        raise lost(shard, "it is empty")


def lost(shard: Path, cause: str) -> DamagedStore:
    """Make the error for a shard of which nothing is left, which says how to go on without it."""
    return DamagedStore(
        f"{schema.damaged(shard, cause)} Put the shard back, or give it up by removing {shard.with_suffix('.*')} and "
        f"{_entry(shard)}."
    )


def commits_file(shard: Path) -> Path:
    """Where a shard's writer notes how many commits it has acknowledged. SQLite can't tell a log that is cut short."""
    return shard.with_suffix(".commits")


def acknowledged_commits(shard: Path) -> int | None:
    """How many commits the shard has to have. None if that isn't noted."""
    with suppress(FileNotFoundError):
        return int.from_bytes(commits_file(shard).read_bytes()[:8], "little")
    return None


def behind(shard: Path) -> DamagedStore:
    """Make the error for a shard that lacks its newest commits."""
    cause = f"its newest commits were in {shard.name}-wal, which is missing, cut short or changed"
    return DamagedStore(
        f"{schema.damaged(shard, cause)} Copy the store again, with that file, or give those commits up by making "
        f"{commits_file(shard)} an empty file."
    )


def _folder(store: Path) -> Path:
    return store / "shards"


def _entry(shard: Path) -> Path:
    return _folder(shard.parent) / shard.stem.removeprefix("shard-")


_BUSY_SECONDS = 60  # Pruning writes to a shard too, a little at a time.
_WAL_BYTES_KEPT = 64 << 20
_WITHOUT_INDEX = "mode=ro&vfs=unix-none"


def connect_for_reading(path: Path, is_used_elsewhere: bool = False, is_damaged: bool = False) -> sqlite3.Connection:
    """Connect to a shard, in a transaction that holds a snapshot of it.

    Even a reader writes to SQLite's index of the write-ahead log. It keeps the index in memory instead if the disk is
    full or read-only, or if the shard `is_used_elsewhere`, since it would rebuild the index under that host's writer.
    """
    if is_used_elsewhere or not os.access(path.parent, os.W_OK):
        return _begin_reading(path, _touching_nothing(path), is_damaged)
    try:
        return _begin_reading(path, "mode=ro", is_damaged)
    except sqlite3.OperationalError as error:
        if not (schema.is_full(error) or error.sqlite_errorcode == sqlite3.SQLITE_CANTOPEN):
            raise
    return _begin_reading(path, _touching_nothing(path), is_damaged)


def _touching_nothing(path: Path) -> str:
    log, index = log_files(path)
    if not log.exists():
        return "immutable=1"
    if index.exists():
        return "mode=ro&readonly_shm=1"
    return "mode=ro" if os.access(path.parent, os.W_OK) else _WITHOUT_INDEX  # It has no writer.


def _begin_reading(path: Path, options: str, is_damaged: bool) -> sqlite3.Connection:
    db = sqlite3.connect(f"{path.absolute().as_uri()}?{options}", uri=True, isolation_level=None)
    try:
        db.row_factory = sqlite3.Row
        if options == _WITHOUT_INDEX:  # Only in this mode does SQLite read a log without making a file for its index.
            db.execute("PRAGMA locking_mode = EXCLUSIVE")
        if is_damaged:
            db.execute("PRAGMA writable_schema = ON")  # Without it, SQLite refuses a file that has lost its end.
        db.execute("BEGIN")
        db.execute("PRAGMA user_version").fetchone()  # The first read fixes the snapshot.
    except BaseException:
        db.close()
        raise
    return db


def log_files(path: Path) -> tuple[Path, Path]:
    """Where SQLite keeps a shard's write-ahead log, and its index of that log."""
    real = path.resolve()
    return real.with_name(f"{real.name}-wal"), real.with_name(f"{real.name}-shm")


def connect_for_writing(path: Path) -> sqlite3.Connection:
    """Connect to a shard without becoming its writer. Each commit is on the disk when it returns."""
    db = sqlite3.connect(path, timeout=_BUSY_SECONDS, check_same_thread=False)
    try:
        db.executescript(
            f"PRAGMA journal_mode = WAL; PRAGMA journal_size_limit = {_WAL_BYTES_KEPT}; PRAGMA foreign_keys = ON;"
            "PRAGMA synchronous = FULL;"
        )
    except BaseException:
        db.close()
        raise
    return db


def create(path: Path) -> None:
    """Make a new shard, which the caller has locked. It appears with its tables, so an empty one is always damage."""
    unfinished = path.with_name(f".{path.name}.partial")
    unfinished.unlink(missing_ok=True)
    with closing(sqlite3.connect(unfinished)) as db:
        db.execute("PRAGMA journal_mode = OFF")
        db.execute("PRAGMA auto_vacuum = INCREMENTAL")  # It can't be switched on later.
        migrate(db, path)
        db.execute("PRAGMA journal_mode = WAL")
    unfinished.replace(path)
