"""Groups as torch tensors, and a transformers model's logprobs for them, for a training loop of your own.

for batch in batches(groups, max_tokens=32_768, layout="tree", device=model.device):
    ratio = (logprobs_of(model, batch) - batch.logprobs).exp()
    (-batch.weights * batch.advantages * ratio).sum().backward()
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Literal, NamedTuple, get_args
from weakref import WeakSet

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_block_mask
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint

from gateway.options import PLAIN
from recorder.errors import TokentapeError
from recorder.trajectory import Stream, Trajectory
from trainer_bridge.adapters.rows import decoded
from trainer_bridge.groups import Group, Member, trained_streams
from trainer_bridge.layouts import Layout, paths_and_ends, plan

__all__ = ["Batch", "batches", "logprobs_of"]

Average = Literal["tokens", "sessions", "groups"]

_FULL, _SLIDING = "full_attention", "sliding_attention"
_LONGEST_DENSE = 4096
_CHUNK = 1024  # Logits are as wide as the vocabulary, so only this many are held in float32 at once.
_TOLERANCE = 0.3  # In bfloat16, rounding gives SmolLM2 and SmolVLM 0.05.
_KEEP_STREAMS_APART: WeakSet[Any] = WeakSet()


@dataclass(frozen=True, slots=True)
class Batch:
    """The tensors for one forward pass, and for its loss.

    What the model reads is shaped (streams, length) if the layout is `padded`, and (1, tokens) otherwise. What the loss
    reads, from `loss_mask` to `kept_counts`, has a row for each stream and is padded on the right. Under `padded` it
    lines up with `input_ids`, unshifted. Otherwise a row holds only its stream's trained tokens.

    Attributes:
        layout: `padded`, `packed` or `tree`.
        input_ids: The token ids that the model reads.
        attention_mask: Under `padded`, 1 at a token and 0 at padding. Otherwise None: see `mask_function`.
        position_ids: Each token's position in its stream.
        ends: Unless `padded`, the index after each token's last descendant. Query q sees key k if `k <= q < ends[k]`.
        boundaries: Unless `padded`, where each stream's own tokens begin, and the last ones end. Under `packed` these
            are FlashAttention's `cu_seqlens`.
        image_inputs: Further keyword arguments for the model, such as `pixel_values`. Without images it is empty.
        loss_mask: True at each token that is trained.
        logprobs: What the engine gave each trained token when it sampled it, and 0 elsewhere.
        advantages: Each trained token's advantage, and 0 elsewhere.
        weights: Each token's share of the loss. `(weights * per_token_loss).sum()`, added up over all the batches, is
            the step's mean, so the gradient is the same however the streams are divided and laid out.
        kinds: Each trained token's `TokenKind`.
        targets: Each trained token's id.
        parents: For each trained token, the index in the flattened `input_ids` of the token whose logits predict it.
            In a tree that isn't always the one before it.
        temperatures: What each trained token's logits were divided by for `logprobs`. Under `raw` logprobs it is 1.
        kept_counts: The size of the kept set (sampling mask) over which each trained token's logprob was normalised.
            It is 0 for the whole vocabulary, and -1 for a set that wasn't recorded.
        kept_ids: Those sets, end to end.
    """

    layout: Layout
    input_ids: Tensor
    attention_mask: Tensor | None
    position_ids: Tensor
    ends: Tensor | None
    boundaries: Tensor | None
    image_inputs: dict[str, Tensor]
    loss_mask: Tensor
    logprobs: Tensor
    advantages: Tensor
    weights: Tensor
    kinds: Tensor
    targets: Tensor
    parents: Tensor
    temperatures: Tensor
    kept_counts: Tensor
    kept_ids: Tensor

    def mask_function(self, window: int | None = None) -> Callable[[Any, Any, Tensor, Tensor], Tensor]:
        """The mask of a packed batch or a tree, as FlexAttention's function of a batch, a head, a query and a key.

        Args:
            window: For a layer with a sliding window, how many positions of its own stream a token sees.
        """
        if self.ends is None:
            raise TokentapeError("A padded batch has no mask function. Use its attention_mask.")
        ends, positions = self.ends[0], self.position_ids[0]

        def sees(_batch: Any, _head: Any, query: Tensor, key: Tensor) -> Tensor:
            is_ancestor = (key <= query) & (query < ends[key])
            return is_ancestor & (positions[query] - positions[key] < window) if window else is_ancestor

        return sees


class _Row(NamedTuple):
    stream: Stream
    member: Member
    weight: float
    shared: int = 0


def batches(
    groups: Iterable[Group],
    rows: int | None = None,
    pad_id: int = 0,
    image_processor: Any = None,
    *,
    max_tokens: int | None = None,
    layout: Layout = "padded",
    average: Average = "tokens",
    skip_zero_advantage: bool = False,
    device: torch.device | str = "cpu",
) -> Iterator[Batch]:
    """Yield the batches of one training step, which together hold each stream of each member once.

    Args:
        groups: What `grpo_groups` or `collect_groups` returned.
        rows: The most streams in a batch. Without this or `max_tokens`, one batch holds them all.
        pad_id: The token id that fills the ends of the shorter rows.
        image_processor: The model's, from `AutoImageProcessor.from_pretrained`. Streams with images need it.
        max_tokens: The most tokens that the model reads in a batch, padding included. Streams are then sorted, to
            waste few. One that is longer than this is never cut, and gets a batch of its own.
        layout: `padded` has a row for each stream, `packed` puts them end to end, and `tree` also holds each prefix
            that they share only once.
        average: What counts equally in the loss: all trained `tokens`, or all `sessions` or `groups`, each of which is
            the mean of its own tokens.
        skip_zero_advantage: Whether to leave out the streams whose advantages are all 0. The others keep their weights,
            so a policy gradient stays the same. A KL or entropy term doesn't.
        device: Where the tensors go.
    """
    all_rows = _weighted(groups, average)
    if skip_zero_advantage:
        all_rows = [row for row in all_rows if row.member.advantages(row.stream).any()]
    if image_processor is None and any(row.stream.images for row in all_rows):
        raise TokentapeError(
            "These streams have images, and a model raises nothing when it is run without their pixels. Pass "
            "image_processor to batches, and **batch.image_inputs to the model."
        )
    for placed in plan([row.stream for row in all_rows], layout, max_tokens, rows):
        chosen = [all_rows[number]._replace(shared=shared) for number, shared in placed]
        yield _batch(chosen, layout, pad_id, image_processor, device)


def _weighted(groups: Iterable[Group], average: Average) -> list[_Row]:
    """Every stream, with the weight of each of its trained tokens."""
    if average not in get_args(Average):
        raise TokentapeError(f"There is no average over {average!r}. Choose from: {', '.join(get_args(Average))}.")
    found = []
    tokens: Counter[object] = Counter()
    for number, group in enumerate(groups):
        for stream, member in trained_streams([group]):
            unit = {"tokens": None, "sessions": (number, member.trajectory), "groups": number}[average]
            tokens[unit] += int(stream.loss_mask.sum())
            found.append((stream, member, unit))
    return [_Row(stream, member, 1 / (len(tokens) * tokens[unit])) for stream, member, unit in found]


def _batch(rows: list[_Row], layout: Layout, pad_id: int, image_processor: Any, device: torch.device | str) -> Batch:
    streams = [row.stream for row in rows]
    lengths = [len(stream.token_ids) for stream in streams]
    is_padded = layout == "padded"

    def padded(arrays: Iterable[NDArray[Any]], dtype: torch.dtype = torch.long, blank: int = 0) -> Tensor:
        tensors = [torch.tensor(array, dtype=dtype) for array in arrays]
        return pad_sequence(tensors, batch_first=True, padding_value=blank).to(device)

    def for_model(arrays: Iterable[NDArray[Any]], blank: int = 0) -> Tensor:
        own = [array[row.shared :] for array, row in zip(arrays, rows, strict=True)]
        return padded(own if is_padded else [np.concatenate(own)], blank=blank)

    def for_loss(arrays: Iterable[NDArray[Any]], dtype: torch.dtype = torch.long) -> Tensor:
        trained = (array[stream.loss_mask == 1] for array, stream in zip(arrays, streams, strict=True))
        return padded(arrays if is_padded else trained, dtype)

    attention_mask = ends = boundaries = None
    if is_padded:
        paths = [np.arange(length) + number * max(lengths) for number, length in enumerate(lengths)]
        attention_mask = for_model(map(np.ones, lengths))
    else:
        paths, subtree_ends = paths_and_ends(lengths, [row.shared for row in rows])
        ends = padded([subtree_ends])
        boundaries = padded([np.cumsum([0, *(len(row.stream.token_ids) - row.shared for row in rows)])], torch.int32)[0]

    image_inputs = {name: tensor.to(device) for name, tensor in _pixels(rows, image_processor).items()}
    if "image_grid_thw" in image_inputs:  # A model with such grids derives its positions from them and these marks.
        image_inputs["mm_token_type_ids"] = for_model(map(_image_marks, streams))
    temperatures, kept_counts, kept_ids = zip(
        *(_sampler(row.stream, row.member.trajectory) for row in rows), strict=True
    )
    return Batch(
        layout=layout,
        input_ids=for_model((stream.token_ids for stream in streams), pad_id),
        attention_mask=attention_mask,
        position_ids=for_model(map(np.arange, lengths)),
        ends=ends,
        boundaries=boundaries,
        image_inputs=image_inputs,
        loss_mask=for_loss((stream.loss_mask for stream in streams), torch.bool),
        logprobs=for_loss((stream.logprobs for stream in streams), torch.float32),
        advantages=for_loss((row.member.advantages(row.stream) for row in rows), torch.float32),
        weights=for_loss((row.stream.loss_mask * row.weight for row in rows), torch.float32),
        kinds=for_loss((stream.kinds for stream in streams), torch.uint8),
        targets=for_loss(stream.token_ids for stream in streams),
        parents=for_loss(np.roll(path, 1) for path in paths),
        temperatures=for_loss(temperatures, torch.float32),
        kept_counts=for_loss(kept_counts),
        kept_ids=padded([np.concatenate(kept_ids)])[0],
    )


def _sampler(stream: Stream, session: Trajectory) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
    """The temperatures, kept counts and kept ids that went into a stream's logprobs. Engines differ in that."""
    sampling = PLAIN.model_copy(update=session.sampling)
    temperatures, counts = np.ones(len(stream.token_ids)), np.zeros(len(stream.token_ids), np.int64)
    ids = [counts[:0]]
    for turn in (session.tree[turn_id] for turn_id in stream.turn_ids):
        convention = turn.provenance.get("logprobs")
        if convention == "raw" or not stream.loss_mask[turn.start : turn.end].any():
            continue
        temperatures[turn.start : turn.end] = sampling.temperature or 1
        if convention == "after_top_p":
            counts[turn.start : turn.end] = turn.extras.get("kept_counts", -1 if sampling.cuts else 0)
            ids.append(turn.extras.get("kept_ids", counts[:0]))
    return temperatures, counts, np.concatenate(ids)


