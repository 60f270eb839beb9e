"""Sends images to vLLM. Its cache knows an image by a name of ours, so the bytes have to travel only once."""

import asyncio
from collections.abc import Collection
from typing import Any

import msgspec

from gateway.images.runs import PromptImages
from recorder.images import data_url

_MOST_NAMES = 50_000


class SentImages:
    """The images that one server has been sent, and probably still has. It trusts a name over any bytes."""

    def __init__(self) -> None:
        self._names: dict[str, None] = {}

    async def parts(self, images: PromptImages, salt: str | None) -> list[dict[str, Any]]:
        """The `content_parts` of a call. Every image is listed, and those that the server has come without bytes."""
        # vLLM keeps an image's embedding under its name through a weight update. So the name has the cache's salt.
        names = {image.digest: f"{image.digest}@{salt}" for image in images.placed}
        urls = await _data_urls(images, [digest for digest, name in names.items() if name not in self._names])
        parts = []
        for image in images.placed:
            part: dict[str, Any] = {"type": "image_url", "uuid": names[image.digest]}
            if image.digest in urls:
                part["url"] = urls[image.digest]
            parts.append(part)
        return parts

    def remember(self, parts: list[dict[str, Any]]) -> None:
        """Record that the server has served a call with these parts."""
        self._names |= dict.fromkeys(part["uuid"] for part in parts)
        if len(self._names) > _MOST_NAMES:
            self._names = dict.fromkeys(list(self._names)[-_MOST_NAMES // 2 :])

    def forget(self, parts: list[dict[str, Any]]) -> None:
        """Have the bytes of these parts sent again."""
        for part in parts:
            self._names.pop(part["uuid"], None)


async def whole_parts(images: PromptImages, salt: str | None) -> list[dict[str, Any]]:
    """The `content_parts` of a call that relies on no cache."""
    return await SentImages().parts(images, salt)


async def _data_urls(images: PromptImages, digests: Collection[str]) -> dict[str, msgspec.Raw]:
    """The JSON of a `data:` URL for each of these images, by digest."""
    if not digests:
        return {}
    files = await images.read(digests)

    def encode() -> dict[str, msgspec.Raw]:
        return {digest: msgspec.Raw(f'"{data_url(data)}"') for digest, data in files.items()}

    return await asyncio.to_thread(encode)
