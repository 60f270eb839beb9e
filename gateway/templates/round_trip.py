"""Has a template write made-up replies, and tells whether a family's parser reads them back."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from msgspec.structs import replace

from gateway.errors import InvalidRequest
from gateway.templates.family import Family
from gateway.templates.fitting import Unfinished
from gateway.templates.inputs import TemplateInputs
from gateway.templates.parsers.base import Parsed
from gateway.templates.renderer import Renderer
from gateway.templates.vocabulary import unguarded
from recorder.messages import Call, Message, Tool

_ARGUMENTS = {"text": '  if a < b:\n    print("é")\n', "count": 3}
_PARAMETERS = {"type": "object", "properties": {"text": {"type": "string"}, "count": {"type": "integer"}}}
TOOL = Tool("write_note", "Writes a note.", _PARAMETERS | {"required": ["text"]})
OPENING = (Message("system", "Keep it short."), Message("user", "Take a note, café 日本."))
THOUGHT = "Zero notes exist yet."
_ANSWER = "Quite so."
_THINKING_ON = {"enable_thinking": True, "thinking": True}  # Some templates print no reasoning without one of these.


@dataclass(frozen=True, slots=True)
class WrittenReply:
    """A reply as a template writes it in a conversation's history."""

    prompt: str
    """The prompt after which the model would have sampled it."""
    before: str
    """What precedes it in the history. That is the prompt, up to where the two differ."""
    text: str

    def parse(self, family: Family) -> Parsed:
        """Read the reply as a model of `family` would have meant it."""
        parser = family.parser(family.reasoning, family.calls, {TOOL.name: TOOL.parameters}, self._in_reasoning(family))
        parser.feed(self.text)
        return parser.finish()

    def _in_reasoning(self, family: Family) -> bool:
        if not family.reasoning:
            return False
        opening_tag, closing_tag = family.reasoning
        if self.before.rstrip().endswith(opening_tag):
            return closing_tag in self.text or THOUGHT in self.text
        # A prompt may open the reasoning with a tag that the history leaves out.
        return self.prompt.rstrip().endswith(opening_tag) and self.text.lstrip().startswith(THOUGHT)


def calling(family: Family, *numbers: int) -> Message:
    """Make a reply that calls `TOOL` once for each number, with the labels that a model of `family` would give."""
    label_format = family.calls.label if family.calls else ""
    calls = []
    for number in numbers:
        label = label_format.format(name=TOOL.name, index=number, digest=f"{number:x}" * 64)
        calls.append(Call(f"call0000{number}", TOOL.name, json.dumps(_ARGUMENTS), label))
    return Message("assistant", calls=tuple(calls))


def write_reply(renderer: Renderer, reply: Message, inputs: TemplateInputs) -> WrittenReply:
    """Have the template write `reply`. It ends where the seam after its calls begins, or else with its text."""
    results = [Message("tool", "Done.", call_id=call.id) for call in reply.calls]
    question = OPENING[-1]  # Some templates move the system message once a reply follows.
    prompt = unguarded(renderer.opening([question], inputs, Counter()))
    written = [reply, *results] if results else [Unfinished("assistant", reply.text, reply.reasoning)]
    full = unguarded(renderer.opening([question, *written], inputs, Counter()))
    if results:
        end = len(full) - len(unguarded(renderer.seam([reply], results, inputs, Counter())))
    else:
        end = full.rfind(reply.text) + len(reply.text)
    shared = _shared_start(prompt, full)
    before = re.sub(r"<[^<>]*\Z", "", shared)  # The two may begin to differ in the middle of a tag.
    return WrittenReply(prompt, before, full[len(before) : end])


def reasoned_answers(renderer: Renderer, inputs: TemplateInputs) -> Iterator[WrittenReply]:
    """Have the template write an answer that has reasoning, as it does by default and with thinking switched on."""
    answer = Message("assistant", _ANSWER, THOUGHT)
    for arguments in ({}, _THINKING_ON):
        try:
            yield write_reply(renderer, answer, TemplateInputs(inputs.tools, arguments, inputs.now))
        except InvalidRequest:
            continue  # A template may refuse the switch, or a conversation that ends with a reply.


def misread_answer(family: Family, renderer: Renderer, inputs: TemplateInputs) -> str | None:
    """Say how `family` misreads an answer that the template wrote. None means that it reads it rightly."""
    for written in reasoned_answers(renderer, inputs):
        parsed = written.parse(family)
        if parsed.text.strip() != _ANSWER:
            return f"The template writes the answer {_ANSWER!r} as {written.text!r}, which is read as {parsed.text!r}"
    return None


def misread_call(family: Family, renderer: Renderer, inputs: TemplateInputs) -> str | None:
    """Say how `family` misreads a call that the template wrote after reasoning. None means that it reads it rightly."""
    reply = replace(calling(family, 0), reasoning=THOUGHT)
    fitted = renderer.fitted([*OPENING, reply, Message("tool", "Done.", call_id=reply.calls[0].id)], inputs)
    if renderer.describes_tools and not any(message.calls for message in fitted):
        return "The template prints no calls, so it can't show how the model writes them"
    written = write_reply(renderer, reply, inputs)
    parsed = written.parse(family)
    calls = [(call.name, json.loads(call.arguments)) for call in parsed.calls]
    if calls != [(TOOL.name, _ARGUMENTS)]:
        return f"The template writes a call as {written.text!r}, which is parsed as {calls}"
    if parsed.text.strip():
        return f"The template writes a call as {written.text!r}, of which {parsed.text!r} is taken for the answer"
    return None


def _shared_start(first: str, second: str) -> str:
    for index, character in enumerate(first):
        if not second.startswith(character, index):
            return first[:index]
    return first
