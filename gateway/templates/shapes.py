"""Tells which turns a template treats alike, so that the drift check needn't render each of them.

A turn's *shape* is everything that the template is given, except for the words of replies and tool results and the
spelling of call ids. Of those words it keeps what templates look at: whether there are any, and their tags, such as
`</think>`. What users and system prompts say is kept as it is, since switches such as `/no_think` are written there.
"""

import hashlib
import re
from collections.abc import Sequence

import msgspec

from gateway.templates.inputs import TemplateInputs
from recorder.messages import Message

_TAG = re.compile(r"<[^<>\s]{1,40}>")


def shape_of(history: Sequence[Message], messages: Sequence[Message], inputs: TemplateInputs) -> bytes:
    """Get a digest of the shape of a turn, in which `messages` follow `history`."""
    parts: list[object] = [inputs.tools, inputs.arguments, len(history)]
    place_of_call: dict[str, int] = {}
    for message in (*history, *messages):
        if message.role in ("system", "user"):
            parts.append(message)
            continue
        answered = place_of_call.get(message.call_id)
        parts.append((message.role, _outline(message.text), _outline(message.reasoning), answered, len(message.images)))
        for call in message.calls:
            place_of_call[call.id] = len(parts)
            parts.append((call.name, bool(call.label)))
    return hashlib.blake2b(msgspec.json.encode(parts), digest_size=16).digest()


def _outline(text: str) -> str | list[str]:
    """A blank text as it is, and of any other only the tags."""
    if not text or text.isspace():
        return text
    return _TAG.findall(text)
