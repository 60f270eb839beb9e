"""One turn, from a matched request to committed tokens: render, generate and check, parse, commit."""

import asyncio
import secrets
from collections.abc import Callable
from typing import Any

from gateway.attempts import Attempt
from gateway.backends.base import Job
from gateway.context import context_for
from gateway.generate import Sample, generate
from gateway.live import LiveText
from gateway.matching import Match
from gateway.options import Sampling
from gateway.policy import Policy
from gateway.replies import parse
from gateway.request import Request
from gateway.sampling import grammar_for
from gateway.session import Session
from gateway.templates.parsers.base import Delta
from recorder.terms import Event
from recorder.tree import path_ids
from recorder.turn import Turn, pack_ids, pack_logprobs


async def take_turn(
    policy: Policy,
    session: Session,
    request: Request,
    match: Match,
    sampling: Sampling,
    attempt: Attempt,
    on_delta: Callable[[Delta], None] | None,
) -> tuple[Turn, ...]:
    """Gives one turn for each reply that the request asked for."""
    model, events, schemas = policy.model, session.events, request.schemas

    context = await context_for(model, session.tree, match, session.setting(request.tools), events)
    prompt = path_ids(match.path, context.token_ids)
    attempt.prompt_tokens = len(prompt)
    room = policy.room_after(len(prompt))

    grammar = grammar_for(request, model, prompt)
    job = Job(session.id, prompt, sampling, min(room, sampling.max_tokens or room), model.stop_ids, grammar)
    live = LiveText(model, lambda: model.parser(prompt, schemas), sampling.stop, on_delta) if on_delta else None

    def on_delay(event: Event) -> None:
        events[event] += 1
        attempt.delayed = True

    samples = await _generate_all(policy, job, request.n, live, on_delay)

    turns = [
        Turn(
            id=secrets.token_hex(6),
            parent=match.parent.id if match.parent else None,
            origin=None,
            request=attempt.mark,
            context=context,
            start=len(prompt),
            token_ids=pack_ids(sample.token_ids),
            logprobs=pack_logprobs(sample.logprobs),
            versions=tuple(sample.versions),
            finish_reason=sample.finish_reason,
            stop_string=sample.stop_string,
            reply=parse(model, prompt, sample.words, schemas, events),
            provenance=_provenance(policy, job),
            created_at=attempt.created_at,
        )
        for sample in samples
    ]

    attempt.committing = True
    return await session.commit(match.parent, turns)


async def _generate_all(
    policy: Policy, job: Job, n: int, live: LiveText | None, on_delay: Callable[[Event], None]
) -> list[Sample]:
    """All or nothing: when one fails, the others are stopped."""
    tasks = [asyncio.create_task(generate(policy, job, live, on_delay)) for _ in range(n)]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


def _provenance(policy: Policy, job: Job) -> dict[str, Any]:
    shaped_by = sorted(job.sampling.shapings() | ({"grammars"} if job.grammar else set()))
    return policy.provenance() | ({"shaped_by": shaped_by} if shaped_by else {})
