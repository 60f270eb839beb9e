"""Attachments as a harness sent them: images, and any other part of a message that isn't text.

An API's translation only finds them. Whether the model is shown one, or a note in its place, is decided afterwards.
"""

import secrets
from collections.abc import Iterable

import msgspec
import xxhash
from msgspec import structs

from recorder.images import Image
from recorder.messages import Message, Role

_SEED = secrets.randbits(64)  # The hash isn't cryptographic, so it at least differs in each process.


class ImageJson:
    """The JSON that holds one image, as a view of the request's body.

    It is a URL or an object with a `url`, or with `is_base64` a string that is nothing but the file's base64.
    """

    def __init__(self, json: msgspec.Raw, *, is_base64: bool = False) -> None:
        self.json = json
        self.is_base64 = is_base64

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ImageJson) and self.json == other.json

    def fingerprint(self) -> bytes:
        """A hash by which a replayed image is known without decoding it."""
        return xxhash.xxh3_128_digest(memoryview(self.json), _SEED)


class Attachment(Image, frozen=True, kw_only=True):
    """A part that hasn't been read yet. It stands among its message's images until an `ImageReader` replaces it."""

    kind: str
    """Its type in the harness's API."""
    source: ImageJson | None
    """None unless it is an image."""


def attachment(kind: str, source: ImageJson | None = None) -> Attachment:
    """Make the attachment for a part of the type `kind`."""
    return Attachment("", 0, 0, kind=kind, source=source)


def message_of(role: Role, parts: Iterable[str | Image], call_id: str = "") -> Message:
    """Make a message of texts and images. Texts that follow one another each get a line, as in any message."""
    pieces: list[str] = []
    images = []
    length = 0
    follows_text = False
    for part in parts:
        if isinstance(part, Image):
            images.append(structs.replace(part, offset=length))
            follows_text = False
        elif part:
            pieces.append(f"\n{part}" if follows_text else part)
            length += len(pieces[-1])
            follows_text = True
    return Message(role, "".join(pieces), call_id=call_id, images=tuple(images))
