"""What the APIs share: the protocol of a translation, reading a body, and writing events."""

import json
from collections.abc import Iterable
from typing import Annotated, Any, Protocol, TypeVar

import msgspec
from msgspec import Meta, Struct

from gateway import limits
from gateway.errors import GatewayError, InvalidRequest
from gateway.request import Heading, Reply, Request
from gateway.templates.parsers.base import Delta

Body = TypeVar("Body", bound=Struct)
Json = dict[str, Any]

Temperature = Annotated[float, Meta(ge=0, le=2)]
Probability = Annotated[float, Meta(ge=0, le=1)]
Count = Annotated[int, Meta(ge=1)]
Name = Annotated[str, Meta(min_length=1)]
StopString = Annotated[str, Meta(max_length=limits.STOP_STRING_CHARACTERS)]
StopStrings = Annotated[list[StopString], Meta(max_length=16)]

ANY_OBJECT: Json = {"type": "object"}

_HISTORY = {"messages", "input"}  # Measuring these would make each turn pay for all that came before.


class Translation(Protocol):
    """One request in one API. A stream is `opening`, then any number of `keep_alive` and `delta`, then an end."""

    request: Request

    def __init__(self, body: bytes) -> None: ...

    @staticmethod
    def error(error: GatewayError) -> Json: ...

    def whole(self, heading: Heading, reply: Reply) -> Json: ...

    def opening(self, heading: Heading, prompt_tokens: int) -> bytes: ...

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


def read_body(body: bytes, shape: type[Body]) -> tuple[Body, tuple[str, ...]]:
    """The request, and the names of the fields that `shape` has no use for."""
    try:
        try:
            return _decode(body, shape)
        except msgspec.ValidationError:
            raise
        except ValueError:
            return _decode(_with_whole_characters(body), shape)
    except msgspec.ValidationError as error:
        raise InvalidRequest(f"Invalid request: {error}.") from None
    except RecursionError:
        raise InvalidRequest(limits.TOO_DEEP) from None
    except ValueError as error:
        raise InvalidRequest(f"The body isn't valid JSON: {error}.") from None


def _decode(body: bytes, shape: type[Body]) -> tuple[Body, tuple[str, ...]]:
    fields = msgspec.json.decode(body, type=dict[str, msgspec.Raw])
    for name in fields.keys() - _HISTORY:
        limits.check_shape(bytes(fields[name]))
    unused = [name for name in fields.keys() - set(shape.__struct_fields__) if bytes(fields[name]) != b"null"]
    return msgspec.json.decode(body, type=shape), tuple(unused)


def _with_whole_characters(body: bytes) -> bytes:
    """Tool output that was cut inside a character shouldn't end an episode, so the halves become U+FFFD."""
    text = json.dumps(json.loads(body.decode(errors="replace")), ensure_ascii=False)
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace").encode()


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
