"""Rearranges messages so that a template loses none, and the model can tell which call a result answers."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, takewhile

from msgspec.structs import replace

from recorder.messages import Call, Message
from recorder.terms import Event


@dataclass(frozen=True, slots=True)
class Abilities:
    """What a template was seen to render, in place and without complaint."""

    first_system: bool = True
    later_system: bool = True
    users_in_a_row: bool = True
    object_arguments: bool = True
    """Otherwise it takes a call's arguments as text."""


def fit(messages: Sequence[Message], history: Sequence[Message], can: Abilities, events: Counter[str]) -> list[Message]:
    """`history` is what the messages follow. It ends with a reply, or is empty."""
    fitted = list(_tie_results(messages, history, events))
    fitted = _place_system(fitted, not history, can, events)
    return fitted if can.users_in_a_row else list(_join_users(fitted))


def _tie_results(messages: Sequence[Message], history: Sequence[Message], events: Counter[str]) -> Iterator[Message]:
    """Most templates print no call ids, so order has to do. Where it can't, each result names its call."""
    calls = history[-1].calls if history else ()
    for is_result, run in groupby(messages, key=lambda message: message.role == "tool"):
        group = list(run)
        if not is_result:
            calls = next((message.calls for message in reversed(group) if message.role == "assistant"), calls)
        elif [result.call_id for result in group] != [call.id for call in calls]:
            events[Event.RESULTS_LABELLED] += 1
            names = {call.id: _earlier(call) for message in (*history, *messages) for call in message.calls}
            names |= {call.id: f"call {n} of {len(calls)}, {call.name}" for n, call in enumerate(calls, 1)}
            group = [replace(r, text=f"[Result of {names.get(r.call_id, r.call_id)}]\n{r.text}") for r in group]
        yield from group


def _earlier(call: Call) -> str:
    return f"an earlier call, {call.name} {call.arguments[:200]}"


def _place_system(messages: list[Message], opening: bool, can: Abilities, events: Counter[str]) -> list[Message]:
    if can.later_system:
        return messages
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
    return Message(messages[0].role, "\n\n".join(message.text for message in messages))
