"""The grammar that makes a reply call a tool or follow a JSON schema, as an XGrammar structural tag."""

from typing import Any

from gateway.request import Request
from gateway.templates.model import ChatModel
from recorder.turn import TokenIds

Rule = dict[str, Any]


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
