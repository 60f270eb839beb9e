"""One engine of a pool: what is known of it, and which weights sampled what it returns."""

import contextlib
import logging
from dataclasses import dataclass, replace
from typing import Any, Self

from gateway.backends.base import Backend, EngineInfo, Generation, Job, OnTokens
from gateway.errors import EngineError
from gateway.options import Sampling
from gateway.policy.convention import PROBE_TEXT, probe_convention
from gateway.templates.model import ChatModel
from recorder.turn import VersionSpan

log = logging.getLogger("tokentape")

_UNLABELLED = "default"  # What SGLang and vLLM report until someone gives their weights a label.


@dataclass(frozen=True, slots=True)
class Bracket:
    """The versions on either side of a call. That is all that is known where an engine gives no spans."""

    before: str | None
    after: str | None

    def label(self, generation: Generation) -> Generation:
        """The generation, with one span that says as much as the two versions allow."""
        length = len(generation.token_ids)
        if self.before == self.after:
            return replace(generation, versions=[VersionSpan(self.after, 0, length)])
        bounds = (self.before, self.after) if self.before and self.after else None
        return replace(generation, versions=[VersionSpan(None, 0, length, bounds)], straddles=True)


class Engine:
    """A backend that has been started, with its load and its health. `name` is its address, if it has one."""

    def __init__(self, name: str, backend: Backend, info: EngineInfo, labels: dict[str, str]) -> None:
        self.name = name
        self.backend = backend
        self.info = info
        self.labels = labels
        self.sessions: set[str] = set()
        self.running = 0
        self.problem: str | None = None
        """Why it is avoided. It is still tried when no other is left, unless it is `barred`."""
        self.barred = False
        """Its weights failed the checks after an update."""
        self._gives_spans = False
        self._warnings: set[str] = set()

    @classmethod
    async def start(cls, name: str, backend: Backend, model: ChatModel, labels: dict[str, str]) -> Self:
        """Ask a backend what it is, and find out what its logprobs mean if it doesn't say."""
        info = await backend.start()
        if info.logprobs == "unknown":
            convention = await probe_convention(backend, model.vocabulary.encode(PROBE_TEXT))
            info = replace(info, logprobs=convention)
        return cls(name, backend, info, labels)

    @property
    def load(self) -> int:
        """Its sessions and its running calls. A new session goes where this is lowest."""
        return len(self.sessions) + self.running

    def adopt(self, session_id: str) -> None:
        """Become the engine that a session's calls go to."""
        self.sessions.add(session_id)

    def release(self, session_id: str) -> None:
        """Forget a session that has finished or moved."""
        self.sessions.discard(session_id)
        self.backend.release(session_id)

    def set_health(self, problem: str | None, *, barred: bool) -> None:
        """Record what is wrong with the engine, or with None that nothing is."""
        self.problem = problem
        self.barred = barred

    def provenance(self) -> dict[str, Any]:
        """The engine's part of a turn's provenance."""
        info = self.info
        return {
            "engine": info.kind,
            "engine_version": info.version,
            "replica": self.name,
            "model": info.model,
            "dtype": info.dtype,
            "quantization": info.quantization,
            "labels": self.labels,
            "logprobs": info.logprobs,
        }

    async def generate(self, job: Job, on_tokens: OnTokens | None) -> tuple[Generation, Bracket | None]:
        """Sample once. If the engine gives no spans, its own version is read before and after the call."""
        self.running += 1
        try:
            before = None if self._gives_spans else await self._own_version()
            generation = await self.backend.generate(job, on_tokens)
            if not generation.token_ids:
                return generation, None
            self._gives_spans = bool(generation.versions)
            if self._gives_spans:
                return generation, None
            return generation, Bracket(before, await self._own_version())
        finally:
            self.running -= 1

    def warn_if_unsuited(self, sampling: Sampling) -> None:
        """Warn once of each way in which the logprobs aren't those of the distribution that was sampled."""
        convention = self.info.logprobs
        left_out = []
        if sampling.temperature not in (0, 1) and convention in ("raw", "unknown"):
            left_out.append("the temperature")
        if sampling.cuts and convention != "after_top_p":
            left_out.append("the cut by top-p, top-k or min-p")
        if not left_out:
            return
        warning = f"The logprobs of {self.name} are {convention}, so they may leave out {' and '.join(left_out)}."
        if warning not in self._warnings:
            self._warnings.add(warning)
            log.warning("%s The trainer has to compute its own the same way. See docs/engines.md.", warning)

    async def _own_version(self) -> str | None:
        with contextlib.suppress(EngineError):
            version = await self.backend.version()
            if version != _UNLABELLED:
                return version
        return None
