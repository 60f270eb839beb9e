"""A conversation: in the one shape that every API is translated to, and as trajectories and exports give it."""

from collections.abc import Callable, Mapping
from typing import Any, Literal

from msgspec import Struct

from recorder.images import Image

Role = Literal["system", "user", "assistant", "tool"]

Schemas = Mapping[str, dict[str, Any] | None]
"""The tools that a reply may call: the JSON schema of each one's arguments, by its name."""


ChatMessage = dict[str, Any]


class ToolForm(Struct, frozen=True, omit_defaults=True, gc=False):
    """How an API knows a tool that the model sees as a plain function.

    Args:
        kind: The tool's type in that API, such as `custom` or `shell`.
        namespace: The namespace with which the name that the model sees begins, if any.
    """

    kind: str = "function"
    namespace: str = ""


class Call(Struct, frozen=True, omit_defaults=True, gc=False):
    """A call that a reply makes to a tool.

    Args:
        id: The id by which the tool's result refers to this call.
        name: The tool's name.
        arguments: The arguments, as the text of a JSON object.
        label: The model's own name for this call, in families that write one. It also heads the call's result.
        form: How the harness knows the tool, unless it is a plain function there too.
    """

    id: str
    name: str
    arguments: str
    label: str = ""
    form: ToolForm | None = None


class Message(Struct, frozen=True, omit_defaults=True, gc=False):
    """One message of a conversation. Only an assistant's message has reasoning or calls."""

    role: Role
    text: str = ""
    reasoning: str = ""
    calls: tuple[Call, ...] = ()
    call_id: str = ""
    """In a tool result, the call that it answers."""
    images: tuple[Image, ...] = ()
    """The images of a user's message or a tool result, in their order."""

    def parts(self) -> list[str | Image]:
        """The message's content in reading order: its images, and the pieces of text around them."""
        parts: list[str | Image] = []
        start = 0
        for image in self.images:
            parts += [self.text[start : image.offset], image]
            start = image.offset
        parts.append(self.text[start:])
        return [part for part in parts if part != ""]


class Tool(Struct, frozen=True, omit_defaults=True):
    """A tool that a request offers to the model. `parameters` is the JSON schema of its arguments."""

    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None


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
