"""The KV caches of running sequences, padded on the left into one batch, and those kept for later turns."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.nn.functional import pad
from transformers import DynamicCache

from gateway.backends.embedded.routing import Routing
from gateway.backends.embedded.weights import forward
from recorder.turn import TokenIds

KV = list[tuple[torch.Tensor, torch.Tensor]]
"""Each layer's keys and values, shaped (rows, heads, positions, head size)."""

_PREFILL_CHUNK = 1024


class Batch:
    """Rows join and leave between steps. Row i holds `lengths[i]` real positions, at its right end."""

    def __init__(self, network: Any, routing: Routing) -> None:
        self._network = network
        self._routing = routing
        self.routes: torch.Tensor | None = None
        """The experts of each token that the last `join` or `step` read."""
        self._kv: KV = []
        self._lengths: list[int] = []

    def join(self, prompt: TokenIds, known: KV) -> torch.Tensor:
        """Read a prompt, whose first positions are `known`, into a new last row. Gives the next token's logits."""
        kv, routes = known, []
        for start in range(_width(known), len(prompt), _PREFILL_CHUNK):
            logits, kv = self._forward([prompt[start : start + _PREFILL_CHUNK].tolist()], kv)
            routes += [] if self.routes is None else [self.routes]
        self.routes = torch.cat(routes) if routes else None
        if self._kv:
            width = max(_width(kv), _width(self._kv))
            kv = [
                (_stack(keys, new_keys, width), _stack(values, new_values, width))
                for (keys, values), (new_keys, new_values) in zip(self._kv, kv, strict=True)
            ]
        self._kv = kv
        self._lengths.append(len(prompt))
        return logits[0]

    def step(self, token_ids: Sequence[int]) -> torch.Tensor:
        """Add one token to each row. Gives each row's next logits."""
        lengths = torch.tensor(self._lengths, device=self._network.device)[:, None]
        columns_left = torch.arange(_width(self._kv), -1, -1, device=lengths.device)
        rows = [[token_id] for token_id in token_ids]
        logits, self._kv = self._forward(rows, self._kv, attention_mask=columns_left <= lengths, position_ids=lengths)
        self._lengths = [length + 1 for length in self._lengths]
        return logits

    def leave(self, row: int) -> KV:
        """Take a row out, and give its cache."""
        length = self._lengths.pop(row)
        own = [(k[row : row + 1, :, -length:].clone(), v[row : row + 1, :, -length:].clone()) for k, v in self._kv]
        others = [index + (index >= row) for index in range(len(self._lengths))]
        width = max(self._lengths, default=0)
        self._kv = [(k[others, :, -width:], v[others, :, -width:]) for k, v in self._kv] if others else []
        return own

    def _forward(self, rows: list[list[int]], kv: KV, **inputs: torch.Tensor) -> tuple[torch.Tensor, KV]:
        cache = DynamicCache(kv) if kv else DynamicCache()
        input_ids = torch.tensor(rows, device=self._network.device)
        logits = forward(self._network, cache, input_ids=input_ids, logits_to_keep=1, **inputs)
        self.routes = self._routing.take()
        return logits[:, -1], [(layer.keys, layer.values) for layer in cache.layers]


class PrefixCache:
    """The caches of finished sequences, so that a session's next turn reads only what it adds."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._entries: list[tuple[TokenIds, KV, int]] = []

    def find(self, wanted: TokenIds) -> KV:
        """The cache of the longest known start of `wanted`."""
        shared = [(_shared_length(ids, wanted), kv) for ids, kv, _ in self._entries]
        length, kv = max(shared, key=lambda entry: entry[0], default=(0, []))
        return [(keys[:, :, :length], values[:, :, :length]) for keys, values in kv] if length else []

    def keep(self, token_ids: TokenIds, kv: KV) -> None:
        token_ids = token_ids[: _width(kv)]
        self._entries = [entry for entry in self._entries if _shared_length(entry[0], token_ids) < len(entry[0])]
        self._entries.append((token_ids, kv, sum(keys.nbytes + values.nbytes for keys, values in kv)))
        while sum(size for _, _, size in self._entries) > self._max_bytes:
            del self._entries[0]


def _width(kv: KV) -> int:
    return kv[0][0].shape[2] if kv else 0


def _stack(rows: torch.Tensor, row: torch.Tensor, width: int) -> torch.Tensor:
    return torch.cat([pad(part, (0, 0, width - part.shape[2], 0)) for part in (rows, row)])


def _shared_length(first: TokenIds, second: TokenIds) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if differences.size else length
