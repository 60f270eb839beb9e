"""Parses Llama's replies, which are either text, or one call with no tags around it."""

from gateway.templates.parsers.base import Delta, Parsed
from gateway.templates.parsers.calls import CallSyntax
from recorder.messages import Schemas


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
