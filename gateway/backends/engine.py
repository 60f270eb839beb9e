"""One engine of a pool: what is known of it, and which weights sampled what it returns."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Self

from gateway.backends.base import Backend, EngineInfo, Generation, Job, OnTokens, Server
from gateway.backends.description import ContextLimits, ImageProbe, describe, find_quirks, learn_limits, measure_limits
from gateway.backends.evidence import is_label
from gateway.backends.probes import PROBE_TEXT, in_time, one_token_job, sample_probe
from gateway.backends.versions import Bracket, Weights, ask_label, last_label, real_label
from gateway.errors import (
    ContextOverflow,
    EngineError,
    EngineRefused,
    EngineUnavailable,
    OutOfPatience,
    Unsupported,
)
from gateway.options import PLAIN, Sampling
from gateway.templates.model import ChatModel
from recorder.requests import Cause, Wait

log = logging.getLogger("tokentape")

_TRIES_TO_FIT = 4  # Each refusal may show one more limit: the context, then the draft tokens, then an exact fit.


class Answer(NamedTuple):
    """What one call brought."""

    engine: "Engine"
    generation: Generation
    bracket: Bracket | None
    """The engine's own label before and after the call, if it gave no spans."""
    cache_salt: str
    has_stale_cache: bool
    """Some token may have been sampled from keys and values that other weights computed."""
    missed_an_update: bool
    """The weights changed before the call's first token, unheard of, and it read what was cached under the old salt."""
    announced: str | None = None
    """The version that stood announced when the call began."""
    adapter: str | None = None


