"""What the APIs share: the base of a translation, common fields, and writing events."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Struct

from gateway import limits
from gateway.apis.reader import BodyReader
from gateway.errors import GatewayError, InvalidRequest
from gateway.request import Reply, ReplyHeader, Request
from gateway.templates.images.sent import Attachment, ImageJson, attachment, message_of
from gateway.templates.parsers.base import Delta
from recorder.messages import Message, Role, Tool

Json = dict[str, Any]
T = TypeVar("T")

Temperature = Annotated[float, Meta(ge=0, le=2)]
Probability = Annotated[float, Meta(ge=0, le=1)]
Count = Annotated[int, Meta(ge=1)]
Name = Annotated[str, Meta(min_length=1)]
StopString = Annotated[str, Meta(max_length=limits.STOP_STRING_CHARACTERS)]
StopStrings = Annotated[list[StopString], Meta(max_length=16)]

ANY_OBJECT: Json = {"type": "object"}
NO_JSON = msgspec.Raw(b"null")

_TEXT_PARTS = ("text", "input_text", "output_text", "reasoning_text", "refusal")
_IMAGE_PARTS = ("image_url", "input_image", "computer_screenshot")


class Translation(ABC):
    """Translates one request from an API's format, and its reply back into that format.

    A streamed reply is `opening`, then any number of `keep_alive` and `delta`, and then `closing` or `failure`.
    """

    request: Request
    """The server's intake replaces it with a copy that has the headers' hints and the images that it has read."""

    @abstractmethod
    def __init__(self, body: bytes, reader: BodyReader) -> None:
        """Decode `body` into `request` with the session's `reader`, or raise `InvalidRequest`."""

    @staticmethod
    def error(error: GatewayError) -> Json:
        """Build the body of an error response."""
        return openai_error(error)

    @abstractmethod
    def whole(self, header: ReplyHeader, reply: Reply) -> Json:
        """Build the body of a reply that isn't streamed."""

    @abstractmethod
    def opening(self, header: ReplyHeader, prompt_tokens: int) -> bytes:
        """Write the events that begin a stream, before any of the reply is known."""

    def keep_alive(self) -> bytes:
        """Write something that keeps the harness from timing out, and adds nothing to the reply."""
        return b": keep-alive\n\n"

    @abstractmethod
    def delta(self, delta: Delta) -> bytes:
        """Write more of the first choice. All of its reasoning comes before any of its text."""

    @abstractmethod
    def closing(self, reply: Reply) -> bytes:
        """Write whatever the deltas didn't carry, and the stream's last event."""

    def failure(self, error: GatewayError) -> bytes:
        """End a stream with an error, when it is too late to send an error status."""
        return event(self.error(error))


class Part(Struct, omit_defaults=True):
    """One part of a message's content, in either of OpenAI's APIs."""

    type: str = "text"
    text: str = ""
    refusal: str = ""
    thinking: str = ""
    image_url: msgspec.Raw = NO_JSON


def _text_or_attachment(part: Part) -> str | Attachment:
    if part.type in _TEXT_PARTS:
        return part.text or part.refusal
    return attachment(part.type, ImageJson(part.image_url) if part.type in _IMAGE_PARTS else None)


def message(role: Role, content: str | Iterable[Part] | None, call_id: str = "") -> Message:
    """Make a message that isn't a reply. Its parts may be of any type."""
    if isinstance(content, str):
        return Message(role, content, call_id=call_id)
    return message_of(role, map(_text_or_attachment, content or ()), call_id)


def text_of(content: str | Iterable[Part] | None) -> str:
    """Get the text of a reply's content."""
    return content if isinstance(content, str) else only_text(map(_text_or_attachment, content or ()))


def only_text(parts: Iterable[str | Attachment]) -> str:
    """Join the parts of a reply or of instructions, into which nothing that the policy does can bring a file."""
    texts = []
    for part in parts:
        if not isinstance(part, str):
            raise InvalidRequest(f"Content of type {part.kind!r} isn't supported in a reply or in `system`. Send text.")
        texts.append(part)
    return join_parts(texts)


def join_parts(texts: Iterable[str]) -> str:
    """Join the text parts of one message, each on a line of its own, so that `12` and `7` don't read as `127`."""
    return "\n".join(filter(None, texts))


def found_tool(tool: Tool) -> str:
    """Write the text with which a tool's result shows the model a deferred tool."""
    return f"Found the tool {tool.name}. You can call it from now on: {msgspec.json.encode(tool).decode()}"


def removed_tool(name: str) -> str:
    """Write the text that tells the model that a tool is withdrawn."""
    return f"The tool {name} can no longer be called."


def json_text(value: object) -> str:
    """The JSON of a value with undecoded parts. Their characters are unchecked, so a broken one becomes U+FFFD."""
    return msgspec.json.encode(value).decode(errors="replace")


def arguments_text(arguments: object) -> str:
    """Get the arguments of a replayed call as JSON text. Some harnesses send them as an object."""
    if arguments is None or isinstance(arguments, str):
        return arguments or ""
    return msgspec.json.encode(arguments).decode()


def without_none(**values: Any) -> Json:
    """Make a dict of those arguments that aren't None."""
    return {name: value for name, value in values.items() if value is not None}


def sampling(*, top_k: int | None = None, stop: str | list[str] | None = None, **others: object) -> Json:
    """Make a `Request.sampling` of the values that were sent. Empty stop strings are left out."""
    strings = tuple(filter(None, [stop] if isinstance(stop, str) else stop or ()))
    return without_none(**others, top_k=-1 if top_k == 0 else top_k, stop=strings or None)


def converted(value: object, shape: type[T], name: str) -> T:
    """Check a field that was decoded as plain JSON against its `shape`. An error calls it by this `name`."""
    try:
        return msgspec.convert(value, shape, from_attributes=True)
    except msgspec.ValidationError as error:
        raise InvalidRequest(f"Invalid {name}: {error}.") from None


def event(data: Json) -> bytes:
    """Write one server-sent event. If the data has a `type`, that is its name."""
    name = f"event: {data['type']}\n" if "type" in data else ""
    return b"%sdata: %s\n\n" % (name.encode(), msgspec.json.encode(data))


def openai_error(error: GatewayError) -> Json:
    """Build an error's body in the form that OpenAI's SDKs read."""
    kind = "server_error" if error.status >= 500 else "invalid_request_error"
    return {"error": {"message": str(error), "type": kind, "param": None, "code": error.code}}
