"""One engine of a pool: what is known of it, and which weights sampled what it returns."""

import contextlib
from dataclasses import dataclass, field, replace
from typing import Any

from gateway.backends.base import Backend, EngineInfo, Generation, Job, OnTokens
from gateway.errors import EngineError
from gateway.policy.convention import PROBE_TEXT, probe_convention
from gateway.templates.model import ChatModel
from recorder.turn import VersionSpan

_UNLABELLED = "default"  # What SGLang and vLLM report until someone gives their weights a label.


@dataclass(slots=True, eq=False)
class Engine:
    name: str
    backend: Backend
    info: EngineInfo
    labels: dict[str, str]
    sessions: set[str] = field(default_factory=set)
    running: int = 0
    problem: str | None = None
    """Why it is avoided. It is still tried when no other is left, unless it is `barred`."""
    barred: bool = False
    gives_spans: bool = False

    @classmethod
    async def started(cls, name: str, backend: Backend, model: ChatModel, labels: dict[str, str]) -> "Engine":
        info = await backend.start()
        if info.logprobs == "unknown":
            info = replace(info, logprobs=await probe_convention(backend, model.vocabulary.encode(PROBE_TEXT)))
        return cls(name, backend, info, labels)

    def provenance(self) -> dict[str, Any]:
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

    async def generate(
        self, job: Job, on_tokens: OnTokens | None
    ) -> tuple[Generation, tuple[str | None, str | None] | None]:
        """If the engine gives no spans, also what it said its version was before and after the call."""
        self.running += 1
        try:
            before = None if self.gives_spans else await self._own_version()
            generation = await self.backend.generate(job, on_tokens)
            if not generation.token_ids:
                return generation, None
            self.gives_spans = bool(generation.versions)
            return generation, None if self.gives_spans else (before, await self._own_version())
        finally:
            self.running -= 1

    async def _own_version(self) -> str | None:
        with contextlib.suppress(EngineError):
            if (version := await self.backend.version()) != _UNLABELLED:
                return version
        return None


def bracketed(generation: Generation, before: str | None, after: str | None) -> Generation:
    """Without spans, all that is known is the version on either side of the call."""
    length = len(generation.token_ids)
    if before == after:
        return replace(generation, versions=[VersionSpan(after, 0, length)])
    bounds = (before, after) if before and after else None
    return replace(generation, versions=[VersionSpan(None, 0, length, bounds)], straddles=True)
