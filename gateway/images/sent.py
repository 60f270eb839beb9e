"""Images as a harness sent them. An API's translation only finds them, and leaves their JSON undecoded."""

import hashlib
from collections.abc import Iterable

import msgspec

from recorder.images import Image
from recorder.messages import Message, Role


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
        return hashlib.sha256(memoryview(self.json)).digest()


class SentImage(Image, frozen=True, kw_only=True):
    """An image that hasn't been read yet, and so has no digest or size. `read_images` replaces it."""

    source: ImageJson


def message_of(role: Role, parts: Iterable[str | ImageJson], call_id: str = "") -> Message:
    """Make a message of texts and images. Texts that follow one another each get a line, as in any message."""
    pieces: list[str] = []
    images = []
    length = 0
    follows_text = False
    for part in parts:
        if isinstance(part, ImageJson):
            images.append(SentImage("", 0, 0, length, source=part))
            follows_text = False
        elif part:
            pieces.append(f"\n{part}" if follows_text else part)
            length += len(pieces[-1])
            follows_text = True
    return Message(role, "".join(pieces), call_id=call_id, images=tuple(images))