def _pixels(rows: list[_Row], image_processor: Any) -> dict[str, Tensor]:
    """Those of each image that the batch holds. A model deals them out among its placeholders in order."""
    files = []
    for stream, member, _, shared in rows:
        files += [member.trajectory.image_bytes[image.digest] for image in stream.images if image.start >= shared]
    return dict(image_processor(images=[decoded(files)], return_tensors="pt")) if files else {}


def _image_marks(stream: Stream) -> NDArray[np.int64]:
    marks = np.zeros(len(stream.token_ids), np.int64)
    for image in stream.images:
        marks[image.start : image.end] = 1
    return marks


def logprobs_of(model: Any, batch: Batch) -> Tensor:
    """Run a transformers model on a batch of any layout, and give its logprobs, laid out like `batch.logprobs`.

    They are taken as the engine took its own, at the batch's temperatures and over its kept sets. So the weights that
    sampled a token give it a ratio of 1, unless a grammar, a penalty or a bias shaped it.

    Logits are computed only where they predict a trained token. On a GPU, a long `packed` batch or `tree` goes through
    FlexAttention, which the first call compiles. Elsewhere, and under `eager` attention, it gets a dense mask, which
    costs the square of `max_tokens`.

    Args:
        model: A causal language model, with or without vision. It may be wrapped by PEFT or for distributed training.
        batch: One of `batches`, on the model's device.

    Raises:
        TokentapeError: If the batch isn't `padded` and the model would mix its streams, which a small tree shows on
            first use. Or if the engine's logprobs are over kept sets that weren't recorded.
    """
    counts = batch.kept_counts[batch.loss_mask].split(_CHUNK)
    if (batch.kept_counts < 0).any():
        raise TokentapeError(
            "The engine's logprobs are normalised over what top_k, top_p or min_p left, which wasn't recorded, so each "
            "ratio would be too small. Give the sessions kept_tokens=True and a top_k, or sample without a cut."
        )
    network = getattr(model, "module", model)
    inputs: dict[str, Any] = {"input_ids": batch.input_ids, **batch.image_inputs}
    if batch.layout != "padded":  # Padding is on the right, where no causal model sees it, and no mask is faster.
        _refuse_if_it_mixes(model, network, batch)
        inputs |= {"attention_mask": _masks(network, batch), "position_ids": _positions(network, batch)}

    parents = batch.parents[batch.loss_mask]
    picking = network.get_output_embeddings().register_forward_pre_hook(
        lambda _, given: given[0].flatten(0, 1)[parents][None]
    )
    with picking:
        logits = model(**inputs, use_cache=False).logits.squeeze(0)
    targets, temperatures = (each[batch.loss_mask].split(_CHUNK) for each in (batch.targets, batch.temperatures))
    kept_ids = batch.kept_ids.split([int(each.sum()) for each in counts])
    chunks = zip(logits.split(_CHUNK), targets, temperatures, counts, kept_ids, strict=True)
    trained = [checkpoint(_chosen, *chunk, use_reentrant=False) for chunk in chunks]
    return torch.zeros_like(batch.logprobs).masked_scatter(batch.loss_mask, torch.cat(trained))


