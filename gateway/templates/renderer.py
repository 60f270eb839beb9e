"""Turns messages into prompt text.

Only a stream's first prompt, its *opening*, is rendered whole. Rendering a sampled reply again could change its
tokens, so each later prompt is a *splice*: the ids recorded so far, followed by the ids of a seam. The *seam* is the
text that the template writes between one reply and the next. In ChatML, after a reply, it might be:

    <|im_end|>\\n<|im_start|>user\\nGo on.<|im_end|>\\n<|im_start|>assistant\\n
"""

import re
import secrets
from collections import Counter
from collections.abc import Collection, Sequence
from datetime import datetime

from msgspec.structs import replace

from gateway.errors import InvalidRequest
from gateway.templates.fitting import find_abilities, fit
from gateway.templates.inputs import TemplateCaller, TemplateInputs
from gateway.templates.shapes import shape_of
from recorder.messages import Call, Message, Tool

# Texts that no message holds, by which a stub's reply and its reasoning are found in the rendering.
_MARKER = f"m{secrets.token_hex(8)}"
_THOUGHT = f"t{secrets.token_hex(8)}"
_ASK = Message("user", "Go on.")
_STAND_IN = Tool("t", "t", {"type": "object", "properties": {}})
_SKETCH_CHARACTERS = 80
_SKETCH_MESSAGES = 16
_SHAPES_REMEMBERED = 20_000


class Renderer:
    """Renders openings and seams with one model's template.

    In its methods, `history` is the conversation through its last reply, `messages` are the new ones, and `events`
    counts how they had to be rearranged for the template.

    Args:
        caller: Calls the template.
        closers: The tokens that the template may end a reply with.
    """

    def __init__(self, caller: TemplateCaller, closers: Collection[str]) -> None:
        self._caller = caller
        self._closer = re.compile("|".join(map(re.escape, closers)) or "(?!)")
        self._steady_shapes: set[bytes] = set()
        self.can = find_abilities(caller)
        self._seams_show_tools = self._probe_for_tools()

    def opening(self, messages: Sequence[Message], inputs: TemplateInputs, events: Counter[str]) -> str:
        """Render a whole conversation, as the first prompt of a stream."""
        return self._caller.render(fit(messages, (), self.can, events), inputs)

    def for_seam(self, messages: Sequence[Message], inputs: TemplateInputs) -> TemplateInputs:
        """Get the cheapest inputs that give the same seam for `messages` as `inputs` do.

        Rendering the tools is half of a seam's cost, so one small tool replaces them if the seam doesn't show them.
        """
        if self._seams_show_tools or not inputs.tools or any(message.role == "assistant" for message in messages):
            return inputs
        return TemplateInputs((_STAND_IN,), inputs.arguments, inputs.now)

    def seam(
        self, history: Sequence[Message], messages: Sequence[Message], inputs: TemplateInputs, events: Counter[str]
    ) -> str:
        """Render the seam: from the token that closes the history's last reply, up to where the next reply begins.

        The history isn't rendered. A two-message stub stands in for it, and a marker shows where the stub's reply ends.
        """
        new = fit(messages, history, self.can, events)
        text = self._caller.render([_ASK, _stub(history[-1]), *new], inputs)
        marker_at = text.rfind(_MARKER)
        closer = self._closer.search(text, marker_at) if marker_at >= 0 else None
        if not closer:
            raise InvalidRequest(
                "The chat template doesn't close a reply with any of the model's end tokens, so a conversation "
                "can't be continued. Start the gateway with the right --family or --chat-template."
            )
        return text[closer.start() :]

    def is_closer(self, token: str) -> bool:
        """Tell whether the template may end a reply with this token."""
        return self._closer.fullmatch(token) is not None

    def answer_ending(self, inputs: TemplateInputs) -> str:
        """What the template writes between an answer's last word and its closer. A reply that was cut lacks it."""
        messages = [_ASK, Message("assistant", _MARKER), _ASK]
        _, _, after_answer = self._caller.render(messages, inputs).rpartition(_MARKER)
        return self._closer.split(after_answer, maxsplit=1)[0]

    def drifts(
        self, history: Sequence[Message], messages: Sequence[Message], seam: str, inputs: TemplateInputs
    ) -> bool:
        """Tell whether `seam`, which was rendered after a stub, differs from the seam after the real history.

        Only the last two replies are rendered. That catches a template which, say, heads only the first tool result.
        Most turns of an agent differ only in their wording, so a shape that has passed isn't rendered again.
        """
        sketch = _sketch(history)
        shape = shape_of(sketch, messages, inputs)
        if shape in self._steady_shapes:
            return False
        fitted = fit(sketch, (), self.can, Counter())
        fitted += fit(messages, history, self.can, Counter())
        try:
            if not self._caller.render(fitted, inputs).endswith(seam):
                return True
        except InvalidRequest:
            return True
        if len(self._steady_shapes) >= _SHAPES_REMEMBERED:
            self._steady_shapes.clear()
        self._steady_shapes.add(shape)
        return False

    def keeps_reasoning(self, history: Sequence[Message], messages: Sequence[Message], inputs: TemplateInputs) -> bool:
        """Tell whether the template still prints the last reply's reasoning once these messages follow it."""
        following = fit([_shortened(message) for message in messages], history, self.can, Counter())
        return _THOUGHT in self._caller.render([_ASK, _stub(history[-1], _THOUGHT), *following], inputs)

    def _probe_for_tools(self) -> bool:
        """Whether any seam depends on which tools are offered. If the template refuses the trial, assume so."""
        calling = Message("assistant", calls=(Call("call00001", "f", "{}"),))
        result = Message("tool", "r", call_id="call00001")
        cases = [
            (calling, [result]),
            (calling, [result, _ASK]),
            (Message("assistant", "a"), [Message("system", "s"), _ASK]),
        ]
        now = datetime.now()
        two_tools = TemplateInputs((Tool("f", "d", {"type": "object"}), _STAND_IN), now=now)
        one_tool = TemplateInputs((_STAND_IN,), now=now)
        try:
            for reply, new in cases:
                history = [_ASK, reply]
                if self.seam(history, new, two_tools, Counter()) != self.seam(history, new, one_tool, Counter()):
                    return True
        except InvalidRequest:
            return True
        return False


def _stub(reply: Message, reasoning: str = "") -> Message:
    """A short reply that ends with the marker. It keeps its calls' names and ids, which may be printed with results."""
    calls = tuple(replace(call, arguments=f'{{"{_MARKER}": "{_MARKER}"}}') for call in reply.calls)
    return Message("assistant", "" if calls else _MARKER, reasoning, calls)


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
