"""One reply from the engine, checked, in spite of aborts and passing faults."""

import asyncio
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np
from msgspec import structs

from gateway.backends import evidence
from gateway.backends.base import Generation, Job
from gateway.errors import BadEvidence, ContextOverflow, EngineRefused, EngineUnavailable, InvalidRequest
from gateway.live import LiveText
from gateway.loops import TOKENS_BETWEEN_CHECKS, is_looping
from gateway.options import Options
from gateway.policy import Policy
from gateway.templates.model import ChatModel
from recorder.terms import Event, FinishReason
from recorder.turn import VersionSpan, pack_ids

RETRY_DELAYS = (0.1, 0.5, 2.0)
MAX_RESUMES = 32

_ENGINES_LIMIT = re.compile(r"maximum (?:context|model) length (?:is|of) (\d+)")


@dataclass(slots=True)
class Sample:
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    versions: list[VersionSpan] = field(default_factory=list)
    words: str = ""
    """What the harness gets to see: no stop token, and nothing from a stop string on."""
    stop_string: str | None = None
    finish_reason: FinishReason = FinishReason.LENGTH


async def generate(
    policy: Policy, job: Job, options: Options, live: LiveText | None, on_delay: Callable[[Event], None]
) -> Sample:
    """`on_delay` is told of each repeated or resumed call, which is a delay that the policy didn't cause."""
    resumable = not (job.grammar or "penalties" in job.sampling.shapings())  # Their state lives in the engine.
    # The guard takes a reply in slices. Hanging up on a stream instead would lose its version spans.
    most = TOKENS_BETWEEN_CHECKS if options.loop_guard and resumable else job.max_tokens
    sample, aborts = Sample(), 0
    while True:
        call = _rest_of(job, sample, most)
        generation = await _call_patiently(policy, call, live, on_delay)
        if generation.ending != "abort" and not generation.token_ids:
            raise BadEvidence("The engine finished without sampling a token.")
        _extend(sample, generation, policy.model, job.sampling.stop)
        if sample.finish_reason is FinishReason.STOP:
            return sample
        if options.loop_guard and is_looping(sample.token_ids, options.loop_guard):
            return replace(sample, finish_reason=FinishReason.LOOP)
        engine_ran_out = generation.ending == "length" and len(generation.token_ids) < call.max_tokens
        if engine_ran_out or len(sample.token_ids) >= min(job.max_tokens, policy.longest_prompt + 1 - len(job.prompt)):
            return sample
        if generation.ending == "abort":
            if (aborts := aborts + 1) > MAX_RESUMES:
                raise EngineUnavailable(f"The engine aborted this reply {aborts} times.")
            if not resumable:
                _start_over(live, EngineUnavailable("The engine aborted a reply that can't be resumed."))
                sample = Sample()
            on_delay(Event.GENERATION_RESUMED if resumable else Event.GENERATION_RESTARTED)
            await asyncio.sleep(0 if generation.token_ids else RETRY_DELAYS[0])


def _rest_of(job: Job, sample: Sample, most: int) -> Job:
    prompt = np.concatenate([job.prompt, pack_ids(sample.token_ids)]) if sample.token_ids else job.prompt
    return replace(job, prompt=prompt, max_tokens=min(most, job.max_tokens - len(sample.token_ids)))


async def _call_patiently(
    policy: Policy, job: Job, live: LiveText | None, on_delay: Callable[[Event], None]
) -> Generation:
    for delay in RETRY_DELAYS:
        fed = live.fed if live else 0
        try:
            return await _call(policy, job, live)
        except EngineUnavailable as fault:
            if live and live.fed > fed:
                _start_over(live, fault, keep=job.prompt[len(job.prompt) - fed :].tolist())
            on_delay(Event.ENGINE_RETRIED)
            await asyncio.sleep(delay)
    return await _call(policy, job, live)


async def _call(policy: Policy, job: Job, live: LiveText | None) -> Generation:
    try:
        generation = await policy.backend.generate(job, live.feed if live else None)
    except EngineRefused as refusal:
        if (limit := _ENGINES_LIMIT.search(str(refusal))) and len(job.prompt) >= int(limit[1]):
            raise ContextOverflow.of(len(job.prompt), int(limit[1])) from refusal
        if job.grammar:
            raise InvalidRequest(f"The engine can't use this schema. {refusal}") from refusal
        raise
    evidence.check(generation, job, policy.model.vocabulary.size)
    return generation


def _start_over(live: LiveText | None, fault: EngineUnavailable, keep: list[int] | None = None) -> None:
    """Forget what was sampled after `keep`. Text that the harness already has can't be taken back."""
    if live:
        if live.has_sent:
            raise fault
        live.start_over()
        live.feed(keep or [])


def _extend(sample: Sample, generation: Generation, model: ChatModel, stops: tuple[str, ...]) -> None:
    for span in evidence.version_spans(generation):
        span = span.shifted(len(sample.token_ids))
        if sample.versions and sample.versions[-1].version == span.version:
            span = structs.replace(span, start=sample.versions.pop().start)
        sample.versions.append(span)
    sample.token_ids += generation.token_ids
    sample.logprobs += [logprob for logprob in generation.logprobs if logprob is not None]
    sample.words = model.words(sample.token_ids)
    if spelled := [stop for stop in stops if stop in sample.words]:
        _end_at_stop_string(sample, spelled, model)
    if spelled or generation.ending == "stop" or not model.stop_ids.isdisjoint(sample.token_ids[-1:]):
        sample.finish_reason = FinishReason.STOP


def _end_at_stop_string(sample: Sample, spelled: list[str], model: ChatModel) -> None:
    """The reply ends with the token that completes the string, also where the engine couldn't see that.

    It can't when the string straddles a resume. What it sampled later is then no part of the reply.
    """
    count = min(model.vocabulary.count_through(sample.token_ids, stop) for stop in spelled)
    del sample.token_ids[count:], sample.logprobs[count:]
    sample.versions = [structs.replace(s, end=min(s.end, count)) for s in sample.versions if s.start < count]
    words = model.words(sample.token_ids)
    cut, sample.stop_string = min((words.find(stop), stop) for stop in spelled if stop in words)
    sample.words = words[:cut]
