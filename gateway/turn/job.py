"""What the engine is asked for: the prompt's ids, the room after them, and what to record."""

from typing import Any

from gateway.backends.base import Extras, Job
from gateway.options import Sampling, SessionOptions
from gateway.request import Request
from gateway.scheduler.policy import Policy
from gateway.sessions.open_session import OpenSession
from gateway.templates.model import ChatModel
from gateway.turn.images import prompt_images
from gateway.turn.prompt import Prompt
from recorder.tree import path_ids
from recorder.turn import TokenIds

Rule = dict[str, Any]


def plan_job(policy: Policy, session: OpenSession, request: Request, sampling: Sampling, prompt: Prompt) -> Job:
    """The job that samples one reply to `prompt`. It raises if the context has no room for that."""
    options = session.options_for(request.purpose)
    room = policy.room_after(prompt.length, longest_stream(options, prompt))
    token_ids = path_ids(prompt.path, prompt.context.token_ids)
    return Job(
        session_id=session.id,
        prompt=token_ids,
        sampling=sampling,
        max_tokens=min(room, sampling.max_tokens or room),
        stop_ids=policy.model.stop_ids.union(sampling.stop_token_ids),
        grammar=grammar_for(request, policy.model, token_ids),
        adapter=options.adapter,
        extras=_extras(options, prompt),
        images=prompt_images(policy, session, prompt.path, prompt.context),
        cache_salt=_first_salt(session) if options.stale_cache == "keep" else None,
    )


def _first_salt(session: OpenSession) -> str | None:
    return next((turn.provenance["cache_salt"] for turn in session.tree if "cache_salt" in turn.provenance), None)


def longest_stream(options: SessionOptions, prompt: Prompt) -> int | None:
    """The limit of a trainer whose rows have a fixed width, if the session has one."""
    widths = []
    if options.max_stream_tokens:
        widths.append(options.max_stream_tokens)
    if options.max_response_tokens:
        first_prompt = prompt.path[0].start if prompt.path else prompt.length
        widths.append(first_prompt + options.max_response_tokens)
    return min(widths, default=None)


def _extras(options: SessionOptions, prompt: Prompt) -> Extras:
    experts_from = None
    if options.routed_experts:
        # A token is routed when it is read, and the parent's last token hasn't been read yet.
        parent = prompt.parent
        experts_from = parent.end - 1 if parent and not parent.is_inherited else 0
    return Extras(experts_from, options.kept_tokens, options.top_logprobs, options.top_p_sets)


def grammar_for(request: Request, model: ChatModel, context: TokenIds) -> Rule | None:
    """The grammar that the request asks for, if any. The model may reason freely first.

    `context` is the prompt, which may already have opened the reasoning, or closed it, as when thinking is off.
    """
    if request.schema is None and request.tool_choice != "required":
        return None
    after_reasoning, before_text = model.family.before_answer

    answers = []
    if request.schemas and model.family.calls:
        answers.append(model.family.calls.grammar(request.schemas))
    if request.tool_choice != "required":
        answers.append(_after(before_text, {"type": "json_schema", "json_schema": request.schema}))

    parts = []
    if model.family.reasoning and not model.closes_reasoning(context):
        begin, end = model.family.reasoning
        parts.append(_reasoning(begin, end + after_reasoning, is_open=model.opens_reasoning(context)))
    parts.append({"type": "or", "elements": answers})
    return {"type": "structural_tag", "format": _sequence(*parts)}


def _reasoning(begin: str, end: str, is_open: bool) -> Rule:
    """Reasoning that the prompt opened has to be closed. Otherwise the model may leave it out."""
    thought = {"type": "tag", "begin": "" if is_open else begin, "content": {"type": "any_text"}, "end": end}
    reasoning = _sequence(thought, {"type": "regex", "pattern": r"\n{0,2}"})
    if is_open:
        return reasoning
    return {"type": "optional", "content": reasoning}


def _after(text: str, content: Rule) -> Rule:
    if not text:
        return content
    return _sequence({"type": "const_string", "value": text}, content)


def _sequence(*elements: Rule) -> Rule:
    return {"type": "sequence", "elements": list(elements)}
