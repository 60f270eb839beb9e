"""What the backends of servers share in sending images."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager

import pybase64

from gateway.backends.http import LongJson
from gateway.errors import EngineError, EngineRefused
from gateway.templates.images.runs import PromptImages
from recorder.messages import media_type

_BAN = -100.0  # The strongest bias that both engines take.
_TOO_MANY = re.compile(r"(?:At most|Image count \d+ exceeds limit) (\d+)(?: image| per request)")


class ImagesRefused(EngineError):
    """The engine takes no more than `most` images in a prompt, which may be none."""

    def __init__(self, message: str, most: int) -> None:
        super().__init__(message)
        self.most = most


async def all_data_urls(images: PromptImages) -> LongJson:
    """The JSON of a list with a `data:` URL for each image of a prompt."""
    files = await images.files()
    starts = [f'{"," if index else "["}"data:{media_type(file)};base64,'.encode() for index, file in enumerate(files)]

    def pieces() -> Iterator[bytes]:
        for start, file in zip(starts, files, strict=True):
            yield b'%s%s"' % (start, pybase64.b64encode(file))
        yield b"]"

    sizes = [len(start) + 4 * math.ceil(len(file) / 3) + len('"') for start, file in zip(starts, files, strict=True)]
    return LongJson(sum(sizes) + len("]"), pieces())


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
