"""Carries an episode past the context length, for harnesses that can't do that themselves.

The policy writes a summary as the last turn of the full stream. A new stream starts from the system messages, that
summary and the last few steps. Its root records the whole conversation as replayed, so later requests still match.
The summary is committed on its own, so a retry or a restart finds it and doesn't ask for another.
"""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

from msgspec import structs

from gateway.errors import ContextOverflow
from gateway.options import Compaction
from gateway.request import Request, handover, summary_in
from gateway.scheduler.policy import Policy
from gateway.sessions.attempts import Attempt
from gateway.sessions.matching import Match
from gateway.sessions.open_session import OpenSession
from gateway.templates.inputs import TemplateInputs
from gateway.turn.commit import check_draft, check_prompt, new_turn, parse_reply
from gateway.turn.draft import StopStrings
from gateway.turn.generate import generate_drafts
from gateway.turn.images import would_misplace_an_image
from gateway.turn.job import longest_stream, plan_job
from gateway.turn.prompt import Prompt, new_root, recorded_root, render_prompt, splice
from gateway.turn.seams import Seam, whole_conversation
from recorder.messages import Message
from recorder.terms import Event, Origin
from recorder.turn import Turn

_SHORTEST_SUMMARY = 16
_SHARE_FOR_A_REPLY = 8


