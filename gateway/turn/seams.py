"""The ids between a stream's last sampled token and its next reply."""

import os
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from gateway.templates.inputs import TemplateInputs
from gateway.templates.model import ChatModel
from gateway.turn.history import whole_history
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
        start: The harness's last message, if that is the start of the reply which is to be sampled.
    """

    model: ChatModel
    path: Sequence[Turn]
    new: tuple[Message, ...]
    extends_reply: bool = False
    start: Message | None = None

    @property
    def prefill(self) -> Prefill | None:
        """The part of a reply in which the seam ends, if it does."""
        if not self.start:
            return None
        if self._messages:
            return prefill_of(self.model, self._messages[-1])
        has_answer = prefill_of(self.model, self.start) is Prefill.TEXT
        return Prefill.REASONING if self._missing_reasoning_end() and not has_answer else Prefill.TEXT

    @property
    def reopens_reasoning(self) -> bool:
        """Whether the prefill takes up reasoning that the last reply has ended, so that it can't follow that reply."""
        if not self.start or self._messages or self._missing_reasoning_end():
            return False
        return bool(self._added.reasoning.strip()) or prefill_of(self.model, self.start) is Prefill.REASONING

    def ids(self, inputs: TemplateInputs, encode: Encode, events: Counter[str]) -> TokenIds:
        """Render the seam and encode it. `events` counts what is noticed on the way."""
        last_sampled = int(self.path[-1].token_ids[-1])
        was_cut = last_sampled not in self.model.stop_ids
        if self.start and not self._messages:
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

    @property
    def _added(self) -> Message:
        return self.new[0] if self.extends_reply else Message("assistant")

    def _text(self, inputs: TemplateInputs, events: Counter[str]) -> str:
        if any(turn.stop_string or "prefill" in turn.provenance for turn in self.path[-_TURNS_IN_A_SKETCH:]):
            history = whole_history(self.model, self.path, as_shown=True)
        else:
            history = shown_messages(self.path)
        render = partial(self._render, history, inputs, events)
        if self.start:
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
        """What the harness added to the last reply, less what the sampled tokens already hold."""
        cut = self.path[-1]
        sampled = self.model.vocabulary.decode(cut.token_ids.tolist())
        text = self._added.text
        if cut.stop_string:
            _, _, after_stop_string = sampled.rpartition(cut.stop_string)
            text = text.removeprefix(after_stop_string)
        guard = self.model.vocabulary.guard
        end_of_reasoning = self._missing_reasoning_end()
        if not end_of_reasoning:
            return guard(text if cut.reply.text else _without_overlap(sampled, text))
        reasoning = guard(_without_overlap(sampled, self._added.reasoning))
        if not self._messages and self.prefill is Prefill.REASONING:
            return reasoning
        return reasoning + end_of_reasoning + "".join(self.model.family.before_answer) + guard(text)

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


def _without_overlap(sampled: str, added: str) -> str:
    """Take off `added` whatever it repeats of the whitespace with which `sampled` ends."""
    whitespace = sampled[len(sampled.rstrip()) :]
    return added.removeprefix(os.path.commonprefix([whitespace, added]))
