"""Turns a request's attachments into notes, or into the files that the store, the engine and the trainer all get.

Engines and trainers disagree on transparency and on EXIF rotation. So a file is kept only if it has neither.

Any other PNG, JPEG, WebP, GIF or BMP is turned upright, flattened onto white and encoded once as a PNG. Of an
animation, the first frame is kept.

It comes as `image_url`, `input_image`, an `image` block or a `computer_call_output`. `detail` has no effect.
"""

import asyncio
import base64
import io
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import chain
from operator import attrgetter
from weakref import WeakValueDictionary

import msgspec
import PIL.Image
import PIL.ImageOps
from PIL.ExifTags import Base as ExifTag
from zlib_ng import zlib_ng

from gateway import limits
from gateway.errors import ContextOverflow, TooLarge
from gateway.request import Request
from gateway.templates.images.runs import ImageRuns, UnservedVision
from gateway.templates.images.sent import (
    NO_VISION,
    Attachment,
    ImageJson,
    Note,
    UnusableImage,
    start_of_news,
    with_parts,
)
from recorder.messages import Image, ImageBytes, ImageFile, Role, digest_of
from recorder.store.writer import ShardWriter
from recorder.terms import Event
from recorder.turn import Turn

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
_INLINE_ONLY = "Send it as base64, since the gateway fetches no URL and opens no path or file id."
_PNG_SIGNATURE_BYTES = 8
_RGB_IN_ROWS = bytes([8, 2, 0, 0, 0])  # How a PNG's header ends if it has 8 bits a colour, no alpha and no interlacing.
_PLAIN_CHUNKS = re.compile(rb"IHDR(?:pHYs|sRGB|gAMA|cHRM|iCCP|sBIT)*+(?:IDAT)++IEND")
_ROW_FILTERS = 5
_DECODERS = ThreadPoolExecutor(2, thread_name_prefix="tokentape-images")  # Each may hold hundreds of megabytes.

_LONGEST_KIND = 40
_ONE_TOO_MANY = Note.of(f"comes after {limits.IMAGES:,} others, which is the limit", error=TooLarge)
_OVER_THE_BUDGET = Note.of(
    "comes with too many other large images",
    f"A request's new images may have {limits.NEW_IMAGES_PIXELS:,} pixels and {limits.NEW_IMAGES_BYTES >> 20} MiB.",
    TooLarge,
)
_MOST_FINGERPRINTS = 10 * limits.IMAGES


class _ImageUrl(msgspec.Struct):
    url: str


def stated_size(source: ImageJson) -> tuple[int, int]:
    """The width and height in an image's header. A PNG's checksums are tested too. Raises `UnusableImage`."""
    with _opened(_file_in(source)) as image:
        image.verify()
        return image.size


def decode_image(source: ImageJson) -> ImageFile:
    """Read an image to its end, which proves it sound, and give the file to record. Raises `UnusableImage`."""
    data = _file_in(source)
    with _opened(data) as image:
        if not _is_sound_plain_png(data, *image.size):
            image.load()
            if not _is_plain(image):
                return as_png(_on_white(PIL.ImageOps.exif_transpose(image)))
        return ImageFile(data, digest_of(data), image.width, image.height)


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


def _is_sound_plain_png(data: bytes, width: int, height: int) -> bool:
    """Whether a file is the usual screenshot, and would decode. Pillow has to judge any other.

    Such a PNG can fail only by its compression or by a row's unknown filter. Undoing the filters, which takes nine
    tenths of a decoder's time, can't fail, and so is left out.
    """
    if not (data.startswith(b"\x89PNG") and data[24:29] == _RGB_IN_ROWS):
        return False
    kinds = bytearray()
    packed = bytearray()
    position = _PNG_SIGNATURE_BYTES
    while position < len(data):  # A chunk is a length, a kind, its content and a checksum.
        start = position + 8
        end = start + int.from_bytes(data[position : position + 4])
        kinds += data[position + 4 : start]
        if kinds.endswith(b"IDAT"):
            packed += data[start:end]
        position = end + 4
    if position != len(data) or not _PLAIN_CHUNKS.fullmatch(kinds):
        return False

    row_bytes = 1 + 3 * width
    inflater = zlib_ng.decompressobj()  # Pillow's own library, and six times as fast here as Python's zlib.
    try:
        rows = inflater.decompress(packed, row_bytes * height + 1)
    except zlib_ng.error:  # type: ignore[misc]  # Its stubs declare an instance.
        return False
    return inflater.eof and len(rows) == row_bytes * height and max(rows[::row_bytes]) < _ROW_FILTERS


