"""One engine of a pool: what is known of it, and which weights sampled what it returns."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self, cast

from gateway.backends.base import Backend, EngineInfo, Generation, Job, OnTokens, Server
from gateway.backends.evidence import is_label
from gateway.errors import EngineError, EngineUnavailable, OutOfPatience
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
        self.problem: str | None = None
        """Why it gets no new calls."""
        self.problem_since = 0.0
        """The monotonic time at which the problem began."""
        self.barred = False
        """Its weights failed the checks after an update."""
        self._calls: dict[asyncio.Timeout, str] = {}
        """What can cut each running call short, and the call's session."""
        self._back_at = 0.0
        self._silent_since = 0.0
        self._is_down = False
        self._cut_after = 0.0
        self._gives_spans = False
        self._warnings: set[str] = set()

    @classmethod
    async def start(cls, name: str, backend: Backend, model: ChatModel, labels: dict[str, str]) -> Self:
        """Ask a backend what it is, and find out what its logprobs mean if it doesn't say."""
        return cls(name, backend, await _describe(backend, model), labels)

    async def describe_again(self, model: ChatModel) -> None:
        """Ask a server that was away what it is now, since it may have been restarted with other settings."""
        if isinstance(self.backend, Server):
            self.info = await _describe(self.backend, model)

    @property
    def running(self) -> int:
        """How many calls it is working on."""
        return len(self._calls)

    @property
    def silent_seconds(self) -> float:
        """How long calls have been outstanding with no sign of life."""
        return time.monotonic() - self._silent_since if self._calls else 0.0

    @property
    def is_down(self) -> bool:
        """Whether it fails its probes. One that is only barred still answers the calls that it has."""
        return self._is_down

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

    def is_working_for(self, session_id: str) -> bool:
        """Whether one of its running calls is this session's."""
        return session_id in self._calls.values()

    def down_seconds_since(self, moment: float) -> float:
        """How much of the time since the monotonic `moment` fell into its last outage that is over."""
        return max(0.0, self._back_at - max(moment, self.problem_since))

    def heard_from(self) -> None:
        """Count its silence from now, because it has just shown that it is alive."""
        self._silent_since = time.monotonic()

    def forgive_silence(self, seconds: float) -> None:
        """Take a pause of so many seconds out of its silence, since it was expected to be silent then."""
        self._silent_since = min(self._silent_since + seconds, time.monotonic())

    def cut_calls(self, spent_patience: float) -> None:
        """Fail the calls that it is silent on. With no `spent_patience` they are repeated, and otherwise given up."""
        self._cut_after = spent_patience
        for call in self._calls:
            if not call.expired():
                call.reschedule(0)

    def set_health(self, problem: str | None, *, barred: bool, since: float | None = None) -> None:
        """Record what is wrong with the engine, or with None that nothing is.

        `since` is given for an engine that has stopped answering, and is the monotonic time at which it did.
        """
        if problem and not self.problem:
            self.problem_since = since or time.monotonic()
        if self._is_down and not problem:
            self._back_at = time.monotonic()
        self._is_down = bool(problem) and (self._is_down or since is not None)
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
        if not self._calls:
            self._silent_since = time.monotonic()
        call = asyncio.timeout(None)
        try:
            async with call:
                self._calls[call] = job.session_id
                answer = await self._generate(job, on_tokens and partial(self._hear, on_tokens))
        except TimeoutError:
            cause = f"The engine {self.name} went silent on the call. {self.problem or ''}".strip()
            if self._cut_after and call.expired():
                raise OutOfPatience.of(cause, self._cut_after) from None
            raise EngineUnavailable(cause) from None
        finally:
            self._calls.pop(call, None)
        self.heard_from()
        return answer

    def _hear(self, on_tokens: OnTokens, token_ids: Sequence[int]) -> None:
        self.heard_from()
        on_tokens(token_ids)

    async def _generate(self, job: Job, on_tokens: OnTokens | None) -> tuple[Generation, Bracket | None]:
        before = None if self._gives_spans else await self._own_version()
        generation = await self.backend.generate(job, on_tokens)
        if not generation.token_ids:
            return generation, None
        self._gives_spans = bool(generation.versions)
        if self._gives_spans:
            return generation, None
        return generation, Bracket(before, await self._own_version())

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
            if type(cast(object, version)) is int:  # A trainer may have given the engine its step number as it is.
                return str(version)
            if version != _UNLABELLED:
                return version
        return None


async def _describe(backend: Backend, model: ChatModel) -> EngineInfo:
    info = _as_text(await backend.start())
    if info.logprobs != "unknown":
        return info
    return replace(info, logprobs=await probe_convention(backend, model.vocabulary.encode(PROBE_TEXT)))


def _as_text(info: EngineInfo) -> EngineInfo:
    """Make what goes into each turn's provenance recordable, since a server can describe itself with any JSON."""
    spelled: dict[str, Any] = {}
    for name in ("kind", "model", "version", "dtype", "quantization"):
        value = getattr(info, name)
        if value is not None and not is_label(value):
            spelled[name] = ascii(value)[:200]
    return replace(info, **spelled)
