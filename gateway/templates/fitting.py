"""Rearranges messages so that a template loses none, and the model can tell which call a result answers."""

from collections import ChainMap, Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby, takewhile

from msgspec.structs import replace

from gateway.errors import InvalidRequest
from gateway.images.marks import with_marks
from gateway.templates.inputs import WITH_A_TOOL, TemplateCaller, TemplateInputs
from recorder.messages import Call, Message, Role
from recorder.terms import Event


@dataclass(frozen=True, slots=True)
class Abilities:
    """The arrangements of messages that a template renders in order, with nothing lost and no error."""

    first_system: bool
    """A system message at the start."""
    later_system: bool
    """A system message anywhere else."""
    users_in_a_row: bool
    """Two user messages with no reply between them."""
    stray_results: bool
    """A tool result after a reply that made no call."""
    parallel_calls: bool
    """A reply with two calls."""
    text_beside_calls: bool
    """A reply with reasoning, text and a call."""
    text_before_calls: bool
    """A reply with text, and straight after it one with a call."""


def find_abilities(caller: TemplateCaller) -> Abilities:
    """Find out what a template can render, by trying it on short conversations."""

    # The texts are ones that no template would print of its own accord.
    system = Message("system", "s1s")
    ask = Message("user", "u2u")
    again = Message("user", "u3u")
    reply = Message("assistant", "a4a")
    calls = (Call("call00001", "f5f", "{}"), Call("call00002", "f6f", "{}"))
    results = [Message("tool", f"r{call.id}r", call_id=call.id) for call in calls]
    calling = Message("assistant", reasoning="Hm.", calls=calls[:1])
    last_reply = Message("assistant", "a8a")

    # A template may take one way when tools are offered and another when they aren't, or refuse one of the two.
    ways = [inputs for inputs in (TemplateInputs(), WITH_A_TOOL) if _renders(caller, inputs, [ask])]

    def renders(*messages: Message) -> bool:
        return all(_renders(caller, inputs, messages) for inputs in ways)

    def renders_with_tools(*messages: Message) -> bool:
        return any(_renders(caller, inputs, messages) for inputs in ways[-1:])

    return Abilities(
        first_system=renders(system, ask) and renders(system, ask, reply, again),
        later_system=renders(ask, reply, system, again) and renders(system, Message("system", "s7s"), ask),
        users_in_a_row=renders(ask, again),
        stray_results=renders_with_tools(ask, reply, results[0]),
        parallel_calls=renders_with_tools(ask, replace(calling, calls=calls), *results),
        text_beside_calls=renders_with_tools(ask, replace(calling, text=reply.text), results[0]),
        text_before_calls=renders_with_tools(ask, reply, calling, results[0], last_reply, again),
    )


def _renders(caller: TemplateCaller, inputs: TemplateInputs, messages: Sequence[Message]) -> bool:
    """Whether the template prints every text and call of `messages`, in their order."""
    try:
        text = caller.render(messages, inputs)
    except InvalidRequest:
        return False
    places = []
    for message in messages:
        if message.text:
            places.append(text.find(message.text))
        places += [text.find(call.name) for call in message.calls]
    return -1 not in places and places == sorted(places)


def fit(messages: Sequence[Message], history: Sequence[Message], can: Abilities, events: Counter[str]) -> list[Message]:
    """Rearrange `messages` into a form that the template can render.

    Args:
        messages: The messages to render.
        history: What they follow. It ends with a reply, or is empty.
        can: What the template renders unaided.
        events: Where labelled results and wrapped system messages are counted.
    """
    messages = [with_marks(message) if message.images else message for message in messages]
    fitted = list(_tie_results(messages, history, can, events))
    if can.text_before_calls and not can.text_beside_calls:
        fitted = list(_split_text_from_calls(fitted))
    if not can.parallel_calls:
        fitted = list(_split_calls(fitted))
    if not can.later_system:
        fitted = _place_system(fitted, may_lead=can.first_system and not history, events=events)
    if not can.users_in_a_row:
        fitted = list(_join_users(fitted))
    return fitted


