"""From a draft to the turn that the store keeps: checked, parsed, and with the evidence of how it was sampled.

This module only builds the turn, from calls that have been through `backends.evidence`.
`OpenSession.commit_attempt` writes it.
"""

import secrets
import time
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from gateway import limits
from gateway.backends import evidence
from gateway.backends.base import Job
from gateway.backends.evidence import is_repetitive
from gateway.errors import BadEvidence, SessionFinished
from gateway.request import Request
from gateway.scheduler.policy import Policy
from gateway.sessions.attempts import Attempt
from gateway.sessions.open_session import OpenSession
from gateway.templates.families import has_foreign_call, has_stray_call
from gateway.templates.model import ChatModel
from gateway.templates.parsers.base import Parser
from gateway.turn.draft import Draft
from gateway.turn.prompt import Prompt
from recorder.messages import Message
from recorder.requests import engine_and_held_seconds, longest_hold, within
from recorder.terms import Event, Reason
from recorder.turn import Turn, TurnTimes, pack_extras, pack_ids, pack_logprobs, version_number


@dataclass(frozen=True, slots=True)
class ParsedReply:
    """A reply as a message, with the kind of bad call that it holds, if any."""

    message: Message
    flaw: Reason | None


def parse_reply(model: ChatModel, session: OpenSession, parser: Parser, text: str, request: Request) -> ParsedReply:
    """The reasoning, answer and calls in `text`. Each call gets an id that is never issued again."""
    schemas = request.schemas
    parser.feed(text)
    parsed = parser.finish()

    flaw = None
    for call in parsed.calls:
        if call.name not in schemas:
            session.count(Event.UNKNOWN_TOOL)
            flaw = Reason.UNKNOWN_TOOL
    malformed = parsed.malformed_calls
    if has_foreign_call(model.family, parsed, schemas):
        session.count(Event.FOREIGN_CALL)
        flaw = Reason.MALFORMED_CALL
    elif not malformed and has_stray_call(parsed, schemas):
        malformed = 1
    if malformed:
        session.count(Event.MALFORMED_CALL, malformed)
        flaw = Reason.MALFORMED_CALL

    calls = []
    for call in parsed.calls[: request.most_calls]:
        calls.append(replace(call, id=f"call_{secrets.token_hex(12)}", form=request.tool_forms.get(call.name)))
    return ParsedReply(Message("assistant", parsed.text, parsed.reasoning, tuple(calls)), flaw)


def count_missing_call(session: OpenSession, asked: Request, reply: Message) -> None:
    """Count a reply that calls none of the tools which the harness meant to force, when no grammar made it."""
    if asked.tool_choice != "required" or session.options.forced_tools != "auto":
        return
    if asked.schemas.keys().isdisjoint(call.name for call in reply.calls):
        session.count(Event.FORCED_TOOL_NOT_CALLED)


async def check_prompt(session: OpenSession, attempt: Attempt, prompt: Prompt, replies: int = 1) -> None:
    """Refuse a prompt if the session has no room for its replies.

    If the prompt isn't the template's, a session that asked for that is aborted.
    """
    limits.check_unread_text(session.tree, prompt.context)
    session.attempts.reserve_turns(attempt, session.tree, prompt.parent, replies)
    if prompt.drifts and session.options_for(attempt.mark.purpose).on_drift == "abort":
        attempt.is_stoppable = False  # Aborting the session stops every attempt that can be stopped.
        await session.abort(Reason.TEMPLATE_DRIFT)
        raise SessionFinished(
            f"Session {session.id} is aborted: the splice and the chat template disagree on this turn. "
            "Run tokentape check on the model."
        )


def check_draft(session: OpenSession, job: Job, draft: Draft) -> None:
    """Refuse a reply that lacks what the session asked for, and count what is doubtful in one that is kept."""
    _check_routed_experts(session, job, draft)
    draft.engine.warn_if_unsuited(job.sampling)
    if draft.straddles:
        session.count(Event.VERSION_UNCERTAIN)
    if is_repetitive(draft.token_ids):
        session.count(Event.REPETITION)


def _check_routed_experts(session: OpenSession, job: Job, draft: Draft) -> None:
    """Routes that stop coming leave a gap. If none ever came, the engine is ignoring the request for them."""
    first_position = job.extras.experts_from
    if first_position is None:
        return
    earlier = next((turn.extras["routed_experts"] for turn in session.tree if "routed_experts" in turn.extras), None)
    if earlier is not None and draft.experts is not None:
        evidence.check_same_layers(earlier, draft.experts)
    tokens_read = len(job.prompt) + len(draft.token_ids) - 1
    if first_position + draft.routed_positions >= tokens_read:
        return
    has_had_routes = draft.routed_positions or earlier is not None
    if not has_had_routes:
        raise BadEvidence(
            "The session asks for routed_experts, and the engine sent none. It needs a mixture-of-experts "
            "model, and a server needs --enable-return-routed-experts."
        )
    session.count(Event.ROUTED_EXPERTS_MISSING)


def new_turn(policy: Policy, attempt: Attempt, prompt: Prompt, job: Job, draft: Draft, parsed: ParsedReply) -> Turn:
    """The turn to commit for a draft, with what its text was parsed as."""
    started_at, finished_at = attempt.turn_started_at, time.time()
    waits = within(attempt.waits + policy.holds.since(started_at), started_at, finished_at)
    engine_seconds, held_seconds = engine_and_held_seconds(waits)
    token_ids = pack_ids(draft.token_ids)
    return Turn(
        id=secrets.token_hex(6),
        parent=prompt.parent.id if prompt.parent else None,
        origin=prompt.origin,
        request=attempt.mark,
        context=prompt.context,
        start=prompt.length,
        token_ids=token_ids,
        logprobs=pack_logprobs(draft.logprobs),
        versions=tuple(draft.versions),
        finish_reason=draft.finish_reason,
        stop_string=draft.stop_string,
        reply=parsed.message,
        provenance=_provenance(prompt, job, draft),
        created_at=attempt.created_at,
        extras=pack_extras(draft.experts, draft.kept, draft.top),
        flaw=parsed.flaw,
        cached_tokens=draft.cached_tokens,
        ids_digest=draft.ids_digest,
        times=TurnTimes(started_at, finished_at, held_seconds, engine_seconds),
        held_for=longest_hold(waits),
        kinds=policy.model.kinds.runs(prompt.context, prompt.length, token_ids, parsed.message),
    )


def _provenance(prompt: Prompt, job: Job, draft: Draft) -> dict[str, Any]:
    provenance = draft.engine.provenance()
    provenance["adapter"] = draft.adapter
    provenance["sampling"] = job.sampling.digest()
    if job.extras.top_p_sets and any(draft.kept):
        provenance["logprobs"] = "after_top_p"  # An engine that sends these sets normalises its logprobs over them.

    shapings = job.sampling.shapings()
    if job.grammar:
        shapings.add("grammars")
    if shapings:
        provenance["shaped_by"] = sorted(shapings)
    if job.images:
        provenance["image_check"] = draft.engine.image_probe.check
    if draft.keeps_its_salt:
        provenance["cache_salt"] = draft.cache_salt
    if draft.has_stale_cache:
        provenance["stale_cache"] = True
    numbers = [version_number(label) for span in draft.versions for label in (span.oldest, span.newest)]
    if None in numbers and version_number(draft.announced) is not None:
        provenance["announced"] = draft.announced
    if prompt.prefill:
        provenance["prefill"] = str(prompt.prefill)
    if prompt.template_args:
        provenance["template_args"] = dict(prompt.template_args)
    if prompt.drifts:
        provenance["template_drift"] = True
    return provenance
