"""Has a template write made-up replies, to test a family's parser on them, or to find the parser that reads them."""

import dataclasses
import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from gateway.errors import InvalidRequest
from gateway.templates.families import FAMILIES, UNKNOWN_THINKING, Family, Tags
from gateway.templates.fitting import Unfinished
from gateway.templates.inputs import Template, TemplateInputs
from gateway.templates.parsers.base import Parsed, TaggedParser
from gateway.templates.renderer import Renderer
from gateway.templates.vocabulary import unguarded
from recorder.messages import Call, Message, Tool

_ARGUMENTS = {"text": '  if a < b:\n    print("é")\n', "count": 3}
_PARAMETERS = {"type": "object", "properties": {"text": {"type": "string"}, "count": {"type": "integer"}}}
TOOL = Tool("write_note", "Writes a note.", _PARAMETERS | {"required": ["text"]})
OPENING = (Message("system", "Keep it short."), Message("user", "Take a note, café 日本."))
_THOUGHT = "Zero notes exist yet."
_ANSWER = "Quite so."
_TAG = r"(<[^<>\s]+>|\[[^\[\]\s]+\])"
_AROUND_THOUGHT = re.compile(rf"{_TAG}\s*{re.escape(_THOUGHT)}\s*{_TAG}")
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
            return closing_tag in self.text or _THOUGHT in self.text
        # A prompt may open the reasoning with a tag that the history leaves out.
        return self.prompt.rstrip().endswith(opening_tag) and self.text.lstrip().startswith(_THOUGHT)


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
    shared = prompt[: shared_length(prompt, full)]
    before = re.sub(r"<[^<>]*\Z", "", shared)  # The two may begin to differ in the middle of a tag.
    return WrittenReply(prompt, before, full[len(before) : end])


def _reasoned_answers(renderer: Renderer, inputs: TemplateInputs) -> Iterator[WrittenReply]:
    """Have the template write an answer that has reasoning, as it does by default and with thinking switched on."""
    answer = Message("assistant", _ANSWER, _THOUGHT)
    for arguments in ({}, _THINKING_ON):
        try:
            yield write_reply(renderer, answer, TemplateInputs(inputs.tools, arguments, inputs.now))
        except InvalidRequest:
            continue  # A template may refuse the switch, or a conversation that ends with a reply.


def misread_answer(family: Family, renderer: Renderer, inputs: TemplateInputs) -> str | None:
    """Say how `family` misreads an answer that the template wrote. None means that it reads it rightly."""
    for written in _reasoned_answers(renderer, inputs):
        parsed = written.parse(family)
        if parsed.text.strip() != _ANSWER:
            return f"The template writes the answer {_ANSWER!r} as {written.text!r}, which is read as {parsed.text!r}"
    return None


def misread_call(family: Family, renderer: Renderer, inputs: TemplateInputs) -> str | None:
    """Say how `family` misreads a call that the template wrote after reasoning. None means that it reads it rightly."""
    reply = replace(calling(family, 0), reasoning=_THOUGHT)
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


def shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    """How many characters or ids the two begin with alike."""
    differences = (at for at, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return next(differences, min(len(first), len(second)))


def detect_family(unknown: Family, template: Template, renderer: Renderer) -> Family:
    """Add to `unknown` the reasoning tags and the call syntax that read back what the template itself writes."""
    family = unknown
    if tags := _reasoning_tags(unknown, template, renderer):
        family = dataclasses.replace(unknown, name=UNKNOWN_THINKING.name, reasoning=tags)
    inputs = TemplateInputs((TOOL,))
    try:
        for candidate in _with_each_syntax(family):
            if not misread_call(candidate, renderer, inputs):
                return candidate
    except InvalidRequest:
        pass  # The template fails on tools.
    return family


def _reasoning_tags(unknown: Family, template: Template, renderer: Renderer) -> Tags | None:
    known = [family.reasoning for family in FAMILIES if family.reasoning and family.parser is TaggedParser]
    inputs = TemplateInputs()
    showing = [written for written in _reasoned_answers(renderer, inputs) if _THOUGHT in written.text]
    if not showing:  # Many templates print no reasoning, and name its closing tag only to cut it off.
        return next((tags for tags in known if tags[1] in template.source), None)
    around = _AROUND_THOUGHT.search(showing[0].before + showing[0].text)
    own = [(around[1], around[2])] if around else []
    for tags in dict.fromkeys(known + own):
        if not misread_answer(dataclasses.replace(unknown, reasoning=tags), renderer, inputs):
            return tags
    return None


def _with_each_syntax(family: Family) -> list[Family]:
    """A syntax that needs a parser of its own is tried with that parser, and the reasoning tags that go with it."""
    candidates = []
    for known in FAMILIES:
        if not known.calls:
            continue
        candidate = dataclasses.replace(family, name="detected", calls=known.calls)
        if known.parser is not TaggedParser:
            candidate = dataclasses.replace(
                candidate, parser=known.parser, reasoning=known.reasoning, before_answer=known.before_answer
            )
        if candidate.reasoning or not family.reasoning:
            candidates.append(candidate)
    return list(dict.fromkeys(candidates))
