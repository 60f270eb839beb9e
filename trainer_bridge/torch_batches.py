"""Groups as padded torch tensors, for a training loop of your own."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from recorder.errors import TokentapeError
from recorder.trajectory import Stream
from trainer_bridge.adapters.rows import decoded
from trainer_bridge.groups import Group, Member, trained_streams

__all__ = ["Batch", "batches"]


@dataclass(frozen=True, slots=True)
class Batch:
    """The tensors for one forward pass. Each is shaped (rows, length), padded on the right and not shifted.

    Attributes:
        input_ids: The streams' token ids.
        attention_mask: 1 at a token, and 0 at padding.
        loss_mask: True at each token that is trained.
        logprobs: What the engine gave each trained token when it sampled it, and 0 elsewhere.
        advantages: The session's advantage at each trained token, and 0 elsewhere.
        weights: Each token's share of the loss. `(weights * per_token_loss).sum()`, added up over all the batches, is
            the mean over every trained token, so the gradient is the same however the rows are divided.
        image_inputs: Further keyword arguments for the model, such as `pixel_values`, in the shapes that it takes.
            It is empty if no row has an image.
    """

    input_ids: torch.Tensor
    attention_mask: torch.Tensor
    loss_mask: torch.Tensor
    logprobs: torch.Tensor
    advantages: torch.Tensor
    weights: torch.Tensor
    image_inputs: dict[str, torch.Tensor] = field(default_factory=dict)


def batches(
    groups: Iterable[Group], rows: int | None = None, pad_id: int = 0, image_processor: Any = None
) -> Iterator[Batch]:
    """Yield the batches of one training step, with a row for each stream of each member.

    Args:
        groups: What `grpo_groups` or `collect_groups` returned.
        rows: The most rows in a batch. By default one batch holds them all.
        pad_id: The token id that fills the ends of the shorter rows.
        image_processor: The model's, from `AutoImageProcessor.from_pretrained`. Streams with images need it.
    """
    all_rows = list(trained_streams(groups))
    if not all_rows:
        return
    if image_processor is None and any(stream.images for stream, _ in all_rows):
        raise TokentapeError(
            "These streams have images, and a model raises nothing when it is run without their pixels. Pass "
            "image_processor to batches, and **batch.image_inputs to the model."
        )
    trained_tokens = sum(int(stream.loss_mask.sum()) for stream, _ in all_rows)
    size = rows or len(all_rows)
    for start in range(0, len(all_rows), size):
        yield _batch(all_rows[start : start + size], trained_tokens, pad_id, image_processor)


def _batch(rows: list[tuple[Stream, Member]], trained_tokens: int, pad_id: int, image_processor: Any) -> Batch:
    streams = [stream for stream, _ in rows]
    advantages = torch.tensor([member.advantage for _, member in rows], dtype=torch.float32)
    loss_mask = _padded([torch.tensor(stream.loss_mask, dtype=torch.bool) for stream in streams])
    return Batch(
        input_ids=_padded([torch.tensor(stream.token_ids, dtype=torch.long) for stream in streams], pad_id),
        attention_mask=_padded([torch.ones(len(stream.token_ids), dtype=torch.long) for stream in streams]),
        loss_mask=loss_mask,
        logprobs=_padded([torch.tensor(stream.logprobs, dtype=torch.float32) for stream in streams]),
        advantages=loss_mask * advantages[:, None],
        weights=loss_mask / trained_tokens,
        image_inputs=_image_inputs(rows, image_processor),
    )


def _image_inputs(rows: list[tuple[Stream, Member]], image_processor: Any) -> dict[str, torch.Tensor]:
    """The pixels of all the rows' images. A model deals them out among its placeholders in order, row after row."""
    files = []
    for stream, member in rows:
        files += [member.trajectory.image_bytes[image.digest] for image in stream.images]
    if not files:
        return {}
    inputs = dict(image_processor(images=[decoded(files)], return_tensors="pt"))
    if "image_grid_thw" in inputs:  # A model with such grids derives its positions from them and from these marks.
        inputs["mm_token_type_ids"] = _padded([_image_marks(stream) for stream, _ in rows])
    return inputs


def _image_marks(stream: Stream) -> torch.Tensor:
    marks = torch.zeros(len(stream.token_ids), dtype=torch.long)
    for image in stream.images:
        marks[image.start : image.end] = 1
    return marks


def _padded(rows: list[torch.Tensor], value: int = 0) -> torch.Tensor:
    return pad_sequence(rows, batch_first=True, padding_value=value)