def _on_white(image: PIL.Image.Image) -> PIL.Image.Image:
    if image.mode.startswith("I;16"):  # Converting would clip these shades of grey, and not scale them.
        image = image.point(lambda shade: shade / 257)
    with_alpha = image.convert("RGBA")
    flat = PIL.Image.new("RGB", image.size, "white")
    flat.paste(with_alpha, mask=with_alpha)
    return flat


class SessionImages:
    """Knows which images a session has stored, and where the bytes of the others are.

    A file is in memory only from its decoding until its turn is committed, and only while its request holds it. From
    then on the session keeps its digest and size, under the fingerprint of the JSON that it came in. So a replayed
    image costs one hash, and its bytes are read from the store when an engine needs them.

    Args:
        store: The shard that the session is recorded in.
        stored: The digests of the images that it has there already.
    """

    def __init__(self, store: ShardWriter, stored: set[str]) -> None:
        self._store = store
        self._stored = stored
        self._known: dict[bytes, Image | Note] = {}
        self._unsaved: WeakValueDictionary[bytes, ImageFile] = WeakValueDictionary()
        self.most_shown = limits.IMAGES
        """How many images a prompt may have, which an engine's refusal may show to be fewer."""
        self.suspected: set[str] = set()
        """The digests of the images with which an engine has refused a prompt once, perhaps for another cause."""
        self.refused: set[str] = set()
        """Those with which it has done so again."""

    @property
    def has_stored_any(self) -> bool:
        """Whether one of the session's committed turns has an image."""
        return bool(self._stored)

    def find(self, fingerprint: bytes) -> Image | ImageFile | Note | None:
        """What came with this fingerprint before: its file if that is still unsaved, or else its name or its note."""
        return self._known.get(fingerprint) or self._unsaved.get(fingerprint)

    def add(self, fingerprint: bytes, file: ImageFile) -> Image | ImageFile:
        """Take in a decoded image, and give what `find` now would. A file lasts as long as the caller keeps it."""
        if file.digest in self._stored:
            return self._remember_name(fingerprint, file)
        return self._unsaved.setdefault(fingerprint, file)

    def remember(self, fingerprint: bytes, reading: Image | Note) -> None:
        """Have `find` give this, so that a replay is read as the first time, and isn't decoded again."""
        if len(self._known) == _MOST_FINGERPRINTS:
            del self._known[next(iter(self._known))]
        self._known[fingerprint] = reading

    def files_of(self, turns: Iterable[Turn]) -> ImageBytes:
        """The unsaved files that these turns name, which have to be written together with them."""
        if not self._unsaved:
            return {}
        named: set[str] = set()
        for turn in turns:
            named |= turn.context.image_digests()
        return self._in_memory(named)

    def mark_saved(self, turns: Iterable[Turn]) -> None:
        """Record that the store has the images of these turns now."""
        digests = self.files_of(turns)
        if not digests:
            return
        self._stored.update(digests)
        for fingerprint, file in list(self._unsaved.items()):
            if file.digest in digests:
                del self._unsaved[fingerprint]
                self._remember_name(fingerprint, file)

    async def read(self, digests: Collection[str]) -> ImageBytes:
        """The files of some of the session's images, whether they have been saved or not."""
        files = self._in_memory(digests)
        if others := set(digests) - files.keys():
            files |= await self._store.read(lambda shard: shard.image_bytes(others))
        return files

    def _in_memory(self, digests: Collection[str]) -> dict[str, bytes]:
        return {file.digest: file.data for file in self._unsaved.values() if file.digest in digests}

    def _remember_name(self, fingerprint: bytes, file: ImageFile) -> Image:
        image = Image(file.digest, file.width, file.height)
        self.remember(fingerprint, image)
        return image


def has_attachments(request: Request) -> bool:
    """Whether any of the request's messages has a part that isn't text."""
    return any(map(attrgetter("images"), request.messages))


@dataclass(frozen=True, slots=True)
class _Unread:
    """An image that is new to its session, as far as its header describes it."""

    source: ImageJson
    fingerprint: bytes
    pixels: int
    tokens: int


_Reading = Image | ImageFile | Note | _Unread


