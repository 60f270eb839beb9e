"""One engine of a pool: what is known of it, and which weights sampled what it returns."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self

from gateway.backends.base import Backend, Generation, Job, OnTokens, Server
from gateway.backends.context import learn_limits
from gateway.backends.evidence import is_label
from gateway.errors import (
    ContextOverflow,
    EngineError,
    EngineRefused,
    EngineUnavailable,
    InvalidRequest,
    OutOfPatience,
)
from gateway.options import Sampling
from gateway.policy.description import Description, describe
from gateway.policy.repeats import SingleFile
from gateway.policy.versions import Bracket, ask_label, last_label, real_label
from gateway.templates.model import ChatModel

log = logging.getLogger("tokentape")

_TRIES_TO_FIT = 4  # Each refusal may show one more limit: the context, then the draft tokens, then an exact fit.


class Engine:
    """A backend that has been started, with its load and its health. `name` is its address, if it has one."""

    def __init__(self, name: str, backend: Backend, description: Description, labels: dict[str, str]) -> None:
        self.name = name
        self.backend = backend
        self.router = backend.router if isinstance(backend, Server) else None
        self.info = description.info
        self.limits = description.limits
        """How many tokens it takes, as far as is known."""
        self.version = description.version
        """The label that it last gave its weights."""
        self.image_probe = description.image_probe
        self.repeats = SingleFile()
        self._dropped_fields = description.dropped_fields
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
        return cls(name, backend, await describe(backend, model), labels)

    async def describe_again(self, model: ChatModel) -> None:
        """Ask a server that was away what it is now, since it may have been restarted with other settings."""
        if isinstance(self.backend, Server):
            description = await describe(self.backend, model)
            self.info = description.info
            self.limits = description.limits
            self.version = description.version
            self.image_probe = description.image_probe
            self._dropped_fields = description.dropped_fields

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
    def ranks(self) -> Sequence[int | None]:
        """The data-parallel ranks that a call can be sent to. An engine with no such choice has the one rank None."""
        count = self.info.data_parallel_ranks
        return range(count) if count > 1 else [None]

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
        self._refuse_what_is_dropped(job)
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
            if job.session_id not in self.sessions:  # It has finished or moved under the call.
                self.backend.release(job.session_id)
        self.heard_from()
        return answer

    def _hear(self, on_tokens: OnTokens, token_ids: Sequence[int]) -> None:
        self.heard_from()
        on_tokens(token_ids)

    def _refuse_what_is_dropped(self, job: Job) -> None:
        if not self.router:
            return
        if job.grammar and "structural_tag" in self._dropped_fields:
            raise InvalidRequest(self.router.dropping("structural_tag", "a forced tool or a JSON schema"))
        if job.sampling.logit_bias and "logit_bias" in self._dropped_fields:
            raise InvalidRequest(self.router.dropping("logit_bias", "a bias"))

    async def _generate(self, job: Job, on_tokens: OnTokens | None) -> tuple[Generation, Bracket | None]:
        if job.images:
            await self.image_probe.require()
        last_known = self.version
        before = None if self._gives_spans else await self.ask_version()
        generation = await self._generate_within_limits(job, on_tokens)
        if not generation.token_ids:
            return generation, None
        if job.images:
            self.image_probe.check_echo(generation)
        self._note_version(last_label(generation))
        self._gives_spans = bool(generation.versions)
        if self._gives_spans:
            return generation, None
        if generation.final_version:
            return generation, Bracket(real_label(before or last_known), real_label(generation.final_version))
        return generation, Bracket(real_label(before), real_label(await self.ask_version()))

    async def _generate_within_limits(self, job: Job, on_tokens: OnTokens | None) -> Generation:
        """A call that is refused as too long shows the engine's limits, and is made again within them."""
        call = self._fitted(job)
        for _ in range(_TRIES_TO_FIT - 1):
            try:
                return await self.backend.generate(call, on_tokens)
            except EngineRefused as refusal:
                self._learn_limits(refusal, call)
                refused_tokens = call.max_tokens
                call = self._fitted(job)
                if call.max_tokens >= refused_tokens:
                    raise
        return await self.backend.generate(call, on_tokens)

    def _fitted(self, job: Job) -> Job:
        """The job, asking for no more than the engine has room for."""
        if not self.limits:
            return job
        if len(job.prompt) > self.limits.longest_prompt:
            raise ContextOverflow.of(len(job.prompt), self.limits.longest_prompt)
        room = self.limits.longest_call - len(job.prompt)
        return replace(job, max_tokens=room) if room < job.max_tokens else job

    def _learn_limits(self, refusal: EngineRefused, call: Job) -> None:
        limits = learn_limits(self.limits, refusal, call)
        if limits and limits != self.limits:
            log.info("A refusal shows that %s takes %d tokens in one call.", self.name, limits.longest_call)
            self.limits = limits

    async def ask_version(self) -> str | None:
        """Ask for the label of the weights that it has now. None if it doesn't say."""
        with contextlib.suppress(EngineError):
            version = await ask_label(self.backend)
            self._note_version(version)
            return version
        return None

    def _note_version(self, version: str | None) -> None:
        if is_label(version):
            self.version = version

    def warn_if_contradicted(self, announced: str | None) -> None:
        """Warn once if its own label isn't the version that a trainer announced."""
        if announced and real_label(self.version) not in (None, announced):
            self._warn_once(
                f"Version {announced} was announced, and the engine {self.name} says that it has {self.version}. "
                "Tokens get the engine's label. Give the engine the announced one when you update its weights."
            )

    def warn_if_unversioned(self) -> None:
        """Warn if nothing will say which weights sampled a token, unless a trainer announces it."""
        if not real_label(self.version):
            self._warn_once(
                f"The engine {self.name} gives its weights no version, so tokens will have none, and staleness limits "
                "will do nothing. Label its weights, or announce each version with POST /policy/resume."
            )

    def _warn_once(self, warning: str) -> None:
        if warning not in self._warnings:
            self._warnings.add(warning)
            log.warning("%s", warning)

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
        self._warn_once(
            f"The logprobs of {self.name} are {convention}, so they may leave out {' and '.join(left_out)}. "
            "The trainer has to compute its own the same way. See docs/engines.md."
        )
