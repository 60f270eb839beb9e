"""Messages to prompt text: a whole opening, or only what follows a reply (the splice)."""

import re
import secrets
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any

import msgspec

from gateway.errors import InvalidRequest
from gateway.templates.fitting import Abilities, fit
from gateway.templates.sandbox import Template
from gateway.templates.vocabulary import Vocabulary
from recorder.messages import Call, Message, Tool

_MARKER = f"m{secrets.token_hex(8)}"
_ASK = Message("user", "Go on.")


@dataclass(frozen=True, slots=True)
class Setting:
    """What a template is given besides the messages."""

    tools: Sequence[Tool] = ()
    arguments: Mapping[str, Any] = field(default_factory=dict)
    now: datetime = field(default_factory=datetime.now)


class Renderer:
    def __init__(self, template: Template, vocabulary: Vocabulary, closers: Collection[str]) -> None:
        """`closers` are the tokens that the template may end a reply with."""
        self._template = template
        self._vocabulary = vocabulary
        self._closer = re.compile("|".join(map(re.escape, closers)) or "(?!)")
        self.can = Abilities()
        self._find_abilities()

    def opening(self, messages: Sequence[Message], setting: Setting, events: Counter[str]) -> str:
        return self._render(fit(messages, (), self.can, events), setting)

    def seam(
        self, history: Sequence[Message], messages: Sequence[Message], setting: Setting, events: Counter[str]
    ) -> str:
        """What the template writes from the token that closes the history's last reply up to the next reply.

        The history is not rendered again. A stub stands in for it, with a marker as the reply's last words.
        """
        text = self._render([_ASK, _stub(history[-1]), *fit(messages, history, self.can, events)], setting)
        closer = self._closer.search(text, text.rfind(_MARKER)) if _MARKER in text else None
        if not closer:
            raise InvalidRequest(
                "The chat template doesn't close a reply with any of the model's end tokens, so a conversation "
                "can't be continued. Start the gateway with the right --family or --chat-template."
            )
        return text[closer.start() :]

    def _render(self, messages: Sequence[Message], setting: Setting) -> str:
        tools = [{"type": "function", "function": self._guarded(tool)} for tool in setting.tools]
        variables = {"messages": list(self._spell(messages)), "tools": tools or None, "documents": None}
        return self._template.render({**setting.arguments, **variables, "add_generation_prompt": True}, setting.now)

    def _spell(self, messages: Sequence[Message]) -> Iterator[dict[str, Any]]:
        """Messages as templates expect them, guarded against control tokens."""
        guard, guard_all = self._vocabulary.guard, self._vocabulary.guard_all
        calls: dict[str, Call] = {}
        for message in messages:
            if message.role == "tool":
                call = calls.get(message.call_id) or Call(message.call_id, "tool", "")
                names = {"tool_call_id": guard_all(call.label or call.id), "name": guard_all(call.name)}
                yield {"role": "tool", "content": guard_all(message.text), **names}
                continue
            spelled: dict[str, Any] = {"role": message.role, "content": guard(message.text)}
            if message.reasoning:
                spelled |= dict.fromkeys(("reasoning_content", "reasoning", "thinking"), guard(message.reasoning))
            if message.calls:
                calls |= {call.id: call for call in message.calls}
                spelled["tool_calls"] = [self._spell_call(call) for call in message.calls]
            yield spelled

    def _spell_call(self, call: Call) -> dict[str, Any]:
        arguments = _as_object(call.arguments) if self.can.object_arguments else call.arguments
        function = {"name": call.name, "arguments": arguments}
        return dict(self._guarded({"id": call.label or call.id, "type": "function", "function": function}))

    def _guarded(self, value: object) -> Any:
        return msgspec.json.decode(self._vocabulary.guard(msgspec.json.encode(value).decode()))

    def _find_abilities(self) -> None:
        system, first, reply, second = (
            Message("system", "1s1"), Message("user", "2u2"), Message("assistant", "3a3"), Message("user", "4u4"),
        )  # fmt: skip
        self.can = Abilities(
            first_system=self._keeps_order([system, first]),
            later_system=self._keeps_order([first, reply, system, second])
            and self._keeps_order([system, Message("system", "5s5"), first]),
            users_in_a_row=self._keeps_order([first, second]),
        )
        asked = Message("assistant", calls=(Call("call00001", "f", '{"k": "v"}'),))
        if not self._keeps_order([first, asked, Message("tool", "6t6", call_id="call00001")]):
            self.can = replace(self.can, object_arguments=False)

    def _keeps_order(self, messages: Sequence[Message]) -> bool:
        try:
            text = self._render(messages, Setting())
        except InvalidRequest:
            return False
        places = [text.find(message.text) for message in messages if message.text]
        return -1 not in places and places == sorted(places)


def _stub(reply: Message) -> Message:
    """Some templates print a result with its call's name or id, so the stub has the real ones."""
    arguments = f'{{"{_MARKER}": "{_MARKER}"}}'
    calls = tuple(msgspec.structs.replace(call, arguments=arguments) for call in reply.calls)
    return Message("assistant", "" if calls else _MARKER, calls=calls)


def _as_object(arguments: str) -> dict[str, Any]:
    """Templates loop over arguments, so broken ones in a replayed call become the value of one argument."""
    try:
        return msgspec.json.decode(arguments or "{}", type=dict[str, Any])
    except (ValueError, RecursionError):
        return {"arguments": arguments}
