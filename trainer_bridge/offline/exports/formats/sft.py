"""Conversations to imitate, without ids, logprobs or rewards. There are two formats, since their readers disagree.

`sft` is OpenAI's fine-tuning line: a call's arguments are JSON text, and a reply's `weight` says if it is taught. Most
chat templates fail on such arguments or quote them again, and TRL ignores a `weight`. `prompt_completion` is for those.
"""

from collections.abc import Iterator
from typing import Any

import msgspec

from recorder.messages import Call, ChatMessage, Image, Message, Tool, chat_message, data_url
from recorder.terms import Event
from recorder.trajectory import Stream
from trainer_bridge.offline.exports.formats.source import RowSource


def rows(source: RowSource) -> Iterator[dict[str, Any]]:
    """Yield each stream as the conversation that the model read. A reply that is taught has the weight 1."""
    for stream in source.session.streams:
        messages = []
        for message, is_taught in _conversation(source, stream):
            fields = _message(source, message)
            if message.role == "assistant":
                fields["weight"] = int(is_taught)
            messages.append(fields)
        row: dict[str, Any] = {"messages": messages}
        if tools := _tools(source, stream):
            row["tools"] = tools
        yield row | {"session_id": source.session.id}


def prompt_completion_rows(source: RowSource) -> Iterator[dict[str, Any]]:
    """Yield each reply that is taught, with the messages before it, as transformers and TRL take them."""
    for stream in source.session.streams:
        shared = {
            "tools": _tools(source, stream),
            "chat_template_kwargs": source.session.options.get("template_args", {}),
            "session_id": source.session.id,
        }
        prompt: list[ChatMessage] = []
        calls: dict[str, Call] = {}
        for message, is_taught in _conversation(source, stream):
            calls |= {call.id: call for call in message.calls}
            fields = _for_a_template(source, message, calls)
            if is_taught:
                yield {"prompt": list(prompt), "completion": [fields]} | shared
            prompt.append(fields)


def tool_definition(tool: Tool) -> dict[str, Any]:
    """Wrap a tool as Chat Completions lists it."""
    return {"type": "function", "function": tool}


def arguments_of(call: Call) -> dict[str, Any]:
    """A call's arguments as an object."""
    try:
        return msgspec.json.decode(call.arguments, type=dict[str, Any])
    except ValueError:  # A harness may replay a call that it made up itself.
        return {"unparsed": call.arguments}


def _conversation(source: RowSource, stream: Stream) -> Iterator[tuple[Message, bool]]:
    """Each message that the model read or wrote, and whether it is taught.

    A reply is taught if this stream trains it, unless it has a broken call or one to an unknown tool. RL may rightly
    train such a reply on its advantage, but imitation would teach it.
    """
    has_hidden_flaw = _has_hidden_flaw(source)
    for turn in source.path(stream):
        for message in turn.context.shown:
            yield message, False
        yield turn.reply, bool(stream.loss_mask[turn.start]) and not (turn.flaw or has_hidden_flaw)


def _has_hidden_flaw(source: RowSource) -> bool:
    """Version 0.1.0 counted a session's bad calls, and didn't record which replies made them."""
    is_counted = any(event in source.session.counters for event in (Event.MALFORMED_CALL, Event.UNKNOWN_TOOL))
    return is_counted and not any(turn.flaw for turn in source.session.tree)


def _tools(source: RowSource, stream: Stream) -> list[dict[str, Any]]:
    return list(map(tool_definition, source.path(stream)[0].context.tools))


def _message(source: RowSource, message: Message) -> ChatMessage:
    def image_part(image: Image) -> dict[str, Any]:
        return {"type": "image_url", "image_url": {"url": data_url(source.session.image_bytes[image.digest])}}

    fields = chat_message(message, image_part)
    if not source.keeps_reasoning:
        fields.pop("reasoning_content", None)
    return fields


def _for_a_template(source: RowSource, message: Message, calls: dict[str, Call]) -> ChatMessage:
    """`calls` has those of the conversation so far, by id. Some templates print the model's own label for a call."""
    fields = _message(source, message)
    if "reasoning_content" in fields:
        fields["thinking"] = message.reasoning  # Templates differ in which of the two they read.
    for call, written in zip(message.calls, fields.get("tool_calls", ()), strict=True):
        written["id"] = call.label or call.id
        written["function"]["arguments"] = arguments_of(call)
    if answered := calls.get(message.call_id):
        fields["tool_call_id"] = answered.label or answered.id
        fields["name"] = answered.name
    return fields
