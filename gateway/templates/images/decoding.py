"""Turns an image that a harness sent into the file that is stored, and that the engine and the trainer both get.

Engines and trainers disagree on transparency and on EXIF rotation. So a file is kept only if it has neither.

Any other PNG, JPEG, WebP, GIF or BMP is turned upright, flattened onto white and encoded once as a PNG. Of an
animation, the first frame is kept.

It comes as `image_url`, `input_image`, an `image` block or a `computer_call_output`. `detail` has no effect.
"""

import base64
import io
from collections.abc import Iterator
from contextlib import contextmanager

import msgspec
import PIL.Image
import PIL.ImageOps
from PIL.ExifTags import Base as ExifTag

from gateway import limits
from gateway.templates.images.sent import ImageJson
from recorder.messages import ImageFile, digest_of

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
_INLINE_ONLY = "Send it as base64, since the gateway fetches no URL and opens no path or file id."


class UnusableImage(Exception):
    """An image can't be shown to the model.

    Args:
        fault: Completes a sentence about the image, such as "is corrupt". The model may read it.
        remedy: What more the harness's author needs to know.
    """

    def __init__(self, fault: str, remedy: str = "") -> None:
        super().__init__(fault)
        self.fault = fault
        self.remedy = remedy


class _ImageUrl(msgspec.Struct):
    url: str


def stated_size(source: ImageJson) -> tuple[int, int]:
    """The width and height in an image's header. A PNG's checksums are tested too. Raises `UnusableImage`."""
    with _opened(_file_in(source)) as image:
        image.verify()
        return image.size


def decode_image(source: ImageJson) -> ImageFile:
    """Decode an image whole, which proves it sound, and give the file to record. Raises `UnusableImage`."""
    data = _file_in(source)
    with _opened(data) as image:
        image.load()
        if _is_plain(image):
            return ImageFile(data, digest_of(data), image.width, image.height)
        return as_png(_on_white(PIL.ImageOps.exif_transpose(image)))


def as_png(image: PIL.Image.Image) -> ImageFile:
    """Encode an RGB image that has no metadata."""
    file = io.BytesIO()
    image.save(file, "PNG")
    data = file.getvalue()
    return ImageFile(data, digest_of(data), image.width, image.height)


@contextmanager
def _opened(data: bytes) -> Iterator[PIL.Image.Image]:
    try:
        with PIL.Image.open(io.BytesIO(data), formats=_FORMATS) as image:
            if image.width * image.height > limits.IMAGE_PIXELS:
                raise PIL.Image.DecompressionBombError
            yield image
    except PIL.Image.DecompressionBombError:
        raise UnusableImage(f"has more than {limits.IMAGE_PIXELS:,} pixels", "Scale it down.") from None
    except PIL.UnidentifiedImageError:
        raise UnusableImage(f"is corrupt, or in none of the formats {', '.join(_FORMATS)}") from None
    except Exception as error:  # Pillow's decoders raise many kinds.
        raise UnusableImage("is corrupt", f"Pillow says: {error}.") from None


def _file_in(source: ImageJson) -> bytes:
    try:
        sent = msgspec.json.decode(source.json, type=str | _ImageUrl)
    except ValueError:
        raise UnusableImage("isn't inline", _INLINE_ONLY) from None
    encoded = sent if isinstance(sent, str) else sent.url
    if not source.is_base64:
        header, _, encoded = encoded.partition(",")
        if not (header.startswith("data:") and header.endswith(";base64")):
            raise UnusableImage("isn't inline", _INLINE_ONLY)
    try:
        return base64.b64decode(encoded)
    except ValueError:
        raise UnusableImage("isn't valid base64") from None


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
