"""Decodes a session's request bodies.

Most bodies are the previous one with a few items added to its history. Comparing the bytes before and after the end of
that history shows this. Then only the added items are decoded, so a turn doesn't pay again for all that came before.
"""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, Generic, TypeVar

import msgspec
from msgspec import Struct, structs

from gateway import limits
from gateway.errors import InvalidRequest
from recorder.messages import Message
from recorder.tree import Tree

Body = TypeVar("Body", bound=Struct)

ToMessages = Callable[[Any, Sequence[Message], Body], tuple[Message, ...]]
"""Translates items of an API's history, and returns them added to the messages that came before.

Its last argument is the body, of which it may read any field but the history.
"""

_SEARCHED_BYTES = 256  # A history is found in its body by this much of its start.


@dataclass(frozen=True, slots=True)
class DecodedBody(Generic[Body]):
    """A request's body, with its history translated."""

    sent: Body
    """The body as the harness sent it."""
    unused: tuple[str, ...]
    """The names of the fields that were sent, and that the gateway has no use for."""
    messages: tuple[Message, ...]


class BodyReader:
    """Decodes the bodies of one session, and remembers the last so as to decode only what the next one adds.

    `tree` holds the session's turns, to which a body may refer.
    """

    def __init__(self, tree: Tree | None = None) -> None:
        self.tree = Tree() if tree is None else tree
        self._last: DecodedBody[Any] | None = None
        self._body = b""
        self._after_history = b""
        """The end of the last body, from the bracket that closes its history. Empty if nothing can be added there."""

    def read(self, body: bytes, shape: type[Body], history: str, to_messages: ToMessages[Body]) -> DecodedBody[Body]:
        """Decode a body, or raise `InvalidRequest`.

        Args:
            body: The request's JSON.
            shape: The struct that describes this API's bodies.
            history: The name of the field that holds the conversation.
            to_messages: Translates that field's items.
        """
        try:
            return self._read(body, shape, history, to_messages)
        except RecursionError:
            raise InvalidRequest(limits.TOO_DEEP) from None

    def _read(self, body: bytes, shape: type[Body], history: str, to_messages: ToMessages[Body]) -> DecodedBody[Body]:
        decoded = self._extend_last(body, shape, history, to_messages)
        if decoded is None:
            body, sent, fields = _decode_leniently(body, shape, history)
            items = getattr(sent, history)
            decoded = DecodedBody(sent, _unused(fields, shape), to_messages(items, (), sent))
            can_grow = isinstance(items, list) and items and len(body) <= limits.SMALL_BODY_BYTES
            self._after_history = _from_closing_bracket(fields[history], body) if can_grow else b""
        if self._after_history and len(body) <= limits.SMALL_BODY_BYTES:
            self._last = decoded
            self._body = body
        else:
            self._last = None
            self._body = b""
            self._after_history = b""
        return decoded

    def _extend_last(
        self, body: bytes, shape: type[Body], history: str, to_messages: ToMessages[Body]
    ) -> DecodedBody[Body] | None:
        """Decode `body` as the last one with more items, or return None if it is anything else."""
        last = self._last
        if last is None or type(last.sent) is not shape:
            return None
        added = self._added_items(body, shape, history)
        if not added:
            return None
        sent = structs.replace(last.sent, **{history: getattr(last.sent, history) + added})
        return DecodedBody(sent, last.unused, to_messages(added, last.messages, sent))

    def _added_items(self, body: bytes, shape: type[Struct], history: str) -> list[Any]:
        cut = len(self._body) - len(self._after_history)
        if not (body.startswith(memoryview(self._body)[:cut]) and body.endswith(self._after_history, cut + 1)):
            return []
        between = body[cut : -len(self._after_history)].lstrip(b" \t\r\n")
        if not between.startswith(b","):
            return []
        try:
            return _decoder_of(shape, history).decode(b"[%s]" % between[1:])
        except (ValueError, RecursionError):  # Decoding the whole body will say what is wrong, or mend it.
            return []


@cache
def _decoder_of(shape: type[Struct], field: str) -> msgspec.json.Decoder[list[Any]]:
    return msgspec.json.Decoder(next(each.type for each in structs.fields(shape) if each.name == field))


def _unused(fields: dict[str, msgspec.Raw], shape: type[Struct]) -> tuple[str, ...]:
    unknown = fields.keys() - set(shape.__struct_fields__)
    return tuple(name for name in unknown if bytes(fields[name]) != b"null")


def _from_closing_bracket(history: msgspec.Raw, body: bytes) -> bytes:
    """The end of `body`, from the last byte of `history` on. It is empty if the history's place isn't certain.

    The history starts early enough for all of it to fit. If its first bytes occur only once that early, it is there.
    """
    first_bytes = memoryview(history)[:_SEARCHED_BYTES]
    search_end = len(body) - len(history) + len(first_bytes)
    start = body.index(first_bytes, 0, search_end)
    if body.find(first_bytes, start + 1, search_end) >= 0:
        return b""
    return body[start + len(history) - 1 :]


def _decode_leniently(body: bytes, shape: type[Body], history: str) -> tuple[bytes, Body, dict[str, msgspec.Raw]]:
    """Return the body with any broken characters mended, its struct, and the JSON of each of its fields."""
    try:
        try:
            return _decode(body, shape, history)
        except msgspec.ValidationError:
            raise
        except ValueError:  # It isn't valid JSON, perhaps only because of a broken character.
            return _decode(_with_whole_characters(body), shape, history)
    except msgspec.ValidationError as error:
        raise InvalidRequest(f"Invalid request: {error}.") from None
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
