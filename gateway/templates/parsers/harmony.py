"""gpt-oss's shape of a reply: messages in a row, each with a header that names its channel or its recipient."""

import re
from typing import Literal

from gateway.templates.parsers.base import Delta, Parsed, Passage
from gateway.templates.parsers.json_calls import json_call
from recorder.messages import Call, Schemas

_BODY, _END = "<|message|>", "<|end|>"
_RECIPIENT = re.compile(r"\bto=(?:functions\.)?([^\s<]+)")


class HarmonyParser:
    def __init__(self, _reasoning: object, _syntax: object, schemas: Schemas, _in_reasoning: bool) -> None:
        self._schemas = schemas
        self._header: str | None = None
        """Of the message whose body is being read. None while a header is."""
        self._kind: Literal["reasoning", "text"] | None = None
        self._recipient = ""
        self._passage = Passage(_BODY, trim_start=False)
        self._said: dict[str, list[str]] = {"reasoning": [], "text": []}
        self._calls: list[Call] = []
        self._malformed = 0

    def feed(self, text: str) -> list[Delta]:
        deltas = []
        for piece in re.split(r"(?<=\|>)", text):  # Short pieces, or each message would copy all that follows it.
            rest: str | None = piece
            while rest:
                certain, rest = self._passage.feed(rest)
                deltas += self._say(self._kind, certain)
                if rest is not None:
                    rest = rest.removeprefix(_BODY if self._header is None else _END)
                    deltas += self._begin_body() if self._header is None else self._end_body()
        return deltas

    def finish(self) -> Parsed:
        if self._header is not None:
            self._end_body()
        elif (unfinished := self._read()).removeprefix("<|start|>assistant"):
            self._malformed += bool(self._schemas and _RECIPIENT.search(unfinished))
            self._say_apart("text", unfinished)
        reasoning, text = ("".join(self._said[kind]) for kind in ("reasoning", "text"))
        return Parsed(reasoning, text, tuple(self._calls), self._malformed)

    def _read(self) -> str:
        return self._passage.text + self._passage.held

    def _begin_body(self) -> list[Delta]:
        self._header, self._passage = self._read(), Passage(_END, trim_start=False)
        recipient = _RECIPIENT.search(self._header)
        self._recipient = recipient[1] if recipient else ""
        self._kind = None if recipient else "reasoning" if "<|channel|>analysis" in self._header else "text"
        return self._say_apart(self._kind, "")

    def _end_body(self) -> list[Delta]:
        deltas = self._say(self._kind, self._passage.held)
        if self._recipient and self._schemas and (call := json_call(self._recipient, self._read())):
            self._calls.append(call)
        elif self._recipient:
            self._malformed += bool(self._schemas)
            deltas += self._say_apart("text", f"{self._header}{_BODY}{self._read()}")
        self._header, self._kind, self._passage = None, None, Passage(_BODY, trim_start=False)
        return deltas

    def _say_apart(self, kind: Literal["reasoning", "text"] | None, text: str) -> list[Delta]:
        """Messages of one kind are set apart by a newline."""
        return self._say(kind, f"\n{text}" if kind and self._said[kind] else text)

    def _say(self, kind: Literal["reasoning", "text"] | None, text: str) -> list[Delta]:
        if not (kind and text):
            return []
        self._said[kind].append(text)
        return [Delta(kind, text)]
