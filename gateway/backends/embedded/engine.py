"""The embedded engine: one thread that steps all running jobs as a batch, which jobs join and leave at any step."""

import asyncio
import logging
import queue
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import replace
from functools import cached_property
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
import transformers

from gateway.backends.base import Backend, EngineInfo, Generation, Job, OnTokens
from gateway.backends.embedded.batch import (
    PrefixCache,
    Report,
    Routing,
    RunningBatch,
    RunningJob,
    cache_key,
    cache_width,
)
from gateway.backends.embedded.weights import ImageProcessor, ModelPrompt, fitting_weights
from gateway.errors import EngineError, EngineRefused, SetupError
from gateway.templates.model import ChatModel

log = logging.getLogger("tokentape")

_MAX_BATCH = 32
_PREFIX_CACHE_BYTES = 1 << 30
_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}


class EmbeddedEngine(Backend):
    """The backend that samples with transformers, in the gateway's own process.

    Only the engine's thread touches the batch, the prefix cache and the weights. Other threads reach it by a queue.

    Args:
        network: The transformers model, as `load_network` returns it.
        model: Its vocabulary and stop tokens.
        seed: Seeds the sampling. By default it is random.
    """

    takes_images = True

    def __init__(self, network: Any, model: ChatModel, seed: int | None = None) -> None:
        config = network.config.get_text_config()
        if unsupported := set(getattr(config, "layer_types", None) or ()) - _ATTENTION_LAYERS:
            kind = unsupported.pop()
            raise SetupError(f"The embedded engine can't run {kind} layers. Serve this model with --engine.")
        self._network = network
        self._model = model
        self._processor = ImageProcessor(model.files.name)
        self._version = "0"
        self._generator = torch.Generator(network.device)
        self._generator.manual_seed(self._generator.seed() if seed is None else seed)
        self._waiting: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        """Work for the thread: a function to call, or None to make it stop."""
        self._running: list[RunningJob] = []
        """One job for each row of the batch, in the same order."""
        self._routing = Routing(network)
        self._batch = RunningBatch(network, self._routing)
        self._prefixes = PrefixCache(_PREFIX_CACHE_BYTES)
        self._thread = threading.Thread(target=self._run, name="tokentape-engine", daemon=True)

    async def start(self) -> EngineInfo:
        """Start the engine's thread, and describe the engine."""
        self._thread.start()
        return EngineInfo(
            kind="embedded",
            version=transformers.__version__,
            model=self._model.files.name,
            dtype=str(self._network.dtype).removeprefix("torch."),
            logprobs="after_temperature",
        )

    async def generate(self, job: Job, on_tokens: OnTokens | None = None) -> Generation:
        """Sample one reply, passing each new id to `on_tokens`. A cancelled job leaves the batch at the next step."""
        if job.adapter:
            raise EngineRefused("The embedded engine has no LoRA adapters. Merge the adapter, or use --engine.")
        matcher = None
        if job.grammar:
            matcher = await asyncio.to_thread(lambda: self._grammars.matcher(job.grammar))
        reports: asyncio.Queue[Report] = asyncio.Queue()
        loop = asyncio.get_running_loop()

        def send(report: Report) -> None:
            loop.call_soon_threadsafe(reports.put_nowait, report)

        prompt = ModelPrompt(self._network, self._processor, job.prompt)
        if job.images:
            prompt = replace(prompt, images=job.images.placed, files=await job.images.files())
        running = RunningJob(job, prompt, self._model.vocabulary, matcher, send)
        self._waiting.put(lambda: self._admit(running))
        try:
            while True:
                report = await reports.get()
                if isinstance(report, Generation):
                    return report
                if isinstance(report, EngineError):
                    raise report
                if on_tokens:
                    on_tokens([report])
        finally:
            running.abandoned = True

    async def version(self) -> str:
        """Return the label that the current weights were loaded under. The first weights are version 0."""
        return self._version

    async def load_weights(self, source: str | Mapping[str, torch.Tensor], version: str) -> None:
        """Take new weights from `source`, a folder or a state dict, and label them `version`.

        Running jobs end as aborted, with what they have sampled so far, for the gateway to resume.
        """
        weights = await asyncio.to_thread(fitting_weights, self._network, source)
        done: Future[None] = Future()
        self._waiting.put(lambda: self._swap(weights, version, done))
        await asyncio.shield(asyncio.wrap_future(done))

    async def close(self) -> None:
        """Stop the engine's thread, and take its hooks off the network."""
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
                    # An idle engine waits for work. A busy one takes what is waiting, while its batch has room.
                    if self._running and (len(self._running) >= _MAX_BATCH or self._waiting.empty()):
                        self._step()
                    elif work := self._waiting.get():
                        work()
                    else:
                        return
                    self._retire()
            except Exception as error:  # Out of memory, say. The batch is lost, and the engine goes on.
                log.exception("The embedded engine failed.")
                for running in self._running:
                    running.report(EngineError(f"The embedded engine failed: {error}"))
                self._clear_batch()
                self._routing.forget()

    def _admit(self, running: RunningJob) -> None:
        if running.abandoned:
            return
        self._running.append(running)
        job = running.job
        # The last token has to be read for its logits, and so does every token whose experts are wanted.
        may_be_cached = cache_key(job.prompt, running.prompt.images)[:-1][: job.extras.experts_from]
        known = self._prefixes.find(may_be_cached)
        running.cached_tokens = cache_width(known)
        logits = self._batch.join(running.prompt, known)
        running.sample(logits, self._batch.routes, self._generator)

    def _step(self) -> None:
        logits = self._batch.step([running.token_ids[-1] for running in self._running])
        routes = self._batch.routes
        for row, running in enumerate(self._running):
            own_routes = None if routes is None else routes[row : row + 1]
            running.sample(logits[row], own_routes, self._generator)

    def _retire(self) -> None:
        """Take the jobs that have ended out of the batch, last row first, so that the others keep their numbers."""
        for row in reversed(range(len(self._running))):
            running = self._running[row]
            if running.ending or running.abandoned:
                key = cache_key(np.append(running.job.prompt, running.token_ids), running.prompt.images)
                self._prefixes.keep(key, self._batch.leave(row))
                del self._running[row]
                running.report(running.generation(self._version))

    def _clear_batch(self) -> None:
        self._running = []
        self._batch = RunningBatch(self._network, self._routing)

    def _swap(self, weights: Mapping[str, torch.Tensor], version: str, done: Future[None]) -> None:
        """Every KV cache goes with the old weights, so that no token is sampled from a mix of two versions."""
        for running in self._running:
            running.report(running.generation(self._version))
        self._clear_batch()
        self._prefixes = PrefixCache(_PREFIX_CACHE_BYTES)
        try:
            self._network.load_state_dict(weights, strict=False)
        except RuntimeError as error:
            done.set_exception(EngineError(f"The embedded engine's weights are half replaced: {error}"))
        else:
            self._version = version
            done.set_result(None)
