"""Which shards a store ought to have, and how many commits each, so that whatever has been lost is noticed.

Each shard has an entry such as `shards/000`, made after the shard itself. It holds the address of the last gateway
there. One file for each shard lets several writers, and stores that are copied into one folder, keep all the entries.
"""

import re
from contextlib import suppress
from pathlib import Path

from recorder.errors import DamagedStore
from recorder.files import atomic_write
from recorder.store import schema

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
