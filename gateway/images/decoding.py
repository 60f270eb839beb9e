"""Turns an image that a harness sent into the file that is stored, and that the engine and the trainer both get.

Engines and trainers disagree on transparency and on EXIF rotation. So a file is kept only if it has neither.
"""

import base64
import io

import msgspec
import PIL.Image
import PIL.ImageOps
from PIL.ExifTags import Base as ExifTag

from gateway import limits
from gateway.images.sent import ImageJson
from recorder.images import ImageFile, digest_of

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
_INLINE_ONLY = "isn't inline. Send it as base64, since the gateway fetches no URL and opens no path or file id"


class UnusableImage(Exception):
    """An image can't be shown to the model. The message completes a sentence that begins with the image's name."""


class _ImageUrl(msgspec.Struct):
    url: str


def decode_image(source: ImageJson) -> ImageFile:
    """Decode an image whole, which proves it sound, and give the file to record. Raises `UnusableImage`."""
    data = _file_in(source)
    try:
        with PIL.Image.open(io.BytesIO(data), formats=_FORMATS) as image:
            if image.width * image.height > limits.IMAGE_PIXELS:
                raise PIL.Image.DecompressionBombError
            image.load()
            if _is_plain(image):
                return ImageFile(data, digest_of(data), image.width, image.height)
            return as_png(_on_white(PIL.ImageOps.exif_transpose(image)))
    except PIL.Image.DecompressionBombError:
        raise UnusableImage(f"has more than {limits.IMAGE_PIXELS:,} pixels. Scale it down") from None
    except PIL.UnidentifiedImageError:
        raise UnusableImage(f"is corrupt, or in none of the formats {', '.join(_FORMATS)}") from None
    except Exception as error:  # Pillow's decoders raise many kinds.
        raise UnusableImage(f"is corrupt: {error}") from None


def as_png(image: PIL.Image.Image) -> ImageFile:
    """Encode an RGB image that has no metadata."""
    file = io.BytesIO()
    image.save(file, "PNG")
    data = file.getvalue()
    return ImageFile(data, digest_of(data), image.width, image.height)


def _file_in(source: ImageJson) -> bytes:
    try:
        sent = msgspec.json.decode(source.json, type=str | _ImageUrl)
    except ValueError:
        raise UnusableImage(_INLINE_ONLY) from None
    encoded = sent if isinstance(sent, str) else sent.url
    if not source.is_base64:
        header, _, encoded = encoded.partition(",")
        if not (header.startswith("data:") and header.endswith(";base64")):
            raise UnusableImage(_INLINE_ONLY)
    try:
        return base64.b64decode(encoded)
    except ValueError as error:
        raise UnusableImage(f"isn't valid base64: {error}") from None


def _is_plain(image: PIL.Image.Image) -> bool:
    """Whether every reader gets the same pixels from this file."""
    return (
        image.format in ("PNG", "JPEG")
        and image.mode == "RGB"
        and not image.has_transparency_data
        and not getattr(image, "is_animated", False)
        and image.getexif().get(ExifTag.Orientation, 1) == 1
    )


def _on_white(image: PIL.Image.Image) -> PIL.Image.Image:
    if image.mode.startswith("I;16"):  # Converting would clip these shades of grey, and not scale them.
        image = image.point(lambda shade: shade / 257)
    with_alpha = image.convert("RGBA")
    flat = PIL.Image.new("RGB", image.size, "white")
    flat.paste(with_alpha, mask=with_alpha)
    return flat
