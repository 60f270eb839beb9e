"""Turns messages into prompt text.

Only a stream's first prompt, its *opening*, is rendered whole. Rendering a sampled reply again could change its
tokens, so each later prompt is a *splice*: the ids recorded so far, followed by the ids of a seam. The *seam* is the
text that the template writes between one reply and the next. In ChatML, after a reply, it might be:

    <|im_end|>\\n<|im_start|>user\\nGo on.<|im_end|>\\n<|im_start|>assistant\\n
"""

import dataclasses
import hashlib
import re
import secrets
from collections import Counter
from collections.abc import Collection, Sequence
from datetime import datetime
from functools import partial
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from gateway.errors import InvalidRequest
from gateway.templates import fitting
from gateway.templates.fitting import GO_ON, Rewrite, has_words, labelled
from gateway.templates.inputs import TRIAL_TOOL, TemplateCaller, TemplateInputs
from recorder.messages import Call, Message, Role, Tool
from recorder.terms import Event

# Texts that no message holds, by which a stub's reply and its reasoning are found in the rendering.
_MARKER = f"m{secrets.token_hex(8)}"
_THOUGHT = f"t{secrets.token_hex(8)}"
_PROMPT_END_CHARACTERS = 8
_SKETCH_CHARACTERS = 80
_SKETCH_MESSAGES = 16
_SHAPES_REMEMBERED = 20_000
_TAG = re.compile(r"<[^<>\s]{1,40}>")