def _chosen(logits: Tensor, targets: Tensor, temperatures: Tensor, kept_counts: Tensor, kept_ids: Tensor) -> Tensor:
    """On the CPU, `log_softmax` loses a digit more than this in its sum over the vocabulary."""
    tempered = kept = logits.float() / temperatures[:, None]
    if len(kept_ids):
        is_cut = (kept_counts > 0)[:, None].repeat(1, logits.shape[1])
        is_cut[torch.repeat_interleave(kept_counts), kept_ids] = False
        kept = tempered.masked_fill(is_cut, -torch.inf)
    return tempered.gather(-1, targets[:, None])[:, 0] - kept.logsumexp(-1)


def _refuse_if_it_mixes(model: Any, network: Any, batch: Batch) -> None:
    """Recurrent and convolutional layers scan across siblings. Some attention has its own mask or positions."""
    if network in _KEEP_STREAMS_APART:
        return
    config = network.config.get_text_config()
    if config._attn_implementation not in ("sdpa", "eager", "flex_attention"):
        raise TokentapeError(
            f"{config._attn_implementation} takes no mask, which a {batch.layout} batch needs. Load the model without "
            'attn_implementation, or use layout="padded".'
        )
    refusal = TokentapeError(
        f"{config.model_type} has layers that ignore a mask or the positions, and would mix the streams of a "
        f'{batch.layout} batch. Use layout="padded".'
    )
    is_causal = all(getattr(module, "is_causal", True) for module in network.get_decoder().modules())
    if _layer_kinds(config) - {_FULL, _SLIDING} or not (is_causal and network._supports_attention_backend):
        raise refusal
    with ExitStack() as restoring:
        for module in model.modules():
            restoring.callback(setattr, module, "training", module.training)
        if _SLIDING in _layer_kinds(config):  # Some models name a window that they don't apply.
            restoring.callback(setattr, config, "sliding_window", config.sliding_window)
            config.sliding_window = 4
        if not _reads_a_tree_as_rows(model.eval(), network, batch):
            raise refusal
    _KEEP_STREAMS_APART.add(network)


