"""Messages to prompt text: a whole opening, or only what follows a reply (the splice)."""

import re
import secrets
from collections import Counter
from collections.abc import Collection, Sequence
from datetime import datetime

from msgspec.structs import replace

from gateway.errors import InvalidRequest
from gateway.templates.fitting import find_abilities, fit
from gateway.templates.inputs import TemplateCaller, TemplateInputs
from recorder.messages import Call, Message, Tool

_MARKER, _THOUGHT = f"m{secrets.token_hex(8)}", f"t{secrets.token_hex(8)}"
_ASK = Message("user", "Go on.")
_STAND_IN = Tool("t", "t", {"type": "object", "properties": {}})
_SKETCH_CHARACTERS = 80
_SKETCH_MESSAGES = 16


class Renderer:
    def __init__(self, caller: TemplateCaller, closers: Collection[str]) -> None:
        """`closers` are the tokens that the template may end a reply with."""
        self._caller = caller
        self._closer = re.compile("|".join(map(re.escape, closers)) or "(?!)")
        self.can = find_abilities(caller)
        self._seams_show_tools = self._probe_for_tools()

    def opening(self, messages: Sequence[Message], inputs: TemplateInputs, events: Counter[str]) -> str:
        return self._caller.render(fit(messages, (), self.can, events), inputs)

    def for_seam(self, messages: Sequence[Message], inputs: TemplateInputs) -> TemplateInputs:
        """Spelling the tools is half of a seam's cost, so one stands in for them wherever the seam can't tell."""
        if self._seams_show_tools or not inputs.tools or any(message.role == "assistant" for message in messages):
            return inputs
        return TemplateInputs((_STAND_IN,), inputs.arguments, inputs.now)

    def seam(
        self, history: Sequence[Message], messages: Sequence[Message], inputs: TemplateInputs, events: Counter[str]
    ) -> str:
        """What the template writes from the token that closes the history's last reply up to the next reply.

        The history is not rendered again. A stub stands in for it, with a marker as the reply's last words.
        """
        text = self._caller.render([_ASK, _stub(history[-1]), *fit(messages, history, self.can, events)], inputs)
        closer = self._closer.search(text, text.rfind(_MARKER)) if _MARKER in text else None
        if not closer:
            raise InvalidRequest(
                "The chat template doesn't close a reply with any of the model's end tokens, so a conversation "
                "can't be continued. Start the gateway with the right --family or --chat-template."
            )
        return text[closer.start() :]

    def drifts(
        self, history: Sequence[Message], messages: Sequence[Message], seam: str, inputs: TemplateInputs
    ) -> bool:
        """Whether the template would write another seam after the real history than after the stub.

        Two replies back is far enough to catch templates that treat a conversation's first of anything specially.
        """
        sketch = fit(_sketch(history), (), self.can, Counter())
        sketch += fit(messages, history, self.can, Counter())
        try:
            return not self._caller.render(sketch, inputs).endswith(seam)
        except InvalidRequest:
            return True

    def keeps_reasoning(self, history: Sequence[Message], messages: Sequence[Message], inputs: TemplateInputs) -> bool:
        """Whether the template still prints the last reply's reasoning once these messages follow it."""
        following = fit([_shortened(message) for message in messages], history, self.can, Counter())
        return _THOUGHT in self._caller.render([_ASK, _stub(history[-1], _THOUGHT), *following], inputs)

    def _probe_for_tools(self) -> bool:
        asked = Message("assistant", calls=(Call("call00001", "f", "{}"),))
        result, tools = Message("tool", "r", call_id="call00001"), (Tool("f", "d", {"type": "object"}), _STAND_IN)
        cases = [
            (asked, [result]),
            (asked, [result, _ASK]),
            (Message("assistant", "a"), [Message("system", "s"), _ASK]),
        ]
        now = datetime.now()
        try:
            return any(
                self.seam([_ASK, reply], new, TemplateInputs(tools, now=now), Counter())
                != self.seam([_ASK, reply], new, TemplateInputs(tools[1:], now=now), Counter())
                for reply, new in cases
            )
        except InvalidRequest:
            return True


def _stub(reply: Message, reasoning: str = "") -> Message:
    """Some templates print a result with its call's name or id, so the stub has the real ones."""
    calls = tuple(replace(call, arguments=f'{{"{_MARKER}": "{_MARKER}"}}') for call in reply.calls)
    return Message("assistant", "" if calls else _MARKER, reasoning, calls)


def _sketch(history: Sequence[Message]) -> list[Message]:
    """The opening messages and everything from the last reply but one, with long texts cut short."""
    recent = range(len(history) - 2, -1, -1)
    start = next((index for index in recent if history[index].role == "assistant"), len(history) - 1)
    first_reply = next(index for index, message in enumerate(history) if message.role == "assistant")
    return [_shortened(message) for message in (*history[: min(first_reply, _SKETCH_MESSAGES)], *history[start:])]


def _shortened(message: Message) -> Message:
    text, reasoning = message.text[:_SKETCH_CHARACTERS], message.reasoning[:_SKETCH_CHARACTERS]
    calls = tuple(replace(call, arguments="{}") for call in message.calls)
    return replace(message, text=text, reasoning=reasoning, calls=calls)