@dataclass(frozen=True, slots=True)
class Compactor:
    """Shortens the prompt of one request, in a session that has the `compaction` option."""

    policy: Policy
    session: OpenSession
    attempt: Attempt
    match: Match
    inputs: TemplateInputs

    async def make_room(self, full: Prompt) -> Prompt:
        """A shorter prompt, if `full` leaves too little room and one can be had. Otherwise `full`."""
        rules = self.session.options_for(self.attempt.mark.purpose).compaction
        if not rules or not self.match.path or self._leaves_room(full, rules):
            return full
        if earlier := recorded_root(self.policy.model, self.session, self.match, self.inputs):
            return earlier
        if self._compactions_so_far() >= rules.max_compactions:
            return full

        summary_tokens = rules.summary_tokens or max(self._threshold(rules) // 2, _SHORTEST_SUMMARY)
        asking, fewest_steps = await self._ask_for_summary(rules, summary_tokens)
        barest = await self._new_stream("", fewest_steps)
        if max(asking.length, barest.length) + _SHORTEST_SUMMARY > self.policy.longest_prompt:
            return full

        summary = await self._summary(asking, summary_tokens)
        steps = max(rules.keep_steps, fewest_steps)
        shorter = await self._new_stream(summary, steps)
        while steps > fewest_steps and not self._leaves_room(shorter, rules):
            steps -= 1
            shorter = await self._new_stream(summary, steps)
        return shorter if shorter.length < full.length else full

    def _threshold(self, rules: Compaction) -> int:
        return rules.threshold or self.policy.context_length // 4

    def _leaves_room(self, prompt: Prompt, rules: Compaction) -> bool:
        return self.policy.context_length - prompt.length >= self._threshold(rules)

    def _compactions_so_far(self) -> int:
        roots = self.session.tree.children(None)
        return len([root for root in roots if root.origin is Origin.COMPACTION])

    async def _ask_for_summary(self, rules: Compaction, summary_tokens: int) -> tuple[Prompt, int]:
        """The prompt that asks for the summary, and how many of the last steps have to be kept beside it."""
        match = self.match
        question = Message("user", rules.prompt)
        seam = Seam(self.policy.model, match.path, (*match.new, question), match.extends_reply)
        asking = await splice(self.policy, self.session, seam, self.inputs)
        fits = asking.length + summary_tokens <= self.policy.longest_prompt
        if fits and not would_misplace_an_image(self.policy.model, match.path, match.new):
            fewest_steps = 1 if match.is_prefilled else 0
            return asking, fewest_steps
        asking = await splice(self.policy, self.session, Seam(self.policy.model, match.path, (question,)), self.inputs)
        new = match.new[1:] if match.extends_reply else match.new
        new_replies = [message for message in new if message.role == "assistant"]
        return asking, 1 + len(new_replies)

    async def _summary(self, asking: Prompt, max_tokens: int) -> str:
        siblings = self.session.tree.children(self.match.parent)
        turn = next((turn for turn in siblings if turn.context is asking.context), None)
        if turn is None:
            turn = await self._sample_summary(asking, max_tokens)
        return summary_in(turn.reply)

    async def _sample_summary(self, asking: Prompt, max_tokens: int) -> Turn:
        """The request's own wishes, such as stop strings or a forced tool, are for its reply and not for this."""
        session = self.session
        sampling = session.sampling.model_copy(update={"max_tokens": max_tokens, "stop": ()})
        request = Request(messages=asking.context.shown)
        job = plan_job(self.policy, session, request, sampling, asking)
        await check_prompt(session, self.attempt, asking)
        (draft,) = await generate_drafts(self.policy, session, self.attempt, job, StopStrings())
        session.count_all(asking.events)
        check_draft(session, job, draft)
        parser = self.policy.model.parser(job.prompt, request.schemas)
        parsed = parse_reply(self.policy.model, session, parser, draft.text(self.policy.model), request)
        turn = _as_summary(new_turn(self.policy, self.attempt, asking, job, draft, parsed))
        (committed,) = await asyncio.shield(session.commit(asking.parent, [turn], delivered=True))
        self.attempt.turn_started_at = time.time()
        return committed

    async def _new_stream(self, summary: str, steps: int) -> Prompt:
        shown = _handed_over(whole_conversation(self.policy.model, self.match), summary, steps)
        return await new_root(self.policy, self.session, self.match, shown, self.inputs, Origin.COMPACTION)


def _as_summary(turn: Turn) -> Turn:
    """A summary gets a mark of its own, or a retry of the request would be given the summary as its reply."""
    mark = structs.replace(turn.request, id=turn.id, digest=turn.id, idempotency_key=None, id_prefix=None)
    return replace(turn, request=mark, provenance=turn.provenance | {"compaction_summary": True})


def _handed_over(conversation: Sequence[Message], summary: str, steps: int) -> list[Message]:
    """The system messages, the summary and the last `steps` steps. A step is a reply and all up to the next reply."""
    starts = [index for index, message in enumerate(conversation) if message.role == "assistant"]
    cut = len(conversation)
    if steps:
        cut = starts[max(0, len(starts) - steps)]
    system = [message for message in conversation[:cut] if message.role == "system"]
    return [*system, handover(summary), *conversation[cut:]]


async def render_or_fork(
    policy: Policy, session: OpenSession, match: Match, inputs: TemplateInputs
) -> tuple[Match, Prompt]:
    """The prompt for a request, and the match that it follows.

    A match that ignores an edit gives way to the fork once its stream is full, since the harness's own history may be
    much shorter. A session with the `compaction` option makes room in that way instead.
    """
    prompt = await render_prompt(policy, session, match, inputs)
    if match.fork is None:
        return match, prompt
    if not (session.options.compaction or _leaves_room(policy, session, prompt)):
        try:
            forked = await render_prompt(policy, session, match.fork, inputs)
        except ContextOverflow:
            forked = prompt
        if forked.length < prompt.length:
            return match.fork, forked
    events = prompt.events.copy()
    events[Event.EDIT_IGNORED] += 1
    return match, replace(prompt, events=events)


def _leaves_room(policy: Policy, session: OpenSession, prompt: Prompt) -> bool:
    """Whether there is room for a reply of the session's `max_tokens`, or else for an eighth of the longest stream."""
    longest = min(policy.context_length, longest_stream(session.options, prompt) or policy.context_length)
    share = longest // _SHARE_FOR_A_REPLY
    return prompt.length + min(session.sampling.max_tokens or share, share) <= longest
