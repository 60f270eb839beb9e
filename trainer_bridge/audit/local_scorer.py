"""Scores a recorded stream again by teacher forcing. Needs the `local` extra."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import torch
from transformers import DynamicCache

from gateway.backends.base import Convention
from gateway.backends.embedded.logits import after_temperature, after_top_p
from gateway.backends.embedded.pixels import ImageProcessor, ModelPrompt
from gateway.backends.embedded.weights import forward, load_network
from gateway.images.families import VISION_FAMILIES
from gateway.options import Sampling
from recorder.errors import TokentapeError
from recorder.images import ImageBytes
from recorder.trajectory import Stream
from recorder.turn import Logprobs
from trainer_bridge.audit.scorer import Scorer

_CHUNK = 512  # Logits are as wide as the vocabulary, so only this many positions are held at once.


def local_scorer(model: str, device: str | None) -> Scorer:
    """Load a model's weights in float32, and score on them. Streams that an adapter sampled get no scores."""
    network = load_network(model, device, "float32")
    processor = ImageProcessor(model)

    def rescore(
        stream: Stream, sampling: Sampling, adapter: str | None, image_bytes: ImageBytes
    ) -> dict[Convention, Logprobs]:
        if adapter:
            return {}
        if stream.images and network.config.model_type not in VISION_FAMILIES:
            raise TokentapeError("The store has images, which this model doesn't take. Wrong --model?")
        files = [image_bytes[image.digest] for image in stream.images]
        prompt = ModelPrompt(network, processor, stream.token_ids, stream.images, files)
        return _teacher_forced(prompt, stream, sampling)

    return Scorer(rescore, "float32")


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
    for start, end, inputs in prompt.pieces(0, last, _CHUNK):
        predicting = np.flatnonzero(stream.loss_mask[start + 1 : end + 1])
        kept = torch.tensor(predicting, device=network.device)
        try:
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
