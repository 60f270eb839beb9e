"""The rule for whatever the model can't be shown, such as a broken image or a PDF.

The policy may open any file, and that mustn't end its episode. So it reads a short note in the file's place. The one
exception is the task itself: there the cause is a mistake in the data, and the request is refused before anything is
sampled.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from string import Template

from gateway.errors import GatewayError, InvalidRequest
from gateway.images.sent import message_of
from recorder.images import Image
from recorder.messages import Message
from recorder.terms import Event
from recorder.tree import Tree

NO_VISION = "[An image is left out here, because you can't see images.]"


@dataclass(frozen=True, slots=True)
class Note:
    """What stands in for one attachment."""

    text: str
    """What the model reads. It is the same in every replay, or the stream would fork."""
    complaint: str
    """What the harness is told if the task has the attachment. `$number` and `$message` stand for its place."""
    error: type[GatewayError] = InvalidRequest
    event: Event = Event.IMAGE_PASSED_OVER

    @classmethod
    def of(cls, fault: str, remedy: str = "", error: type[GatewayError] = InvalidRequest) -> "Note":
        """Make the note for an image with some `fault`, such as "is corrupt"."""
        complaint = f"Image $number of $message {fault}. {remedy}"
        return cls(f"[An image is left out here, because it {fault}.]", complaint.strip(), error)

    def refusal(self, number: int, message: str) -> GatewayError:
        """Make the error for a task that has the attachment, as the one of this `number` in the named `message`."""
        return self.error(Template(self.complaint).safe_substitute(number=number, message=message))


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
