"""The embedded engine's jobs, and their KV caches: those that run, as one batch, and those kept for later turns."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.functional import pad
from transformers import DynamicCache

from gateway.backends.base import Generation, Job
from gateway.backends.embedded.weights import ModelPrompt, after_penalties, after_temperature, after_top_p, forward
from gateway.errors import EngineError
from gateway.templates.vocabulary import Vocabulary
from recorder.messages import PlacedImage
from recorder.turn import VersionSpan

KV = list[tuple[torch.Tensor, torch.Tensor]]
"""Each layer's keys and values, shaped (rows, heads, positions, head size)."""

CacheKey = NDArray[np.int64]
"""What a cache was made from, position by position. `cache_key` gives it."""

_PREFILL_CHUNK = 1024

Report = int | Generation | EngineError
"""What the engine's thread tells a job's caller: each new id, and at last the result or an error."""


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
        self._kv = _last_columns(self._kv, others, max(self._lengths)) if others else []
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


class PrefixCache:
    """Keeps up to `max_bytes` of finished jobs' caches, so that a session's next turn reads only what it adds."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._entries: list[tuple[CacheKey, KV, int]] = []
        """Each cache, between its key and its size in bytes. The oldest comes first."""

    def find(self, wanted: CacheKey) -> KV:
        """Return the cache of the longest known start of `wanted`. It is empty if no start is known."""
        known = [(_shared_length(key, wanted), kv) for key, kv, _ in self._entries]
        length, kv = max(known, key=lambda each: each[0], default=(0, []))
        return [(keys[:, :, :length], values[:, :, :length]) for keys, values in kv] if length else []

    def keep(self, key: CacheKey, kv: KV) -> None:
        """Keep a cache. It replaces those that it extends, and the oldest go to make room."""
        key = key[: cache_width(kv)]  # The last sampled token was never read.
        self._entries = [entry for entry in self._entries if _shared_length(key, entry[0]) < len(entry[0])]
        self._entries.append((key, kv, sum(keys.nbytes + values.nbytes for keys, values in kv)))
        while sum(size for _, _, size in self._entries) > self._max_bytes:
            del self._entries[0]


def _last_columns(kv: KV, rows: slice | list[int], width: int) -> KV:
    return [(keys[rows, :, -width:], values[rows, :, -width:]) for keys, values in kv]


def cache_width(kv: KV) -> int:
    """How many positions a cache holds."""
    return kv[0][0].shape[2] if kv else 0


def _stack(rows: torch.Tensor, row: torch.Tensor, width: int) -> torch.Tensor:
    return torch.cat([pad(part, (0, 0, width - part.shape[2], 0)) for part in (rows, row)])


def _shared_length(first: CacheKey, second: CacheKey) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if differences.size else length


class RunningJob:
    """A job, and what has been sampled for it so far.

    Args:
        job: What to sample.
        prompt: The job's prompt, as the model reads it.
        vocabulary: Decodes the latest tokens, to look for stop strings.
        matcher: The `Matcher` of the job's grammar, or None if it has no grammar.
        report: Is called from the engine's thread with each `Report`.
    """

    def __init__(
        self, job: Job, prompt: ModelPrompt, vocabulary: Vocabulary, matcher: Any, report: Callable[[Report], object]
    ) -> None:
        self.job = job
        self.prompt = prompt
        self.report = report
        self.cached_tokens = 0
        self.token_ids: list[int] = []
        self.logprobs: list[float] = []
        self._routes: list[torch.Tensor] = []
        self._kept: list[list[int]] = []
        self._top: list[list[tuple[int, float]]] = []
        self.ending: Literal["stop", "length", "abort"] | None = None
        self.abandoned = False
        """Set by the caller once it no longer waits for the result."""
        self._vocabulary = vocabulary
        self._matcher = matcher
        # A token holds at least one byte, so a stop string lies within this many of the last tokens.
        self._stop_window = max((len(stop.encode()) + 1 for stop in job.sampling.stop), default=0)

    def sample(self, logits: torch.Tensor, routes: torch.Tensor | None, generator: torch.Generator) -> None:
        """Sample the next token from `logits`, report it, and set `ending` if it is the last.

        `routes` are the experts of the tokens that were read to get these logits.
        """
        sampling = self.job.sampling
        logits = after_penalties(logits, sampling, self.token_ids)
        if self._matcher:
            logits = self._matcher.mask(logits)
        logprobs = after_temperature(logits, sampling)
        broken = bool(logprobs.isnan().any())  # The NaN is reported like any logprob, and fails this turn alone.
        allowed = self._without_banned(logprobs)
        if broken or not sampling.temperature:
            weights = torch.zeros_like(logprobs).index_fill(0, allowed.argmax(), 1)
        else:
            weights = after_top_p(allowed, sampling).exp()
        token_id = int(torch.multinomial(weights, 1, generator=generator))
        self._record_extras(logprobs, weights, routes)
        if self._matcher:
            self._matcher.accept(token_id)
        self.token_ids.append(token_id)
        self.logprobs.append(float(logprobs[token_id]))
        self.report(token_id)
        if broken or token_id in self.job.stop_ids or self._reached_stop_string():
            self.ending = "stop"
        elif len(self.token_ids) >= self.job.max_tokens:
            self.ending = "length"

    def generation(self, version: str) -> Generation:
        """Return what has been sampled so far, all of it by the weights `version`. An unfinished job is aborted."""
        experts = None
        if self._routes:
            read = len(self.job.prompt) + len(self.token_ids) - 1
            wanted = read - (self.job.extras.experts_from or 0)
            experts = torch.cat(self._routes)[-wanted:].cpu().numpy()
        return Generation(
            token_ids=self.token_ids,
            logprobs=self.logprobs,
            ending=self.ending or "abort",
            versions=[VersionSpan(version, 0, len(self.token_ids))],
            prompt_tokens=len(self.job.prompt),
            cached_tokens=self.cached_tokens,
            experts=experts,
            kept=self._kept,
            top=self._top,
            prompt_ids=self.prompt.token_ids.tolist() if self.job.images else None,
        )

    def _without_banned(self, logprobs: torch.Tensor) -> torch.Tensor:
        """The ban only narrows the choice. The logprobs that are reported stay those that a trainer computes."""
        if not self.job.images:
            return logprobs
        banned = torch.tensor(sorted(self.job.images.banned_ids), device=logprobs.device)
        return logprobs.index_fill(0, banned, -torch.inf)

    def _record_extras(self, logprobs: torch.Tensor, weights: torch.Tensor, routes: torch.Tensor | None) -> None:
        extras = self.job.extras
        if routes is not None and extras.experts_from is not None:
            self._routes.append(routes)
        if extras.kept_tokens:
            self._kept.append(weights.nonzero()[:, 0].tolist())
        if extras.top_logprobs:
            top = logprobs.topk(extras.top_logprobs)
            pairs = zip(top.indices.tolist(), top.values.tolist(), strict=True)
            self._top.append([(token_id, logprob) for token_id, logprob in pairs if logprob > -torch.inf])

    def _reached_stop_string(self) -> bool:
        if not self._stop_window:
            return False
        latest = self._vocabulary.decode(self.token_ids[-self._stop_window :])
        return any(stop in latest for stop in self.job.sampling.stop)
