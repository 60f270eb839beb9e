"""Chat-style fine-tuning lines. They have no field for ids, logprobs, reasoning or rewards."""

from collections.abc import Iterator
from typing import Any

from recorder.messages import Message, Tool
from recorder.tree import Tree
from trainer_bridge.groups import Member


def rows(member: Member, tree: Tree) -> Iterator[dict[str, Any]]:
    for stream in member.trajectory.streams:
        path, messages = tree.path(tree[stream.turn_ids[-1]]), []
        for turn in path:
            messages += [_message(message, weight=0) for message in turn.context.replayed]
            messages.append(_message(turn.reply, weight=int(stream.loss_mask[turn.start])))
        tools = list(map(tool_definition, path[0].context.tools))
        yield {"messages": messages} | ({"tools": tools} if tools else {})


def tool_definition(tool: Tool) -> dict[str, Any]:
    return {"type": "function", "function": tool}


def _message(message: Message, weight: int) -> dict[str, Any]:
    fields: dict[str, Any] = {"role": message.role, "content": message.text}
    if message.calls:
        fields["tool_calls"] = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in message.calls
        ]
    if message.role == "tool":
        fields["tool_call_id"] = message.call_id
    return fields | ({"weight": weight} if message.role == "assistant" else {})
