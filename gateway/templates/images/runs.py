"""An image in a prompt. A stream holds its whole run of ids, and an engine is sent one placeholder in its place.

A placeholder with no image behind it can hang SGLang, and makes vLLM put the next image in its place. So once a stream
has an image, Qwen's `<|image_pad|>`, `<|video_pad|>`, `<|vision_start|>` and their like are banned by a logit bias.
SGLang's logprobs include that ban, and vLLM's raw ones don't.
"""

from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from gateway.errors import GatewayError, InvalidRequest
from gateway.templates.images.families import UnservedVision, Vision
from recorder.messages import Image, ImageBytes, PlacedImage
from recorder.turn import TOKEN_ID, Context, TokenIds, pack_ids

ReadImages = Callable[[Collection[str]], Awaitable[ImageBytes]]
"""Gives the files of the images with these digests."""

_SIZES_REMEMBERED = 256


@dataclass(frozen=True, slots=True, eq=False)
class PromptImages:
    """The images in a job's prompt.

    Args:
        placed: Each image with the positions of its run in the prompt, in their order.
        placeholder: The id that stands for one image in the prompt that an engine is sent.
        banned_ids: The ids that must not be sampled, since engines and trainers would take them for another image.
            The gateway samples a reply again if it holds one.
        read: Gives the PNG or JPEG files of the images with the given digests, by digest.
    """

    placed: tuple[PlacedImage, ...]
    placeholder: int
    banned_ids: frozenset[int]
    read: ReadImages

    def fold(self, prompt: TokenIds) -> TokenIds:
        """The prompt as an engine takes it, with one placeholder for each image's run."""
        pieces = []
        start = 0
        for image in self.placed:
            pieces += [prompt[start : image.start], pack_ids([self.placeholder])]
            start = image.end
        folded = np.concatenate([*pieces, prompt[start:]])
        if np.count_nonzero(folded == self.placeholder) != len(self.placed):
            raise GatewayError("The prompt holds an image placeholder with no image behind it, so it isn't sent.")
        return folded

    async def files(self) -> list[bytes]:
        """The file of each image, in the order of `placed`."""
        by_digest = await self.read({image.digest for image in self.placed})
        return [by_digest[image.digest] for image in self.placed]


class ImageRuns:
    """Puts images into the prompts of one model.

    Args:
        vision: How the model takes images.
        added: The ids of the vocabulary's added tokens, by their text.
        encode: Gives the ids of a text.
    """

    def __init__(self, vision: Vision, added: Mapping[str, int], encode: Callable[[str], TokenIds]) -> None:
        self.vision = vision
        self.placeholder = added[vision.placeholder]
        self.reserved_ids = frozenset(added[token] for token in vision.reserved if token in added)
        self._run = lru_cache(_SIZES_REMEMBERED)(lambda width, height: encode(vision.run(width, height)))

    def expand(self, context: Context, start: int) -> Context:
        """Replace each placeholder in a context that has just been rendered. It begins at position `start`."""
        images: list[Image] = []
        for message in context.shown:
            images += message.images
        token_ids, placed = self.place(context.token_ids, images, start)
        return replace(context, token_ids=token_ids, images=placed)

    def place(
        self, token_ids: TokenIds, images: Sequence[Image], start: int = 0
    ) -> tuple[TokenIds, tuple[PlacedImage, ...]]:
        """Give the ids with each image's run for its placeholder, and where the runs lie if they begin at `start`."""
        places = np.flatnonzero(token_ids == self.placeholder).tolist()
        if len(places) != len(images):
            raise InvalidRequest(
                f"The chat template prints {len(places)} image placeholders for {len(images)} images. "
                "Send them in a user message, or start the gateway with a --chat-template that prints each."
            )
        pieces = []
        placed = []
        copied = 0
        position = start
        for image, place in zip(images, places, strict=True):
            run = self._run(image.width, image.height)
            position += place - copied
            placed.append(PlacedImage(image.digest, position, position + len(run), image.width, image.height))
            pieces += [token_ids[copied:place], run]
            position += len(run)
            copied = place + 1
        return np.concatenate([*pieces, token_ids[copied:]], dtype=TOKEN_ID), tuple(placed)

    def in_prompt(self, placed: tuple[PlacedImage, ...], read: ReadImages) -> PromptImages:
        """What a job needs to know of the images in its prompt."""
        return PromptImages(placed, self.placeholder, self.reserved_ids, read)


def image_runs(
    vision: Vision | UnservedVision | None, added: Mapping[str, int], encode: Callable[[str], TokenIds]
) -> ImageRuns | UnservedVision | None:
    """The `ImageRuns` of a model whose images are served. For any other, why they aren't, or None if it can't see."""
    if vision is None or isinstance(vision, UnservedVision):
        return vision
    if vision.placeholder not in added:
        return UnservedVision(f"The model's tokenizer lacks {vision.placeholder}, which stands for an image.")
    return ImageRuns(vision, added, encode)


def reading_from(files: ImageBytes) -> ReadImages:
    """Read images from files that are in memory already."""

    async def read(digests: Collection[str]) -> ImageBytes:
        return {digest: files[digest] for digest in digests}

    return read