class Renderer:
    """Renders openings and seams with one model's template, and sees to it that the template drops no message.

    In its methods, `history` is the conversation through its last reply, `messages` are the new ones, and `events`
    counts how they had to be rewritten for the template.

    Args:
        caller: Calls the template.
        closers: The tokens that the template may end a reply with.
    """

    def __init__(self, caller: TemplateCaller, closers: Collection[str]) -> None:
        self._caller = caller
        self.describes_tools = caller.describes_tools
        self._closer = re.compile("|".join(map(re.escape, closers)) or "(?!)")
        self._steady_shapes: set[bytes] = set()
        self._rewrites: dict[bytes, list[Rewrite]] = {}
        self._seams_show_tools = self._probe_for_tools()

    def opening(self, messages: Sequence[Message], inputs: TemplateInputs, events: Counter[str]) -> str:
        """Render a whole conversation, as the first prompt of a stream."""
        return self._render(labelled(messages, (), events), inputs, events)

    def for_seam(self, messages: Sequence[Message], inputs: TemplateInputs) -> TemplateInputs:
        """Get the cheapest inputs that give the same seam for `messages` as `inputs` do.

        Rendering the tools is half of a seam's cost, so one small tool replaces them if the seam doesn't show them.
        """
        if self._seams_show_tools or any(message.role == "assistant" for message in messages):
            return inputs
        return _with_trial_tool(inputs)

    def seam(
        self, history: Sequence[Message], messages: Sequence[Message], inputs: TemplateInputs, events: Counter[str]
    ) -> str:
        """Render the seam: from the token that closes the history's last reply, up to where the next reply begins.

        The history isn't rendered. A two-message stub stands in for it, and a marker shows where the stub's reply ends.
        """
        conversation = [GO_ON, _stub(history[-1]), *labelled(messages, history, events)]
        text = self._render(conversation, inputs, events)
        return self._from_closer(text, _MARKER)

    def is_closer(self, token: str) -> bool:
        """Tell whether the template may end a reply with this token."""
        return self._closer.fullmatch(token) is not None

    def answer_ending(self, inputs: TemplateInputs) -> str:
        """What the template writes between an answer's last word and its closer. A reply that was cut lacks it."""
        messages = [GO_ON, Message("assistant", _MARKER), GO_ON]
        _, _, after_answer = self._caller.render(messages, _with_trial_tool(inputs)).rpartition(_MARKER)
        return self._closer.split(after_answer, maxsplit=1)[0]

    def drifts(
        self, history: Sequence[Message], messages: Sequence[Message], seam: str, inputs: TemplateInputs
    ) -> bool:
        """Tell whether `seam`, which was rendered after a stub, differs from the seam after the real history.

        Only the last two replies are rendered. That catches a template which, say, heads only the first tool result.
        Most turns of an agent differ only in their wording, so a shape that has passed isn't rendered again.
        """
        sketch = _sketch(history)
        shape = _shape_of(sketch, messages, inputs)
        if shape in self._steady_shapes:
            return False
        conversation = labelled(sketch, (), Counter()) + labelled(messages, history, Counter())
        try:
            if not self._render(conversation, inputs, Counter()).endswith(seam):
                return True
        except InvalidRequest:
            return True
        if len(self._steady_shapes) >= _SHAPES_REMEMBERED:
            self._steady_shapes.clear()
        self._steady_shapes.add(shape)
        return False

    def keeps_reasoning(self, history: Sequence[Message], messages: Sequence[Message], inputs: TemplateInputs) -> bool:
        """Tell whether the template still prints the last reply's reasoning once these messages follow it."""
        following = labelled([_shortened(message) for message in messages], history, Counter())
        conversation = [GO_ON, _stub(history[-1], _THOUGHT), *following]
        return _THOUGHT in self._render(conversation, inputs, Counter())

    def fitted(self, messages: Sequence[Message], inputs: TemplateInputs) -> Sequence[Message]:
        """Get the messages as the template is given them for an opening."""
        messages = self._with_tools_as_text(labelled(messages, (), Counter()), inputs)
        return fitting.rewritten(messages, self._rewrites_for(messages, inputs), Counter())

    # Fitting

    def _render(self, messages: Sequence[Message], inputs: TemplateInputs, events: Counter[str]) -> str:
        """Render `messages` with the rewrites that their outline needs, or else with those that their content does."""
        messages = self._with_tools_as_text(messages, inputs)
        counted: Counter[str] = Counter()
        rewrites = self._rewrites_for(messages, inputs)
        try:
            text = self._caller.render(fitting.rewritten(messages, rewrites, counted), inputs)
        except InvalidRequest:
            plainer = dataclasses.replace(inputs, tools=[self._printable(tool, inputs) for tool in inputs.tools])

            def is_printed(messages: Sequence[Message]) -> bool:
                return self._prints_all(messages, plainer) and self._renders(messages, plainer)

            counted = Counter({Event.PROMPT_REWRITTEN: 1})
            rewrites = [] if is_printed(messages) else fitting.needed_rewrites(messages, is_printed)
            text = self._caller.render(fitting.rewritten(messages, rewrites, counted), plainer)
        events.update(counted)
        return text

    def _with_tools_as_text(self, messages: Sequence[Message], inputs: TemplateInputs) -> Sequence[Message]:
        if self.describes_tools or not inputs.tools:
            return messages
        messages = list(fitting.calls_as_text(messages))
        return messages if _is_for_a_seam(messages) else fitting.with_tool_guide(messages, inputs.tools)

    def _rewrites_for(self, messages: Sequence[Message], inputs: TemplateInputs) -> list[Rewrite]:
        """The rewrites after which the template drops none of `messages`. They are found once for each outline."""
        key = _digest_of((_outline_of(messages), bool(inputs.tools), inputs.arguments))
        rewrites = self._rewrites.get(key)
        if rewrites is None:
            rewrites = []
            if not self._prints_all(messages, inputs):
                rewrites = fitting.needed_rewrites(messages, partial(self._prints_all, inputs=inputs))
                self._require_all(fitting.rewritten(messages, rewrites, Counter()), inputs)
            if len(self._rewrites) >= _SHAPES_REMEMBERED:
                self._rewrites.clear()
            self._rewrites[key] = rewrites
        return rewrites

    def _prints_all(self, messages: Sequence[Message], inputs: TemplateInputs) -> bool:
        try:
            self._require_all(messages, inputs)
        except InvalidRequest:
            return False
        return True

    def _require_all(self, messages: Sequence[Message], inputs: TemplateInputs) -> None:
        """Raise unless the template prints the tools and each text and call, in order, and then asks for a reply.

        It is tried on made-up words, since real ones may be trimmed or escaped, or be found in its own text.
        """
        sample, words = _sample_of(_outline_of(messages))
        inputs = _with_trial_tool(inputs)
        text = self._caller.render(sample, inputs)
        if _is_for_a_seam(messages):
            _, stub_words = _sample_of(_outline_of(messages[:2]))
            text = self._from_closer(text, stub_words[-1])
            words = words[len(stub_words) :]
        elif inputs.tools and self.describes_tools and TRIAL_TOOL.name not in text:
            raise InvalidRequest("The model's chat template drops the tools of this conversation.")
        position = 0
        for word in words:
            position = text.find(word, position)
            if position < 0:
                raise InvalidRequest("The model's chat template drops or moves a message of this conversation.")
        if not messages or not (fitting.asks_for_a_reply(messages[-1]) or text.endswith(self._prompt_end(inputs))):
            raise InvalidRequest("The model's chat template asks for no reply after this conversation.")

    def _prompt_end(self, inputs: TemplateInputs) -> str:
        _, _, ending = self._caller.render([Message("user", _MARKER)], inputs).rpartition(_MARKER)
        return ending[-_PROMPT_END_CHARACTERS:]

    def _printable(self, tool: Tool, inputs: TemplateInputs) -> Tool:
        """The first form of `tool` on which the template doesn't fail."""
        forms = fitting.plainer_forms(tool)
        return next((form for form in forms if self._renders([GO_ON], dataclasses.replace(inputs, tools=[form]))), tool)

    def _renders(self, messages: Sequence[Message], inputs: TemplateInputs) -> bool:
        try:
            self._caller.render(messages, inputs)
        except InvalidRequest:
            return False
        return True

    # Seams

    def _from_closer(self, text: str, last_word: str) -> str:
        """The end of `text`, from the token that closes the reply which ends with `last_word`."""
        word_at = text.rfind(last_word)
        closer = self._closer.search(text, word_at) if word_at >= 0 else None
        if not closer:
            raise InvalidRequest(
                "The chat template doesn't close a reply with any of the model's end tokens, so a conversation "
                "can't be continued. Start the gateway with the right --family or --chat-template."
            )
        return text[closer.start() :]

    def _probe_for_tools(self) -> bool:
        """Whether any seam depends on which tools are offered. If the template refuses the trial, assume so."""
        calling = Message("assistant", calls=(Call("call00001", "f", "{}"),))
        result = Message("tool", "r", call_id="call00001")
        cases = [
            (calling, [result]),
            (calling, [result, GO_ON]),
            (Message("assistant", "a"), [Message("system", "s"), GO_ON]),
        ]
        now = datetime.now()
        two_tools = TemplateInputs((Tool("f", "d", {"type": "object"}), TRIAL_TOOL), now=now)
        one_tool = TemplateInputs((TRIAL_TOOL,), now=now)
        try:
            for reply, new in cases:
                history = [GO_ON, reply]
                if self.seam(history, new, two_tools, Counter()) != self.seam(history, new, one_tool, Counter()):
                    return True
        except InvalidRequest:
            return True
        return False


