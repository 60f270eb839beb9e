"""The ids between a stream's last sampled token and its next reply, and that reply's start if the harness wrote one.

Such a prefill is a last message of the assistant's: always in Messages, and with `continue_final_message` in Chat
Completions. It has mask 0, and can't hold calls or go with a grammar. A reply that was cut can be sent back whole as a
prefill, with or without more text, and goes on in its stream.

Each seam is also rendered after a shortened copy of the history, unless a similar one has passed. If the two disagree
the template drifts, as the original DeepSeek-R1's does. Drift that depends on plain words can go unnoticed.
"""

import secrets
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum, auto
from functools import partial

from msgspec import structs

from gateway.errors import InvalidRequest
from gateway.sessions.matching import Match
from gateway.templates.fitting import Unfinished
from gateway.templates.inputs import TemplateInputs
from gateway.templates.model import ChatModel
from gateway.templates.parsers.base import Delta, Parsed, Parser, unfinished
from recorder.messages import Message, Schemas
from recorder.terms import Event, FinishReason
from recorder.tree import shown_messages
from recorder.turn import TokenIds, Turn, pack_ids

Encode = Callable[[str], TokenIds]

_TURNS_IN_A_SKETCH = 3  # The check for drift renders no more of a stream's end.
_END_OF_PREFILL = f"p{secrets.token_hex(8)}"
_FIRST_WORD = "…"  # It stands for the prefill when a parser is started, and begins no marker of any family.


class Prefill(StrEnum):
    """The part of a reply in which a prompt ends. The turn's provenance has it under `prefill`.

    The harness wrote the reply's start. That start is context, and isn't trained.
    """

    REASONING = auto()
    TEXT = auto()


def prefill_of(model: ChatModel, start: Message) -> Prefill | None:
    """Where the model goes on after the `start` of a reply. None if that is empty, and so changes nothing."""
    if _open_reasoning(model, start) is not None:
        return Prefill.REASONING
    return Prefill.TEXT if start.text or start.reasoning else None


def render_prefilled(model: ChatModel, messages: Sequence[Message], render: Callable[[Sequence[Message]], str]) -> str:
    """Render messages of which the last is the start of a reply, and stop where that ends.

    `render` writes messages up to where a next reply would begin, as an opening or as a seam.
    """
    *earlier, start = messages
    if prefill_of(model, start) is None:
        return render(earlier)
    reasoning = _open_reasoning(model, start)
    if reasoning is not None and model.family.reasoning:
        text = render(earlier)
        begin, _ = model.family.reasoning
        if text.rstrip().endswith(begin):
            return text + model.vocabulary.guard(reasoning.lstrip("\n"))
        return text + begin + model.vocabulary.guard(reasoning)

    marked = Unfinished("assistant", start.text + _END_OF_PREFILL, start.reasoning)
    text, found, _ = render([*earlier, marked]).partition(_END_OF_PREFILL)
    if not found:
        raise InvalidRequest("The chat template doesn't print a last message of the assistant's, so it can't go on.")
    return _outside_reasoning(model, text, start)


def _outside_reasoning(model: ChatModel, text: str, start: Message) -> str:
    """Some templates open the reasoning before a last reply, whose text would then be continued as reasoning."""
    if not model.family.reasoning:
        return text
    begin, end = model.family.reasoning
    before, found, words = text.rpartition(begin)
    if found and end not in words and words.strip() == model.vocabulary.guard(start.text).strip():
        return before + begin + end + "".join(model.family.before_answer) + words.lstrip("\n")
    return text


def _joined(model: ChatModel, start: Message, rest: Message) -> Message:
    """One reply out of its start and its rest."""
    reasoning = _open_reasoning(model, start)
    if reasoning is not None:
        start = Message("assistant", reasoning=reasoning)
    return Message("assistant", start.text + rest.text, start.reasoning + rest.reasoning, start.calls + rest.calls)


def parser_after(model: ChatModel, prompt: TokenIds, schemas: Schemas, prefill: Prefill | None) -> Parser:
    """Make the parser for what is sampled after `prompt`, which may end in a `prefill`."""
    if prefill is None:
        return model.parser(prompt, schemas)
    tags = model.family.reasoning
    after_reasoning, before_text = model.family.before_answer
    if prefill is Prefill.REASONING and tags:
        lead = tags[0]
    elif tags:
        lead = "".join(tags) + after_reasoning + before_text
    else:
        lead = before_text
    return _StartedParser(model.parser(pack_ids(()), schemas), lead, prefill)


class _StartedParser:
    """A parser that has been led into the middle of a reply, and gives only what comes after that."""

    def __init__(self, parser: Parser, lead: str, prefill: Prefill) -> None:
        self._prefill = prefill
        self._parser = parser
        parser.feed(lead + _FIRST_WORD)

    def feed(self, text: str) -> list[Delta]:
        return self._parser.feed(text)

    def finish(self) -> Parsed:
        parsed = self._parser.finish()
        if self._prefill is Prefill.REASONING:
            return replace(parsed, reasoning=parsed.reasoning.removeprefix(_FIRST_WORD))
        return replace(parsed, text=parsed.text.removeprefix(_FIRST_WORD))


def _open_reasoning(model: ChatModel, start: Message) -> str | None:
    """The reasoning in which the start of a reply breaks off, or None if it doesn't end inside any."""
    if not model.family.reasoning:
        return None
    if start.reasoning and not start.text:
        return start.reasoning
    begin, end = model.family.reasoning
    text = start.text.lstrip()
    if text.startswith(begin) and end not in text:
        return text.removeprefix(begin)
    return None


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
            history[-1] = _joined(model, history[-1], context[0])
            context = context[1:]
        history += context
        reply = _with_stop_string(turn)
        if "prefill" in turn.provenance:
            reply = _joined(model, history.pop(), reply)
        history.append(reply)
        was_cut = bool(turn.stop_string) or (turn.finish_reason is not FinishReason.STOP and not reply.calls)
    return history


def whole_conversation(model: ChatModel, match: Match, *, as_shown: bool = False) -> list[Message]:
    """The history that a request continues, and then its new messages."""
    history = _whole_history(model, match.path, as_shown=as_shown)
    new = match.new
    if match.extends_reply:
        history[-1] = _joined(model, history[-1], new[0])
        new = new[1:]
    is_in_pieces = len(match.conversation) > 1 and match.conversation[-2].role == "assistant"
    if match.prefill and not (new or is_in_pieces):  # Only the harness's own text says if the reasoning has ended.
        history[-1] = match.prefill
    return [*history, *new]


def _with_stop_string(turn: Turn) -> Message:
    reply = turn.reply
    if not turn.stop_string or reply.calls or (reply.reasoning and not reply.text):
        return reply
    return structs.replace(reply, text=reply.text + turn.stop_string)
