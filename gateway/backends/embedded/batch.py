"""The embedded engine's KV caches: those of the running jobs as one batch, and those kept for later turns."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.functional import pad
from transformers import DynamicCache

from gateway.backends.embedded.pixels import ModelPrompt
from gateway.backends.embedded.weights import forward
from recorder.images import PlacedImage

KV = list[tuple[torch.Tensor, torch.Tensor]]
"""Each layer's keys and values, shaped (rows, heads, positions, head size)."""

CacheKey = NDArray[np.int64]
"""What a cache was made from, position by position. `cache_key` gives it."""

_PREFILL_CHUNK = 1024


class Routing:
    """Watches the input of each layer's `experts` module, where transformers passes the router's choices."""

    def __init__(self, network: Any) -> None:
        self._layers: list[torch.Tensor] = []
        modules = [module for name, module in network.named_modules() if name.endswith(".experts")]
        self._hooks = [module.register_forward_pre_hook(self._record, with_kwargs=True) for module in modules]

    def take(self) -> torch.Tensor | None:
        """Return and forget the routes of the last forward pass, or None if it had none.

        They are shaped (tokens, layers, experts for a token).
        """
        layers = self._layers
        self._layers = []
        return torch.stack(layers, dim=1).to(torch.int16) if layers else None

    def forget(self) -> None:
        """Drop what was recorded of a forward pass that failed part of the way through."""
        self._layers = []

    def remove(self) -> None:
        """Take the hooks off the network."""
        for hook in self._hooks:
            hook.remove()

    def _record(self, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Models pass the choices in different places, but always as the first tensor of integers."""
        for value in (*args, *kwargs.values()):
            if isinstance(value, torch.Tensor) and not value.is_floating_point():
                self._layers.append(value.flatten(0, -2))
                return


class RunningBatch:
    """Runs the network on several jobs at once, with one row of a shared KV cache for each.

    Rows join and leave between steps. They are padded on the left, so every row's newest token is in the last column.
    """

    def __init__(self, network: Any, routing: Routing) -> None:
        self._network = network
        self._routing = routing
        self.routes: torch.Tensor | None = None
        """The experts of each token that the last `join` or `step` read."""
        self._kv: KV = []
        self._lengths: list[int] = []
        self._position_shifts: list[int] = []

    def join(self, prompt: ModelPrompt, known: KV) -> torch.Tensor:
        """Read `prompt` into a new last row, and return the next token's logits.

        `known` is the cache of the prompt's first positions, which aren't read again.
        """
        kv = known
        routes = []
        for _, _, inputs in prompt.pieces(cache_width(known), len(prompt.token_ids), _PREFILL_CHUNK):
            logits, kv = self._forward(kv, **inputs)
            if self.routes is not None:
                routes.append(self.routes)
        self.routes = torch.cat(routes) if routes else None
        if self._kv:
            width = max(cache_width(kv), cache_width(self._kv))
            kv = [
                (_stack(keys, new_keys, width), _stack(values, new_values, width))
                for (keys, values), (new_keys, new_values) in zip(self._kv, kv, strict=True)
            ]
        self._kv = kv
        self._lengths.append(len(prompt.token_ids))
        self._position_shifts.append(prompt.position_shift)
        return logits[0]

    def step(self, token_ids: Sequence[int]) -> torch.Tensor:
        """Add one token to each row, and return each row's next logits."""
        lengths = torch.tensor(self._lengths, device=self._network.device)[:, None]
        columns_left = torch.arange(cache_width(self._kv), -1, -1, device=lengths.device)
        is_real = columns_left <= lengths  # The new token's column, and the row's own before it. The rest is padding.
        rows = torch.tensor(token_ids, device=lengths.device)[:, None]
        positions = lengths + torch.tensor(self._position_shifts, device=lengths.device)[:, None]
        logits, self._kv = self._forward(self._kv, input_ids=rows, attention_mask=is_real, position_ids=positions)
        self._lengths = [length + 1 for length in self._lengths]
        return logits

    def leave(self, row: int) -> KV:
        """Take a row out, and return its cache without the padding. The rows after it move up."""
        others = [index for index in range(len(self._lengths)) if index != row]
        length = self._lengths.pop(row)
        del self._position_shifts[row]
        own = [(keys.clone(), values.clone()) for keys, values in _last_columns(self._kv, slice(row, row + 1), length)]
        if others:
            self._kv = _last_columns(self._kv, others, max(self._lengths))
        else:
            self._kv = []
        return own

    def _forward(self, kv: KV, **inputs: torch.Tensor) -> tuple[torch.Tensor, KV]:
        cache = DynamicCache(kv) if kv else DynamicCache()
        logits = forward(self._network, cache, logits_to_keep=1, **inputs)
        self.routes = self._routing.take()
        return logits[:, -1], [(layer.keys, layer.values) for layer in cache.layers]


def cache_key(token_ids: NDArray[Any], images: Sequence[PlacedImage]) -> CacheKey:
    """The ids, with each image's run marked by its digest, since two images of one size have the same ids."""
    key = token_ids.astype(np.int64)
    for image in images:
        key[image.start : image.end] = -1 - int(image.digest[:15], 16)
    return key


@dataclass(frozen=True, slots=True, eq=False)
class _Prefix:
    token_ids: CacheKey
    kv: KV
    size: int
    """The bytes that `kv` takes."""


class PrefixCache:
    """Keeps up to `max_bytes` of finished jobs' caches, so that a session's next turn reads only what it adds."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._entries: list[_Prefix] = []

    def find(self, wanted: CacheKey) -> KV:
        """Return the cache of the longest known start of `wanted`. It is empty if no start is known."""
        best = max(self._entries, key=lambda entry: _shared_length(entry.token_ids, wanted), default=None)
        if best is None:
            return []
        length = _shared_length(best.token_ids, wanted)
        if not length:
            return []
        return [(keys[:, :, :length], values[:, :, :length]) for keys, values in best.kv]

    def keep(self, token_ids: CacheKey, kv: KV) -> None:
        """Keep the cache `kv` of `token_ids`. It replaces those that it extends, and the oldest go to make room."""
        token_ids = token_ids[: cache_width(kv)]  # The last sampled token was never read.
        self._entries = [entry for entry in self._entries if not _starts_with(token_ids, entry.token_ids)]
        size = sum(keys.nbytes + values.nbytes for keys, values in kv)
        self._entries.append(_Prefix(token_ids, kv, size))
        while sum(entry.size for entry in self._entries) > self._max_bytes:
            del self._entries[0]


def _last_columns(kv: KV, rows: slice | list[int], width: int) -> KV:
    return [(keys[rows, :, -width:], values[rows, :, -width:]) for keys, values in kv]


def cache_width(kv: KV) -> int:
    """How many positions a cache holds."""
    return kv[0][0].shape[2] if kv else 0


def _stack(rows: torch.Tensor, row: torch.Tensor, width: int) -> torch.Tensor:
    return torch.cat([pad(part, (0, 0, width - part.shape[2], 0)) for part in (rows, row)])


def _starts_with(token_ids: CacheKey, start: CacheKey) -> bool:
    return _shared_length(token_ids, start) == len(start)


def _shared_length(first: CacheKey, second: CacheKey) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if differences.size else length
