"""Chat-style fine-tuning lines. They have no field for ids, logprobs, reasoning or rewards."""

from collections.abc import Iterator
from typing import Any

from recorder.images import Image, ImageBytes, data_url
from recorder.messages import Message, Tool
from recorder.tree import Tree
from trainer_bridge.groups import Member


def rows(member: Member, tree: Tree) -> Iterator[dict[str, Any]]:
    """Yield each of a member's streams as a conversation. Only the replies that it trains have the weight 1."""
    image_bytes = member.trajectory.image_bytes
    for stream in member.trajectory.streams:
        path = tree.path(tree[stream.turn_ids[-1]])
        messages = []
        for turn in path:
            messages += [_message(message, image_bytes, weight=0) for message in turn.context.replayed]
            messages.append(_message(turn.reply, image_bytes, weight=int(stream.loss_mask[turn.start])))
        tools = list(map(tool_definition, path[0].context.tools))
        row = {"messages": messages}
        if tools:
            row["tools"] = tools
        yield row


def tool_definition(tool: Tool) -> dict[str, Any]:
    """Wrap a tool as Chat Completions lists it."""
    return {"type": "function", "function": tool}


def _message(message: Message, image_bytes: ImageBytes, weight: int) -> dict[str, Any]:
    fields: dict[str, Any] = {"role": message.role, "content": message.text}
    if message.images:
        fields["content"] = [_part(part, image_bytes) for part in message.parts()]
    if message.calls:
        fields["tool_calls"] = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in message.calls
        ]
    if message.role == "tool":
        fields["tool_call_id"] = message.call_id
    if message.role == "assistant":
        fields["weight"] = weight
    return fields


def _part(part: str | Image, image_bytes: ImageBytes) -> dict[str, Any]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    return {"type": "image_url", "image_url": {"url": data_url(image_bytes[part.digest])}}
