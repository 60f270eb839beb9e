"""The ids between a stream's last sampled token and its next reply."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from msgspec.structs import replace

from gateway.sessions.matching import Match
from gateway.templates.inputs import TemplateInputs
from gateway.templates.model import ChatModel
from gateway.templates.parsers.base import unfinished
from gateway.turn.prefill import Prefill, joined, prefill_of, render_prefilled
from recorder.messages import Message
from recorder.terms import Event, FinishReason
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
        if self.extends_reply:
            added = self._added_text()
            ending = "" if self.path[-1].reply.calls else self.model.renderer.answer_ending(inputs)
            return self._within_a_reply(added + self._unwritten(ending, added) + seam, encode)
        if was_cut and (ending := self._missing_ending(seam, inputs)):
            return self._within_a_reply(ending + seam, encode)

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
            history = _whole_history(self.model, self.path, as_shown=True)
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
        whitespace = sampled[len(sampled.rstrip()) :]
        text = self._added.text
        if cut.stop_string:
            _, _, after_stop_string = sampled.rpartition(cut.stop_string)
            text = text.removeprefix(after_stop_string)
        guard = self.model.vocabulary.guard
        end_of_reasoning = self._missing_reasoning_end()
        if not end_of_reasoning:
            return guard(text if cut.reply.text or cut.reply.calls else _without_overlap(whitespace, text))
        reasoning = guard(_without_overlap(whitespace, self._added.reasoning))
        if not self._messages and self.prefill is Prefill.REASONING:
            return reasoning
        return reasoning + end_of_reasoning + "".join(self.model.family.before_answer) + guard(text)

    def _within_a_reply(self, text: str, encode: Encode) -> TokenIds:
        """Encode text behind a control token that is then dropped, or some vocabularies would start it with a space."""
        token = self.model.vocabulary.decode([min(self.model.stop_ids)])
        return encode(token + text)[len(encode(token)) :]

    def _missing_ending(self, seam: str, inputs: TemplateInputs) -> str:
        """What the last reply, which was cut, lacks before the closer with which `seam` begins."""
        cut = self.path[-1]
        ending = self.model.renderer.answer_ending(inputs)
        end_of_reasoning = self._missing_reasoning_end()
        if end_of_reasoning and ending.strip():  # The ending closes an answer, so an empty one has to be opened.
            return end_of_reasoning + "".join(self.model.family.before_answer) + ending
        if end_of_reasoning:
            return "" if seam.startswith(end_of_reasoning) else end_of_reasoning
        if cut.reply.calls or not ending:
            return ""
        return self._unwritten(ending, self.model.vocabulary.decode(cut.token_ids.tolist()))

    def _unwritten(self, ending: str, text: str) -> str:
        """The rest of `ending`, if `text` already ends with its first tokens."""
        token_ids = self.model.vocabulary.encode(ending).tolist()
        for count in range(len(token_ids), 0, -1):
            written = self.model.vocabulary.decode(token_ids[:count])
            if text.endswith(written):
                return ending.removeprefix(written)
        return ending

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


def _without_overlap(whitespace: str, added: str) -> str:
    """Take off the start of `added` whatever it repeats of the `whitespace` that was sampled."""
    return "" if whitespace.endswith(added) else added[unfinished(whitespace, added) :]


def _whole_history(model: ChatModel, path: Sequence[Turn], *, as_shown: bool) -> list[Message]:
    """The messages along a path, as the model read them or else as the harness replays them.

    A reply has its prefill, the stop string that cut it, and whatever the harness added to it.
    """
    history: list[Message] = []
    was_cut = False
    for turn in path:
        context = turn.context.shown if as_shown else turn.context.replayed
        if was_cut and context and context[0].role == "assistant":
            history[-1] = joined(model, history[-1], context[0])
            context = context[1:]
        history += context
        reply = _with_stop_string(turn)
        if "prefill" in turn.provenance:
            reply = joined(model, history.pop(), reply)
        history.append(reply)
        was_cut = bool(turn.stop_string) or (turn.finish_reason is not FinishReason.STOP and not reply.calls)
    return history


def whole_conversation(model: ChatModel, match: Match, *, as_shown: bool = False) -> list[Message]:
    """The history that a request continues, and then its new messages."""
    history = _whole_history(model, match.path, as_shown=as_shown)
    new = match.new
    if match.extends_reply:
        history[-1] = joined(model, history[-1], new[0])
        new = new[1:]
    is_in_pieces = len(match.conversation) > 1 and match.conversation[-2].role == "assistant"
    if match.prefill and not (new or is_in_pieces):  # Only the harness's own text says if the reasoning has ended.
        history[-1] = match.prefill
    return [*history, *new]


def _with_stop_string(turn: Turn) -> Message:
    reply = turn.reply
    if not turn.stop_string or reply.calls or (reply.reasoning and not reply.text):
        return reply
    return replace(reply, text=reply.text + turn.stop_string)
