"""Reads the images of a request that has just been translated, so that from here on each is a digest and a size."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from operator import attrgetter

from msgspec import structs

from gateway import limits
from gateway.errors import InvalidRequest, TooLarge
from gateway.images.album import Album
from gateway.images.decoding import UnusableImage, decode_image
from gateway.images.families import UnservedVision, Vision
from gateway.images.runs import ImageRuns
from gateway.images.sent import ImageJson, SentImage
from gateway.request import Request
from recorder.images import Image, ImageFile
from recorder.messages import Message

NOTE = "[An image is left out here, because you can't see images.]"

_DECODERS = ThreadPoolExecutor(2, thread_name_prefix="tokentape-images")  # Each may hold hundreds of megabytes.


def has_images(request: Request) -> bool:
    """Whether any of the request's messages has an image."""
    return any(map(attrgetter("images"), request.messages))


async def read_images(request: Request, runs: ImageRuns | UnservedVision | None, album: Album) -> Request:
    """The request with each `SentImage` read, or for a model without vision replaced by a note."""
    limits.check_count(sum(len(message.images) for message in request.messages), limits.IMAGES, "images")
    if isinstance(runs, UnservedVision):
        raise InvalidRequest(runs.reason)
    if runs is None:
        return _with_notes(request)

    fingerprints = await asyncio.to_thread(_fingerprints, request)
    reader = _Reader(runs.vision, album)
    messages = list(request.messages)
    for index, message in enumerate(messages):
        if not message.images:
            continue
        images = []
        for sent, fingerprint in zip(message.images, fingerprints[index], strict=True):
            try:
                images.append(await reader.read(sent, fingerprint))
            except UnusableImage as fault:
                raise InvalidRequest(f"Image {len(images) + 1} of {_name(index, message)} {fault}.") from None
        messages[index] = structs.replace(message, images=tuple(images))
    return replace(request, messages=tuple(messages), new_images=tuple(reader.new_files.values()))


class _Reader:
    """Reads the images of one request, within the limits on what one request may have decoded."""

    def __init__(self, vision: Vision, album: Album) -> None:
        self._vision = vision
        self._album = album
        self.new_files: dict[bytes, ImageFile] = {}
        """The files that the store doesn't have yet, by fingerprint."""
        self._decoded_pixels = 0
        self._decoded_bytes = 0

    async def read(self, sent: Image, fingerprint: bytes) -> Image:
        found = self._album.find(fingerprint) or self._album.add(fingerprint, await self._decode(_source(sent)))
        if isinstance(found, ImageFile):
            self.new_files[fingerprint] = found
        return Image(found.digest, found.width, found.height, sent.offset)

    async def _decode(self, source: ImageJson) -> ImageFile:
        file = await asyncio.get_running_loop().run_in_executor(_DECODERS, decode_image, source)
        self._vision.run(file.width, file.height)  # It raises if the model refuses the shape.
        self._decoded_pixels += file.width * file.height
        self._decoded_bytes += len(file.data)
        if self._decoded_pixels > limits.NEW_IMAGES_PIXELS:
            raise TooLarge.of(f"{limits.NEW_IMAGES_PIXELS:,} pixels in images that the session hasn't sent before")
        if self._decoded_bytes > limits.NEW_IMAGES_BYTES:
            raise TooLarge.of(f"{limits.NEW_IMAGES_BYTES >> 20} MiB of new images, as PNG or JPEG")
        return file


def _fingerprints(request: Request) -> list[list[bytes]]:
    """The fingerprints of each message's images."""
    fingerprints = []
    for message in request.messages:
        fingerprints.append([_source(image).fingerprint() for image in message.images])
    return fingerprints


def _source(image: Image) -> ImageJson:
    assert isinstance(image, SentImage)
    return image.source


def _with_notes(request: Request) -> Request:
    """An image that the policy's own action brought in mustn't end its episode. One in the task is a mistake."""
    has_replied = request.continues is not None
    since_last_reply = 0
    messages = []
    for index, message in enumerate(request.messages):
        if message.role == "assistant":
            has_replied = True
            since_last_reply = 0
        if message.images and not has_replied:
            raise InvalidRequest(f"The model can't see images, and {_name(index, message)} has one.")
        since_last_reply += len(message.images)
        messages.append(_with_note(message) if message.images else message)
    return replace(request, messages=tuple(messages), images_passed_over=since_last_reply)


def _with_note(message: Message) -> Message:
    lines = [part if isinstance(part, str) else NOTE for part in message.parts()]
    return structs.replace(message, text="\n".join(lines), images=())


def _name(index: int, message: Message) -> str:
    if message.role == "tool":
        return f"message {index + 1} (the result of the call {message.call_id[:100]!r})"
    return f"message {index + 1} ({message.role})"
