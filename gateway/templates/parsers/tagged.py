"""The usual shape of a reply: reasoning between two tags, then text, then calls."""

from gateway.templates.parsers.base import Delta, Parsed, Passage
from gateway.templates.parsers.calls import CallSyntax
from recorder.messages import Schemas


class TaggedParser:
    """Reasoning and text are handed on as they come. From the first call on, the reply is read at its end."""

    def __init__(
        self, reasoning: tuple[str, str] | None, syntax: CallSyntax | None, schemas: Schemas, in_reasoning: bool
    ) -> None:
        self._open, self._close = reasoning or ("", "")
        self._syntax = syntax if schemas else None
        self._schemas = schemas
        self._reasoning = Passage(self._close, trim_start=True)
        self._text = Passage(self._syntax.first_marker if self._syntax else None, trim_start=bool(reasoning))
        self._undecided = ""
        self._calls: list[str] = []
        self._step = self._in_reasoning if in_reasoning else self._at_start if reasoning else self._in_text

    def feed(self, text: str) -> list[Delta]:
        return [delta for delta in self._step(text) if delta.text]

    def finish(self) -> Parsed:
        if self._step == self._in_reasoning:
            reasoning = (self._reasoning.text + self._reasoning.held).rstrip("\n")
            return Parsed(reasoning, "", (), int(bool(self._syntax and self._syntax.first_marker in reasoning)))
        reasoning, tail = self._reasoning.text, "".join(self._calls)
        verbatim = self._undecided + self._text.text + self._text.held + tail
        if not (self._syntax and tail):
            return Parsed(reasoning, verbatim, (), 0)
        calls, between, malformed = self._syntax.find(tail, self._schemas)
        if not calls:
            return Parsed(reasoning, verbatim, (), max(malformed, 1))
        return Parsed(reasoning, "\n".join(filter(None, [self._text.text, *between])), tuple(calls), malformed)

    def _at_start(self, piece: str) -> list[Delta]:
        piece, self._undecided = (self._undecided + piece).lstrip("\n"), ""
        if piece.startswith(self._open):
            self._step = self._in_reasoning
            return self._step(piece.removeprefix(self._open))
        if self._open.startswith(piece):
            self._undecided = piece
            return []
        self._step = self._in_text
        return self._step(piece)

    def _in_reasoning(self, piece: str) -> list[Delta]:
        certain, rest = self._reasoning.feed(piece)
        if rest is None:
            return [Delta("reasoning", certain)]
        self._step = self._in_text
        return [Delta("reasoning", certain), *self._step(rest.removeprefix(self._close))]

    def _in_text(self, piece: str) -> list[Delta]:
        certain, rest = self._text.feed(piece)
        if rest is not None:
            self._step = self._in_calls
            self._step(rest)
        return [Delta("text", certain)]

    def _in_calls(self, piece: str) -> list[Delta]:
        self._calls.append(piece)
        return []
