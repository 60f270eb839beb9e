"""Loads and runs a model, and turns its logits into what is sampled. The embedded engine and the audit share it."""

import inspect
import io
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import numpy as np
import PIL.Image
import torch
import transformers

from gateway.errors import InvalidRequest, SetupError
from gateway.options import Sampling
from gateway.templates.images.runs import VISION_FAMILIES
from recorder.messages import PlacedImage
from recorder.turn import TokenIds

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
Inputs = dict[str, torch.Tensor]


def load_network(name: str, device: str | None = None, dtype: str | None = None) -> Any:
    """Load the transformers model `name`, a folder or a hub name, for inference.

    `device` defaults to a GPU if there is one. `dtype` defaults to float32 on the CPU, and else to the weights' own.
    """
    device = device or ("cuda" if torch.cuda.is_available() else "cpu")
    dtype = dtype or ("float32" if device == "cpu" else None)
    if dtype and dtype not in DTYPES:
        raise SetupError(f"There is no dtype {dtype!r}. Choose from: {', '.join(DTYPES)}.")
    transformers.utils.logging.disable_progress_bar()
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        loader = transformers.AutoModelForCausalLM
        if config.model_type in VISION_FAMILIES:
            loader = transformers.AutoModelForImageTextToText
        network = loader.from_pretrained(name, dtype=DTYPES[dtype] if dtype else "auto", trust_remote_code=False)
        return network.to(device).eval().requires_grad_(False)
    except (OSError, ValueError, RuntimeError, AssertionError) as error:
        raise SetupError(f"Can't load the weights of {name!r} on {device}: {str(error).splitlines()[0]}") from error


def fitting_weights(network: Any, source: str | Mapping[str, torch.Tensor]) -> Mapping[str, torch.Tensor]:
    """Get the state dict of `source`. Raise `InvalidRequest` unless it can replace all of the network's weights."""
    try:
        weights = load_network(source, "cpu", "float32").state_dict() if isinstance(source, str) else source
    except SetupError as error:
        raise InvalidRequest(str(error)) from error
    own = network.state_dict()
    missing = [name for name, _ in network.named_parameters() if name not in weights]  # A tied weight is named once.
    unfit = [name for name, value in weights.items() if name not in own or own[name].shape != value.shape]
    if missing or unfit:
        raise InvalidRequest(f"These weights are not the served model's: {(missing + unfit)[0]} doesn't fit.")
    return weights


def forward(network: Any, kv_cache: Any, **inputs: object) -> Any:
    """Run the network on `inputs`, add their keys and values to `kv_cache`, and return the logits in float32."""
    inputs[_cache_argument(network.__class__)] = kv_cache
    return network(use_cache=True, **inputs).logits.float()


@cache
def _cache_argument(kind: Any) -> str:
    """The name under which a model class takes its KV cache. transformers changed it during version 5."""
    return "cache" if "cache" in inspect.signature(kind.forward).parameters else "past_key_values"


def after_penalties(logits: torch.Tensor, sampling: Sampling, sampled: Sequence[int]) -> torch.Tensor:
    """Apply logit bias and penalties to one position's logits. As in SGLang, penalties count sampled ids only."""
    if not sampling.shapings():
        return logits
    logits = logits.clone()
    for token_id, bias in sampling.logit_bias.items():
        logits[token_id] += bias
    ids, counts = torch.tensor(sampled, dtype=torch.long, device=logits.device).unique(return_counts=True)
    seen = logits[ids]
    seen = torch.where(seen > 0, seen / sampling.repetition_penalty, seen * sampling.repetition_penalty)
    logits[ids] = seen - sampling.frequency_penalty * counts - sampling.presence_penalty
    return logits


def after_temperature(logits: torch.Tensor, sampling: Sampling) -> torch.Tensor:
    """Turn logits into logprobs at the sampling's temperature. At 0 they stay unscaled, as in other engines."""
    return (logits.float() / (sampling.temperature or 1.0)).log_softmax(-1)


def after_top_p(logprobs: torch.Tensor, sampling: Sampling) -> torch.Tensor:
    """Drop the tokens that min-p, top-k and top-p exclude, in that order, and normalise the logprobs of the rest."""
    if not sampling.temperature:
        return logprobs
    if sampling.min_p:
        unlikely = logprobs.exp() < sampling.min_p * logprobs.amax(-1, keepdim=True).exp()
        logprobs = logprobs.masked_fill(unlikely, -torch.inf)
    if 0 < sampling.top_k < logprobs.shape[-1]:
        lowest_kept = logprobs.topk(sampling.top_k).values[..., -1:]
        logprobs = logprobs.masked_fill(logprobs < lowest_kept, -torch.inf)
    if sampling.top_p < 1:
        probabilities, order = logprobs.softmax(-1).sort(-1, descending=True)
        mass_before = probabilities.cumsum(-1) - probabilities
        beyond = mass_before >= sampling.top_p
        beyond_by_id = beyond.scatter(-1, order, beyond)
        logprobs = logprobs.masked_fill(beyond_by_id, -torch.inf)
    return logprobs.log_softmax(-1)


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
    """A prompt's ids with its `images`, whose `files` come in the same order.

    A model raises nothing if it gets no pixels, or the default positions where it has its own. It just gives other
    logits.
    """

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
