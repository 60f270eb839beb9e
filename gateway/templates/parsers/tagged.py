"""Parses the usual reply (reasoning between two tags, then text, then calls), and Llama's, which has no tags."""

from gateway.templates.parsers.base import Delta, Parsed, Passage
from gateway.templates.parsers.calls import CallSyntax
from recorder.messages import Schemas


class TaggedParser:
    """Passes reasoning and text on as they come. Everything from the first call on is held back until the end.

    Args:
        reasoning: The tags that open and close reasoning, if the model reasons.
        syntax: How the model writes calls, if that is known.
        schemas: The tools on offer. With none, what looks like a call is text.
        in_reasoning: Whether the prompt has already opened the reasoning.
    """

    def __init__(
        self, reasoning: tuple[str, str] | None, syntax: CallSyntax | None, schemas: Schemas, in_reasoning: bool
    ) -> None:
        self._open, self._close = reasoning or ("", "")
        self._syntax = syntax if schemas else None
        self._schemas = schemas
        self._reasoning = Passage(self._close, trim_start=True)
        self._text = Passage(self._syntax.first_marker if self._syntax else None, trim_start=bool(reasoning))
        self._blank: list[str] = []
        """The whitespace that the reply starts with. It is text unless a reasoning tag follows."""
        self._undecided = ""
        """What follows that, for as long as it could still become a reasoning tag."""
        self._calls: list[str] = []
        # `_step` is the method that reads the part of the reply which has been reached.
        if in_reasoning:
            self._step = self._in_reasoning
        elif reasoning:
            self._step = self._at_start
        else:
            self._step = self._in_text

    def feed(self, text: str) -> list[Delta]:
        """Take the next piece of the reply, and return the reasoning and text that have become certain."""
        return [delta for delta in self._step(text) if delta.text]

    def finish(self) -> Parsed:
        """Return the whole reply. If none of its calls can be read, they stay in its text just as they were sampled."""
        if self._step == self._in_reasoning:
            return self._unclosed_reasoning()
        if self._step == self._at_start:
            return Parsed("", "".join(self._blank).lstrip("\n") + self._undecided, (), 0)
        reasoning = self._reasoning.text
        tail = "".join(self._calls)
        verbatim = self._text.text + self._text.held + tail
        if not (self._syntax and tail):
            return Parsed(reasoning, verbatim, (), 0)
        calls, between, malformed = self._syntax.find(tail, self._schemas)
        if not calls:
            return Parsed(reasoning, verbatim, (), max(malformed, 1))
        text = "\n".join(piece for piece in (self._text.text, *between) if piece)
        return Parsed(reasoning, text, tuple(calls), malformed)

    def _unclosed_reasoning(self) -> Parsed:
        """A call inside reasoning that never ends isn't made, and counts as malformed."""
        reasoning = (self._reasoning.text + self._reasoning.held).rstrip("\n")
        has_call = self._syntax is not None and self._syntax.first_marker in reasoning
        return Parsed(reasoning, "", (), 1 if has_call else 0)

    def _at_start(self, piece: str) -> list[Delta]:
        piece = self._undecided + piece
        start = piece.lstrip()
        self._blank.append(piece.removesuffix(start))
        if start.startswith(self._open):
            self._step = self._in_reasoning
            return self._step(start.removeprefix(self._open))
        if start.startswith(self._close):  # A model that may choose whether to reason declines like this.
            self._step = self._in_text
            return self._step(start.removeprefix(self._close))
        if self._open.startswith(start) or self._close.startswith(start):
            self._undecided = start
            return []
        self._step = self._in_text
        return self._step("".join(self._blank) + start)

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


class BareParser:
    """Passes text on as it comes, but holds back the whole of a reply whose first character could begin a call."""

    def __init__(self, _reasoning: object, syntax: CallSyntax | None, schemas: Schemas, _in_reasoning: bool) -> None:
        self._syntax = syntax if schemas else None
        self._schemas = schemas
        self._pieces: list[str] = []
        self._is_text: bool | None = None if self._syntax else True
        """None until the first character that isn't whitespace decides it."""

    def feed(self, text: str) -> list[Delta]:
        """Take the next piece of the reply, and return whatever is now known to be text."""
        self._pieces.append(text)
        if self._is_text is None and text.strip():
            self._is_text = text.lstrip()[0] not in "{<"
            text = "".join(self._pieces)
        return [Delta("text", text)] if self._is_text and text else []

    def finish(self) -> Parsed:
        """Read the whole reply as a call, or else as text."""
        text = "".join(self._pieces)
        if not self._syntax:
            return Parsed("", text, (), 0)
        calls, _, malformed = self._syntax.find(text, self._schemas)
        return Parsed("", "" if calls else text, tuple(calls), malformed)