def _is_for_a_seam(messages: Sequence[Message]) -> bool:
    """Whether they begin with a stub, after which alone the rendering is used."""
    return len(messages) > 1 and isinstance(messages[1], fitting.Sampled)


def _with_trial_tool(inputs: TemplateInputs) -> TemplateInputs:
    return TemplateInputs((TRIAL_TOOL,), inputs.arguments, inputs.now) if inputs.tools else inputs


def _stub(reply: Message, reasoning: str = "") -> Message:
    """A short reply that ends with the marker. It keeps its calls' names and ids, which may be printed with results."""
    calls = tuple(replace(call, arguments=f'{{"{_MARKER}": "{_MARKER}"}}') for call in reply.calls)
    return fitting.Sampled("assistant", "" if calls else _MARKER, reasoning, calls)


def _sketch(history: Sequence[Message]) -> list[Message]:
    """The opening messages and everything from the last reply but one, with long texts cut short."""
    first_reply = next(index for index, message in enumerate(history) if message.role == "assistant")
    opening = history[: min(first_reply, _SKETCH_MESSAGES)]
    recent = history[_last_reply_but_one(history) :]
    return [_shortened(message) for message in (*opening, *recent)]


def _last_reply_but_one(history: Sequence[Message]) -> int:
    """Its index, or that of the last reply if there is no other."""
    last = len(history) - 1
    for index in reversed(range(last)):
        if history[index].role == "assistant":
            return index
    return last


