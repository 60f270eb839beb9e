"""Parses replies that are blocks in a row, each of which is reasoning, text or calls. In gpt-oss's layout:

<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Yes.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal

from gateway.templates.parsers.base import CallSyntax, Delta, Parsed, unfinished
from recorder.messages import Call, Schemas

Kind = Literal["reasoning", "text", "calls"]
_RECIPIENT = re.compile(r"\bto=([^\s<]+)")


@dataclass(frozen=True, slots=True, kw_only=True)
class Layout:
    """How a family marks the blocks of a reply. It serves as a `Family.parser`.

    Args:
        starts: The markers at which a block's body starts.
        ends: The markers that end a block. No marker may be the beginning of another.
        kind: Tells what a block holds from its header, which is all that precedes its body.
        speaker: What a header begins with. It is None if a header is only its marker, and anything else that stands
            between blocks is text.
    """

    starts: tuple[str, ...]
    ends: tuple[str, ...]
    kind: Callable[[str], Kind]
    speaker: str | None = None

    def __call__(
        self, _tags: object, syntax: CallSyntax | None, schemas: Schemas, in_reasoning: bool
    ) -> "_BlockParser":
        """Make the parser for one reply."""
        return _BlockParser(self, syntax, schemas, in_reasoning)


class _BlockParser:
    """Passes reasoning and text on as they come. Everything from the first call on is held back until the end."""

    def __init__(self, layout: Layout, syntax: CallSyntax | None, schemas: Schemas, in_reasoning: bool) -> None:
        self._layout = layout
        self._syntax = syntax if schemas else None
        self._schemas = schemas
        self._markers = (*layout.starts, *layout.ends)
        self._any_marker = _any_of(*self._markers)
        self._kind: Kind | None = "reasoning" if in_reasoning else None
        """What the block that is being read holds. It is None between blocks."""
        self._header: list[str] = []
        self._held: list[str] = []
        """What has come but isn't read yet: a part of a marker, or everything from the first call's body on."""
        self._output: dict[str, list[str]] = {"reasoning": [], "text": []}
        self._is_new_block = True
        self._deltas: list[Delta] = []
        self._calls: list[Call] = []
        self._malformed = 0

    def feed(self, text: str) -> list[Delta]:
        self._held.append(text)
        self._deltas = []
        if self._kind != "calls":
            self._read_held()
        return self._deltas

    def finish(self) -> Parsed:
        """Return the whole reply. A header that was cut short is kept as text."""
        text = "".join(self._held)
        position = 0
        if self._kind == "calls":
            header = "".join(self._header)
            text = header + text
            position = len(header)
        while self._kind == "calls":
            end = self._take_calls(text, position - len("".join(self._header)))
            position = self._read_markers(text, end)
        self._take_text(text[position:])
        self._end_block()
        reasoning = "".join(self._output["reasoning"])
        return Parsed(reasoning, "".join(self._output["text"]), tuple(self._calls), self._malformed)

    def _read_held(self) -> None:
        text = "".join(self._held)
        rest = text[self._read_markers(text, 0) :]
        certain = 0
        if self._kind != "calls":
            certain = len(rest) - max(unfinished(rest, marker) for marker in self._markers)
            self._take_text(rest[:certain])
        self._held = [rest[certain:]]

    def _read_markers(self, text: str, position: int) -> int:
        """Read through the last marker, or until a block of calls starts. Return the position that is reached."""
        for marker in self._any_marker.finditer(text, position):
            self._take_text(text[position : marker.start()])
            position = marker.end()
            if marker[0] in self._layout.ends:
                self._end_block()
            elif self._kind:
                self._take_text(marker[0])
            else:
                self._header.append(marker[0])
                self._kind = self._layout.kind("".join(self._header))
                self._is_new_block = True
            if self._kind == "calls":
                break
        return position

    def _take_text(self, text: str) -> None:
        if self._kind is None and self._layout.speaker is not None:
            self._header.append(text)
        else:
            self._emit(text)

    def _end_block(self) -> None:
        header = "".join(self._header)
        if self._kind is None and header != self._layout.speaker:  # No body followed, so it may have been no header.
            self._emit(header)
            if self._syntax and self._layout.kind(header) == "calls":
                self._malformed += 1
        self._start_over()

    def _start_over(self) -> None:
        self._kind = None
        self._header = []
        self._is_new_block = True

    def _take_calls(self, text: str, start: int) -> int:
        """Read the block of calls whose header is at `start`, and return where its body ends.

        What is malformed, or is called when no tools are on offer, is kept as text with its header.
        """
        end = self._end_of_calls(text, start)
        if not self._syntax:
            self._emit(text[start:end])
        else:
            # The end marker is shown to the syntax too, for a pattern that looks ahead at it.
            end_marker = self._any_marker.match(text, end)
            block = text[start : end_marker.end() if end_marker else end]
            calls, between, malformed = self._syntax.find(block, self._schemas)
            self._calls += calls
            if not calls:
                self._malformed += max(malformed, 1)
                self._emit(text[start:end])
            elif malformed:
                self._malformed += malformed
                self._emit("\n".join(between))
        self._start_over()
        return end

    def _end_of_calls(self, text: str, position: int) -> int:
        """Find the first end marker that isn't inside a call, where it would be part of a value."""
        openers = [self._syntax.opener] if self._syntax else []
        opener_or_end = _any_of(*self._layout.ends, *openers)
        while found := opener_or_end.search(text, position):
            if not self._syntax or found[0] in self._layout.ends:
                return found.start()
            call = self._syntax.pattern.match(text, found.start())
            position = (call or found).end()
        return len(text)

    def _emit(self, text: str) -> None:
        """Add to the reasoning or the text. Blocks of one kind are set apart by a newline."""
        if not text:
            return
        kind: Literal["reasoning", "text"] = "reasoning" if self._kind == "reasoning" else "text"
        if self._is_new_block and self._output[kind]:
            text = "\n" + text
        self._is_new_block = False
        self._output[kind].append(text)
        self._deltas.append(Delta(kind, text))


