"""Whole replies from the engines, in spite of aborts, weight updates and outages.

| The engine | The gateway |
|---|---|
| Aborts a reply | Resumes from its last token. Under a grammar or penalties, or on another engine, it starts again |
| Is out of reach, or answers 408, 429 or 502 to 504 | Tries the others, and holds the call for `--engine-patience` |
| Answers 500, or is silent for `--engine-timeout` | Probes it. If it is healthy, tries three more times, then 503 |
| Gives no call back for 3 seconds | Asks its health route. With no good answer in 3 more, it has been down since |
| Answers another 4xx | Answers 502 at once, with the engine's words |
| Refuses a call as too long | Lowers its limits to those that the refusal states |

Calls on a frozen engine stay in case it thaws, for 20 seconds if another is healthy. One that passes its health route
and samples nothing looks busy, and a step of over 3 seconds on SGLang looks like a short outage.
"""

import asyncio
import random
import re
import time
from collections import Counter
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass, replace

import numpy as np

from gateway.backends import evidence
from gateway.backends.base import Generation, Job
from gateway.backends.engine import Answer, Engine
from gateway.backends.evidence import TOKENS_BETWEEN_CHECKS, is_looping
from gateway.errors import (
    BadEvidence,
    CallFailed,
    ContextOverflow,
    EngineRefused,
    EngineUnavailable,
    InvalidRequest,
    OutOfPatience,
    Unsupported,
)
from gateway.scheduler.admission import Ticket
from gateway.scheduler.holds import room_for
from gateway.scheduler.policy import Policy
from gateway.sessions.attempts import Attempt
from gateway.sessions.open_session import OpenSession
from gateway.turn.draft import Draft, LiveText, StopStrings
from recorder.requests import Cause, Wait, waiting, within
from recorder.terms import Event, FinishReason, Purpose
from recorder.turn import pack_ids

MAX_RESTARTS = 8

_MOST_STOPS_IN_REASONING = 8
_SECONDS_AFTER_AN_EMPTY_ABORT = 0.1
_ENGINES_LIMIT = re.compile(r"maximum (?:context|model) length (?:is|of) (\d+)")
RETRY_DELAYS = (0.1, 0.5, 2.0)
"""The waits before each further try of a call that a healthy engine fails."""
FIRST_BACKOFF_SECONDS = 0.1
LONGEST_BACKOFF_SECONDS = 5.0
_TRIES_THAT_MAY_BE_LONG = 8  # There is a bound, or a call that always fails slowly would be repeated for ever.


async def generate_drafts(
    policy: Policy,
    session: OpenSession,
    attempt: Attempt,
    job: Job,
    stops: StopStrings,
    count: int = 1,
    live: LiveText | None = None,
) -> list[Draft]:
    """Sample `count` replies to a job side by side. When one fails, the others are stopped.

    Each reply ends at the first of `stops`. `live` is fed the tokens as they are sampled, if there is only one reply.
    """
    if count == 1:
        return [await _Drafter(policy, session, attempt, job, stops, live).run()]
    tasks = [asyncio.create_task(_Drafter(policy, session, attempt, job, stops).run()) for _ in range(count)]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


