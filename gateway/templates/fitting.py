"""Fits any conversation to any chat template.

The APIs allow much that templates refuse or silently drop: a late system message, no user message, a result without its
call. But every template that passes `check` prints one plain form, in which the user and the assistant take turns with
text. Each of `_REWRITES` is a step towards that form and loses no word. `needed_rewrites` picks the steps that one
template can't do without for one conversation, so most conversations take none. Tools have plainer forms too.

The steps join messages in a row, add "Go on." or "Noted.", write "(empty)" or "(no result)", wrap system messages as
the user's, split a reply by its calls, and last of all turn calls and results into text.
"""

import json
from collections import ChainMap, Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, groupby, takewhile
from typing import Any

from msgspec.structs import replace

from gateway.templates.images.sent import with_marks
from gateway.templates.vocabulary import hide_tags
from recorder.messages import Call, Message, Tool
from recorder.terms import Event

Rewrite = Callable[[Sequence[Message]], Iterator[Message]]

GO_ON = Message("user", "Go on.")
_NOTED = Message("assistant", "Noted.")
_NOTHING = "(empty)"
_NO_RESULT = "(no result)"
_JSON_TYPES = ("string", "integer", "number", "boolean", "array", "object")
_TOOL_GUIDE = """You have these tools:
{tools}

To use one, write its name and arguments like this, and wait for the result:
<tool_call>
{{"name": "the_tool", "arguments": {{"an_argument": "its value"}}}}
</tool_call>"""


class Sampled(Message, frozen=True):
    """Stands for a reply whose tokens are recorded already, so that nothing can be put between its calls."""


class Unfinished(Message, frozen=True):
    """The start of a reply, inside which the prompt will be cut, so that nothing can be put after it."""


def needed_rewrites(messages: Sequence[Message], accepts: Callable[[Sequence[Message]], bool]) -> list[Rewrite]:
    """Choose rewrites for messages that `accepts` refuses. Each is used only if the milder ones after it won't do."""
    needed: list[Rewrite] = []
    for index, rewrite in enumerate(_REWRITES):
        changed = list(rewrite(messages))
        if changed != list(messages) and not accepts(rewritten(messages, _REWRITES[index + 1 :], Counter())):
            needed.append(rewrite)
            messages = changed
    return needed


def rewritten(messages: Sequence[Message], rewrites: Iterable[Rewrite], events: Counter[str]) -> Sequence[Message]:
    """Apply `rewrites` in their order, and count them in `events`."""
    for rewrite in rewrites:
        changed = list(rewrite(messages))
        if rewrite in (_wrap_all_system, _wrap_later_system):
            events[Event.SYSTEM_MESSAGE_WRAPPED] += _count_system(messages) - _count_system(changed)
        elif rewrite not in (_join_first_system, _join_users):
            events[Event.PROMPT_REWRITTEN] = 1
        messages = changed
    return messages


def _count_system(messages: Sequence[Message]) -> int:
    return sum(message.role == "system" for message in messages)


# What is done on every template


def labelled(messages: Sequence[Message], history: Sequence[Message], events: Counter[str]) -> list[Message]:
    """Put marks in place of images, and label each result with its call unless the results follow their calls in order.

    Most templates print no call ids, so without a label the model has only the order to go by. `history` is what
    `messages` follow.
    """
    messages = [with_marks(message) if message.images else message for message in messages]
    calls = history[-1].calls if history else ()
    all_labels = None  # Made once, and only if needed, since it takes a pass over the whole history.
    done: list[Message] = []
    for is_result, run in groupby(messages, key=lambda message: message.role == "tool"):
        group = list(run)
        if not is_result:
            calls = group[-1].calls
        elif [result.call_id for result in group] != [call.id for call in calls]:
            events[Event.RESULTS_LABELLED] += 1
            if all_labels is None:
                all_labels = _labels_by_arguments([*history, *messages])
            by_position = {call.id: f"call {at} of {len(calls)}, {call.name}" for at, call in enumerate(calls, 1)}
            labels = ChainMap(by_position, all_labels)
            group = [_with_label(result, labels) for result in group]
        done += group
    return done


