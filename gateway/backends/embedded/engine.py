"""The embedded engine: one thread that steps all running jobs as a batch, which jobs join and leave at any step."""

import asyncio
import logging
import queue
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from functools import cached_property
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
import transformers

from gateway.backends.base import Backend, EngineInfo, Generation, Job, OnTokens
from gateway.backends.embedded.batch import Batch, PrefixCache
from gateway.backends.embedded.routing import Routing
from gateway.backends.embedded.sequence import Sequence
from gateway.backends.embedded.weights import fitting_weights
from gateway.errors import EngineError, EngineRefused, SetupError
from gateway.templates.model import ChatModel

log = logging.getLogger("tokentape")

_MAX_BATCH = 32
_PREFIX_CACHE_BYTES = 1 << 30
_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}


class EmbeddedEngine(Backend):
    def __init__(self, network: Any, model: ChatModel, seed: int | None = None) -> None:
        config = network.config.get_text_config()
        if other := set(getattr(config, "layer_types", None) or ()) - _ATTENTION_LAYERS:
            raise SetupError(f"The embedded engine can't run {other.pop()} layers. Serve this model with --engine.")
        self._network = network
        self._model = model
        self._version = "0"
        self._generator = torch.Generator(network.device)
        self._generator.manual_seed(self._generator.seed() if seed is None else seed)
        self._waiting: queue.SimpleQueue[Sequence | Callable[[], None] | None] = queue.SimpleQueue()
        self._running: list[Sequence] = []
        self._routing = Routing(network)
        self._batch = Batch(network, self._routing)
        self._prefixes = PrefixCache(_PREFIX_CACHE_BYTES)
        self._thread = threading.Thread(target=self._run, name="tokentape-engine", daemon=True)

    async def start(self) -> EngineInfo:
        self._thread.start()
        return EngineInfo(
            kind="embedded",
            version=transformers.__version__,
            model=self._model.files.name,
            dtype=str(self._network.dtype).removeprefix("torch."),
            context_length=None,
            logprobs="after_temperature",
        )

    async def generate(self, job: Job, on_tokens: OnTokens | None = None) -> Generation:
        if job.extras.adapter:
            raise EngineRefused("The embedded engine has no LoRA adapters. Merge the adapter, or use --engine.")
        matcher = await asyncio.to_thread(lambda: self._grammars.matcher(job.grammar)) if job.grammar else None
        reports: asyncio.Queue[object] = asyncio.Queue()
        soon = asyncio.get_running_loop().call_soon_threadsafe
        sequence = Sequence(job, self._model.vocabulary, matcher, lambda report: soon(reports.put_nowait, report))
        self._waiting.put(sequence)
        try:
            while not isinstance(report := await reports.get(), Generation):
                if isinstance(report, EngineError):
                    raise report
                if on_tokens and isinstance(report, int):
                    on_tokens([report])
        finally:
            sequence.abandoned = True
        return report

    async def version(self) -> str:
        return self._version

    async def load_weights(self, source: str | Mapping[str, torch.Tensor], version: str) -> None:
        """Take new weights from a folder or a state dict. Running jobs are aborted, for the gateway to resume."""
        weights = await asyncio.to_thread(fitting_weights, self._network, source)
        done: Future[None] = Future()
        self._waiting.put(lambda: self._swap(weights, version, done))
        await asyncio.shield(asyncio.wrap_future(done))

    async def close(self) -> None:
        self._waiting.put(None)
        await asyncio.to_thread(self._thread.join)
        self._routing.remove()

    @cached_property
    def _grammars(self) -> Any:
        if not find_spec("xgrammar"):
            raise EngineRefused("Grammars on the embedded engine need XGrammar: pip install xgrammar")
        from gateway.backends.embedded.grammar import Grammars

        width = self._network.get_output_embeddings().weight.shape[0]
        return Grammars(self._model.vocabulary, width, self._model.stop_ids)

    def _run(self) -> None:
        while True:
            try:
                with torch.inference_mode():
                    if not self._running or (len(self._running) < _MAX_BATCH and not self._waiting.empty()):
                        if (work := self._waiting.get()) is None:
                            return
                        self._admit(work) if isinstance(work, Sequence) else work()
                    else:
                        self._step()
                    self._retire()
            except Exception as error:  # Out of memory, say. The batch is lost, and the engine goes on.
                log.exception("The embedded engine failed.")
                for sequence in self._running:
                    sequence.report(EngineError(f"The embedded engine failed: {error}"))
                self._running, self._batch = [], Batch(self._network, self._routing)
                self._routing.forget()

    def _admit(self, sequence: Sequence) -> None:
        if not sequence.abandoned:
            self._running.append(sequence)
            prompt, experts_from = sequence.job.prompt, sequence.job.extras.experts_from
            # What is read again is the last token, for its logits, and every token whose experts are wanted.
            logits = self._batch.join(prompt, self._prefixes.find(prompt[:-1][:experts_from]))
            sequence.sample(logits, self._batch.routes, self._generator)

    def _step(self) -> None:
        logits = self._batch.step([sequence.token_ids[-1] for sequence in self._running])
        routes = self._batch.routes
        for row, sequence in enumerate(self._running):
            sequence.sample(logits[row], None if routes is None else routes[row : row + 1], self._generator)

    def _retire(self) -> None:
        for row, sequence in reversed(list(enumerate(self._running))):
            if sequence.ending or sequence.abandoned:
                self._prefixes.keep(np.append(sequence.job.prompt, sequence.token_ids), self._batch.leave(row))
                self._running.pop(row).report(sequence.generation(self._version))

    def _swap(self, weights: Mapping[str, torch.Tensor], version: str, done: Future[None]) -> None:
        """Keys and values of the old weights are all dropped, so each token is that of one version alone."""
        for sequence in self._running:
            sequence.report(sequence.generation(self._version))
        self._running, self._batch = [], Batch(self._network, self._routing)
        self._prefixes = PrefixCache(_PREFIX_CACHE_BYTES)
        try:
            self._network.load_state_dict(weights, strict=False)
        except RuntimeError as error:
            done.set_exception(EngineError(f"The embedded engine's weights are half replaced: {error}"))
        else:
            self._version = version
            done.set_result(None)