def _any_of(*markers: str) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, markers)))


def _by_marker(kinds: Mapping[str, Kind], ends: tuple[str, ...], speaker: str | None = None) -> Layout:
    """Make a layout in which the marker that starts a body says what it holds."""

    def kind(header: str) -> Kind:
        return next((kinds[marker] for marker in kinds if header.endswith(marker)), "text")

    return Layout(starts=tuple(kinds), ends=ends, kind=kind, speaker=speaker)


def _harmony_kind(header: str) -> Kind:
    if _RECIPIENT.search(header):
        return "calls"
    return "reasoning" if "<|channel|>analysis" in header else "text"


def _muse_kind(header: str) -> Kind:
    recipient = _RECIPIENT.search(header)
    if not recipient or recipient[1] in ("user", "commentary"):
        return "text"
    return "reasoning" if recipient[1] == "self" else "calls"


HARMONY = Layout(starts=("<|message|>",), ends=("<|end|>",), kind=_harmony_kind, speaker="<|start|>assistant")

MUSE = Layout(starts=("<|message|>",), ends=("<|eom|>",), kind=_muse_kind, speaker="<|start|>assistant")

INKLING = _by_marker(
    {
        "<|content_thinking|>": "reasoning",
        "<|content_text|>": "text",
        "<|content_invoke_tool_json|>": "calls",
        "<|content_invoke_tool_text|>": "calls",
    },
    ends=("<|end_message|>",),
    speaker="<|message_model|>",
)

SOLAR = _by_marker(
    {"<|think|>": "reasoning", "<|content|>": "text", "<|tool_calls|>": "calls"},
    ends=("<|end|>",),
    speaker="<|begin|>assistant",
)

KIMI_K3 = _by_marker(
    {"<|open|>think<|sep|>": "reasoning", "<|open|>response<|sep|>": "text", "<|open|>tools<|sep|>": "calls"},
    ends=tuple(f"<|close|>{name}<|sep|>" for name in ("think", "response", "tools", "message")),
)

COHERE = _by_marker(
    {"<|START_THINKING|>": "reasoning", "<|START_RESPONSE|>": "text", "<|START_TEXT|>": "text"},
    ends=("<|END_THINKING|>", "<|END_RESPONSE|>", "<|END_TEXT|>"),
)
