"""An image in a prompt. A stream holds its whole run of ids, and an engine is sent one placeholder in its place.

A placeholder with no image behind it can hang SGLang, and makes vLLM put the next image in its place. So once a stream
has an image, Qwen's `<|image_pad|>`, `<|video_pad|>`, `<|vision_start|>` and their like are banned by a logit bias.
SGLang's logprobs include that ban, and vLLM's raw ones don't.
"""

import math
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, ClassVar, Protocol, Self

import numpy as np

from gateway.errors import GatewayError, InvalidRequest
from gateway.templates.images.sent import UnusableImage
from recorder.messages import Image, ImageBytes, PlacedImage
from recorder.turn import TOKEN_ID, Context, TokenIds, pack_ids

Json = dict[str, Any]
ReadImages = Callable[[Collection[str]], Awaitable[ImageBytes]]
"""Gives the files of the images with these digests."""

_SIZES_REMEMBERED = 256
_WIDEST_RATIO = 200
_LONGEST_EDGE_BEFORE_TILING = 4096


class Vision(Protocol):
    """How one model takes images."""

    placeholder: ClassVar[str]
    """The token that the chat template prints once for each image."""
    reserved: ClassVar[tuple[str, ...]]
    """The tokens by which engines and trainers find media. One with no image behind it misplaces those that follow."""

    def run(self, width: int, height: int) -> str:
        """The text that the model's processor puts in place of the placeholder. Raises `UnusableImage`."""


@dataclass(frozen=True, slots=True)
class Cells:
    """Qwen's way: the image is scaled to whole square cells within limits on its area, and each cell is a token."""

    placeholder: ClassVar[str] = "<|image_pad|>"
    reserved: ClassVar[tuple[str, ...]] = ("<|image_pad|>", "<|video_pad|>", "<|vision_start|>")

    cell: int
    """The side of a cell, in pixels."""
    least_pixels: int
    most_pixels: int

    @classmethod
    def of(cls, processor: Json) -> Self:
        """Take the facts from the processor's configuration. What that leaves out has transformers' default."""
        size = processor.get("size") or {}
        return cls(
            cell=processor.get("patch_size", 14) * processor.get("merge_size", 2),
            least_pixels=processor.get("min_pixels") or size.get("shortest_edge", 56 * 56),
            most_pixels=processor.get("max_pixels") or size.get("longest_edge", 28 * 28 * 1280),
        )

    def run(self, width: int, height: int) -> str:
        """One placeholder for each cell."""
        if max(width, height) > _WIDEST_RATIO * min(width, height):
            raise UnusableImage(f"is {width}x{height}, and no side may be over {_WIDEST_RATIO} times the other")
        sides = (width, height)
        counts = [round(side / self.cell) for side in sides]
        pixels = math.prod(counts) * self.cell**2
        if pixels > self.most_pixels:
            shrink = math.sqrt(width * height / self.most_pixels)
            counts = [max(1, math.floor(side / shrink / self.cell)) for side in sides]
        elif pixels < self.least_pixels:
            stretch = math.sqrt(self.least_pixels / (width * height))
            counts = [math.ceil(side * stretch / self.cell) for side in sides]
        return self.placeholder * math.prod(counts)


@dataclass(frozen=True, slots=True)
class Tiles:
    """SmolVLM's way: the image is scaled to one length and cut into tiles, and a small copy of the whole comes last."""

    placeholder: ClassVar[str] = "<image>"
    reserved: ClassVar[tuple[str, ...]] = ("<image>",)

    tile: int
    """The side of a tile, in pixels."""
    longest_edge: int
    tokens_a_tile: int
    splits: bool

    @classmethod
    def of(cls, processor: Json) -> Self:
        """Take the facts from the processor's configuration. What that leaves out has transformers' default."""
        return cls(
            tile=processor.get("max_image_size", {}).get("longest_edge", 364),
            longest_edge=processor.get("size", {}).get("longest_edge", 4 * 364),
            tokens_a_tile=processor.get("image_seq_len", 169),
            splits=processor.get("do_image_splitting", True),
        )

    def run(self, width: int, height: int) -> str:
        """Each tile's placeholders under a tag that gives its place, with a line for each row of tiles."""
        border = "<fake_token_around_image>"
        one_tile = self.placeholder * self.tokens_a_tile
        whole = f"{border}<global-img>{one_tile}{border}"
        columns, rows = self._grid(width, height)
        if not self.splits or columns * rows == 1:
            return whole
        lines = []
        for row in range(1, rows + 1):
            lines.append("".join(f"{border}<row_{row}_col_{column}>{one_tile}" for column in range(1, columns + 1)))
        return "\n".join([*lines, "", whole])

    def _grid(self, width: int, height: int) -> tuple[int, int]:
        """The columns and rows of tiles. The shorter side is rounded at each step, just where the processor does."""
        is_wide = width >= height

        def shorter_side(longer: int, old_longer: int, old_shorter: int) -> int:
            if is_wide:
                return int(longer / (old_longer / old_shorter))
            return int(longer * (old_shorter / old_longer))

        longer = self.longest_edge
        shorter = shorter_side(longer, max(width, height), min(width, height))
        shorter = max(1, shorter + shorter % 2)
        if longer > _LONGEST_EDGE_BEFORE_TILING:
            shorter = max(1, shorter_side(_LONGEST_EDGE_BEFORE_TILING, longer, shorter))
            longer = _LONGEST_EDGE_BEFORE_TILING
        along = math.ceil(longer / self.tile)
        across = math.ceil(shorter_side(along * self.tile, longer, shorter) / self.tile)
        return (along, across) if is_wide else (across, along)


VISION_FAMILIES: dict[str, Callable[[Json], Vision]] = {
    "qwen2_5_vl": Cells.of,
    "qwen3_vl": Cells.of,
    "qwen3_vl_moe": Cells.of,
    "qwen3_5": Cells.of,
    "qwen3_5_moe": Cells.of,
    "idefics3": Tiles.of,
}
"""The models whose images are served, by the `model_type` in their config.json."""


@dataclass(frozen=True, slots=True)
class UnservedVision:
    """A model that sees images, but can't be sent any. `reason` is a sentence that says why."""

    reason: str


def find_vision(read_json: Callable[[str], Json]) -> Vision | UnservedVision | None:
    """How a model takes images, or None if it is for text only. `read_json` reads one of its files, by name."""
    config = read_json("config.json")
    if "vision_config" not in config:
        return None
    model_type = config.get("model_type", "")
    if model_type not in VISION_FAMILIES:
        served = ", ".join(VISION_FAMILIES)
        return UnservedVision(f"Images aren't supported for models of type {model_type!r}, only for: {served}.")
    whole = read_json("processor_config.json")
    own = whole.get("image_processor") or read_json("preprocessor_config.json")
    if not own:
        return UnservedVision("The model has no preprocessor_config.json, which says how many tokens an image takes.")
    return VISION_FAMILIES[model_type](whole | own)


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
        images = [image for message in context.shown for image in message.images]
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