class Engine:
    """A backend that has been started, with its load and its health. `name` is its address, if it has one."""

    info: EngineInfo
    image_probe: ImageProbe
    """It runs only when the engine is about to get its first image."""

    def __init__(self, name: str, backend: Backend, model: ChatModel, labels: dict[str, str]) -> None:
        self.name = name
        self.backend = backend
        self.server = backend if isinstance(backend, Server) else None
        self.router = self.server.router if self.server else None
        self.model = model
        self.labels = labels
        self.limits: ContextLimits | None = None
        """How many tokens it takes, as far as is known."""
        self.count = 1
        """How many engines it stands for, if it is a router."""
        self.sessions: set[str] = set()

        # Its health, which a `Watch` keeps true.
        self.problem: str | None = None
        """Why it gets no new calls."""
        self.problem_since = 0.0
        """The monotonic time at which the problem began."""
        self.is_quarantined = False
        """Its weights failed the checks after an update."""
        self.is_down = False
        """It fails its probes. One that is only quarantined still answers the calls that it has."""
        self.last_outage = Wait(0, 0, Cause.OUTAGE)
        """The last one that is over."""

        self._calls: dict[asyncio.Timeout, str] = {}
        """What can cut each running call short, and the call's session."""
        self._silent_since = 0.0
        self._cut_after = 0.0
        self._weights = Weights()
        self._gives_spans = False
        self._states_its_label = True
        self._has_aborted = False
        self._last_announced = ""
        self._looking: asyncio.Task[None] | None = None
        self._warnings: set[str] = set()

    @classmethod
    async def start(cls, name: str, backend: Backend, model: ChatModel, labels: dict[str, str]) -> Self:
        """Start a backend, and find out what it is."""
        engine = cls(name, backend, model, labels)
        await engine.describe()
        await engine.count_again()
        return engine

    async def describe(self) -> None:
        """Ask what it is, and probe for the rest. A server that was away may have been restarted with other settings.

        A router that is trying an engine again shuts it out at the first call that fails or is refused. So the probe
        that has to be refused comes last, when the others have ended that trial, and behind a router it is made once.
        """
        info = await describe(self.backend, self.model)
        limits = ContextLimits.stated(info)
        label = None
        if server := self.server:
            with contextlib.suppress(EngineError):  # Some stacks give the label only with an answer.
                label = await ask_label(server) or last_label(await sample_probe(server, one_token_job(self.model)))
            await find_quirks(server, self.model, info.kind)
            if not limits and self.router:
                limits = self.limits
            if not limits:
                prompt = self.model.vocabulary.encode(PROBE_TEXT)
                limits = await in_time(measure_limits(server, info, prompt), "sampled nothing")
        self.info = info
        self.limits = limits
        self.image_probe = ImageProbe(self.backend, self.model, info.kind)
        self._states_its_label = True
        label = label if is_label(label) else None
        if label != self.version:
            self._weights.replace(label)

    async def count_again(self) -> None:
        """Engines may join a router at any time, and each brings a cache."""
        if self.server:
            with contextlib.suppress(EngineError):
                self.count = await self.server.count_engines() or self.count

    @property
    def version(self) -> str | None:
        """The label that it last gave its weights."""
        return self._weights.label

    @property
    def running(self) -> int:
        """How many calls it is working on."""
        return len(self._calls)

    @property
    def silent_seconds(self) -> float:
        """How long calls have been outstanding with no sign of life."""
        return time.monotonic() - self._silent_since if self._calls else 0.0

    def release(self, session_id: str) -> None:
        """Forget a session that has finished or moved."""
        self.sessions.discard(session_id)
        self.backend.release(session_id)

    def is_working_for(self, session_id: str) -> bool:
        """Whether one of its running calls is this session's."""
        return session_id in self._calls.values()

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

    def provenance(self) -> dict[str, Any]:
        """The engine's part of a turn's provenance."""
        info = self.info
        family = {} if self.model.is_family_detected else {"family": self.model.family.name}
        return family | {
            "engine": info.kind,
            "engine_version": info.version,
            "replica": self.name,
            "model": info.model,
            "dtype": info.dtype,
            "quantization": info.quantization,
            "labels": self.labels,
            "logprobs": info.logprobs,
        }

    async def generate(self, job: Job, on_tokens: OnTokens | None, announced: str, borrowers: str = "") -> Answer:
        """Sample once. A job without a salt gets one from our label, our policy's salt and that of one that borrows."""
        if problem := self.why_unsupported(job.sampling, bool(job.grammar)):
            raise Unsupported(problem)
        if not self._calls:
            self._silent_since = time.monotonic()
        call = asyncio.timeout(None)
        try:
            async with call:
                self._calls[call] = job.session_id
                answer = await self._generate(job, on_tokens and partial(self._hear, on_tokens), announced, borrowers)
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

    def why_unsupported(self, sampling: Sampling, has_grammar: bool = False) -> str | None:
        """Why it can't sample so, and what to do about it. None if it can."""
        unsupported = self.server.unsupported if self.server else {}
        for setting, problem in unsupported.items():
            is_used = has_grammar if setting == "grammars" else getattr(sampling, setting) != getattr(PLAIN, setting)
            if is_used:
                return problem
        return None

    async def _generate(self, job: Job, on_tokens: OnTokens | None, announced: str, borrowers: str) -> Answer:
        if job.images:
            await self.image_probe.require()
        before = await self._label_before_a_call(announced)
        current_salt = self._weights.cache_salt(announced + borrowers)
        salt = job.cache_salt or current_salt
        generation = await self._generate_within_limits(replace(job, cache_salt=salt), on_tokens)
        self._has_aborted |= generation.ending == "abort"
        bracket = None
        if generation.token_ids:
            if job.images:
                self.image_probe.check_echo(generation)
            self._weights.rename(last_label(generation))
            self._gives_spans = bool(generation.versions)
            if not self._gives_spans:
                bracket = Bracket(real_label(before), real_label(generation.final_version or await self.ask_version()))
        if not self.server:  # It looks after its own cache.
            return Answer(self, generation, bracket, salt, has_stale_cache=False, missed_an_update=False)

        labels = [span.version for span in generation.versions if span.end > span.start]
        began_under_other_weights = bool(before and labels) and labels[0] != before
        may_have_read_old = (salt != current_salt or began_under_other_weights) and generation.cached_tokens != 0
        hides_its_cache = self.info.kind == "vllm" and generation.cached_tokens is None  # It does so by default.
        return Answer(
            self,
            generation,
            bracket,
            salt,
            has_stale_cache=may_have_read_old or len(set(labels)) > 1,
            missed_an_update=began_under_other_weights and (bool(generation.cached_tokens) or hides_its_cache),
        )

    async def _label_before_a_call(self, announced: str) -> str | None:
        """The engine is asked, since a trainer may update it without telling the gateway.

        While an engine with spans is busy, its replies keep the label fresh. Calls that come together ask it once.
        """
        if not self._gives_spans:
            return await self.ask_version() or self.version
        may_have_changed = len(self._calls) == 1 or announced != self._last_announced
        self._last_announced = announced
        if not self._looking and (self._has_aborted or (may_have_changed and self._states_its_label)):
            self._looking = asyncio.create_task(self._look_at_weights())
        if self._looking:
            await asyncio.shield(self._looking)
        return self.version

    async def _look_at_weights(self) -> None:
        """An abort suggests a pause for an update. A probe waits that out, and shows the new label."""
        try:
            with contextlib.suppress(EngineError):
                if self._has_aborted and self.server:
                    self._weights.rename(last_label(await sample_probe(self.backend, one_token_job(self.model))))
                else:
                    label = await ask_label(self.backend)
                    self._states_its_label = label is not None
                    self._weights.rename(label)
        finally:
            self._has_aborted = False
            self._looking = None

    async def _generate_within_limits(self, job: Job, on_tokens: OnTokens | None) -> Generation:
        """A call that is refused as too long shows the engine's limits, and is made again within them."""
        call = self._fitted(job)
        for _ in range(_TRIES_TO_FIT - 1):
            try:
                return await self.backend.generate(call, on_tokens)
            except EngineRefused as refusal:
                limits = learn_limits(self.limits, refusal, call)
                if limits and limits != self.limits:
                    log.info("A refusal shows that %s takes %d tokens in one call.", self.name, limits.longest_call)
                    self.limits = limits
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

    async def ask_version(self) -> str | None:
        """Ask for the label of the weights that it has now. None if it doesn't say."""
        with contextlib.suppress(EngineError):
            version = await ask_label(self.backend)
            self._weights.rename(version)
            return version
        return None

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
        if left_out:
            self._warn_once(
                f"The logprobs of {self.name} are {convention}, so they may leave out {' and '.join(left_out)}. "
                "The trainer has to compute its own the same way. See docs/guides/engines.md."
            )
