"""Tests the renderer and the parser against a model's own template, on made-up conversations."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

from gateway.errors import InvalidRequest
from gateway.templates.inputs import TemplateInputs
from gateway.templates.model import ChatModel
from gateway.templates.vocabulary import unguarded
from recorder.messages import Call, Message, Tool
from recorder.terms import Event


@dataclass(frozen=True, slots=True)
class Finding:
    """The result of one check."""

    check: str
    """The check's name."""
    status: Literal["ok", "failed", "skipped"]
    detail: str
    """What was seen. For a failure, it says what went wrong and what to do."""


class Mismatch(Exception):
    """Raised by a check that fails. The message says what differed."""


PLAIN_CHAT = ("first prompt", "user turn", "cut turn")
"""The checks that a model can't be served without."""

_ADVICE = "Give the right --family, or a mended template with --chat-template."
_ARGUMENTS = {"text": '  if a < b:\n    print("é")\n', "count": 3}
_PARAMETERS = {"type": "object", "properties": {"text": {"type": "string"}, "count": {"type": "integer"}}}
TOOL = Tool("write_note", "Writes a note.", _PARAMETERS | {"required": ["text"]})
OPENING = (Message("system", "Keep it short."), Message("user", "Take a note, café 日本."))
_REPLY_END_CHARACTERS = 100  # A reply's text has to lie within this distance before the seam.


def check_template(model: ChatModel) -> Iterator[Finding]:
    """Run every check that applies to the model's family, and yield a finding for each."""
    if model.family.calls:
        inputs = TemplateInputs((TOOL,))
        past = [*OPENING, _calling(0), _result(0)]
        about_calls = "calls are parsed"
    else:
        inputs = TemplateInputs()
        past = [*OPENING, Message("assistant", "Which note?"), Message("user", "Any note.")]
        about_calls = "it serves plain chat only, since its way of calling tools is unknown"

    def seam_after(check: str, reply: Message, *new: Message) -> Finding:
        return attempt(check, lambda: _check_seam(model, inputs, [*past, reply], list(new)))

    answer = Message("assistant", "It is noted.")
    yield Finding("family", "ok", f"{model.family.name}: {about_calls}")
    yield attempt("first prompt", lambda: _check_opening(model, inputs))
    yield seam_after("user turn", answer, Message("user", "Another one."))
    yield seam_after("cut turn", Message("assistant", "It is no"), Message("user", "Continue."))
    yield seam_after("late system message", answer, Message("system", "Time is short."), Message("user", "Finish up."))
    if not model.family.calls:
        yield Finding("tool calls", "skipped", "Give --family to have tools.")
        return
    yield seam_after("tool result", _calling(1), _result(1))
    if model.renderer.can.crowded_replies:
        yield seam_after("parallel results", _calling(1, 2), _result(1), _result(2))
    else:
        yield Finding("parallel results", "skipped", "This template has one call in a reply.")
    yield attempt("call parsed back", lambda: _check_call(model, inputs))


def attempt(check: str, run: Callable[[], str]) -> Finding:
    """Run the check named `check`. `run` returns the detail of a pass, and raises `Mismatch` on a failure."""
    try:
        return Finding(check, "ok", run())
    except (Mismatch, InvalidRequest) as failure:
        return Finding(check, "failed", f"{str(failure).rstrip('.')}. {_ADVICE}")


def _calling(*numbers: int) -> Message:
    arguments = json.dumps(_ARGUMENTS)
    calls = tuple(Call(f"call0000{n}", TOOL.name, arguments, f"functions.{TOOL.name}:{n}") for n in numbers)
    return Message("assistant", calls=calls)


def _result(number: int) -> Message:
    return Message("tool", f"Note {number} is saved.", call_id=f"call0000{number}")


def _check_opening(model: ChatModel, inputs: TemplateInputs) -> str:
    token_ids = model.vocabulary.encode(model.renderer.opening(OPENING, inputs, Counter()))
    text = model.vocabulary.decode(token_ids.tolist())
    expected = [message.text for message in OPENING] + [tool.name for tool in inputs.tools]
    for wanted in expected:
        if wanted not in text:
            raise Mismatch(f"{wanted!r} doesn't reach the model")
    covered = "every message and tool" if inputs.tools else "every message"
    return f"{len(token_ids)} tokens, with {covered}"


def _check_seam(model: ChatModel, inputs: TemplateInputs, history: list[Message], new: list[Message]) -> str:
    events: Counter[str] = Counter()
    seam = model.renderer.seam(history, new, inputs, events)
    full = model.renderer.opening(history + new, inputs, Counter())
    seam_ids = model.vocabulary.encode(seam).tolist()
    full_ids = model.vocabulary.encode(full).tolist()
    if full_ids[-len(seam_ids) :] != seam_ids:
        raise Mismatch(f"The splice adds {unguarded(seam)!r}, and a full render ends {unguarded(full[-len(seam) :])!r}")
    for message in new:
        if message.text not in seam:
            raise Mismatch(f"The template drops or moves {message.text!r}")
    before_seam = full[: -len(seam)]
    if history[-1].text not in before_seam[-_REPLY_END_CHARACTERS:]:
        raise Mismatch("The seam doesn't begin where the reply ends")
    detail = f"{len(seam_ids)} tokens, equal to a full render"
    if events[Event.SYSTEM_MESSAGE_WRAPPED]:
        detail += ", sent as the user's since the template has no place for it"
    return detail


def _check_call(model: ChatModel, inputs: TemplateInputs) -> str:
    parser = model.family.parser(model.family.reasoning, model.family.calls, {TOOL.name: TOOL.parameters}, False)
    written = reply_text(model, _calling(0), inputs)
    parser.feed(written)
    calls = [(call.name, json.loads(call.arguments)) for call in parser.finish().calls]
    if calls != [(TOOL.name, _ARGUMENTS)]:
        raise Mismatch(f"The template writes a call as {written!r}, which is parsed as {calls}")
    return "the name, the types and the whitespace survive"


def reply_text(model: ChatModel, reply: Message, inputs: TemplateInputs) -> str:
    """Get the text that the template writes for a reply with calls, between the prompt and the seam after it."""
    results = [Message("tool", "Done.", call_id=call.id) for call in reply.calls]
    prompt = model.renderer.opening(OPENING, inputs, Counter())
    full = model.renderer.opening([*OPENING, reply, *results], inputs, Counter())
    seam = model.renderer.seam([reply], results, inputs, Counter())
    shared = _shared_start(prompt, full)
    start = len(re.sub(r"<[^<>]*\Z", "", shared))  # The two may begin to differ in the middle of a tag.
    return unguarded(full[start : -len(seam)])


def _shared_start(first: str, second: str) -> str:
    for index, character in enumerate(first):
        if not second.startswith(character, index):
            return first[:index]
    return first
