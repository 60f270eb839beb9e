"""Tells what each token of a turn is part of, by finding its messages' texts among the bytes of its tokens.

Nothing is rendered again, so this costs a turn little. A token that has any byte of a text counts as that text.
"""

import json
import re
import unicodedata
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence

import msgspec
import numpy as np
from tokenizers import decoders, pre_tokenizers

from gateway.templates.families import Family
from gateway.templates.vocabulary import Vocabulary
from recorder.messages import Message
from recorder.terms import TokenKind
from recorder.turn import Context, KindRuns, TokenIds

_Starts = Sequence[int]
"""Where each token begins among the bytes of a text, and then where the last one ends."""

_OF_A_ROLE = {
    "system": TokenKind.SYSTEM,
    "user": TokenKind.USER,
    "tool": TokenKind.TOOL_RESULT,
    "assistant": TokenKind.ANSWER,
}
_SHORT = 24  # A text of fewer bytes may also be one of the template's own words.
_MARKUP = 200  # The most bytes that a template writes between two parts of a conversation, apart from tools.
_PREAMBLE = 2000
_AT_ONCE = 2048  # Tokens. Gathering their bytes takes sixteen times as much memory as those.
_BEFORE_MARKUP = re.compile(rb'\s*(?:[<["]|\Z)')
_RUN = re.compile(b"|".join(re.escape(bytes([kind])) + b"+" for kind in TokenKind))
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")

# A byte-level vocabulary spells the printable bytes as themselves, and the others, in their order, from U+0100 on.
_PRINTABLE = {ord(letter) for letter in pre_tokenizers.ByteLevel.alphabet()}
_TO_BYTES = dict(enumerate((byte for byte in range(256) if byte not in _PRINTABLE), 256))