@torch.no_grad()
def _reads_a_tree_as_rows(model: Any, network: Any, batch: Batch) -> bool:
    """Try a small tree. Its logits have to be far nearer to those of separate rows than without its mask they are."""
    device, stem, branches, length = batch.input_ids.device, 4, 6, 4
    paths, ends = paths_and_ends([stem + length] * branches, [0] + [stem] * (branches - 1))
    rows = torch.tensor(np.stack(paths), device=device)
    vocabulary = min(1000, network.config.get_text_config().vocab_size)  # An image's placeholder comes later.
    ids = torch.tensor(np.random.default_rng(0).integers(1, vocabulary, (1, len(ends))), device=device)
    positions = torch.cat([torch.arange(stem), torch.arange(stem, stem + length).repeat(branches)]).to(device)[None]
    tree = replace(batch, input_ids=ids, position_ids=positions, ends=torch.tensor(ends, device=device)[None])

    def logits(input_ids: Tensor, **inputs: Any) -> Any:
        return model(input_ids=input_ids, **inputs, use_cache=False).logits.float().log_softmax(-1)

    apart = logits(ids[0, rows])[:, stem:]
    masked = logits(ids, attention_mask=_masks(network, tree), position_ids=positions)
    error, mixing = ((each[0, rows[:, stem:]] - apart).norm() for each in (masked, logits(ids)))
    return bool(error <= mixing * _TOLERANCE)


