"""Parses gpt-oss's replies, which are messages in a row, each with a header that names its channel or recipient."""

import re
from typing import Literal

from gateway.templates.parsers.base import Delta, Parsed, Passage
from gateway.templates.parsers.json_calls import json_call
from recorder.messages import Call, Schemas

_Kind = Literal["reasoning", "text"]

_BODY = "<|message|>"
_END = "<|end|>"
_RECIPIENT = re.compile(r"\bto=(?:functions\.)?([^\s<]+)")


class HarmonyParser:
    """Reads a header and a body in turn.

    The body of a message with a recipient is a call, that of the analysis channel is reasoning, and any other is text.
    """

    def __init__(self, _reasoning: object, _syntax: object, schemas: Schemas, _in_reasoning: bool) -> None:
        self._schemas = schemas
        self._header: str | None = None
        """The header of the message whose body is being read. It is None while a header is being read."""
        self._kind: _Kind | None = None
        """What is being read. It is None in a header or a call, neither of which is streamed."""
        self._recipient = ""
        self._passage = Passage(_BODY, trim_start=False)
        self._output: dict[_Kind, list[str]] = {"reasoning": [], "text": []}
        self._calls: list[Call] = []
        self._malformed = 0

    def feed(self, text: str) -> list[Delta]:
        """Take the next piece of the reply, and return the reasoning and text that have become certain."""
        deltas = []
        for piece in re.split(r"(?<=\|>)", text):  # Short pieces, or each message would copy all that follows it.
            while piece:
                certain, rest = self._passage.feed(piece)
                deltas += self._emit(self._kind, certain)
                if rest is None:
                    break
                if self._header is None:
                    piece = rest.removeprefix(_BODY)
                    deltas += self._begin_body()
                else:
                    piece = rest.removeprefix(_END)
                    deltas += self._end_body()
        return deltas

    def finish(self) -> Parsed:
        """Return the whole reply. A header that was cut short is kept as text."""
        if self._header is not None:
            self._end_body()
        else:
            self._keep_cut_header()
        reasoning = "".join(self._output["reasoning"])
        text = "".join(self._output["text"])
        return Parsed(reasoning, text, tuple(self._calls), self._malformed)

    def _passage_text(self) -> str:
        return self._passage.text + self._passage.held

    def _keep_cut_header(self) -> None:
        header = self._passage_text()
        if header in ("", "<|start|>assistant"):
            return
        if self._schemas and _RECIPIENT.search(header):
            self._malformed += 1
        self._emit_on_new_line("text", header)

    def _begin_body(self) -> list[Delta]:
        self._header = self._passage_text()
        self._passage = Passage(_END, trim_start=False)
        recipient = _RECIPIENT.search(self._header)
        self._recipient = recipient[1] if recipient else ""
        if recipient:
            return []
        self._kind = "reasoning" if "<|channel|>analysis" in self._header else "text"
        return self._emit_on_new_line(self._kind, "")

    def _end_body(self) -> list[Delta]:
        deltas = self._end_call() if self._recipient else self._emit(self._kind, self._passage.held)
        self._header = None
        self._kind = None
        self._passage = Passage(_BODY, trim_start=False)
        return deltas

    def _end_call(self) -> list[Delta]:
        """A call that is malformed, or made when no tools are on offer, is kept as text with its header."""
        body = self._passage_text()
        if self._schemas:
            call = json_call(self._recipient, body)
            if call:
                self._calls.append(call)
                return []
            self._malformed += 1
        return self._emit_on_new_line("text", f"{self._header}{_BODY}{body}")

    def _emit_on_new_line(self, kind: _Kind, text: str) -> list[Delta]:
        """Messages of one kind are set apart by a newline."""
        if self._output[kind]:
            text = "\n" + text
        return self._emit(kind, text)

    def _emit(self, kind: _Kind | None, text: str) -> list[Delta]:
        if not (kind and text):
            return []
        self._output[kind].append(text)
        return [Delta(kind, text)]
