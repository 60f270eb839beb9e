"""Llama's shape of a reply: either text, or one call with no tags around it."""

from gateway.templates.parsers.base import Delta, Parsed
from gateway.templates.parsers.calls import CallSyntax
from recorder.messages import Schemas


class BareParser:
    """A reply that begins as a call might is held back until it ends."""

    def __init__(self, _reasoning: object, syntax: CallSyntax | None, schemas: Schemas, _in_reasoning: bool) -> None:
        self._syntax = syntax if schemas else None
        self._schemas = schemas
        self._pieces: list[str] = []
        self._is_text: bool | None = None if self._syntax else True

    def feed(self, text: str) -> list[Delta]:
        self._pieces.append(text)
        if self._is_text is None and text.strip():
            self._is_text = text.lstrip()[0] not in "{<"
            text = "".join(self._pieces)
        return [Delta("text", text)] if self._is_text and text else []

    def finish(self) -> Parsed:
        text = "".join(self._pieces)
        calls, _, malformed = self._syntax.find(text, self._schemas) if self._syntax else ([], [], 0)
        return Parsed("", "" if calls else text, tuple(calls), malformed)
