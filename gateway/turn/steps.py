"""One turn, from a matched request to committed tokens: render, make room, generate and check, parse, commit."""

import asyncio
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from msgspec import structs

from gateway import limits
from gateway.backends.base import Extras, Job
from gateway.errors import BadEvidence, SessionFinished
from gateway.options import Sampling
from gateway.policy.policy import Policy
from gateway.policy.repetition import is_repetitive
from gateway.request import Request
from gateway.sessions.attempts import Attempt
from gateway.sessions.matching import Match
from gateway.sessions.open_session import OpenSession
from gateway.templates.parsers.base import Delta
from gateway.turn.compaction import compacted
from gateway.turn.draft import Draft
from gateway.turn.generate import Generating
from gateway.turn.live import LiveText
from gateway.turn.overrides import grammar_for
from gateway.turn.parse import parse
from gateway.turn.prompt import Prompt, prompt_for
from recorder.extras import ExtraArrays
from recorder.terms import Event, Reason
from recorder.tree import path_ids
from recorder.turn import Turn, pack_ids, pack_logprobs


@dataclass(frozen=True, slots=True)
class TurnTaker:
    policy: Policy
    session: OpenSession
    request: Request
    sampling: Sampling
    attempt: Attempt
    on_delta: Callable[[Delta], None] | None

    async def take(self, match: Match) -> tuple[Turn, ...]:
        """Gives one turn for each reply that the request asked for."""
        await self.policy.require_an_engine()
        inputs = self.session.template_inputs(self.request.tools)
        prompt = await prompt_for(self.policy, self.session, match, inputs)
        prompt = await compacted(self.policy, self.session, match, inputs, prompt, self._summarise)
        self.attempt.prompt_tokens = prompt.length
        turns = await self._sample(prompt)
        self.attempt.committing = True
        return await self.session.commit(prompt.parent, turns)

    async def _sample(self, prompt: Prompt) -> list[Turn]:
        model, schemas, sampling = self.policy.model, self.request.schemas, self.sampling
        room, n = self._room_after(prompt), self.request.n
        limits.check_room_in(self.session.tree, n, n - (not self.session.tree.children(prompt.parent)))
        await self._accept(prompt)

        token_ids = path_ids(prompt.path, prompt.context.token_ids)
        grammar = grammar_for(self.request, model, token_ids)
        limit, extras = min(room, sampling.max_tokens or room), self._extras(prompt)
        job = Job(self.session.id, token_ids, sampling, limit, model.stop_ids, grammar, extras, self.session.writer)
        live = self.on_delta and LiveText(model, lambda: model.parser(token_ids, schemas), sampling.stop, self.on_delta)

        return [
            Turn(
                id=secrets.token_hex(6),
                parent=prompt.parent.id if prompt.parent else None,
                origin=prompt.origin,
                request=self.attempt.mark,
                context=prompt.context,
                start=prompt.length,
                token_ids=pack_ids(sample.token_ids),
                logprobs=pack_logprobs(sample.logprobs),
                versions=tuple(sample.versions),
                finish_reason=sample.finish_reason,
                stop_string=sample.stop_string,
                reply=parse(model, token_ids, sample.words, schemas, self.session.events),
                provenance=self._provenance(job, prompt, sample),
                created_at=self.attempt.created_at,
                extras=self._replay(job, sample),
            )
            for sample in await self._generate_all(job, live)
        ]

    def _room_after(self, prompt: Prompt) -> int:
        """The context sets a limit, and so may a trainer whose rows have a fixed width."""
        options, first_prompt = self.session.options, prompt.path[0].start if prompt.path else prompt.length
        widths = options.max_stream_tokens, options.max_response_tokens and first_prompt + options.max_response_tokens
        return self.policy.room_after(prompt.length, min(filter(None, widths), default=None))

    async def _summarise(self, prompt: Prompt, max_tokens: int) -> Turn:
        """The request's own wishes, such as stop strings or a forced tool, are for its reply and not for this."""
        sampling = self.session.sampling.model_copy(update={"max_tokens": max_tokens, "stop": ()})
        plain = replace(self, request=Request(messages=prompt.context.replayed), sampling=sampling, on_delta=None)
        (turn,) = await plain._sample(prompt)
        mark = structs.replace(turn.request, id=turn.id, digest=turn.id, idempotency_key=None)
        turn = replace(turn, request=mark, provenance=turn.provenance | {"compaction_summary": True})
        return (await asyncio.shield(self.session.commit(prompt.parent, [turn], delivered=True)))[0]

    async def _accept(self, prompt: Prompt) -> None:
        if prompt.drifts and self.session.options.on_drift == "abort":
            self.attempt.committing = True  # The abort stops every other attempt.
            await self.session.abort(Reason.TEMPLATE_DRIFT)
            raise SessionFinished(
                f"Session {self.session.id} is aborted: the splice and the chat template disagree on this turn. "
                "Run tokentape check on the model."
            )
        self.session.events.update(prompt.events)

    async def _generate_all(self, job: Job, live: LiveText | None) -> list[Draft]:
        """All or nothing: when one fails, the others are stopped."""
        calls = (
            Generating(self.policy, job, self.session.options, live, self._on_delay) for _ in range(self.request.n)
        )
        tasks = [asyncio.create_task(call.run()) for call in calls]
        started = time.monotonic()
        try:
            return await asyncio.gather(*tasks)
        finally:
            self.attempt.engine_seconds += time.monotonic() - started
            for task in tasks:
                task.cancel()

    def _on_delay(self, event: Event) -> None:
        self.session.events[event] += 1
        self.attempt.delayed = True

    def _extras(self, prompt: Prompt) -> Extras:
        options = self.session.options
        first_unrouted = prompt.parent.end - 1 if prompt.parent else 0
        experts_from = first_unrouted if options.routed_experts else None
        return Extras(options.adapter, experts_from, options.kept_tokens, options.top_logprobs)

    def _replay(self, job: Job, sample: Draft) -> ExtraArrays:
        """Routes that stop coming leave a gap. If none ever came, the engine is ignoring the request."""
        first = job.extras.experts_from
        if first is not None and first + sample.routed_positions < len(job.prompt) + len(sample.token_ids) - 1:
            if not (sample.routed_positions or any("routed_experts" in turn.extras for turn in self.session.tree)):
                raise BadEvidence(
                    "The session asks for routed_experts, and the engine sent none. It needs a mixture-of-experts "
                    "model, and a server needs --enable-return-routed-experts."
                )
            self.session.events[Event.ROUTED_EXPERTS_MISSING] += 1
        return sample.replay()

    def _provenance(self, job: Job, prompt: Prompt, sample: Draft) -> dict[str, Any]:
        assert sample.engine
        self.policy.warn_if_unsuited(sample.engine, job.sampling)
        self.session.events[Event.VERSION_UNCERTAIN] += sample.straddles
        self.session.events[Event.REPETITION] += is_repetitive(sample.token_ids)
        shaped_by = sorted(job.sampling.shapings() | ({"grammars"} if job.grammar else set()))
        remarks = {"shaped_by": shaped_by, "template_drift": prompt.drifts}
        facts = sample.engine.provenance() | {"adapter": job.extras.adapter, "sampling": job.sampling.digest()}
        return facts | {name: value for name, value in remarks.items() if value}
