"""Recognises data that goes on from earlier data, without keeping the earlier data."""

import secrets

import xxhash

_SEED = secrets.randbits(64)  # The hash isn't cryptographic, so it at least differs in each process.


class Prefix:
    """Stands for some bytes, by their `size` and a hash of 128 bits."""

    __slots__ = ("_digest", "size")

    def __init__(self, data: memoryview) -> None:
        self.size = len(data)
        self._digest = xxhash.xxh3_128_digest(data, _SEED)

    def begins(self, data: memoryview) -> bool:
        """Whether `data` starts with these bytes."""
        return xxhash.xxh3_128_digest(data[: self.size], _SEED) == self._digest
