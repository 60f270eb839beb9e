"""Calls whose arguments are JSON. The harness gets them exactly as they were sampled."""

import re

import msgspec

from gateway.templates.parsers.base import Schemas
from gateway.templates.parsers.calls import CallSyntax
from recorder.messages import Call

# Whatever could be JSON. It stops at a tag, unless the tag is inside a string.
_JSON = r'(?P<json>(?:"(?:[^"\\\n]++|\\.)*+"|[^"\\<]++)*+)'


class _NamedCall(msgspec.Struct):
    name: str
    arguments: msgspec.Raw


def json_object(text: str | bytes) -> str | None:
    """`text` if it is one JSON object."""
    try:
        msgspec.json.decode(text, type=dict)
    except (ValueError, RecursionError):
        return None
    return (text if isinstance(text, str) else text.decode()).strip()


def _read_named(match: re.Match[str], _: Schemas) -> Call | None:
    try:
        call = msgspec.json.decode(match["json"], type=_NamedCall)
    except (ValueError, RecursionError):
        return None
    arguments = json_object(bytes(call.arguments))
    return Call("", call.name, arguments) if call.name and arguments else None


HERMES = CallSyntax(
    opener="<tool_call>",
    pattern=re.compile(rf"<tool_call>{_JSON}</tool_call>"),
    read=_read_named,
    spelling=('<tool_call>\n{"name": "NAME", "arguments": ', "}\n</tool_call>"),
)