class KindFinder:
    """Finds the kinds of one model's tokens."""

    def __init__(self, vocabulary: Vocabulary, family: Family, stop_ids: frozenset[int]) -> None:
        self._tokenizer = vocabulary.tokenizer
        self._is_byte_level = decoders.ByteLevel.__name__ in str(self._tokenizer.decoder)
        self._added = set(vocabulary.added.values())
        self._pieces = bytearray()
        self._places = np.zeros(vocabulary.size, np.int32)
        self._lengths = np.full(vocabulary.size, -1, np.int16)
        """For each token that has been seen, where its bytes begin in `_pieces`, and how many they are."""
        self._end_of_reasoning = family.reasoning[1].encode() if family.reasoning else b""
        self._first_call = family.calls.first_marker.encode() if family.calls else b""
        closers = [*filter(None, map(self._piece, stop_ids)), *(closer.encode() for closer in family.closers)]
        self._closer = re.compile(b"|".join([*map(re.escape, closers), rb"\Z"]))

    def runs(self, context: Context, start: int, sampled: TokenIds, reply: Message) -> KindRuns:
        """The kinds of a context's tokens, and then of the reply that was sampled from position `start`."""
        count = len(context.token_ids)
        text, starts = self._spelled(np.concatenate((context.token_ids, sampled)))
        of_context = self._of_context(text[: starts[count]], starts[: count + 1], context, start - count)
        return (*of_context, *self._of_reply(text, starts[count:], reply))

    def _of_context(self, text: bytes, starts: _Starts, context: Context, offset: int) -> KindRuns:
        """The context begins at position `offset` of its stream."""
        kinds = bytearray([TokenKind.TEMPLATE]) * len(context.token_ids)

        def mark(kind: TokenKind, first: int, end: int) -> None:
            kinds[first:end] = bytes([kind]) * (end - first)

        for kind, first, last in self._spans(text, starts, context, is_root=not offset):
            if first < last:
                mark(kind, bisect_right(starts, first) - 1, bisect_left(starts, last))
        if context.images:
            roles = (message.role for message in context.shown for _ in message.images)
            for image, role in zip(context.images, roles, strict=False):
                mark(_OF_A_ROLE[role], image.start - offset, image.end - offset)
        return tuple((run[0], len(run)) for run in _RUN.findall(kinds))

    def _of_reply(self, text: bytes, starts: _Starts, reply: Message) -> KindRuns:
        """A reply is reasoning, an answer and calls, in that order. Its tags belong to the part that they enclose."""
        text = text[starts[0] :]
        answer = _find(text, reply.reasoning, 0)[1]
        closed = text.find(self._end_of_reasoning, answer) if self._end_of_reasoning else -1
        if closed >= 0 and (reply.reasoning or not re.search(rb"\w", re.sub(rb"<.*?>|\[.*?\]", b"", text[:closed]))):
            answer = closed + len(self._end_of_reasoning)
        elif reply.reasoning and not (reply.text or reply.calls):
            answer = len(text)
        calls = len(text)
        if reply.calls:
            calls = max(answer, text.find(self._first_call, answer)) if reply.text.strip() else answer
        before_answer = bisect_left(starts, starts[0] + answer)
        before_calls = bisect_left(starts, starts[0] + calls)
        runs = (
            (TokenKind.REASONING, before_answer),
            (TokenKind.ANSWER, before_calls - before_answer),
            (TokenKind.CALL, len(starts) - 1 - before_calls),
        )
        return tuple(run for run in runs if run[1])

    def _spans(
        self, text: bytes, starts: _Starts, context: Context, is_root: bool
    ) -> Iterator[tuple[TokenKind, int, int]]:
        """Where each part of each message lies in `text`. A template keeps their order, but may drop reasoning."""
        position = 0
        preamble = _PREAMBLE + 2 * len(msgspec.json.encode(context.tools)) if is_root else 0
        for message in context.shown:
            reach = _MARKUP
            if message.role == "user" and preamble:  # The tools, or the template's own system prompt, come before it.
                reach, preamble = reach + preamble, 0
                controls = np.asarray(starts)[1:-1][np.isin(context.token_ids[1:], list(self._added))]
                opening = next((part for part in message.parts() if isinstance(part, str)), "")
                position = _before_a_control_token(text, opening, position, reach, controls)
            if message.reasoning:
                nearby = text[position : position + _MARKUP + len(message.reasoning.encode(errors="replace"))]
                first, last = _find(nearby, message.reasoning, 0)
                yield TokenKind.REASONING, position + first, position + last
                position += last
            for part in message.parts():
                if isinstance(part, str):
                    first, position = _find(text, part, position, reach)
                    yield _OF_A_ROLE[message.role], first, position
            if message.calls and (name := text.find(message.calls[0].name.encode(), position)) >= 0:
                marker = text.find(self._first_call, position, name) if self._first_call else -1
                position = name
                for call in message.calls[1:]:
                    position = max(position, text.find(call.name.encode(), position + 1))
                position = next(self._closer.finditer(text, position)).start()
                yield TokenKind.CALL, name if marker < 0 else marker, position

    def _spelled(self, token_ids: TokenIds) -> tuple[bytes, _Starts]:
        """The bytes of some tokens, and where each begins in them. A token is spelled when it is first seen."""
        lengths = self._lengths.take(token_ids, mode="clip")
        if unseen := token_ids[lengths < 0].tolist():
            for token_id in {min(each, len(self._lengths) - 1) for each in unseen}:
                piece = self._piece(token_id)
                self._places[token_id], self._lengths[token_id] = len(self._pieces), len(piece)
                self._pieces += piece
            lengths = self._lengths.take(token_ids, mode="clip")
        starts = np.zeros(len(lengths) + 1, np.int64)
        lengths.cumsum(out=starts[1:])
        shifts = self._places.take(token_ids, mode="clip") - starts[:-1]
        text = bytearray()
        for first in range(0, len(lengths), _AT_ONCE):
            positions = shifts[first : first + _AT_ONCE].repeat(lengths[first : first + _AT_ONCE])
            positions += np.arange(len(text), len(text) + len(positions))
            text += np.frombuffer(self._pieces, np.uint8).take(positions).data
        return bytes(text), starts.data

    def _piece(self, token_id: int) -> bytes:
        token: str = self._tokenizer.id_to_token(token_id) or ""
        if token_id in self._added:
            return token.encode()
        if self._is_byte_level:
            try:
                return token.translate(_TO_BYTES).encode("latin-1")
            except UnicodeEncodeError:
                pass
        byte = _BYTE_TOKEN.fullmatch(token)
        return bytes.fromhex(byte[1]) if byte else token.replace("▁", " ").encode()


def _find(text: bytes, part: str, position: int, reach: int = _MARKUP) -> tuple[int, int]:
    """Where `part` first lies from `position` on, or an empty range there. It may have been normalised or escaped."""
    for spelling in _spellings(part.strip()):
        wanted = spelling.encode(errors="replace")
        first = text.find(wanted, position)
        if first < 0:
            continue
        if len(wanted) < _SHORT:
            first = _likeliest(text, wanted, first, reach)
        return first, first + len(wanted)
    return position, position


def _before_a_control_token(text: bytes, part: str, position: int, reach: int, controls: TokenIds) -> int:
    """Where `part` begins, if a control token ends it, or else `position`. A tool's description may quote it."""
    for wanted in filter(None, (part.encode(errors="replace"), part.strip().encode(errors="replace"))):
        for end in controls[controls <= position + reach + len(wanted)].tolist():
            first = end - len(wanted)
            if text.endswith(wanted, position, end) and not text[first - 1 : first].isalnum():
                return int(first)
    return position


def _spellings(part: str) -> Iterator[str]:
    if part:
        yield part
        part = unicodedata.normalize("NFC", part)
        yield part
        yield json.dumps(part, ensure_ascii=False)[1:-1]
        yield json.dumps(part)[1:-1]


def _likeliest(text: bytes, wanted: bytes, first: int, reach: int) -> int:
    """A short text is rather where it stands alone, before markup, than inside a word or a tag of the template's."""
    found = first
    while 0 <= found < first + reach:
        if not text[found - 1 : found].isalnum() and _BEFORE_MARKUP.match(text, found + len(wanted)):
            return found
        found = text.find(wanted, found + 1)
    return first
