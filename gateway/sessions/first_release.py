"""How version 0.1.0 read requests, so that a session which it left open goes on in the same stream."""

from gateway.request import Request
from recorder.messages import Message, Tool
from recorder.session import SessionRecord

_TOOL_REFERENCE = "Found the tool "


def began(record: SessionRecord) -> bool:
    """Whether that version began the session. A record holds every option that its gateway knew."""
    return "on_edit" not in record.options


def same_text(recorded: Message, replayed: Message) -> bool:
    """That version put text parts end to end, and gave only the name of a tool to which a result refers."""
    if replayed.images:
        return False
    if recorded.role == "tool" and _TOOL_REFERENCE in recorded.text:
        return _TOOL_REFERENCE in replayed.text
    return recorded.text.replace("\n", "") == replayed.text.replace("\n", "")


def tools_of(request: Request) -> list[Tool]:
    """That version showed deferred tools from the start, and none of the vendors' own."""
    vendors = {name for name, form in request.tool_forms.items() if form.kind not in ("function", "custom")}
    return [tool for tool in (*request.tools, *request.deferred_tools) if tool.name not in vendors]