class ImageReader:
    """Reads attachments for one model.

    Args:
        runs: How the model takes images, if it does.
        roles: Those in whose messages its template prints an image.
    """

    def __init__(self, runs: ImageRuns | UnservedVision | None, roles: Collection[Role]) -> None:
        self._runs = runs
        self._roles = roles

    async def read(self, request: Request, images: SessionImages, task_length: int, context_length: int) -> Request:
        """The request with an `Image` or a note for each attachment. Raises if one in the task can't be shown."""
        readings = await asyncio.to_thread(self._survey, request, images)
        news = start_of_news(request.messages)
        _refuse_an_overflow(readings, images, news, context_length)

        decoder = _Decoder(images)
        messages = list(request.messages)
        notes: Counter[str] = Counter()
        for index, of_message in readings.items():
            parts: list[Image | str] = []
            for reading in of_message:
                found = await decoder.read(reading)
                if isinstance(found, Image):
                    parts.append(found)
                    continue
                if index < task_length:
                    raise found.refusal(len(parts) + 1, f"message {index + 1} ({messages[index].role})")
                if isinstance(reading, _Unread):
                    images.remember(reading.fingerprint, found)
                notes[found.event] += index >= news
                parts.append(found.text)
            messages[index] = with_parts(messages[index], parts)
        return replace(request, messages=tuple(messages), new_images=tuple(decoder.new_files.values()), notes=notes)

    def _survey(self, request: Request, images: SessionImages) -> dict[int, list[_Reading]]:
        """All that is known of the attachments before any is decoded, by the index of their message."""
        readings: dict[int, list[_Reading]] = {}
        count = 0
        for index, message in enumerate(request.messages):
            for sent in message.images:
                assert isinstance(sent, Attachment)
                count += sent.source is not None
                readings.setdefault(index, []).append(self._look_at(sent, message.role, count, images))
        return readings

    def _look_at(self, sent: Attachment, role: Role, number: int, images: SessionImages) -> _Reading:
        if sent.source is None:
            kind = sent.kind[:_LONGEST_KIND]
            return Note(
                f"[A part of type {kind!r} is left out here, because you can't be shown such content.]",
                f"Content of type {kind!r} isn't supported, and $message has some. Send text, or inline images.",
                event=Event.ATTACHMENT_PASSED_OVER,
            )
        if not isinstance(self._runs, ImageRuns):
            reason = self._runs.reason if self._runs else "The model can't see images, and $message has one."
            return Note(NO_VISION, reason)
        if role not in self._roles:
            remedy = "Images stand in user messages and tool results, with a --chat-template that prints them."
            return Note.of(f"can't be shown in a {role} message", remedy)
        if number > limits.IMAGES:
            return _ONE_TOO_MANY
        fingerprint = sent.source.fingerprint()
        if known := images.find(fingerprint):
            return known
        vision = self._runs.vision
        try:
            width, height = stated_size(sent.source)
            tokens = vision.run(width, height).count(vision.placeholder)
        except UnusableImage as error:
            return error.note
        return _Unread(sent.source, fingerprint, width * height, tokens)


class _Decoder:
    """Decodes the new images of one request, within the limits on what one request may have decoded."""

    def __init__(self, images: SessionImages) -> None:
        self._images = images
        self.new_files: dict[str, ImageFile] = {}
        """The files that the store doesn't have yet, by digest."""
        self._pixels = 0
        self._bytes = 0

    async def read(self, reading: _Reading) -> Image | Note:
        if isinstance(reading, _Unread):
            reading = self._images.find(reading.fingerprint) or await self._decode(reading)
        if isinstance(reading, ImageFile):
            self.new_files[reading.digest] = reading
            return Image(reading.digest, reading.width, reading.height)
        return reading

    async def _decode(self, unread: _Unread) -> Image | ImageFile | Note:
        self._pixels += unread.pixels
        if self._pixels > limits.NEW_IMAGES_PIXELS or self._bytes > limits.NEW_IMAGES_BYTES:
            return _OVER_THE_BUDGET
        try:
            file = await asyncio.get_running_loop().run_in_executor(_DECODERS, decode_image, unread.source)
        except UnusableImage as error:
            return error.note
        self._bytes += len(file.data)
        if self._bytes > limits.NEW_IMAGES_BYTES:
            return _OVER_THE_BUDGET
        return self._images.add(unread.fingerprint, file)


def _refuse_an_overflow(
    readings: dict[int, list[_Reading]], images: SessionImages, news: int, context_length: int
) -> None:
    """Refuse new images that overflow the context by themselves, since a small file can take a second to decode.

    After a restart, those before the last reply may only seem new, and the model may no longer be shown them.
    """
    first = news if images.has_stored_any else 0
    later = chain.from_iterable(of_message for index, of_message in readings.items() if index >= first)
    counts = [reading.tokens for reading in later if isinstance(reading, _Unread)]
    tokens = sum(counts[: images.most_shown])
    if 0 < context_length < tokens:
        raise ContextOverflow.of(tokens, context_length)
