"""Holds the splice and the parser against the model's own template, on made-up conversations."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Literal

from gateway.errors import InvalidRequest
from gateway.templates.inputs import TemplateInputs
from gateway.templates.model import ChatModel
from gateway.templates.vocabulary import unguarded
from recorder.messages import Call, Message, Tool
from recorder.terms import Event


@dataclass(frozen=True, slots=True)
class Finding:
    check: str
    status: Literal["ok", "failed", "skipped"]
    detail: str
    """For a failure, what went wrong and what to do."""


class Mismatch(Exception):
    """A check's way of failing."""


PLAIN_CHAT = ("first prompt", "user turn", "cut turn")
"""The checks that a model can't be served without."""

_ADVICE = "Give the right --family, or a mended template with --chat-template."
_ARGUMENTS = {"text": '  if a < b:\n    print("é")\n', "count": 3}
_PARAMETERS = {"type": "object", "properties": {"text": {"type": "string"}, "count": {"type": "integer"}}}
TOOL = Tool("write_note", "Writes a note.", _PARAMETERS | {"required": ["text"]})
OPENING = (Message("system", "Keep it short."), Message("user", "Take a note, café 日本."))


def check_template(model: ChatModel) -> Iterator[Finding]:
    calls = model.family.calls
    inputs = TemplateInputs((TOOL,) if calls else ())
    step = [_calling(0), _result(0)] if calls else [Message("assistant", "Which note?"), Message("user", "Any note.")]
    past, answer = [*OPENING, *step], Message("assistant", "It is noted.")
    seam = partial(_check_seam, model, inputs)

    about_calls = (
        "calls are parsed" if calls else "it serves plain chat only, since its way of calling tools is unknown"
    )
    yield Finding("family", "ok", f"{model.family.name}: {about_calls}")
    yield attempt("first prompt", lambda: _check_opening(model, inputs))
    yield attempt("user turn", lambda: seam([*past, answer], [Message("user", "Another one.")]))
    yield attempt("cut turn", lambda: seam([*past, Message("assistant", "It is no")], [Message("user", "Continue.")]))
    late = [Message("system", "Time is short."), Message("user", "Finish up.")]
    yield attempt("late system message", lambda: seam([*past, answer], late))
    if not calls:
        yield Finding("tool calls", "skipped", "Give --family to have tools.")
        return
    yield attempt("tool result", lambda: seam([*past, _calling(1)], [_result(1)]))
    if model.renderer.can.crowded_replies:
        yield attempt("parallel results", lambda: seam([*past, _calling(1, 2)], [_result(1), _result(2)]))
    else:
        yield Finding("parallel results", "skipped", "This template has one call in a reply.")
    yield attempt("call parsed back", lambda: _check_call(model, inputs))


def attempt(check: str, run: Callable[[], str]) -> Finding:
    try:
        return Finding(check, "ok", run())
    except (Mismatch, InvalidRequest) as failure:
        return Finding(check, "failed", f"{str(failure).rstrip('.')}. {_ADVICE}")


def _calling(*numbers: int) -> Message:
    return Message(
        "assistant",
        calls=tuple(
            Call(f"call0000{n}", TOOL.name, json.dumps(_ARGUMENTS), f"functions.{TOOL.name}:{n}") for n in numbers
        ),
    )


def _result(number: int) -> Message:
    return Message("tool", f"Note {number} is saved.", call_id=f"call0000{number}")


def _check_opening(model: ChatModel, inputs: TemplateInputs) -> str:
    token_ids = model.vocabulary.encode(model.renderer.opening(OPENING, inputs, Counter()))
    text = model.vocabulary.decode(token_ids.tolist())
    for wanted in (*(message.text for message in OPENING), *(tool.name for tool in inputs.tools)):
        if wanted not in text:
            raise Mismatch(f"{wanted!r} doesn't reach the model")
    return f"{len(token_ids)} tokens, with every message{' and tool' if inputs.tools else ''}"


def _check_seam(model: ChatModel, inputs: TemplateInputs, history: list[Message], new: list[Message]) -> str:
    events: Counter[str] = Counter()
    seam = model.renderer.seam(history, new, inputs, events)
    full = model.renderer.opening(history + new, inputs, Counter())
    seam_ids, full_ids = (model.vocabulary.encode(text).tolist() for text in (seam, full))
    if full_ids[-len(seam_ids) :] != seam_ids:
        raise Mismatch(f"The splice adds {unguarded(seam)!r}, and a full render ends {unguarded(full[-len(seam) :])!r}")
    if lost := [message.text for message in new if message.text not in seam]:
        raise Mismatch(f"The template drops or moves {lost[0]!r}")
    if history[-1].text not in full[-len(seam) - 100 : -len(seam)]:
        raise Mismatch("The seam doesn't begin where the reply ends")
    wrapped = ", sent as the user's since the template has no place for it" * events[Event.SYSTEM_MESSAGE_WRAPPED]
    return f"{len(seam_ids)} tokens, equal to a full render{wrapped}"


def _check_call(model: ChatModel, inputs: TemplateInputs) -> str:
    parser = model.family.parser(model.family.reasoning, model.family.calls, {TOOL.name: TOOL.parameters}, False)
    parser.feed(written := reply_text(model, _calling(0), inputs))
    calls = [(call.name, json.loads(call.arguments)) for call in parser.finish().calls]
    if calls != [(TOOL.name, _ARGUMENTS)]:
        raise Mismatch(f"The template writes a call as {written!r}, which is parsed as {calls}")
    return "the name, the types and the whitespace survive"


def reply_text(model: ChatModel, reply: Message, inputs: TemplateInputs) -> str:
    """How the template writes a reply with calls: what lies between the prompt before it and the seam after it."""
    results = [Message("tool", "Done.", call_id=call.id) for call in reply.calls]
    prompt = model.renderer.opening(OPENING, inputs, Counter())
    full = model.renderer.opening([*OPENING, reply, *results], inputs, Counter())
    seam = model.renderer.seam([reply], results, inputs, Counter())
    shared = next((at for at, pair in enumerate(zip(prompt, full, strict=False)) if pair[0] != pair[1]), len(prompt))
    start = len(re.sub(r"<[^<>]*\Z", "", full[:shared]))  # The two may part in the middle of a tag.
    return unguarded(full[start : -len(seam)])