def _shortened(message: Message) -> Message:
    text = message.text[:_SKETCH_CHARACTERS]
    reasoning = message.reasoning[:_SKETCH_CHARACTERS]
    calls = tuple(replace(call, arguments="{}") for call in message.calls)
    return replace(message, text=text, reasoning=reasoning, calls=calls)


class Outlined(NamedTuple):
    """One message of an outline. Calls are numbered by their ids."""

    kind: str
    role: Role
    has_text: bool
    has_reasoning: bool
    calls: list[int]
    answers: int


def _outline_of(messages: Sequence[Message]) -> list[Outlined]:
    """Get what decides whether a template drops a message: the roles, the blank texts, and which call each answers."""
    numbers = {"": 0}
    outline = []
    for message in messages:
        calls = [numbers.setdefault(call.id, len(numbers)) for call in message.calls]
        answers = numbers.setdefault(message.call_id, len(numbers))
        kind = type(message).__name__
        outline.append(Outlined(kind, message.role, has_words(message.text), bool(message.reasoning), calls, answers))
    return outline


def _sample_of(outline: Sequence[Outlined]) -> tuple[list[Message], list[str]]:
    """Make up a conversation with this outline. Gives it, and in order a word for each of its texts and calls."""
    words: list[str] = []

    def word() -> str:
        words.append(f"w{len(words)}w")
        return words[-1]

    messages = []
    for each in outline:
        text = word() if each.has_text else ""
        calls = tuple(Call(f"c{number:08}", "f", f'{{"k": "{word()}"}}') for number in each.calls)
        call_id = f"c{each.answers:08}" if each.answers else ""
        messages.append(Message(each.role, text, "Hm." if each.has_reasoning else "", calls, call_id))
    return messages, words


def _shape_of(history: Sequence[Message], messages: Sequence[Message], inputs: TemplateInputs) -> bytes:
    """Get a digest of the shape of a turn, in which `messages` follow `history`. Templates treat a shape alike.

    The shape is everything that the template is given, except for the words of replies and tool results and the
    spelling of call ids. Of those words it keeps what templates look at: whether there are any, and their tags, such as
    `</think>`. What users and system prompts say is kept as it is, since a switch such as `/no_think` is written there.
    """
    parts: list[object] = [inputs.tools, inputs.arguments, len(history)]
    place_of_call: dict[str, int] = {}
    for message in (*history, *messages):
        if message.role in ("system", "user"):
            parts.append(message)
            continue
        answered = place_of_call.get(message.call_id)
        parts.append((message.role, _tags(message.text), _tags(message.reasoning), answered, len(message.images)))
        for call in message.calls:
            place_of_call[call.id] = len(parts)
            parts.append((call.name, bool(call.label)))
    return _digest_of(parts)


def _digest_of(parts: object) -> bytes:
    """Get a short key for an outline or a shape."""
    return hashlib.blake2b(msgspec.json.encode(parts), digest_size=16).digest()


def _tags(text: str) -> str | list[str]:
    """A blank text as it is, and of any other only the tags."""
    return _TAG.findall(text) if has_words(text) else text
