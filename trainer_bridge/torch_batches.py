"""Groups as padded torch tensors, for a training loop of your own."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch.nn.utils.rnn import pad_sequence

from trainer_bridge.groups import Group

__all__ = ["Batch", "batches"]


@dataclass(frozen=True, slots=True)
class Batch:
    """Each is shaped (rows, length), padded on the right and not shifted.

    `(weights * per_token_loss).sum()`, added up over all the batches, is the mean over every trained token. So the
    gradient is the same however the rows are divided.
    """

    input_ids: torch.Tensor
    attention_mask: torch.Tensor
    loss_mask: torch.Tensor
    logprobs: torch.Tensor
    advantages: torch.Tensor
    weights: torch.Tensor


def batches(groups: Iterable[Group], rows: int | None = None, pad_id: int = 0) -> Iterator[Batch]:
    """A row for each stream of each member, `rows` at a time or all at once."""
    streams = [(s, member.advantage) for group in groups for member in group.members for s in member.trajectory.streams]
    trained_tokens, size = sum(int(stream.loss_mask.sum()) for stream, _ in streams), rows or len(streams) or 1
    for start in range(0, len(streams), size):
        part, advantages = zip(*streams[start : start + size], strict=True)
        loss_mask = _padded([torch.tensor(stream.loss_mask, dtype=torch.bool) for stream in part])
        yield Batch(
            input_ids=_padded([torch.tensor(stream.token_ids, dtype=torch.long) for stream in part], pad_id),
            attention_mask=_padded([torch.ones(len(stream.token_ids), dtype=torch.long) for stream in part]),
            loss_mask=loss_mask,
            logprobs=_padded([torch.tensor(stream.logprobs, dtype=torch.float32) for stream in part]),
            advantages=loss_mask * torch.tensor(advantages, dtype=torch.float32)[:, None],
            weights=loss_mask / trained_tokens,
        )


def _padded(rows: list[torch.Tensor], value: int = 0) -> torch.Tensor:
    return pad_sequence(rows, batch_first=True, padding_value=value)
