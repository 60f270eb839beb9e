"""Decodes a session's request bodies.

Most are the one before with a few items added to the history. Two comparisons of bytes show that, and then only those
items are decoded, so a turn doesn't pay again for all that came before.
"""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, Generic, TypeVar

import msgspec
import numpy as np
from msgspec import Struct, structs

from gateway import limits
from gateway.errors import InvalidRequest
from recorder.messages import Message

Body = TypeVar("Body", bound=Struct)

ToMessages = Callable[[Any, Sequence[Message]], tuple[Message, ...]]
"""Given items of the history and the messages that came before them, all the messages."""


@dataclass(frozen=True, slots=True)
class Read(Generic[Body]):
    sent: Body
    unused: tuple[str, ...]
    """The fields that the API's shape has no use for."""
    messages: tuple[Message, ...]


class BodyReader:
    def __init__(self) -> None:
        self._last: Read[Any] | None = None
        self._body = b""
        self._after_history = b""
        """The end of the body, from the bracket that closes its history."""

    def read(self, body: bytes, shape: type[Body], history: str, to_messages: ToMessages) -> Read[Body]:
        if (last := self._last) and type(last.sent) is shape and (added := self._added(body, shape, history)):
            sent = structs.replace(last.sent, **{history: getattr(last.sent, history) + added})
            read = Read(sent, last.unused, to_messages(added, last.messages))
        else:
            body, sent, fields = _decode_leniently(body, shape, history)
            unused = (name for name in fields.keys() - set(shape.__struct_fields__) if bytes(fields[name]) != b"null")
            read = Read(sent, tuple(unused), to_messages(getattr(sent, history), ()))
            is_list = isinstance(items := getattr(sent, history), list) and items
            self._after_history = body[_end_of(fields[history], body) - 1 :] if is_list else b""
        is_kept = self._after_history and len(body) <= limits.SMALL_BODY_BYTES
        self._last, self._body = (read, body) if is_kept else (None, b"")
        return read

    def _added(self, body: bytes, shape: type[Struct], history: str) -> list[Any]:
        """Empty unless the body is the last one with more items."""
        cut = len(self._body) - len(self._after_history)
        if body.startswith(memoryview(self._body)[:cut]) and body.endswith(self._after_history, cut + 1):
            between = body[cut : -len(self._after_history)].lstrip(b" \t\r\n")
            try:
                return _decoder_of(shape, history).decode(b"[%s]" % between[1:]) if between[:1] == b"," else []
            except (ValueError, RecursionError):
                pass
        return []


@cache
def _decoder_of(shape: type[Struct], field: str) -> msgspec.json.Decoder[list[Any]]:
    return msgspec.json.Decoder(next(each.type for each in structs.fields(shape) if each.name == field))


def _end_of(field: msgspec.Raw, body: bytes) -> int:
    """A Raw is a view of the bytes that it was decoded from."""
    return int(np.frombuffer(field, np.uint8).ctypes.data - np.frombuffer(body, np.uint8).ctypes.data) + len(field)


def _decode_leniently(body: bytes, shape: type[Body], history: str) -> tuple[bytes, Body, dict[str, msgspec.Raw]]:
    try:
        try:
            return _decode(body, shape, history)
        except msgspec.ValidationError:
            raise
        except ValueError:
            return _decode(_with_whole_characters(body), shape, history)
    except msgspec.ValidationError as error:
        raise InvalidRequest(f"Invalid request: {error}.") from None
    except RecursionError:
        raise InvalidRequest(limits.TOO_DEEP) from None
    except ValueError as error:
        raise InvalidRequest(f"The body isn't valid JSON: {error}.") from None


def _decode(body: bytes, shape: type[Body], history: str) -> tuple[bytes, Body, dict[str, msgspec.Raw]]:
    fields = msgspec.json.decode(body, type=dict[str, msgspec.Raw])
    for name in fields.keys() - {history}:  # What is nested in the history is measured when it is rendered.
        limits.check_shape(bytes(fields[name]))
    return body, msgspec.json.decode(body, type=shape), fields


def _with_whole_characters(body: bytes) -> bytes:
    """Tool output that was cut inside a character shouldn't end an episode, so the halves become U+FFFD."""
    text = json.dumps(json.loads(body.decode(errors="replace")), ensure_ascii=False)
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace").encode()
