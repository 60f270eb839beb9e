"""Decodes a session's request bodies.

Most bodies are the previous one with a few items added to its history. A hash of the bytes before the end of that
history, and the bytes after it, show this. Then only the added items are decoded, so a turn doesn't pay again for all
that came before.

Some harnesses also rewrite the last few items each time, to move a cache marker. For them, those are decoded again too.
"""

import json
import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Generic, NamedTuple, TypeVar

import msgspec
import xxhash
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
_REWRITTEN_ITEMS = 4

_SEED = secrets.randbits(64)  # The hash isn't cryptographic, so it at least differs in each process.


@dataclass(frozen=True, slots=True)
class DecodedBody(Generic[Body]):
    """A request's body, with its history translated."""

    sent: Body
    """The body as the harness sent it."""
    unused: tuple[str, ...]
    """The names of the fields that were sent, and that the gateway has no use for."""
    messages: tuple[Message, ...]


@dataclass(frozen=True, slots=True)
class _Settled:
    """A body up to the last item of its history that the next body is expected to repeat, and what that meant."""

    decoded: DecodedBody[Any]
    size: int
    digest: bytes
    """The hash of the body's first `size` bytes."""
    after_history: bytes
    """The end of the body, from the bracket that closes its history."""


class _News(NamedTuple):
    """The items at the end of a body's history that are still to be translated."""

    known: DecodedBody[Any]
    """The whole body, with the messages that come before these items."""
    items: list[Any]
    items_json: bytes | msgspec.Raw
    after_history: bytes


class BodyReader:
    """Decodes the bodies of one session, and remembers the last so as to decode only what the next one adds.

    `tree` holds the session's turns, to which a body may refer.
    """

    def __init__(self, tree: Tree | None = None) -> None:
        self.tree = Tree() if tree is None else tree
        self._settled: _Settled | None = None
        self._unsettled_items = 0
        """How many items at a history's end aren't expected to be repeated. It is 0 until a body has done otherwise."""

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
        last = self._settled
        self._settled = None
        news = last and _news_since(last, body, shape, history)
        if not news:
            if last:
                self._unsettled_items = _REWRITTEN_ITEMS
            body, sent, fields = _decode_leniently(body, shape, history)
            items = getattr(sent, history)
            unused = (name for name in fields.keys() - shape.__struct_fields__ if bytes(fields[name]) != b"null")
            known = DecodedBody(sent, tuple(unused), ())
            if not (isinstance(items, list) and items):
                return replace(known, messages=to_messages(items, (), sent))
            news = _News(known, items, fields[history], _from_closing_bracket(fields[history], body))

        unsettled = min(self._unsettled_items, len(news.items) - 1)
        sent = news.known.sent
        messages = to_messages(news.items[: len(news.items) - unsettled], news.known.messages, sent)
        if news.after_history:
            self._settled = _settle(body, history, news, unsettled, messages)
        if unsettled:
            messages = to_messages(news.items[-unsettled:], messages, sent)
        return DecodedBody(sent, news.known.unused, messages)


def _news_since(last: _Settled, body: bytes, shape: type[Body], history: str) -> _News | None:
    """The items by which `body` goes on from the last one. None if it is anything else."""
    cut = last.size
    if not isinstance(last.decoded.sent, shape):
        return None
    if not (body.endswith(last.after_history, cut + 1) and _digest_of(body, cut) == last.digest):
        return None
    between = body[cut : -len(last.after_history)].lstrip(b" \t\r\n")
    if not between.startswith(b","):
        return None
    items_json = b"[%s]" % between[1:]
    try:
        items = _decoder_of(shape, history).decode(items_json)
    except (ValueError, RecursionError):  # Decoding the whole body will say what is wrong, or mend it.
        return None
    if not items:
        return None
    earlier = last.decoded
    sent = structs.replace(earlier.sent, **{history: getattr(earlier.sent, history) + items})
    return _News(DecodedBody(sent, earlier.unused, earlier.messages), items, items_json, last.after_history)


def _settle(body: bytes, history: str, news: _News, unsettled: int, messages: tuple[Message, ...]) -> _Settled:
    """What to remember of a body: all but its last `unsettled` items. `messages` are the translation of that."""
    items = getattr(news.known.sent, history)
    sent = structs.replace(news.known.sent, **{history: items[: len(items) - unsettled]})
    end = len(body) - len(news.after_history)
    if unsettled:
        for item in reversed(msgspec.json.decode(news.items_json, type=list[msgspec.Raw])[-unsettled:]):
            end = body.rindex(b",", 0, body.rindex(item, 0, end))  # Only whitespace and a comma lie between items.
    return _Settled(DecodedBody(sent, news.known.unused, messages), end, _digest_of(body, end), news.after_history)


def _digest_of(body: bytes, size: int) -> bytes:
    return xxhash.xxh3_128_digest(memoryview(body)[:size], _SEED)


@cache
def _decoder_of(shape: type[Struct], field: str) -> msgspec.json.Decoder[list[Any]]:
    return msgspec.json.Decoder(next(each.type for each in structs.fields(shape) if each.name == field))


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
