"""The ids between a stream's last sampled token and its next reply."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from msgspec.structs import replace

from gateway.templates.inputs import TemplateInputs
from gateway.templates.model import ChatModel
from gateway.turn.prefill import Prefill, prefill_of, render_prefilled
from recorder.messages import Message
from recorder.terms import Event
from recorder.tree import shown_messages
from recorder.turn import TokenIds, Turn

Encode = Callable[[str], TokenIds]

_TURNS_IN_A_SKETCH = 3  # The check for drift renders no more of a stream's end.


@dataclass(frozen=True, slots=True)
class Seam:
    """What follows the turns in `path`: the end of the last reply, and then the messages in `new`.

    Args:
        extends_reply: The first new message is text that the harness added to the last reply.
        is_prefilled: The conversation ends inside the reply that is to be sampled.
    """

    model: ChatModel
    path: Sequence[Turn]
    new: Sequence[Message]
    extends_reply: bool
    is_prefilled: bool

    @property
    def prefill(self) -> Prefill | None:
        """The part of a reply in which the seam ends, if it does."""
        if not self.is_prefilled:
            return None
        if self._messages:
            return prefill_of(self.model, self._messages[-1])
        has_answer = self.extends_reply and self.new[0].text.strip()
        return Prefill.REASONING if self._missing_reasoning_end() and not has_answer else Prefill.TEXT

    def ids(self, inputs: TemplateInputs, encode: Encode, events: Counter[str]) -> TokenIds:
        """Render the seam and encode it. `events` counts what is noticed on the way."""
        last_sampled = int(self.path[-1].token_ids[-1])
        was_cut = last_sampled not in self.model.stop_ids
        if self.is_prefilled and not self._messages:
            return self._within_a_reply(self._added_text(), encode)

        seam = self._text(inputs, events)
        end_of_reasoning = self._missing_reasoning_end() if was_cut else ""
        if self.extends_reply:
            return self._within_a_reply(self._added_text() + seam, encode)
        if not seam.startswith(end_of_reasoning):
            seam = end_of_reasoning + seam

        # The closer is encoded even when it is dropped, or some vocabularies would start what follows with a space.
        token_ids = encode(seam)
        if token_ids[0] == last_sampled:
            return token_ids[1:]
        if not was_cut:
            events[Event.UNEXPECTED_STOP_TOKEN] += 1
        return token_ids

    @property
    def _messages(self) -> Sequence[Message]:
        return self.new[1:] if self.extends_reply else self.new

    def _text(self, inputs: TemplateInputs, events: Counter[str]) -> str:
        history = shown_messages(self.path)
        if any(turn.stop_string or "prefill" in turn.provenance for turn in self.path[-_TURNS_IN_A_SKETCH:]):
            history = _with_whole_replies(history)
        render = partial(self._render, history, inputs, events)
        if self.is_prefilled:
            return render_prefilled(self.model, self._messages, render)
        return render(self._messages)

    def _render(
        self, history: Sequence[Message], inputs: TemplateInputs, events: Counter[str], messages: Sequence[Message]
    ) -> str:
        seam = self.model.renderer.seam(history, messages, inputs, events)
        if self.model.renderer.drifts(history, messages, seam, inputs):
            events[Event.TEMPLATE_DRIFT] += 1
        return seam

    def _added_text(self) -> str:
        """What the harness added to the last reply, less what the token that ended a stop string already holds."""
        if not self.extends_reply:
            return ""
        cut = self.path[-1]
        added = self.new[0]
        text = added.text
        if cut.stop_string:
            _, _, after_stop_string = self.model.vocabulary.decode(cut.token_ids.tolist()).rpartition(cut.stop_string)
            text = text.removeprefix(after_stop_string)
        guard = self.model.vocabulary.guard
        end_of_reasoning = self._missing_reasoning_end()
        if not end_of_reasoning:
            return guard(text)
        if not text.strip():
            return guard(added.reasoning)
        return guard(added.reasoning) + end_of_reasoning + "".join(self.model.family.before_answer) + guard(text)

    def _within_a_reply(self, text: str, encode: Encode) -> TokenIds:
        """Encode text behind a control token that is then dropped, or some vocabularies would start it with a space."""
        token = self.model.vocabulary.decode([min(self.model.stop_ids)])
        return encode(token + text)[len(encode(token)) :]

    def _missing_reasoning_end(self) -> str:
        """The marker that ends reasoning, if the last turn was cut inside its reasoning. Otherwise nothing."""
        model = self.model
        cut = self.path[-1]
        if not model.family.reasoning:
            return ""
        begin, end = model.family.reasoning
        text = model.vocabulary.decode(cut.token_ids.tolist())
        if "prefill" in cut.provenance:
            began = cut.provenance["prefill"] == Prefill.REASONING
        else:
            began = model.opens_reasoning(cut.context.token_ids) or text.lstrip("\n").startswith(begin)
        if began and end not in text:
            return end
        return ""


def _with_whole_replies(history: Sequence[Message]) -> list[Message]:
    """A reply is one message to the template, with whatever a harness put before it or added to it."""
    whole: list[Message] = []
    for message in history:
        if whole and whole[-1].role == message.role == "assistant" and not whole[-1].calls:
            start = whole.pop()
            message = replace(message, text=start.text + message.text, reasoning=start.reasoning + message.reasoning)
        whole.append(message)
    return whole
