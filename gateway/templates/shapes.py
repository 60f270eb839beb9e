"""Tells which conversations a template treats alike, so that what was found out for one needn't be for each.

An *outline* has a conversation's roles, which of its texts are blank, and which result answers which call. It decides
whether a template drops a message. The *shape* of a turn has more, for the drift check: everything that the template is
given, except for the words of replies and tool results and the spelling of call ids. Of those words it keeps what
templates look at: whether there are any, and their tags, such as `</think>`. What users and system prompts say is kept
as it is, since switches such as `/no_think` are written there.
"""

import hashlib
import re
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from gateway.templates.fitting import has_words
from gateway.templates.inputs import TemplateInputs
from recorder.messages import Call, Message, Role

_TAG = re.compile(r"<[^<>\s]{1,40}>")


class Outlined(NamedTuple):
    """One message of an outline. Calls are numbered by their ids."""

    kind: str
    role: Role
    has_text: bool
    has_reasoning: bool
    calls: list[int]
    answers: int


def outline_of(messages: Sequence[Message]) -> list[Outlined]:
    """Get a conversation's outline."""
    numbers = {"": 0}
    outline = []
    for message in messages:
        calls = [numbers.setdefault(call.id, len(numbers)) for call in message.calls]
        answers = numbers.setdefault(message.call_id, len(numbers))
        kind = type(message).__name__
        outline.append(Outlined(kind, message.role, has_words(message.text), bool(message.reasoning), calls, answers))
    return outline


def sample_of(outline: Sequence[Outlined]) -> tuple[list[Message], list[str]]:
    """Make up a conversation with this outline. Gives it, and in order a word for each of its texts and calls."""
    words: list[str] = []

    def word() -> str:
        words.append(f"w{len(words)}w")
        return words[-1]

    messages = []
    for each in outline:
        text = word() if each.has_text else ""
        calls = tuple(Call(f"c{number:08}", "f", f'{{"k": "{word()}"}}') for number in each.calls)
        call_id = f"c{each.answers:08}" if each.answers else ""
        messages.append(Message(each.role, text, "Hm." if each.has_reasoning else "", calls, call_id))
    return messages, words


def shape_of(history: Sequence[Message], messages: Sequence[Message], inputs: TemplateInputs) -> bytes:
    """Get a digest of the shape of a turn, in which `messages` follow `history`."""
    parts: list[object] = [inputs.tools, inputs.arguments, len(history)]
    place_of_call: dict[str, int] = {}
    for message in (*history, *messages):
        if message.role in ("system", "user"):
            parts.append(message)
            continue
        answered = place_of_call.get(message.call_id)
        parts.append((message.role, _tags(message.text), _tags(message.reasoning), answered, len(message.images)))
        for call in message.calls:
            place_of_call[call.id] = len(parts)
            parts.append((call.name, bool(call.label)))
    return digest_of(parts)


def digest_of(parts: object) -> bytes:
    """Get a short key for an outline or a shape."""
    return hashlib.blake2b(msgspec.json.encode(parts), digest_size=16).digest()


def _tags(text: str) -> str | list[str]:
    """A blank text as it is, and of any other only the tags."""
    return _TAG.findall(text) if has_words(text) else text
