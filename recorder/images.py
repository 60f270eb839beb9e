"""Images as they are recorded. Messages and streams name an image by its digest, and its bytes are kept once."""

import base64
import hashlib
from collections.abc import Mapping
from dataclasses import dataclass

from msgspec import Struct

ImageBytes = Mapping[str, bytes]
"""The PNG or JPEG file of each image, by its digest."""


@dataclass(frozen=True)
class ImageFile:
    """An upright RGB image that is ready to be stored, as the bytes of a PNG or a JPEG."""

    data: bytes
    digest: str
    width: int
    height: int


class Image(Struct, frozen=True, gc=False):
    """An image in a message.

    Args:
        digest: The SHA-256 of its stored bytes, in hexadecimal.
        width: Its width in pixels.
        height: Its height in pixels.
        offset: How many characters of the message's text come before it.
    """

    digest: str
    width: int
    height: int
    offset: int = 0


class PlacedImage(Struct, frozen=True, gc=False):
    """An image in a stream, with the run of ids that stands for it there.

    The run is all that the model's processor puts in place of the one placeholder which the chat template prints.

    Args:
        digest: The SHA-256 of its stored bytes, in hexadecimal. It is the image's key in `Trajectory.image_bytes`.
        start: The position of the run's first id.
        end: The position after its last.
        width: The width of the stored image in pixels, before the model's processor resizes it.
        height: Its height.
    """

    digest: str
    start: int
    end: int
    width: int
    height: int


def digest_of(data: bytes) -> str:
    """The name under which an image with these bytes is recorded."""
    return hashlib.sha256(data).hexdigest()


def media_type(data: bytes) -> str:
    """The media type of a stored image, which is always a PNG or a JPEG."""
    return "image/png" if data.startswith(b"\x89PNG") else "image/jpeg"


def data_url(data: bytes) -> str:
    """A stored image as a `data:` URL."""
    return f"data:{media_type(data)};base64,{base64.b64encode(data).decode()}"
