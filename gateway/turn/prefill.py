"""Prompts that end inside the reply, because the harness wrote its start. That start is context, and isn't trained."""

import secrets
from collections.abc import Callable, Sequence
from dataclasses import replace
from enum import StrEnum, auto

from gateway.errors import InvalidRequest
from gateway.templates.fitting import Unfinished
from gateway.templates.model import ChatModel
from gateway.templates.parsers.base import Delta, Parsed, Parser
from recorder.messages import Message, Schemas
from recorder.turn import TokenIds, pack_ids

_END_OF_PREFILL = f"p{secrets.token_hex(8)}"
_FIRST_WORD = "…"  # It stands for the prefill when a parser is started, and begins no marker of any family.


class Prefill(StrEnum):
    """The part of a reply in which a prompt ends. The turn's provenance has it under `prefill`."""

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


def joined(model: ChatModel, start: Message, rest: Message) -> Message:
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
