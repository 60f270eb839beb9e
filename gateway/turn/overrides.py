"""Sampling is the trainer's: decides what becomes of the values that a harness sends."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from gateway.errors import InvalidRequest
from gateway.options import PLAIN, SHAPING_OF, Sampling, SessionOptions
from gateway.request import Request
from gateway.templates.model import ChatModel
from recorder.terms import Event
from recorder.turn import TokenIds


def lock(own: Sampling, options: SessionOptions, asked: Mapping[str, Any], events: Counter[str]) -> Sampling:
    """The session's sampling, with what little a harness may change."""
    granted, overridden = {}, []
    for name, value in asked.items():
        fixed = getattr(own, name, None)
        lowers_the_limit = name == "max_tokens" and value <= (fixed or value)
        is_left_open = SHAPING_OF.get(name) in options.allow and fixed == getattr(PLAIN, name)
        if name == "stop":
            granted[name] = tuple(dict.fromkeys((*own.stop, *value)))
        elif lowers_the_limit or is_left_open:
            granted[name] = value
        elif value != fixed:
            overridden.append(f"{name} is {fixed}, not {value}")
    if overridden and options.overrides == "refuse":
        raise InvalidRequest(f"This session fixes its sampling and refuses other values: {'; '.join(overridden)}.")
    events[Event.SAMPLING_OVERRIDDEN] += len(overridden)
    return own.model_copy(update=granted) if granted else own


def check_servable(request: Request, sampling: Sampling, options: SessionOptions, model: ChatModel) -> None:
    if (request.schema is not None or request.tool_choice == "required") and "grammars" not in options.allow:
        raise InvalidRequest(
            "A forced tool or a JSON schema needs a grammar, whose effect on logprobs trainers don't reproduce. "
            'To have it anyway, create the session with "allow": ["grammars"], or put that in --session-defaults.'
        )
    if request.prefilled:
        raise InvalidRequest("Prefilling the reply isn't supported. End the messages with one from the user.")
    if any(not 0 <= token_id < model.vocabulary.size for token_id in sampling.logit_bias):
        raise InvalidRequest(f"logit_bias names an id outside the vocabulary of {model.vocabulary.size}.")
    if request.tools and not model.family.calls:
        raise InvalidRequest(
            f"The model's family, {model.family.name!r}, has no known way to write tool calls, so it serves plain "
            "chat only. Start the gateway with --family if it has one."
        )


def grammar_for(request: Request, model: ChatModel, context: TokenIds) -> dict[str, Any] | None:
    """The structural tag for a forced tool or a JSON schema. The model may reason freely first."""
    if request.schema is None and request.tool_choice != "required":
        return None
    answers, (after_reasoning, before_text) = [], model.family.before_answer
    if request.schemas and model.family.calls:
        answers.append(model.family.calls.grammar(request.schemas))
    if request.tool_choice != "required":
        answers.append(_after(before_text, {"type": "json_schema", "json_schema": request.schema}))
    parts: list[dict[str, Any]] = [{"type": "or", "elements": answers}]
    if model.family.reasoning:
        begin, end = model.family.reasoning
        is_open = model.opens_reasoning(context)
        thought = {
            "type": "tag",
            "begin": "" if is_open else begin,
            "content": {"type": "any_text"},
            "end": end + after_reasoning,
        }
        reasoning = {"type": "sequence", "elements": [thought, {"type": "regex", "pattern": r"\n{0,2}"}]}
        parts.insert(0, reasoning if is_open else {"type": "optional", "content": reasoning})
    return {"type": "structural_tag", "format": {"type": "sequence", "elements": parts}}


def _after(text: str, content: dict[str, Any]) -> dict[str, Any]:
    return {"type": "sequence", "elements": [{"type": "const_string", "value": text}, content]} if text else content