def _tie_results(
    messages: Sequence[Message], history: Sequence[Message], can: Abilities, events: Counter[str]
) -> Iterator[Message]:
    """Label each tool result with its call, unless the results answer the last reply's calls in order.

    Most templates print no call ids, so without a label the model has only the order to go by.
    """
    calls = history[-1].calls if history else ()
    all_labels = None  # Made once, and only if needed, since it takes a pass over the whole history.
    for is_result, run in groupby(messages, key=lambda message: message.role == "tool"):
        group = list(run)
        if not is_result:
            for message in group:
                if message.role == "assistant":
                    calls = message.calls
        elif [result.call_id for result in group] != [call.id for call in calls]:
            events[Event.RESULTS_LABELLED] += 1
            if all_labels is None:
                all_labels = _labels_by_arguments([*history, *messages])
            labels = ChainMap(_labels_by_position(calls), all_labels)
            role: Role = "tool" if calls or can.stray_results else "user"
            group = [_labelled(result, role, labels) for result in group]
        yield from group


def _labels_by_position(calls: Sequence[Call]) -> dict[str, str]:
    labels = {}
    for number, call in enumerate(calls, 1):
        labels[call.id] = f"call {number} of {len(calls)}, {call.name}"
    return labels


def _labels_by_arguments(messages: Sequence[Message]) -> dict[str, str]:
    labels = {}
    for message in messages:
        for call in message.calls:
            labels[call.id] = f"an earlier call, {call.name} {call.arguments[:200]}"
    return labels


def _labelled(result: Message, role: Role, labels: Mapping[str, str]) -> Message:
    label = labels.get(result.call_id, result.call_id)
    return replace(result, role=role, text=f"[Result of {label}]\n{result.text}")


def _split_text_from_calls(messages: list[Message]) -> Iterator[Message]:
    for message in messages:
        if not message.calls:
            yield message
        elif message.text.strip():
            yield replace(message, calls=())
            yield Message("assistant", calls=message.calls)
        else:
            yield replace(message, text="")


def _split_calls(messages: list[Message]) -> Iterator[Message]:
    """Split each reply with calls into one reply for each call, with the call's result after it."""
    waiting: list[Call] = []
    for message in messages:
        while waiting and _must_follow(message, waiting):
            yield Message("assistant", calls=(waiting.pop(0),))
        if not message.calls:
            yield message
            continue
        first, *waiting = message.calls
        yield replace(message, calls=(first,))
    for call in waiting:
        yield Message("assistant", calls=(call,))


def _must_follow(message: Message, waiting: list[Call]) -> bool:
    """Whether the next waiting call has to come before `message`. Only another call's result may go ahead of it."""
    return message.role != "tool" or message.call_id in {call.id for call in waiting}


def _place_system(messages: list[Message], *, may_lead: bool, events: Counter[str]) -> list[Message]:
    """Join the leading system messages into one, if one `may_lead`, and wrap every other as a user message."""
    leading = list(takewhile(lambda message: message.role == "system", messages)) if may_lead else []
    placed = [_joined(leading)] if leading else []
    wrapped = 0
    for message in messages[len(leading) :]:
        if message.role == "system":
            placed.append(Message("user", f"<system>\n{message.text}\n</system>"))
            wrapped += 1
        else:
            placed.append(message)
    events[Event.SYSTEM_MESSAGE_WRAPPED] += wrapped
    return placed


def _join_users(messages: list[Message]) -> Iterator[Message]:
    for role, run in groupby(messages, key=lambda message: message.role):
        if role == "user":
            yield _joined(list(run))
        else:
            yield from run


def _joined(messages: Sequence[Message]) -> Message:
    text = "\n\n".join(message.text for message in messages)
    # If any part was a tool result, the whole keeps a call id, and with it the stricter guard on tool output.
    call_id = max(message.call_id for message in messages)
    return Message(messages[0].role, text, call_id=call_id)
