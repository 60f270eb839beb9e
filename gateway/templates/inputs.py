"""Hands messages to a template in the shape that templates expect, guarded against control tokens."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

import msgspec

from gateway import limits
from gateway.errors import GatewayError, InvalidRequest
from gateway.templates.sandbox import Template
from gateway.templates.vocabulary import Vocabulary
from recorder.messages import Call, Message, Tool

OWN_VARIABLES = ("messages", "tools", "documents", "add_generation_prompt")


@dataclass(frozen=True, slots=True)
class TemplateInputs:
    """What a template is given besides the messages."""

    tools: Sequence[Tool] = ()
    arguments: Mapping[str, Any] = field(default_factory=dict)
    now: datetime = field(default_factory=datetime.now)


class TemplateCaller:
    def __init__(self, template: Template, vocabulary: Vocabulary, call_label: str = "") -> None:
        """`call_label` makes up the model's own name for a call that it didn't write, where it needs one."""
        self._template = template
        self._vocabulary = vocabulary
        self._call_label = call_label
        self._takes_objects = True
        asked = Message("assistant", calls=(Call("call00001", "f", '{"k": "v"}'),))
        try:
            self.render([Message("user", "Hi."), asked, Message("tool", "Ho.", call_id="call00001")], TemplateInputs())
        except InvalidRequest:
            self._takes_objects = False  # DeepSeek's templates want a call's arguments as text.

    def render(self, messages: Sequence[Message], inputs: TemplateInputs) -> str:
        return self._template.render(self.variables(messages, inputs), inputs.now)

    def variables(self, messages: Sequence[Message], inputs: TemplateInputs) -> dict[str, Any]:
        tools = [{"type": "function", "function": self._guarded(tool)} for tool in inputs.tools]
        own = (list(self._spell(messages)), tools or None, None, True)
        return {**inputs.arguments, **dict(zip(OWN_VARIABLES, own, strict=True))}

    def _spell(self, messages: Sequence[Message]) -> Iterator[dict[str, Any]]:
        guard, guard_all = self._vocabulary.guard, self._vocabulary.guard_all
        calls: dict[str, dict[str, Any]] = {}
        for message in messages:
            # A tool's output keeps its stricter guard when it has to travel as the user's message.
            spelled: dict[str, Any] = {
                "role": message.role,
                "content": (guard_all if message.call_id else guard)(message.text),
            }
            if message.role == "tool":
                call = calls.get(message.call_id) or {"id": message.call_id, "function": {"name": "tool"}}
                spelled |= {"tool_call_id": guard_all(call["id"]), "name": guard_all(call["function"]["name"])}
            if message.reasoning:
                spelled |= dict.fromkeys(("reasoning_content", "reasoning", "thinking"), guard(message.reasoning))
            if message.calls:
                spelled["tool_calls"] = [self._spell_call(c, len(calls) + n) for n, c in enumerate(message.calls)]
                calls |= zip((call.id for call in message.calls), spelled["tool_calls"], strict=True)
            yield spelled

    def _spell_call(self, call: Call, index: int) -> Any:
        label = call.label or self._call_label.format(name=call.name, index=index) or call.id
        arguments = _as_object(call.arguments) if self._takes_objects else call.arguments
        return self._guarded({"id": label, "type": "function", "function": {"name": call.name, "arguments": arguments}})

    def _guarded(self, value: object) -> Any:
        return msgspec.json.decode(self._vocabulary.guard(msgspec.json.encode(value).decode()))


def _as_object(arguments: str) -> dict[str, Any]:
    """Templates loop over arguments, so broken ones in a replayed call become the value of one argument."""
    try:
        limits.check_shape(arguments.encode())
        return msgspec.json.decode(arguments or "{}", type=dict[str, Any])
    except (ValueError, GatewayError):
        return {"arguments": arguments}
