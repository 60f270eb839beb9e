"""Attachments as a harness sent them: images, and any other part of a message that isn't text.

An API's translation only finds them. Whether the model is shown one, or a note in its place, is decided afterwards.
"""

import secrets
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from string import Template
from typing import Any

import msgspec
import xxhash
from msgspec.structs import replace

from gateway.errors import GatewayError, InvalidRequest
from recorder.messages import Image, Message, Role
from recorder.terms import Event
from recorder.tree import Tree

_SEED = secrets.randbits(64)  # The hash isn't cryptographic, so it at least differs in each process.
NO_VISION = "[An image is left out here, because you can't see images.]"
_MARK = f"i{secrets.token_hex(8)}"  # No harness can know it.


class ImageJson:
    """The JSON that holds one image, as a view of the request's body.

    It is a URL or an object with a `url`, or with `is_base64` a string that is nothing but the file's base64.
    """

    def __init__(self, json: msgspec.Raw, *, is_base64: bool = False) -> None:
        self.json = json
        self.is_base64 = is_base64

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ImageJson) and self.json == other.json

    def fingerprint(self) -> bytes:
        """A hash by which a replayed image is known without decoding it."""
        return xxhash.xxh3_128_digest(memoryview(self.json), _SEED)


class Attachment(Image, frozen=True, kw_only=True):
    """A part that hasn't been read yet. It stands among its message's images until an `ImageReader` replaces it."""

    kind: str
    """Its type in the harness's API."""
    source: ImageJson | None
    """None unless it is an image."""


def attachment(kind: str, source: ImageJson | None = None) -> Attachment:
    """Make the attachment for a part of the type `kind`."""
    return Attachment("", 0, 0, kind=kind, source=source)


def message_of(role: Role, parts: Iterable[str | Image], call_id: str = "") -> Message:
    """Make a message of texts and images. Texts that follow one another each get a line, as in any message."""
    pieces: list[str] = []
    images = []
    length = 0
    follows_text = False
    for part in parts:
        if isinstance(part, Image):
            images.append(replace(part, offset=length))
            follows_text = False
        elif part:
            pieces.append(f"\n{part}" if follows_text else part)
            length += len(pieces[-1])
            follows_text = True
    return Message(role, "".join(pieces), call_id=call_id, images=tuple(images))


@dataclass(frozen=True, slots=True)
class Note:
    """What stands in for one attachment.

    The policy may open any file, and that mustn't end its episode. So it reads a short note in the file's place. The
    one exception is the task itself: there the cause is a mistake in the data, and the request is refused before
    anything is sampled.
    """

    text: str
    """What the model reads. It is the same in every replay, or the stream would fork."""
    complaint: str
    """What the harness is told if the task has the attachment. `$number` and `$message` stand for its place."""
    error: type[GatewayError] = InvalidRequest
    event: Event = Event.IMAGE_PASSED_OVER

    @classmethod
    def of(cls, fault: str, remedy: str = "", error: type[GatewayError] = InvalidRequest) -> "Note":
        """Make the note for an image with some `fault`, such as "is corrupt". Only the harness is told the `remedy`."""
        complaint = f"Image $number of $message {fault}. {remedy}"
        return cls(f"[An image is left out here, because it {fault}.]", complaint.strip(), error)

    def refusal(self, number: int, message: str) -> GatewayError:
        """Make the error for a task that has the attachment, as the one of this `number` in the named `message`."""
        return self.error(Template(self.complaint).safe_substitute(number=number, message=message))


class UnusableImage(Exception):
    """An image can't be shown to the model. It takes the arguments of `Note.of`."""

    def __init__(self, fault: str, remedy: str = "") -> None:
        super().__init__(fault)
        self.note = Note.of(fault, remedy)


def with_parts(message: Message, images: Iterable[Image | str]) -> Message:
    """The message with each of its images replaced, by another or by the text of a note."""
    replacements = iter(images)
    parts = [part if isinstance(part, str) else next(replacements) for part in message.parts()]
    return message_of(message.role, parts, message.call_id)


def task_length(tree: Tree, conversation: Sequence[Message]) -> int:
    """How many of a request's first messages are the task, on which the policy can have had no effect.

    Once it is at work, none is: a sub-agent's conversation, or a compacted one, may begin with what it has opened.
    One reply without calls doesn't show that, since some harnesses ask for a title before they send the task.
    """
    first_turns = list(islice((turn for turn in tree if not turn.is_helpers), 2))
    if len(first_turns) == 2 or any(turn.reply.calls for turn in first_turns):
        return 0
    replies = (index for index, message in enumerate(conversation) if message.role == "assistant")
    return next(replies, len(conversation))


def start_of_news(messages: Sequence[Message]) -> int:
    """The index of the first message after the last reply. Notes are counted from there on, and so once each."""
    for index in reversed(range(len(messages) - 1)):  # A last message of the assistant's is a prefill.
        if messages[index].role == "assistant":
            return index + 1
    return 0


def with_marks(message: Message) -> Message:
    """The message with a mark in its text at each image. It can then be labelled, wrapped or joined like any text."""
    text = "".join(part if isinstance(part, str) else _MARK for part in message.parts())
    return replace(message, text=text, images=())


def has_marks(text: str) -> bool:
    """Whether a message's text has the mark of an image."""
    return _MARK in text


def template_parts(text: str) -> list[dict[str, Any]]:
    """A message's text as the list of parts that a vision model's template takes, with an image at each mark."""
    parts: list[dict[str, Any]] = []
    for index, piece in enumerate(text.split(_MARK)):
        if index:
            parts.append({"type": "image"})
        if piece:
            parts.append({"type": "text", "text": piece})
    return parts or [{"type": "text", "text": ""}]
