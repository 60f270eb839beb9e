"""The pause and the announced version, kept in the store so that they outlast a restart."""

from pathlib import Path

import msgspec

from recorder.errors import StoreError
from recorder.files import atomic_write
from recorder.store.schema import explained


class SavedState(msgspec.Struct, frozen=True):
    """What the trainer last told the gateway."""

    paused: bool = False
    version: str | None = None
    check: bool = False
    """The last resume asked for the engines' weights to be checked."""


def load_state(store: Path, shard: int) -> SavedState:
    """The state that the last gateway on this shard was in. A front goes by its first replica's shard."""
    path = _path(store, shard)
    if not path.exists():
        return SavedState()
    try:
        with explained("read", path):
            return msgspec.json.decode(path.read_bytes(), type=SavedState)
    except msgspec.DecodeError as error:
        raise StoreError(
            f"{path} is damaged: {error}. Remove it, and tell the gateway its pause and version again."
        ) from None


def save_state(store: Path, shard: int, state: SavedState) -> None:
    """Replace the shard's state. It is on the disk when this returns."""
    path = _path(store, shard)
    with explained("write to", path), atomic_write(path) as file:
        file.write(msgspec.json.encode(state))


def _path(store: Path, shard: int) -> Path:
    return store / f"policy-{shard:03}.json"
