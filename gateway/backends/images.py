"""What the backends of servers share in sending images."""

import asyncio
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager

import msgspec

from gateway.errors import EngineError, EngineRefused
from gateway.images.runs import PromptImages
from recorder.images import data_url

_BAN = -100.0  # The strongest bias that both engines take.
_TOO_MANY = re.compile(r"(?:At most|Image count \d+ exceeds limit) (\d+)(?: image| per request)")


class ImagesRefused(EngineError):
    """The engine takes no more than `most` images in a prompt, which may be none."""

    def __init__(self, message: str, most: int) -> None:
        super().__init__(message)
        self.most = most


async def data_urls(images: PromptImages, digests: Collection[str]) -> dict[str, msgspec.Raw]:
    """The JSON of a `data:` URL for each of these images, by digest."""
    if not digests:
        return {}
    files = await images.read(digests)

    def encode() -> dict[str, msgspec.Raw]:
        return {digest: msgspec.Raw(f'"{data_url(data)}"') for digest, data in files.items()}

    return await asyncio.to_thread(encode)


def with_bans(logit_bias: dict[str, float], images: PromptImages | None) -> dict[str, float] | None:
    """A call's logit bias as the engines take it. With images, it also bans the ids that would pass for another."""
    if images:
        return logit_bias | {str(token_id): _BAN for token_id in sorted(images.banned_ids)}
    return logit_bias or None


@contextmanager
def blaming_too_many_images() -> Iterator[None]:
    """Raise `ImagesRefused` for a refusal that states the engine's limit on images."""
    try:
        yield
    except EngineRefused as refusal:
        if stated := _TOO_MANY.search(str(refusal)):
            message = f"The prompt has more images than the engine takes. {refusal}"
            raise ImagesRefused(message, int(stated[1])) from None
        raise
