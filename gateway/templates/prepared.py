"""A tokenizer as a gateway has prepared and tested it, kept in the store so that the next start needn't do so again."""

import contextlib
import hashlib
from importlib.metadata import distributions
from pathlib import Path

import msgspec

from gateway.templates.files import ModelFiles
from recorder.files import atomic_write

_LIBRARIES = ("tokentape", "tokenizers", "fastokens")
_DIGEST_BYTES = hashlib.sha256().digest_size


class Prepared(msgspec.Struct):
    """All that a vocabulary needs, once fastokens is known to agree with tokenizers on it."""

    tokenizer_json: str
    mark: str
    """The guards' mark in the process that wrote it, which `tokenizer_json` holds."""
    added: dict[str, int]
    special: set[str]
    size: int


def prepared_path(store: Path, files: ModelFiles) -> Path:
    """Where a store keeps this tokenizer. The name changes with the model's files, and with the libraries' releases."""
    releases = [installed.version for name in _LIBRARIES for installed in distributions(name=name)]
    digest = hashlib.sha256(files.tokenizer_json)
    digest.update(msgspec.json.encode([files.tokenizer_config, releases]))
    return store / "cache" / f"tokenizer-{digest.hexdigest()[:32]}"


def load_prepared(path: Path) -> Prepared | None:
    """Read what `save_prepared` wrote. None if it is missing or damaged, since it can always be made again."""
    with contextlib.suppress(OSError, msgspec.DecodeError):
        content = memoryview(path.read_bytes())
        if hashlib.sha256(content[_DIGEST_BYTES:]).digest() == content[:_DIGEST_BYTES]:
            return msgspec.msgpack.decode(content[_DIGEST_BYTES:], type=Prepared)
    return None


def save_prepared(path: Path, prepared: Prepared) -> None:
    """Write it behind its digest. A disk that has no room for it stops nothing."""
    content = msgspec.msgpack.encode(prepared)
    with contextlib.suppress(OSError), atomic_write(path) as file:
        file.write(hashlib.sha256(content).digest() + content)
