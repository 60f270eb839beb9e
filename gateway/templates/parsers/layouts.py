"""The layouts of the families whose replies are blocks in a row."""

import re
from collections.abc import Mapping

from gateway.templates.parsers.blocks import Kind, Layout

_RECIPIENT = re.compile(r"\bto=([^\s<]+)")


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