def _labels_by_arguments(messages: Sequence[Message]) -> dict[str, str]:
    calls = chain.from_iterable(message.calls for message in messages)
    return {call.id: f"an earlier call, {call.name} {call.arguments[:200]}" for call in calls}


def _with_label(result: Message, labels: Mapping[str, str]) -> Message:
    return replace(result, text=f"[Result of {labels.get(result.call_id, result.call_id)}]\n{result.text}")


# The rewrites


def _hide_tags(messages: Sequence[Message]) -> Iterator[Message]:
    """Qwen3.5 takes a user's message in `<tool_response>` tags for a result, and may then find no user."""
    for message in messages:
        yield replace(message, text=hide_tags(message.text), reasoning=hide_tags(message.reasoning))


def calls_as_text(messages: Sequence[Message]) -> Iterator[Message]:
    """Write calls into the assistant's text, and results as the user's."""
    for message in messages:
        if message.role == "tool":
            yield replace(message, role="user", text=f"<tool_response>\n{message.text}\n</tool_response>")
        elif message.calls:
            texts = [message.text, *map(_call_as_text, message.calls)]
            yield replace(message, text="\n".join(filter(None, texts)), calls=())
        else:
            yield message


def _call_as_text(call: Call) -> str:
    return f'<tool_call>\n{{"name": {_json(call.name)}, "arguments": {call.arguments or "{}"}}}\n</tool_call>'


def _pair_results(messages: Sequence[Message]) -> Iterator[Message]:
    """Give each call one result, straight after its reply. Any other result becomes a user's message."""
    calls: Sequence[Call] = ()
    results: list[Message] = []
    for message in messages:
        if message.role == "tool":
            results.append(message)
            continue
        yield from _one_result_each(calls, results)
        yield message
        calls = message.calls
        results = []
    yield from _one_result_each(calls, results)


def _one_result_each(calls: Sequence[Call], results: list[Message]) -> Iterator[Message]:
    by_call: dict[str, list[Message]] = {}
    for result in results:
        by_call.setdefault(result.call_id, []).append(result)
    for call in calls:
        answers = by_call.get(call.id)
        yield answers.pop(0) if answers else Message("tool", _NO_RESULT, call_id=call.id)
    for others in by_call.values():
        yield from (replace(result, role="user") for result in others)


def _split_text_from_calls(messages: Sequence[Message]) -> Iterator[Message]:
    for message in messages:
        if not message.calls:
            yield message
        elif has_words(message.text):
            yield replace(message, calls=())
            yield Message("assistant", calls=message.calls)
        else:
            yield replace(message, text="")


def _split_calls(messages: Sequence[Message]) -> Iterator[Message]:
    """Split each reply with calls into one reply for each call, with the call's result after it."""
    waiting: deque[Call] = deque()
    waiting_ids: Counter[str] = Counter()
    for message in messages:
        # Only the result of a call that isn't waiting may go ahead of those that are.
        while waiting and (message.role != "tool" or waiting_ids[message.call_id]):
            waiting_ids[waiting[0].id] -= 1
            yield Message("assistant", calls=(waiting.popleft(),))
        if not message.calls or isinstance(message, Sampled):
            yield message
            continue
        waiting.extend(message.calls[1:])
        waiting_ids.update(call.id for call in waiting)
        yield replace(message, calls=message.calls[:1])
    for call in waiting:
        yield Message("assistant", calls=(call,))


def _wrap_all_system(messages: Sequence[Message]) -> Iterator[Message]:
    for message in messages:
        yield Message("user", f"<system>\n{message.text}\n</system>") if message.role == "system" else message


