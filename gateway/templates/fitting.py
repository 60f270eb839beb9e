"""Rearranges messages so that a template loses none, and the model can tell which call a result answers."""

from collections import ChainMap, Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, takewhile

from msgspec.structs import replace

from gateway.errors import InvalidRequest
from gateway.templates.inputs import TemplateCaller, TemplateInputs
from recorder.messages import Call, Message
from recorder.terms import Event


@dataclass(frozen=True, slots=True)
class Abilities:
    """What a template was seen to render, in place and without complaint."""

    first_system: bool
    later_system: bool
    users_in_a_row: bool
    stray_results: bool
    """A tool result after a reply that made no call."""
    crowded_replies: bool
    """A reply with reasoning, text and two calls."""


def find_abilities(caller: TemplateCaller) -> Abilities:
    def renders(*messages: Message) -> bool:
        try:
            text = caller.render(messages, TemplateInputs())
        except InvalidRequest:
            return False
        wanted = [part for message in messages for part in (message.text, *(c.name for c in message.calls)) if part]
        places = [text.find(part) for part in wanted]
        return -1 not in places and places == sorted(places)

    system, ask, again = Message("system", "s1s"), Message("user", "u2u"), Message("user", "u3u")
    reply = Message("assistant", "a4a")
    calls = (Call("call00001", "f5f", "{}"), Call("call00002", "f6f", "{}"))
    results = [Message("tool", f"r{call.id}r", call_id=call.id) for call in calls]
    return Abilities(
        first_system=renders(system, ask),
        later_system=renders(ask, reply, system, again) and renders(system, Message("system", "s7s"), ask),
        users_in_a_row=renders(ask, again),
        stray_results=renders(ask, reply, results[0]),
        crowded_replies=renders(ask, replace(reply, reasoning="Hm.", calls=calls), *results),
    )


def fit(messages: Sequence[Message], history: Sequence[Message], can: Abilities, events: Counter[str]) -> list[Message]:
    """`history` is what the messages follow. It ends with a reply, or is empty."""
    fitted = list(_tie_results(messages, history, can, events))
    fitted = fitted if can.crowded_replies else list(_one_thing_a_reply(fitted))
    fitted = fitted if can.later_system else _place_system(fitted, not history, can, events)
    return fitted if can.users_in_a_row else list(_join_users(fitted))


def _tie_results(
    messages: Sequence[Message], history: Sequence[Message], can: Abilities, events: Counter[str]
) -> Iterator[Message]:
    """Most templates print no call ids, so order has to do. Where it can't, each result names its call."""
    calls, earlier = history[-1].calls if history else (), None
    for is_result, run in groupby(messages, key=lambda message: message.role == "tool"):
        group = list(run)
        if not is_result:
            calls = next((message.calls for message in reversed(group) if message.role == "assistant"), calls)
        elif [result.call_id for result in group] != [call.id for call in calls]:
            events[Event.RESULTS_LABELLED] += 1
            if earlier is None:
                earlier = {call.id: _earlier(call) for message in (*history, *messages) for call in message.calls}
            latest = {call.id: f"call {n} of {len(calls)}, {call.name}" for n, call in enumerate(calls, 1)}
            names = ChainMap(latest, earlier)
            role = "tool" if calls or can.stray_results else "user"
            group = [
                replace(r, role=role, text=f"[Result of {names.get(r.call_id, r.call_id)}]\n{r.text}") for r in group
            ]
        yield from group


def _earlier(call: Call) -> str:
    return f"an earlier call, {call.name} {call.arguments[:200]}"


def _one_thing_a_reply(messages: list[Message]) -> Iterator[Message]:
    """A replayed reply becomes its text, and then each call as a reply of its own with the result after it."""
    waiting: list[Call] = []
    for message in [*messages, None]:
        while waiting and (message is None or message.role != "tool" or message.call_id in {c.id for c in waiting}):
            yield Message("assistant", calls=(waiting.pop(0),))
        if message and message.calls:
            first, *waiting = message.calls
            yield from [replace(message, calls=())] if message.text.strip() else []
            yield Message("assistant", "", "" if message.text.strip() else message.reasoning, (first,))
        elif message:
            yield message


def _place_system(messages: list[Message], opening: bool, can: Abilities, events: Counter[str]) -> list[Message]:
    leading = list(takewhile(lambda message: message.role == "system", messages)) if opening else []
    head = [_joined(leading)] if leading and can.first_system else []
    rest = messages[len(leading) :] if head else messages
    events[Event.SYSTEM_MESSAGE_WRAPPED] += sum(message.role == "system" for message in rest)
    return head + [Message("user", f"<system>\n{m.text}\n</system>") if m.role == "system" else m for m in rest]


def _join_users(messages: list[Message]) -> Iterator[Message]:
    for role, run in groupby(messages, key=lambda message: message.role):
        group = list(run)
        yield from [_joined(group)] if role == "user" else group


def _joined(messages: Sequence[Message]) -> Message:
    text = "\n\n".join(message.text for message in messages)
    return Message(messages[0].role, text, call_id=max(message.call_id for message in messages))
