"""What a prompt and a whole reply have to pass. Each single engine call has been through `backends.evidence`."""

from gateway import limits
from gateway.backends import evidence
from gateway.backends.base import Job
from gateway.errors import BadEvidence, SessionFinished
from gateway.policy.repetition import is_repetitive
from gateway.sessions.attempts import Attempt
from gateway.sessions.open_session import OpenSession
from gateway.turn.draft import Draft
from gateway.turn.prompt import Prompt
from recorder.terms import Event, Reason


async def check_prompt(session: OpenSession, attempt: Attempt, prompt: Prompt, replies: int = 1) -> None:
    """Refuse a prompt if the session has no room for its replies.

    If the prompt isn't the template's, a session that asked for that is aborted.
    """
    limits.check_unread_text(session.tree, prompt.context)
    session.attempts.reserve_turns(attempt, session.tree, prompt.parent, replies)
    if prompt.drifts and session.options_for(attempt.mark.purpose).on_drift == "abort":
        attempt.make_unstoppable()  # Aborting the session stops every attempt that can be stopped.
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
