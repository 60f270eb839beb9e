"""What the engine is asked for. Sampling is the trainer's, so few of the values that a harness sends are granted."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import msgspec
from pydantic import ValidationError

from gateway.backends.base import Extras, Job
from gateway.errors import InvalidRequest
from gateway.options import PLAIN, SHAPING_OF, Sampling, SessionOptions, explain
from gateway.request import Request
from gateway.scheduler.policy import Policy
from gateway.sessions.open_session import OpenSession
from gateway.templates.inputs import OWN_VARIABLES
from gateway.templates.model import ChatModel
from gateway.turn.images import prompt_images
from gateway.turn.prompt import Prompt
from recorder.terms import Event
from recorder.tree import path_ids
from recorder.turn import TokenIds

Rule = dict[str, Any]
_NEEDS_A_GRAMMAR = (
    "A forced tool or a JSON schema needs a grammar, whose effect on logprobs trainers don't reproduce. "
    'To have it anyway, create the session with "allow": ["grammars"], or put that in --session-defaults.'
)
_OR_NO_FORCE = ' With "forced_tools": "auto" there instead, the model is left to make the call by itself.'
_HELPERS_MAX_TOKENS = 4096
_LEAST_FOR_A_HELPER = {"temperature": 0.01, "top_p": 1e-6, "repetition_penalty": 0.01}
log = logging.getLogger("tokentape")
_NAMES_LOGGED = 256
_LONGEST_NAME = 100
_TEMPLATE_ARGUMENT_BYTES = 16 << 10  # They are recorded with each turn.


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


def resolve_sampling(model: ChatModel, session: OpenSession, request: Request) -> Sampling:
    """The session's sampling, with the little that a harness may change. A helper is sampled as it asks.

    What has no effect is counted, and a request that can't be served as it asks is refused.
    """
    if request.is_helpers:
        sampling = _as_asked(model, session, request.sampling)
    else:
        sampling = _with_granted_values(session, request.sampling)
    _refuse_unservable(model, session.options_for(request.purpose), request, sampling)
    session.count(Event.FIELD_PASSED_OVER, len(request.fields_passed_over))
    session.count(Event.TOOL_PASSED_OVER, len(request.tools_passed_over))
    session.count_all(request.notes)
    return sampling


def as_served(session: OpenSession, request: Request) -> Request:
    """The request, with its forced tool choice left to the model if the session's `forced_tools` says so."""
    if request.tool_choice == "required" and session.options_for(request.purpose).forced_tools == "auto":
        return replace(request, tool_choice="auto", chosen_tools=None, schema=None)
    return request


def _as_asked(model: ChatModel, session: OpenSession, asked: dict[str, Any]) -> Sampling:
    """A policy that holds its key can pose as a helper, so no value may overflow in an engine that others share."""
    known = {name: value for name, value in asked.items() if name in Sampling.model_fields}
    session.count(Event.SAMPLING_OVERRIDDEN, len(asked) - len(known))
    known.setdefault("max_tokens", max(_HELPERS_MAX_TOKENS, session.sampling.max_tokens or 0))
    if known.get("top_k", 0) >= model.vocabulary.size:
        del known["top_k"]
    for name, least in _LEAST_FOR_A_HELPER.items():
        is_greedy = name == "temperature" and not known.get(name)
        if name in known and not is_greedy:
            known[name] = max(known[name], least)
    try:
        return Sampling.model_validate(known)
    except ValidationError as error:
        raise InvalidRequest(explain(error.errors())) from None


def _with_granted_values(session: OpenSession, asked: dict[str, Any]) -> Sampling:
    own = session.sampling
    granted = {}
    overridden = []
    for name, value in asked.items():
        fixed = getattr(own, name, None)
        if name == "stop":
            granted[name] = tuple(dict.fromkeys((*own.stop, *value)))
        elif _may_set(name, value, fixed, session.options):
            granted[name] = value
        elif value != fixed:
            overridden.append(f"{name} is {fixed}, not {value}")

    if overridden and session.options.overrides == "refuse":
        raise InvalidRequest(f"This session fixes its sampling and refuses other values: {'; '.join(overridden)}.")
    session.count(Event.SAMPLING_OVERRIDDEN, len(overridden))
    if not granted:
        return own
    return own.model_copy(update=granted)


def _may_set(name: str, value: Any, fixed: Any, options: SessionOptions) -> bool:
    """A harness may lower the token limit, and use a shaping that the session allows and hasn't set."""
    if name == "max_tokens":
        return fixed is None or bool(value <= fixed)
    return SHAPING_OF.get(name) in options.allow and bool(fixed == getattr(PLAIN, name))


def _refuse_unservable(model: ChatModel, options: SessionOptions, request: Request, sampling: Sampling) -> None:
    needs_grammar = request.schema is not None or request.tool_choice == "required"
    if needs_grammar and "grammars" not in options.allow:
        raise InvalidRequest(_NEEDS_A_GRAMMAR + (_OR_NO_FORCE if request.tool_choice == "required" else ""))
    if needs_grammar and request.prefilled:
        raise InvalidRequest(
            "A grammar can't begin inside a reply, so a forced tool or a JSON schema allows no prefill."
        )
    if any(not 0 <= token_id < model.vocabulary.size for token_id in sampling.logit_bias):
        raise InvalidRequest(f"logit_bias names an id outside the vocabulary of {model.vocabulary.size}.")
    if request.tools and not model.family.calls:
        raise InvalidRequest(
            f"The model's family, {model.family.name!r}, has no known way to write tool calls, so it serves plain "
            "chat only. Start the gateway with --family if it has one."
        )


class PassedOver:
    """Logs each field and tool that is passed over, the first time that a gateway sees it."""

    def __init__(self, model: ChatModel) -> None:
        self._model = model
        self._logged: set[tuple[str, str]] = set()

    def settle(self, request: Request, session_args: Mapping[str, Any]) -> Request:
        """The request with only the template arguments that it may set. The others count as fields passed over."""
        if request.template_args:
            request = self._with_usable_arguments(request, session_args)
        self._log("field", request.fields_passed_over)
        self._log("tool", request.tools_passed_over)
        return request

    def _with_usable_arguments(self, request: Request, session_args: Mapping[str, Any]) -> Request:
        if len(msgspec.json.encode(request.template_args)) > _TEMPLATE_ARGUMENT_BYTES:
            raise InvalidRequest(f"chat_template_kwargs may take {_TEMPLATE_ARGUMENT_BYTES >> 10} KiB at most.")
        usable = {}
        unusable = []
        for name, value in request.template_args.items():
            if name not in session_args and self._may_set(name, value):
                usable[name] = value
            elif name not in session_args or session_args[name] != value:
                unusable.append(f"chat_template_kwargs.{name}")
        return replace(request, template_args=usable, fields_passed_over=(*request.fields_passed_over, *unusable))

    def _may_set(self, name: str, value: object) -> bool:
        """A harness can't write control tokens by way of the template, nor replace those that the template writes."""
        model = self._model
        if name in OWN_VARIABLES or name in model.files.special_tokens or name not in model.template.variables:
            return False
        text = msgspec.json.encode(value).decode()
        return model.vocabulary.guard(text) == text

    def _log(self, kind: str, names: Iterable[str]) -> None:
        for name in names:
            entry = (kind, name[:_LONGEST_NAME])
            if entry not in self._logged and len(self._logged) < _NAMES_LOGGED:
                self._logged.add(entry)
                log.warning("A harness sent the %s %r, which is passed over. This is logged only once.", *entry)
