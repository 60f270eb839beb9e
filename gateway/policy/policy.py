"""The model and the engines that sample it."""

import logging
from collections.abc import Mapping
from typing import Any

from gateway.backends.base import Backend
from gateway.errors import ContextOverflow, InvalidRequest, SetupError
from gateway.policy.engine import Engine
from gateway.policy.pool import Pool
from gateway.templates.model import ChatModel

log = logging.getLogger("tokentape")

EMBEDDED = "embedded"
"""The embedded engine's name in the pool."""


class Policy:
    """A model's text, the pool of its engines, and the context that they leave for a stream.

    `context_length` takes the place of the model's own.
    """

    def __init__(self, model: ChatModel, context_length: int | None = None) -> None:
        self.model = model
        self.pool = Pool(model)
        self.context_length = context_length or model.files.context_length or 0
        """The smallest of the model's and of any engine's so far. It never grows."""
        self._reserved_tokens = 1

    @property
    def longest_prompt(self) -> int:
        """The most prompt tokens that every engine accepts."""
        return self.context_length - self._reserved_tokens

    def room_after(self, prompt_tokens: int, limit: int | None = None) -> int:
        """How many tokens can be sampled after a prompt, within the context and a `limit` on the two together."""
        length = min(self.context_length, limit or self.context_length)
        longest_prompt = min(self.longest_prompt, length - 1)
        if prompt_tokens > length:
            raise ContextOverflow.of(prompt_tokens, length)
        if prompt_tokens > longest_prompt:
            raise ContextOverflow.of(prompt_tokens, longest_prompt)
        return length - prompt_tokens

    async def add_engine(self, name: str, backend: Backend, labels: Mapping[str, str] | None = None) -> Engine:
        """Start a backend and let it take calls. It is the policy's from here on, and is closed if it can't be used."""
        try:
            engine = await Engine.start(name, backend, self.model, dict(labels or {}))
            info = engine.info
            if not (self.context_length or info.context_length):
                raise SetupError("Neither the model nor the engine states a context length. Give --context-length.")
            await self.pool.add(engine)
        except BaseException:
            await backend.close()
            raise
        self.context_length = min(filter(None, (self.context_length, info.context_length)))
        self._reserved_tokens = max(self._reserved_tokens, info.reserved_tokens)
        log.info(
            f"Serving {self.model.files.name} on {name}: family {self.model.family.name}, engine {info.kind}, "
            f"context {self.context_length} tokens, logprobs {info.logprobs}."
        )
        return engine

    async def load_weights(self, source: str | Mapping[str, Any], version: str) -> None:
        """Give the embedded engine new weights, as a folder or a state dict, under the label `version`."""
        engine = self.pool.engines.get(EMBEDDED)
        if not engine or not hasattr(engine.backend, "load_weights"):
            raise InvalidRequest("Only the embedded engine takes weights from the gateway. Update a server directly.")
        await engine.backend.load_weights(source, version)
