"""Feeds a prompt with images to a transformers model, a piece at a time. The embedded engine and the audit share it.

A model raises nothing if it gets no pixels, or the default positions where it has its own. It just gives other logits.
"""

import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import PIL.Image
import torch
import transformers

from recorder.images import PlacedImage
from recorder.turn import TokenIds

Inputs = dict[str, torch.Tensor]


class ImageProcessor:
    """The model's own image processor. It is loaded from `name`, a folder or a hub name, for the first image."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._grids: dict[tuple[int, int], torch.Tensor] = {}

    @cached_property
    def _processor(self) -> Any:
        return transformers.AutoImageProcessor.from_pretrained(self._name, trust_remote_code=False)

    def pixels(self, file: bytes) -> Inputs:
        """What the model's forward pass takes for one image."""
        with PIL.Image.open(io.BytesIO(file)) as image:
            return dict(self._processor(images=[image], return_tensors="pt"))

    def grid(self, image: PlacedImage, file: bytes) -> torch.Tensor:
        """The patches of an image along time, height and width. They depend only on its size."""
        size = (image.width, image.height)
        if size not in self._grids:
            self._grids[size] = self.pixels(file)["image_grid_thw"]
        return self._grids[size]


@dataclass(frozen=True, eq=False)
class ModelPrompt:
    """A prompt's ids with its `images`, whose `files` come in the same order."""

    network: Any
    processor: ImageProcessor
    token_ids: TokenIds
    images: Sequence[PlacedImage] = ()
    files: Sequence[bytes] = ()

    @property
    def position_shift(self) -> int:
        """What to add to the index of a later token to get its position. An image takes fewer positions than ids."""
        if self._positions is None:
            return 0
        return int(self._positions.max()) + 1 - len(self.token_ids)

    def pieces(self, start: int, end: int, longest: int) -> Iterator[tuple[int, int, Inputs]]:
        """The inputs that read the ids from `start` up to `end`, piece by piece, each after its own bounds.

        An image is a piece of its own, and the text between images comes in pieces of at most `longest` ids.
        """
        for image, file in zip(self.images, self.files, strict=True):
            if start <= image.start < end:
                yield from self._text_pieces(start, image.start, longest)
                yield self._piece(image.start, image.end, self.processor.pixels(file))
                start = image.end
        yield from self._text_pieces(start, end, longest)

    def _text_pieces(self, start: int, end: int, longest: int) -> Iterator[tuple[int, int, Inputs]]:
        for first in range(start, end, longest):
            yield self._piece(first, min(first + longest, end), {})

    def _piece(self, start: int, end: int, pixels: Inputs) -> tuple[int, int, Inputs]:
        inputs = pixels | {"input_ids": torch.tensor(self.token_ids[None, start:end], dtype=torch.long)}
        if self._positions is not None:
            inputs["position_ids"] = self._positions[..., start:end]
        return start, end, {name: value.to(self.network.device) for name, value in inputs.items()}

    @cached_property
    def _positions(self) -> torch.Tensor | None:
        """Qwen gives each token a position in time, height and width. None means that tokens are just numbered."""
        if not (self.images and hasattr(self.network.model, "get_rope_index")):
            return None
        is_image = np.zeros(len(self.token_ids), np.int32)
        for image in self.images:
            is_image[image.start : image.end] = 1
        positions_and_shift: tuple[torch.Tensor, torch.Tensor] = self.network.model.get_rope_index(
            torch.tensor(self.token_ids[None], dtype=torch.long),
            mm_token_type_ids=torch.tensor(is_image[None]),
            image_grid_thw=torch.cat(list(map(self.processor.grid, self.images, self.files))),
        )
        return positions_and_shift[0]
