"""Chat-style fine-tuning lines. They have no field for ids, logprobs or rewards."""

from collections.abc import Iterator
from typing import Any

from recorder.chat_form import ChatMessage, chat_message
from recorder.images import Image, data_url
from recorder.messages import Message, Tool
from recorder.terms import Event
from trainer_bridge.exports.formats.source import RowSource


def rows(source: RowSource) -> Iterator[dict[str, Any]]:
    """Yield each stream as the conversation that the model read.

    A reply has the weight 1 if this stream trains it, unless it has a broken call or one to an unknown tool. RL may
    rightly train such a reply on its advantage, but imitation would teach it.
    """
    has_hidden_flaw = _has_hidden_flaw(source)
    for stream in source.session.streams:
        path = source.path(stream)
        messages = []
        for turn in path:
            messages += [_message(source, message, weight=0) for message in turn.context.shown]
            is_taught = stream.loss_mask[turn.start] and not (turn.flaw or has_hidden_flaw)
            messages.append(_message(source, turn.reply, weight=int(is_taught)))
        row: dict[str, Any] = {"messages": messages}
        if tools := path[0].context.tools:
            row["tools"] = list(map(tool_definition, tools))
        yield row | {"session_id": source.session.id}


def _has_hidden_flaw(source: RowSource) -> bool:
    """Version 0.1.0 counted a session's bad calls, and didn't record which replies made them."""
    is_counted = any(event in source.session.counters for event in (Event.MALFORMED_CALL, Event.UNKNOWN_TOOL))
    return is_counted and not any(turn.flaw for turn in source.tree)


def tool_definition(tool: Tool) -> dict[str, Any]:
    """Wrap a tool as Chat Completions lists it."""
    return {"type": "function", "function": tool}


def _message(source: RowSource, message: Message, weight: int) -> ChatMessage:
    def image_part(image: Image) -> dict[str, Any]:
        return {"type": "image_url", "image_url": {"url": data_url(source.session.image_bytes[image.digest])}}

    fields = chat_message(message, image_part)
    if not source.keeps_reasoning:
        fields.pop("reasoning_content", None)
    if message.role == "assistant":
        fields["weight"] = weight
    return fields