class _Drafter:
    """Calls the engines as often as it takes to get one whole reply."""

    def __init__(
        self,
        policy: Policy,
        session: OpenSession,
        attempt: Attempt,
        job: Job,
        stops: StopStrings,
        live: LiveText | None = None,
    ) -> None:
        self._policy = policy
        self._session = session
        self._options = session.options_for(attempt.mark.purpose)
        self._attempt = attempt
        self._job = job
        self._stops = stops
        self._live = live
        self._draft: Draft | None = None
        self._delays: Counter[Event] = Counter()

    async def run(self) -> Draft:
        policy, attempt = self._policy, self._attempt
        if policy.gate.paused and len(policy.pool.gates) > 1:  # Another policy can use the room meanwhile.
            with attempt.waiting(Cause.PAUSE):
                await policy.gate.wait_until_open()
        admission = policy.pool.admission
        session = admission.session(self._session.id, self._session.record.group)
        request, longest_hold = attempt.request, policy.settings.longest_hold
        async with room_for(
            admission, session, self._job.prompt, request, attempt.waits, attempt.timeout, longest_hold
        ) as ticket:
            if ticket.timer:
                self._session.note_wait_for_cache(time.time() - attempt.turn_started_at)
            return await self._sample(ticket)

    async def _sample(self, ticket: Ticket) -> Draft:
        while True:
            call, answer = await self._call_patiently(ticket)
            engine, generation = answer.engine, answer.generation
            if self._must_ask_again(answer):
                self._count_delay(Event.VERSION_RESAMPLED)
                continue
            if not (self._draft and self._draft.token_ids):
                self._draft = Draft(engine, self._keeps_its_salt)
            draft = self._draft
            if engine is not draft.engine:  # A turn has one provenance.
                self._restart(Event.GENERATION_RESTARTED, "The engine failed in the middle of a reply.")
                continue

            if call.images and not call.images.banned_ids.isdisjoint(generation.token_ids):
                self._restart(
                    Event.PLACEHOLDER_RESAMPLED, "The engine keeps sampling image placeholders, despite a ban."
                )
                continue

            draft.extend(answer, call, self._policy.model, self._stops)
            if self._options.on_version_change == "resample" and draft.mixes_versions:
                self._restart(Event.VERSION_RESAMPLED, "The weights keep changing while this reply is sampled.")
            elif draft.finish_reason is FinishReason.STOP:
                return draft
            elif self._is_looping(draft):
                draft.end_as_loop()
                return draft
            elif self._is_out_of_room(draft, generation, call):
                return draft
            elif generation.ending == "abort":
                await self._recover_from_abort(generation)

    @property
    def _keeps_its_salt(self) -> bool:
        return self._options.stale_cache == "keep"

    def _must_ask_again(self, answer: Answer) -> bool:
        """Tokens that new weights sampled from the old ones' cache are dropped, unless the harness has their text."""
        if not answer.missed_an_update or self._keeps_its_salt:
            return False
        return self._delays[Event.VERSION_RESAMPLED] < MAX_RESTARTS and self._rewind_live_text()

    @property
    def _is_resumable(self) -> bool:
        """The state of a grammar or of penalties lives in the engine, and is lost with the call."""
        return not (self._job.grammar or "penalties" in self._job.sampling.shapings())

    @property
    def _must_ignore_stop_strings(self) -> bool:
        """An engine stops at them in reasoning too. If going on from there is impossible or dear, it isn't sent them.

        The reply is then cut at its stop string afterwards.
        """
        if not self._stops.reasoning_tags:
            return False
        return not self._is_resumable or bool(
            self._draft and self._draft.stops_in_reasoning >= _MOST_STOPS_IN_REASONING
        )

    @property
    def _sampled(self) -> list[int]:
        return self._draft.token_ids if self._draft else []

    def _next_call(self) -> Job:
        """The job that samples the rest of the reply, or as much of it as is taken at once."""
        job = self._job
        if self._must_ignore_stop_strings:
            job = replace(job, sampling=job.sampling.model_copy(update={"stop": ()}))
        max_tokens = job.max_tokens - len(self._sampled)
        if self._policy.pool.engines:  # The context may have shrunk while the call was held.
            max_tokens = min(max_tokens, self._policy.room_after(len(job.prompt) + len(self._sampled)))
        if self._options.loop_guard and self._is_resumable:
            # Hanging up on a stream would lose its version spans, so the reply is taken in slices.
            max_tokens = min(max_tokens, TOKENS_BETWEEN_CHECKS)
        if self._live and self._is_resumable:
            max_tokens = min(max_tokens, self._policy.longest_live_call or max_tokens)
        if not (self._draft and self._sampled):
            return job if max_tokens == job.max_tokens else replace(job, max_tokens=max_tokens)

        extras = job.extras
        if extras.experts_from is not None:
            extras = replace(extras, experts_from=extras.experts_from + self._draft.routed_positions)
        prompt = np.append(job.prompt, pack_ids(self._sampled))
        salt = self._draft.cache_salt if self._keeps_its_salt else None
        return replace(
            job, prompt=prompt, max_tokens=max_tokens, extras=extras, cache_salt=salt, adapter=self._draft.adapter
        )

    def _is_looping(self, draft: Draft) -> bool:
        guard = self._options.loop_guard
        return guard is not None and is_looping(draft.token_ids, guard)

    def _is_out_of_room(self, draft: Draft, generation: Generation, call: Job) -> bool:
        reached_the_limit = len(draft.token_ids) == self._job.max_tokens
        engine_ran_out = generation.ending == "length" and len(generation.token_ids) < call.max_tokens
        too_long_to_resume = len(self._job.prompt) + len(draft.token_ids) > self._policy.longest_prompt
        return reached_the_limit or engine_ran_out or too_long_to_resume

    async def _recover_from_abort(self, generation: Generation) -> None:
        max_resumes = self._options.max_resumes
        if self._delays[Event.GENERATION_RESUMED] >= max_resumes:
            raise EngineUnavailable(f"The engine aborted this reply, and max_resumes is {max_resumes}.")
        if self._is_resumable:
            self._count_delay(Event.GENERATION_RESUMED)
        else:
            self._restart(Event.GENERATION_RESTARTED, "The engine aborted a reply that can't be resumed.")
        await asyncio.sleep(0 if generation.token_ids else _SECONDS_AFTER_AN_EMPTY_ABORT)

    def _restart(self, event: Event, cause: str) -> None:
        """Throw the draft away, so that the reply is sampled again whole."""
        if self._delays[event] >= MAX_RESTARTS:
            raise EngineUnavailable(cause)
        self._draft = None
        if not self._rewind_live_text():
            raise EngineUnavailable(cause)
        self._count_delay(event)

    async def _call_patiently(self, ticket: Ticket) -> tuple[Job, Answer]:
        """Make the next call, and repeat it until it succeeds or there is no hope. Gives the call and its answer."""
        retries = Retries(self._policy)
        attempt = self._attempt
        while True:
            await retries.wait_for_an_engine(attempt.waits)
            async with retries.turn(attempt.waits):
                async with self._policy.slots.holding(self._session.id, attempt.waits):
                    call = self._next_call()
                    try:
                        with attempt.waiting(Cause.ENGINE) as called:
                            return call, await self._call(call, ticket, retries.failed_on)
                    except EngineUnavailable as error:
                        fault = error.with_traceback(None)
                called.cause = Cause.RETRY
                with attempt.waiting(Cause.RETRY) as diagnosed:
                    plan = await retries.after(fault)
            called.cause = diagnosed.cause = plan.cause
            if not self._rewind_live_text():
                raise fault
            self._count_delay(Event.ENGINE_RETRIED)
            with attempt.waiting(plan.cause):
                await asyncio.sleep(plan.delay)

    async def _call(self, call: Job, ticket: Ticket, failed_on: list[Engine]) -> Answer:
        on_tokens = self._live.feed if self._live else None
        stays_on = self._draft.engine if self._live and self._draft and self._sampled else None
        began_at = time.time()
        try:
            answer = await self._policy.generate(call, ticket, on_tokens, failed_on, stays_on)
        except (EngineRefused, Unsupported) as refusal:
            _blame_the_request(call, self._attempt.mark.purpose, refusal)
            raise
        engine, generation = answer.engine, answer.generation
        # One engine of several may have frozen under the call and thawed, without the gateway being held.
        self._attempt.waits += within([engine.last_outage], began_at, time.time())
        evidence.check(generation, call, self._policy.model.vocabulary.size)
        if generation.ending != "abort" and not generation.token_ids:
            raise BadEvidence("The engine finished without sampling a token.")
        tokens = len(call.prompt) + len(generation.token_ids)
        self._policy.pool.admission.note_answer(
            ticket, tokens, generation.cached_tokens, answer.cache_salt, time.time() - began_at
        )
        return answer

    def _rewind_live_text(self) -> bool:
        """Forget what was streamed past the draft. It fails if the harness has text that can't be taken back."""
        return not self._live or self._live.rewind_to(self._sampled)

    def _count_delay(self, event: Event) -> None:
        self._delays[event] += 1
        self._session.count(event)
        now = time.time()
        self._attempt.waits.append(Wait(now, now, Cause.RETRY))


