"""Scores a recorded stream again by teacher forcing. Needs the `local` extra."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.overrides import TorchFunctionMode
from transformers import DynamicCache

from gateway.backends.base import Convention
from gateway.backends.embedded.weights import (
    ImageProcessor,
    ModelPrompt,
    after_temperature,
    after_top_p,
    forward,
    load_network,
)
from gateway.options import Sampling
from gateway.templates.images.runs import VISION_FAMILIES
from recorder.errors import TokentapeError
from recorder.messages import ImageBytes
from recorder.trajectory import Stream
from recorder.turn import MISSING, Logprobs

_CHUNK = 512  # Logits are as wide as the vocabulary, so only this many positions are held at once.


class LocalScorer:
    """Loads a model's weights in float32, and scores on them."""

    def __init__(self, model: str, device: str | None) -> None:
        self._network = load_network(model, device, "float32")
        self._processor = ImageProcessor(model)

    def rescore(
        self, stream: Stream, sampling: Sampling, adapter: str | None, image_bytes: ImageBytes
    ) -> dict[Convention, Logprobs]:
        """As for `Scorer`. A stream that an adapter sampled gets no scores."""
        if adapter:
            return {}
        if stream.images and self._network.config.model_type not in VISION_FAMILIES:
            raise TokentapeError("The store has images, which this model doesn't take. Wrong --model?")
        files = [image_bytes[image.digest] for image in stream.images]
        prompt = ModelPrompt(self._network, self._processor, stream.token_ids, stream.images, files)
        try:
            return _teacher_forced(prompt, stream, sampling)
        except (MemoryError, RuntimeError) as error:  # On the CPU, torch has no class of its own for want of memory.
            cause = str(error).partition("\n")[0] or "out of memory"
            raise TokentapeError(
                f"Can't score a stream of {len(stream.token_ids):,} tokens on {self._network.device}: {cause} "
                "If memory is short, score on the engine, with --engine."
            ) from error


class _RoutingReplay(TorchFunctionMode):
    """Makes one forward pass choose the recorded experts, which rounding in 16 bits would often change.

    Every router in transformers picks its experts with one `topk`, and then takes their weights by the indices. So only
    that call's answer is replaced, and each model goes on weighing its experts in its own way.
    """

    def __init__(self, network: Any, routes: NDArray[np.int16]) -> None:
        super().__init__()
        experts = {name: module for name, module in network.named_modules() if name.endswith(".experts")}
        if len(experts) != routes.shape[1]:  # A server leaves room for the dense layers too.
            layers = [int(re.findall(r"\d+", name)[-1]) for name in experts]
            routes = routes[:, [layer for layer in layers if layer < routes.shape[1]]]
        if not experts or len(experts) != routes.shape[1]:
            raise TokentapeError("The store's routed experts don't fit this model's layers. Wrong --model?")
        self._count = next(iter(experts.values())).num_experts
        if routes.max() >= self._count:
            raise TokentapeError(f"The store has expert {routes.max()}, which this model doesn't. Wrong --model?")
        self._layers = iter(torch.tensor(routes, dtype=torch.long, device=network.device).unbind(1))
        self._shape = (len(routes), routes.shape[2])

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        if func not in (torch.topk, torch.Tensor.topk):
            return result
        scores = args[0]
        if scores.shape[-1] != self._count or result.indices.flatten(0, -2).shape != self._shape:
            return result
        recorded = next(self._layers).view_as(result.indices)
        indices = torch.where(recorded == MISSING, result.indices, recorded)
        return torch.return_types.topk((scores.gather(-1, indices), indices))


@torch.inference_mode()
def _teacher_forced(prompt: ModelPrompt, stream: Stream, sampling: Sampling) -> dict[Convention, Logprobs]:
    """The logprobs of the stream's trained tokens under each convention, laid out like the recorded ones."""
    if stream.token_ids.max() >= prompt.network.get_input_embeddings().num_embeddings:
        raise TokentapeError(
            f"The store has token id {stream.token_ids.max()}, which this model doesn't. Wrong --model?"
        )
    scores: dict[Convention, Logprobs] = defaultdict(lambda: np.zeros(len(stream.token_ids)))
    for positions, logits in _logits(prompt, stream):
        chosen = torch.tensor(stream.token_ids[positions], dtype=torch.long, device=logits.device)[:, None]
        for convention, logprobs in _distributions(logits, chosen, sampling).items():
            scores[convention][positions] = logprobs.gather(-1, chosen)[:, 0].cpu().numpy()
    return dict(scores)


def _logits(prompt: ModelPrompt, stream: Stream) -> Iterator[tuple[list[int], torch.Tensor]]:
    """Trained positions, each with the logits that the position before it gave."""
    network = prompt.network
    cache = DynamicCache(config=network.config)
    last = int(np.flatnonzero(stream.loss_mask)[-1])
    routes = stream.replay.get("routed_experts")
    for start, end, inputs in prompt.pieces(0, last, _CHUNK):
        predicting = np.flatnonzero(stream.loss_mask[start + 1 : end + 1])
        kept = torch.tensor(predicting, device=network.device)
        try:
            with nullcontext() if routes is None else _RoutingReplay(network, routes[start:end]):
                logits = forward(network, cache, logits_to_keep=kept, **inputs)
        except ValueError as error:
            raise TokentapeError(
                f"The model can't read the ids from position {start}: {error}. Wrong --model?"
            ) from error
        if predicting.size:
            yield (predicting + start + 1).tolist(), logits[0]


def _distributions(logits: torch.Tensor, chosen: torch.Tensor, sampling: Sampling) -> dict[Convention, torch.Tensor]:
    """The logprobs of the whole vocabulary under each convention. `chosen` holds the ids that were sampled."""
    tempered = after_temperature(logits, sampling)
    # Rounding can move a token across the edge of the cut, and the sampled one was surely inside.
    kept = after_top_p(tempered, sampling).isfinite().scatter(-1, chosen, True)
    return {
        "raw": logits.log_softmax(-1),
        "after_temperature": tempered,
        "after_top_p": tempered.masked_fill(~kept, -torch.inf).log_softmax(-1),
    }
