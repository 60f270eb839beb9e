"""Sampling is the trainer's. This decides what becomes of the values and wishes that a harness sends."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import msgspec
from pydantic import ValidationError

from gateway.errors import InvalidRequest
from gateway.options import PLAIN, SHAPING_OF, Sampling, SessionOptions, explain
from gateway.request import Request
from gateway.sessions.open_session import OpenSession
from gateway.templates.inputs import OWN_VARIABLES
from gateway.templates.model import ChatModel
from recorder.terms import Event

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