def _wrap_later_system(messages: Sequence[Message]) -> Iterator[Message]:
    first = _first_system(messages)
    yield from first
    yield from _wrap_all_system(messages[len(first) :])


def _join_first_system(messages: Sequence[Message]) -> Iterator[Message]:
    first = _first_system(messages)
    if first:
        yield _joined(first)
    yield from messages[len(first) :]


def _first_system(messages: Sequence[Message]) -> list[Message]:
    return list(takewhile(lambda message: message.role == "system", messages))


def _fill_blanks(messages: Sequence[Message]) -> Iterator[Message]:
    for message in messages:
        yield message if message.calls or has_words(message.text) else replace(message, text=_NOTHING)


def _begin_with_user(messages: Sequence[Message]) -> Iterator[Message]:
    first = _first_system(messages)
    rest = messages[len(first) :]
    yield from first
    if not rest or rest[0].role != "user":
        yield GO_ON
    yield from rest


def _end_with_user(messages: Sequence[Message]) -> Iterator[Message]:
    yield from messages
    if messages and not asks_for_a_reply(messages[-1]):
        yield GO_ON


def asks_for_a_reply(last: Message) -> bool:
    """Tell whether every template goes on to a reply after a conversation's `last` message."""
    return last.role in ("user", "tool") or isinstance(last, Unfinished)


def _fill_between(role: str, next_role: str, filler: Message, messages: Sequence[Message]) -> Iterator[Message]:
    last_role = None
    for message in messages:
        if (last_role, message.role) == (role, next_role):
            yield filler
        yield message
        last_role = message.role


def _join_users(messages: Sequence[Message]) -> Iterator[Message]:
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


def has_words(text: str) -> bool:
    """Tell whether `text` is more than whitespace."""
    return bool(text) and not text.isspace()


_REWRITES: tuple[Rewrite, ...] = (
    _hide_tags,
    calls_as_text,
    _pair_results,
    _split_text_from_calls,
    _split_calls,
    _wrap_all_system,
    _wrap_later_system,
    _join_first_system,
    _fill_blanks,
    _begin_with_user,
    _end_with_user,
    partial(_fill_between, "tool", "user", _NOTED),
    partial(_fill_between, "assistant", "assistant", GO_ON),
    _join_users,
)
"""In the order in which they are applied. None brings back what an earlier one has removed."""


# Tools


def with_tool_guide(messages: Sequence[Message], tools: Sequence[Tool]) -> list[Message]:
    """Describe `tools` in the system message, for a template that describes none. It goes with `calls_as_text`."""
    described = [{"name": tool.name, "description": tool.description, "parameters": tool.parameters} for tool in tools]
    guide = Message("system", _TOOL_GUIDE.format(tools="\n".join(map(_json, described))))
    first = _first_system(messages)
    return [_joined([*first, guide]), *messages[len(first) :]]


def plainer_forms(tool: Tool) -> Iterator[Tool]:
    """Yield `tool` in ever plainer forms. What a form takes out of the schema, it puts into the description."""
    description = tool.description or ""
    schema = tool.parameters or {}
    no_arguments = {"type": "object", "properties": {}, "required": []}
    yield tool
    yield Tool(tool.name, description, no_arguments | schema)

    description = f"{description} The JSON schema of its arguments: {_json(schema)}".lstrip()
    properties = schema.get("properties")
    required = schema.get("required")
    if isinstance(properties, dict):
        plain = {name: _plain_property(each) for name, each in properties.items()}
        names = [name for name in plain if isinstance(required, list) and name in required]
        yield Tool(tool.name, description, {"type": "object", "properties": plain, "required": names})
    yield Tool(tool.name, description, no_arguments)


def _plain_property(schema: Any) -> dict[str, str]:
    fields = schema if isinstance(schema, dict) else {}
    kind = fields.get("type")
    return {"type": kind if kind in _JSON_TYPES else "any", "description": str(fields.get("description", ""))}


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
