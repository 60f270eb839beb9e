"""Carries images through the rearranging of messages, as marks in their text, and hands them to the chat template."""

import secrets
from typing import Any

from msgspec.structs import replace

from recorder.messages import Message

_MARK = f"i{secrets.token_hex(8)}"  # No harness can know it.


def with_marks(message: Message) -> Message:
    """The message with a mark in its text at each image. It can then be labelled, wrapped or joined like any text."""
    text = "".join(part if isinstance(part, str) else _MARK for part in message.parts())
    return replace(message, text=text, images=())


def has_marks(text: str) -> bool:
    """Whether a message's text has the mark of an image."""
    return _MARK in text


def template_parts(text: str) -> list[dict[str, Any]]:
    """A message's text as the list of parts that a vision model's template takes, with an image at each mark."""
    parts: list[dict[str, Any]] = []
    for index, piece in enumerate(text.split(_MARK)):
        if index:
            parts.append({"type": "image"})
        if piece:
            parts.append({"type": "text", "text": piece})
    return parts or [{"type": "text", "text": ""}]
