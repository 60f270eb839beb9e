"""One reply from the engines, checked, in spite of aborts, weight updates and passing faults."""

import asyncio
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from gateway.backends import evidence
from gateway.backends.base import Generation, Job
from gateway.errors import BadEvidence, ContextOverflow, EngineRefused, EngineUnavailable, InvalidRequest
from gateway.options import SessionOptions
from gateway.policy.engine import Engine
from gateway.policy.policy import Policy
from gateway.policy.repetition import TOKENS_BETWEEN_CHECKS, is_looping
from gateway.turn.draft import Draft
from gateway.turn.live import LiveText
from recorder.terms import Event, FinishReason
from recorder.turn import pack_ids

RETRY_DELAYS = (0.1, 0.5, 2.0)
MAX_RESTARTS = 8

_ENGINES_LIMIT = re.compile(r"maximum (?:context|model) length (?:is|of) (\d+)")


@dataclass(slots=True)
class Generating:
    """`on_delay` is told of each repeated or resumed call, which is a delay that the policy didn't cause."""

    policy: Policy
    job: Job
    options: SessionOptions
    live: LiveText | None = None
    on_delay: Callable[[Event], None] = lambda _: None
    _sample: Draft = field(default_factory=Draft)
    _delays: Counter[Event] = field(default_factory=Counter)
    _failed: list[Engine] = field(default_factory=list)

    async def run(self) -> Draft:
        while True:
            call = self._rest()
            engine, generation = await self._call_patiently(call)
            if self._sample.token_ids and engine is not self._sample.engine:  # A turn has one provenance.
                self._restart(Event.GENERATION_RESTARTED, "The engine failed in the middle of a reply.")
                continue
            self._sample.engine = engine
            self._sample.extend(generation, call, self.policy.model)
            if self.options.on_version_change == "resample" and self._sample.mixes_versions:
                self._restart(Event.VERSION_RESAMPLED, "The weights keep changing while this reply is sampled.")
            elif self._is_done(generation, call):
                return self._sample
            elif generation.ending == "abort":
                await self._recover_from_abort(generation)

    @property
    def _is_resumable(self) -> bool:
        """The state of a grammar or of penalties lives in the engine, and is lost with the call."""
        return not (self.job.grammar or "penalties" in self.job.sampling.shapings())

    def _rest(self) -> Job:
        job, sample = self.job, self._sample
        left = job.max_tokens - len(sample.token_ids)
        if self.options.loop_guard and self._is_resumable:  # In slices: hanging up on a stream would lose its spans.
            left = min(left, TOKENS_BETWEEN_CHECKS)
        if not sample.token_ids:
            return replace(job, max_tokens=left)
        extras, first_route = job.extras, job.extras.experts_from
        if first_route is not None:
            extras = replace(extras, experts_from=first_route + sample.routed_positions)
        return replace(job, prompt=np.append(job.prompt, pack_ids(sample.token_ids)), max_tokens=left, extras=extras)

    def _is_done(self, generation: Generation, call: Job) -> bool:
        sample, guard = self._sample, self.options.loop_guard
        if sample.finish_reason is FinishReason.STOP:
            return True
        if guard and is_looping(sample.token_ids, guard):
            sample.finish_reason = FinishReason.LOOP
            return True
        engine_ran_out = generation.ending == "length" and len(generation.token_ids) < call.max_tokens
        no_room_to_resume = len(self.job.prompt) + len(sample.token_ids) > self.policy.longest_prompt
        return engine_ran_out or no_room_to_resume or len(sample.token_ids) == self.job.max_tokens

    async def _recover_from_abort(self, generation: Generation) -> None:
        if self._delays[Event.GENERATION_RESUMED] >= self.options.max_resumes:
            raise EngineUnavailable(f"The engine aborted this reply, and max_resumes is {self.options.max_resumes}.")
        if self._is_resumable:
            self._delay(Event.GENERATION_RESUMED)
        else:
            self._restart(Event.GENERATION_RESTARTED, "The engine aborted a reply that can't be resumed.")
        await asyncio.sleep(0 if generation.token_ids else RETRY_DELAYS[0])

    def _restart(self, event: Event, cause: str) -> None:
        if self._delays[event] >= MAX_RESTARTS:
            raise EngineUnavailable(cause)
        self._sample = Draft()
        self._rewind_live_text(EngineUnavailable(cause))
        self._delay(event)

    async def _call_patiently(self, call: Job) -> tuple[Engine, Generation]:
        gate, delays = self.policy.pool.gate, list(RETRY_DELAYS)
        while True:
            paused_before = gate.paused_seconds
            try:
                return await self._call(call)
            except EngineUnavailable as fault:
                # An engine that is paused may well time out or refuse, and that uses up no try. Nor does
                # a fault while another engine is yet to be tried.
                is_excused = gate.paused_seconds > paused_before or self.policy.pool.has_another(self._failed)
                if not (delays or is_excused):
                    raise
                self._rewind_live_text(fault)
                self._delay(Event.ENGINE_RETRIED)
                await asyncio.sleep(RETRY_DELAYS[0] if is_excused else delays.pop(0))

    async def _call(self, call: Job) -> tuple[Engine, Generation]:
        try:
            on_tokens = self.live.feed if self.live else None
            engine, generation = await self.policy.pool.generate(call, on_tokens, self._failed)
        except EngineRefused as refusal:
            if (limit := _ENGINES_LIMIT.search(str(refusal))) and len(call.prompt) >= int(limit[1]):
                raise ContextOverflow.of(len(call.prompt), int(limit[1])) from refusal
            if call.grammar:
                raise InvalidRequest(f"The engine can't use this schema. {refusal}") from refusal
            raise
        evidence.check(generation, call, self.policy.model.vocabulary.size)
        if generation.ending != "abort" and not generation.token_ids:
            raise BadEvidence("The engine finished without sampling a token.")
        return engine, generation

    def _rewind_live_text(self, fault: EngineUnavailable) -> None:
        """Forget what was streamed past the sample. Text that the harness already has can't be taken back."""
        if self.live and self.live.fed > len(self._sample.token_ids):
            if self.live.has_sent:
                raise fault
            self.live.start_over()
            self.live.feed(self._sample.token_ids)

    def _delay(self, event: Event) -> None:
        self._delays[event] += 1
        self.on_delay(event)
