"""Vision families: how many ids an image takes in each line of models, worked out from its size without torch."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol, Self

from gateway.templates.images.decoding import UnusableImage

Json = dict[str, Any]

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