def _layer_kinds(config: Any) -> set[str]:
    return set(getattr(config, "layer_types", None) or [_SLIDING if getattr(config, "sliding_window", None) else _FULL])


def _masks(network: Any, batch: Batch) -> Any:
    """The batch's mask, in the form that the model's attention takes. A model with two kinds of layer takes two."""
    config = network.config.get_text_config()
    kinds = _layer_kinds(config)
    masks = {kind: _mask(network, config, batch, config.sliding_window if kind == _SLIDING else None) for kind in kinds}
    return masks if len(masks) > 1 else masks[kinds.pop()]


def _mask(network: Any, config: Any, batch: Batch, window: int | None) -> Any:
    attention = config._attn_implementation
    sees = batch.mask_function(window)
    length, device = batch.input_ids.shape[1], batch.input_ids.device
    can_flex = device.type == "cuda" and network._supports_flex_attn and not getattr(config, "attention_dropout", 0)
    if attention == "flex_attention" or (attention == "sdpa" and can_flex and length > _LONGEST_DENSE):
        return _set_up_flex_attention()(sees, None, None, length, length, device=device)
    indices = torch.arange(length, device=device)
    hidden = ~sees(None, None, indices[:, None], indices)[None, None]
    return torch.zeros_like(hidden, dtype=network.dtype).masked_fill_(hidden, torch.finfo(network.dtype).min)


@cache
def _set_up_flex_attention() -> Any:
    """Have transformers' `sdpa` hand a block mask, on which it would fail, to FlexAttention. Gives their maker.

    Switching the model's attention for one call wouldn't do: checkpointed layers run again during `backward`.
    """
    from transformers import AttentionInterface

    sdpa, flex = AttentionInterface()["sdpa"], AttentionInterface()["flex_attention"]

    def either(
        module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, *more: Any, **options: Any
    ) -> Any:
        attend = flex if isinstance(attention_mask, BlockMask) else sdpa
        return attend(module, query, key, value, attention_mask, *more, **options)

    AttentionInterface.register("sdpa", either)
    return torch.compile(create_block_mask, dynamic=True)  # Otherwise it holds the dense mask.


def _positions(network: Any, batch: Batch) -> Tensor:
    """After an image, a Qwen model counts positions along three axes. It is asked for those of each stream."""
    if "image_grid_thw" not in batch.image_inputs:
        return batch.position_ids
    assert batch.ends is not None
    assert batch.boundaries is not None
    rope_index = next(module for module in network.modules() if hasattr(module, "get_rope_index")).get_rope_index
    marks, grids = batch.image_inputs["mm_token_type_ids"], batch.image_inputs["image_grid_thw"]
    image_starts = marks[0].diff(prepend=marks.new_zeros(1)) == 1
    indices = torch.arange(marks.shape[1], device=marks.device)
    positions = batch.position_ids.repeat(3, 1, 1)
    for end in batch.boundaries[1:].tolist():
        path = (indices < end) & (end <= batch.ends[0])
        positions[:, :, path], _ = rope_index(
            batch.input_ids[:, path], mm_token_type_ids=marks[:, path], image_grid_thw=grids[path[image_starts]]
        )
    return positions
