"""What the APIs share: the protocol of a translation, common fields, and writing events."""

from collections.abc import Iterable
from typing import Annotated, Any, Protocol

import msgspec
from msgspec import Meta, Struct

from gateway import limits
from gateway.apis.reader import BodyReader
from gateway.errors import GatewayError, InvalidRequest
from gateway.request import Reply, ReplyHeader, Request
from gateway.templates.parsers.base import Delta

Json = dict[str, Any]

Temperature = Annotated[float, Meta(ge=0, le=2)]
Probability = Annotated[float, Meta(ge=0, le=1)]
Count = Annotated[int, Meta(ge=1)]
Name = Annotated[str, Meta(min_length=1)]
StopString = Annotated[str, Meta(max_length=limits.STOP_STRING_CHARACTERS)]
StopStrings = Annotated[list[StopString], Meta(max_length=16)]

ANY_OBJECT: Json = {"type": "object"}


class Translation(Protocol):
    """One request in one API. A stream is `opening`, then any number of `keep_alive` and `delta`, then an end."""

    request: Request

    def __init__(self, body: bytes, reader: BodyReader) -> None: ...

    @staticmethod
    def error(error: GatewayError) -> Json: ...

    def whole(self, header: ReplyHeader, reply: Reply) -> Json: ...

    def opening(self, header: ReplyHeader, prompt_tokens: int) -> bytes: ...

    def keep_alive(self) -> bytes: ...

    def delta(self, delta: Delta) -> bytes:
        """More of the first choice. All of its reasoning comes before any of its text."""

    def closing(self, reply: Reply) -> bytes:
        """Whatever the deltas didn't carry, and the last event."""

    def failure(self, error: GatewayError) -> bytes: ...


class Part(Struct):
    type: str = "text"
    text: str = ""
    refusal: str = ""


def text_of(content: str | Iterable[Part] | None) -> str:
    """A string equals its parts, put end to end."""
    if content is None or isinstance(content, str):
        return content or ""
    return "".join(map(_part_text, content))


def _part_text(part: Part) -> str:
    if part.type not in ("text", "input_text", "output_text", "reasoning_text", "refusal"):
        raise unsupported_content(part.type)
    return part.text or part.refusal


def unsupported_content(kind: str) -> InvalidRequest:
    return InvalidRequest(
        f"Content of type {kind!r} isn't supported. Tokentape records text: no images, audio or files."
    )


def given(**values: Any) -> Json:
    return {name: value for name, value in values.items() if value is not None}


def stop_strings(stop: str | list[str] | None) -> tuple[str, ...] | None:
    return tuple(filter(None, [stop] if isinstance(stop, str) else stop or ())) or None


def event(data: Json, *, named: bool) -> bytes:
    name = f"event: {data['type']}\n" if named else ""
    return b"%sdata: %s\n\n" % (name.encode(), msgspec.json.encode(data))


def openai_error(error: GatewayError) -> Json:
    kind = "server_error" if error.status >= 500 else "invalid_request_error"
    return {"error": {"message": str(error), "type": kind, "param": None, "code": error.code}}
