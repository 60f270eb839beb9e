"""Recorded messages in the shape of Chat Completions, which is how trajectories and exports give them."""

from collections.abc import Callable
from typing import Any

from recorder.images import Image
from recorder.messages import Message

ChatMessage = dict[str, Any]


def _image_by_digest(image: Image) -> dict[str, Any]:
    return {"type": "image", "digest": image.digest}


def chat_message(message: Message, image_part: Callable[[Image], dict[str, Any]] = _image_by_digest) -> ChatMessage:
    """Put a message into that shape, with any reasoning as `reasoning_content`. `image_part` gives an image's part."""
    fields: ChatMessage = {"role": message.role, "content": message.text}
    if message.images:
        fields["content"] = [
            {"type": "text", "text": part} if isinstance(part, str) else image_part(part) for part in message.parts()
        ]
    if message.reasoning:
        fields["reasoning_content"] = message.reasoning
    if message.calls:
        fields["tool_calls"] = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in message.calls
        ]
    if message.role == "tool":
        fields["tool_call_id"] = message.call_id
    return fields
