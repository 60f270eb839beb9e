"""A conversation, in the one shape that every API is translated to. It names an image by the digest of its file."""

import base64
import hashlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from msgspec import Struct

Role = Literal["system", "user", "assistant", "tool"]

Schemas = Mapping[str, dict[str, Any] | None]
"""The tools that a reply may call: the JSON schema of each one's arguments, by its name."""

ChatMessage = dict[str, Any]

ImageBytes = Mapping[str, bytes]
"""The PNG or JPEG file of each image, by its digest."""


@dataclass(frozen=True)
class ImageFile:
    """An upright RGB image that is ready to be stored, as the bytes of a PNG or a JPEG."""

    data: bytes
    digest: str
    width: int
    height: int


class Image(Struct, frozen=True, gc=False):
    """An image in a message.

    Args:
        digest: The SHA-256 of its stored bytes, in hexadecimal.
        width: Its width in pixels.
        height: Its height in pixels.
        offset: How many characters of the message's text come before it.
    """

    digest: str
    width: int
    height: int
    offset: int = 0


class PlacedImage(Struct, frozen=True, gc=False):
    """An image in a stream, with the run of ids that stands for it there.

    The run is all that the model's processor puts in place of the one placeholder which the chat template prints.

    Args:
        digest: The SHA-256 of its stored bytes, in hexadecimal. It is the image's key in `Trajectory.image_bytes`.
        start: The position of the run's first id.
        end: The position after its last.
        width: The width of the stored image in pixels, before the model's processor resizes it.
        height: Its height.
    """

    digest: str
    start: int
    end: int
    width: int
    height: int


def digest_of(data: bytes) -> str:
    """The name under which an image with these bytes is recorded."""
    return hashlib.sha256(data).hexdigest()


def media_type(data: bytes) -> str:
    """The media type of a stored image, which is always a PNG or a JPEG."""
    return "image/png" if data.startswith(b"\x89PNG") else "image/jpeg"


def data_url(data: bytes) -> str:
    """A stored image as a `data:` URL."""
    return f"data:{media_type(data)};base64,{base64.b64encode(data).decode()}"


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


def tinker_chunks(token_ids: list[int], images: Iterable[PlacedImage], files: ImageBytes) -> list[dict[str, Any]]:
    """Ids as the JSON of the chunks of Tinker's `ModelInput`, with each image's file in the place of its run."""
    pieces: list[dict[str, Any]] = []
    position = 0
    for image in images:
        file = files[image.digest]
        if position < image.start:
            pieces.append({"type": "encoded_text", "tokens": token_ids[position : image.start]})
        pieces.append(
            {
                "type": "image",
                "data": base64.b64encode(file).decode(),
                "format": media_type(file).removeprefix("image/"),
                "expected_tokens": image.end - image.start,
            }
        )
        position = image.end
    pieces.append({"type": "encoded_text", "tokens": token_ids[position:]})
    return pieces
