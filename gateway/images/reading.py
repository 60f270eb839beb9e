"""Reads the attachments of a request that has just been translated. Each becomes a digest and a size, or a note."""

import asyncio
from collections import Counter
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from operator import attrgetter

from gateway import limits
from gateway.errors import ContextOverflow, TooLarge
from gateway.images.album import Album
from gateway.images.decoding import UnusableImage, decode_image, stated_size
from gateway.images.families import UnservedVision
from gateway.images.runs import ImageRuns
from gateway.images.sent import NO_VISION, Attachment, ImageJson, Note, start_of_news, with_parts
from gateway.request import Request
from recorder.images import Image, ImageFile
from recorder.messages import Role
from recorder.terms import Event

_DECODERS = ThreadPoolExecutor(2, thread_name_prefix="tokentape-images")  # Each may hold hundreds of megabytes.

_LONGEST_KIND = 40
_ONE_TOO_MANY = Note.of(f"comes after {limits.IMAGES:,} others, which is the limit", error=TooLarge)
_OVER_THE_BUDGET = Note.of(
    "comes with too many other large images",
    f"A request's new images may have {limits.NEW_IMAGES_PIXELS:,} pixels and {limits.NEW_IMAGES_BYTES >> 20} MiB.",
    TooLarge,
)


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

    async def read(self, request: Request, album: Album, task_length: int, context_length: int) -> Request:
        """The request with an `Image` or a note for each attachment. Raises if one in the task can't be shown."""
        readings = await asyncio.to_thread(self._survey, request, album)
        news = start_of_news(request.messages)
        _refuse_an_overflow(readings, album, news, context_length)

        decoder = _Decoder(album)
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
                    album.remember(reading.fingerprint, found)
                notes[found.event] += index >= news
                parts.append(found.text)
            messages[index] = with_parts(messages[index], parts)
        return replace(request, messages=tuple(messages), new_images=tuple(decoder.new_files.values()), notes=notes)

    def _survey(self, request: Request, album: Album) -> dict[int, list[_Reading]]:
        """All that is known of the attachments before any is decoded, by the index of their message."""
        readings: dict[int, list[_Reading]] = {}
        images = 0
        for index, message in enumerate(request.messages):
            for sent in message.images:
                assert isinstance(sent, Attachment)
                images += sent.source is not None
                readings.setdefault(index, []).append(self._look_at(sent, message.role, images, album))
        return readings

    def _look_at(self, sent: Attachment, role: Role, number: int, album: Album) -> _Reading:
        if sent.source is None:
            return _not_an_image(sent.kind[:_LONGEST_KIND])
        if not isinstance(self._runs, ImageRuns):
            reason = self._runs.reason if self._runs else "The model can't see images, and $message has one."
            return Note(NO_VISION, reason)
        if role not in self._roles:
            remedy = "Images stand in user messages and tool results, with a --chat-template that prints them."
            return Note.of(f"can't be shown in a {role} message", remedy)
        if number > limits.IMAGES:
            return _ONE_TOO_MANY
        fingerprint = sent.source.fingerprint()
        if known := album.find(fingerprint):
            return known
        vision = self._runs.vision
        try:
            width, height = stated_size(sent.source)
            tokens = vision.run(width, height).count(vision.placeholder)
        except UnusableImage as error:
            return Note.of(error.fault, error.remedy)
        return _Unread(sent.source, fingerprint, width * height, tokens)


class _Decoder:
    """Decodes the new images of one request, within the limits on what one request may have decoded."""

    def __init__(self, album: Album) -> None:
        self._album = album
        self.new_files: dict[str, ImageFile] = {}
        """The files that the store doesn't have yet, by digest."""
        self._pixels = 0
        self._bytes = 0

    async def read(self, reading: _Reading) -> Image | Note:
        if isinstance(reading, _Unread):
            reading = self._album.find(reading.fingerprint) or await self._decode(reading)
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
            return Note.of(error.fault, error.remedy)
        self._bytes += len(file.data)
        if self._bytes > limits.NEW_IMAGES_BYTES:
            return _OVER_THE_BUDGET
        return self._album.add(unread.fingerprint, file)


def _refuse_an_overflow(readings: dict[int, list[_Reading]], album: Album, news: int, context_length: int) -> None:
    """Refuse new images that overflow the context by themselves, since a small file can take a second to decode.

    After a restart, those before the last reply may only seem new, and the model may no longer be shown them.
    """
    first = news if album.has_stored_any else 0
    counts = []
    for index, of_message in readings.items():
        if index >= first:
            counts += [reading.tokens for reading in of_message if isinstance(reading, _Unread)]
    tokens = sum(counts[: album.most_shown])
    if 0 < context_length < tokens:
        raise ContextOverflow.of(tokens, context_length)


def _not_an_image(kind: str) -> Note:
    return Note(
        f"[A part of type {kind!r} is left out here, because you can't be shown such content.]",
        f"Content of type {kind!r} isn't supported, and $message has some. Send text, or inline images.",
        event=Event.ATTACHMENT_PASSED_OVER,
    )