def _blame_the_request(call: Job, purpose: Purpose | None, refusal: EngineRefused | Unsupported) -> None:
    """Raise the request's own error, if the engine refused the call because of what the harness asked."""
    stated = _ENGINES_LIMIT.search(str(refusal))
    if stated and len(call.prompt) >= int(stated[1]):
        raise ContextOverflow.of(len(call.prompt), int(stated[1])) from refusal
    if call.grammar and (purpose is Purpose.HELPER or not isinstance(refusal, Unsupported)):
        raise InvalidRequest(f"The engine can't use this schema. {refusal}") from refusal
    if purpose is Purpose.HELPER and (call.sampling.shapings() or call.sampling.min_p):  # Not every engine takes these.
        raise InvalidRequest(f"The engine can't sample as this helper asks. {refusal}") from refusal


@dataclass(frozen=True, slots=True)
class Retry:
    """The plan to repeat a call after `delay` seconds."""

    delay: float
    cause: Cause = Cause.OUTAGE
    """Why the call's time was lost. It is `RETRY` if the engine is healthy, and failed this call with a 500."""


class Retries:
    """The tries at one engine call. Patience runs from the first fault or outage that the call meets."""

    def __init__(self, policy: Policy) -> None:
        self.failed_on: list[Engine] = []
        self._policy = policy
        self._gate = policy.gate
        self._own_delays = list(RETRY_DELAYS)
        self._backoff = FIRST_BACKOFF_SECONDS
        self._deadline: float | None = None

    async def wait_for_an_engine(self, waits: list[Wait]) -> None:
        """Hold the call through a pause or an outage. Then the next try begins."""
        pool, gate = self._policy.pool, self._policy.gate
        if pool.outage:
            self._start_patience()
        if pool.outage or gate.paused:
            with waiting(waits, Cause.PAUSE if gate.paused else Cause.OUTAGE):
                await self._gate.wait_until_serving(self._deadline)
        self._began_at = self._gate.unpaused_time()
        self._paused_before = gate.paused_seconds
        self._failures_before = len(self.failed_on)

    def turn(self, waits: list[Wait]) -> AbstractAsyncContextManager[None]:
        """The block for the next try and its diagnosis. Calls that failed behind a router enter it one at a time."""
        if self.failed_on and self.failed_on[-1].router:
            return self._policy.pool.single_file.turn(waits)
        return nullcontext()

    async def after(self, fault: EngineUnavailable) -> Retry:
        """Plan the next try after the latest failed, or raise if there is to be none."""
        pool, gate = self._policy.pool, self._policy.gate
        if isinstance(fault, OutOfPatience):
            raise fault
        if self._deadline is not None and len(self.failed_on) <= _TRIES_THAT_MAY_BE_LONG:
            # The time that it spent sampling wasn't a wait.
            self._deadline += self._gate.unpaused_time() - self._began_at
        reached_no_engine = len(self.failed_on) == self._failures_before
        met_a_pause = gate.paused_seconds > self._paused_before  # An engine that is being updated may well refuse.
        if reached_no_engine or met_a_pause or pool.has_healthy_engine(besides=self.failed_on):
            return Retry(0)

        deadline = self._start_patience()
        if isinstance(fault, CallFailed):
            engine = self.failed_on[-1]
            await pool.diagnose(engine)
            if not (engine.problem or pool.gate.paused):
                return self._one_of_a_few(fault)
        seconds_left = deadline - self._gate.unpaused_time()
        if seconds_left <= 0:
            raise OutOfPatience.of(fault, pool.patience)
        delay = random.uniform(self._backoff / 2, self._backoff)
        self._backoff = min(2 * self._backoff, LONGEST_BACKOFF_SECONDS)
        return Retry(min(delay, seconds_left))

    def _one_of_a_few(self, fault: CallFailed) -> Retry:
        if not self._own_delays:
            raise fault
        return Retry(self._own_delays.pop(0), Cause.RETRY)

    def _start_patience(self) -> float:
        if self._deadline is None:
            self._deadline = self._gate.unpaused_time() + self._policy.pool.patience
        return self._deadline
