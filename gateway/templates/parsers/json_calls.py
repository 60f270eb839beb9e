"""The call syntaxes whose arguments are JSON. The harness gets the arguments exactly as they were sampled."""

import re

import msgspec

from gateway.templates.parsers.calls import CallReader, CallSyntax
from recorder.messages import Call, Schemas

# Whatever could be JSON. It stops at a tag, unless the tag is inside a string.
_JSON = r'(?P<json>(?:"(?:[^"\\\n]++|\\.)*+"|[^"\\<]++)*+)'


class _NamedCall(msgspec.Struct):
    name: str
    arguments: msgspec.Raw = msgspec.Raw()
    parameters: msgspec.Raw = msgspec.Raw()


def json_call(name: str, arguments: str, label: str = "") -> Call | None:
    """Make a call with an empty id, or return None if it has no name or its arguments aren't one JSON object."""
    try:
        msgspec.json.decode(arguments, type=dict)
    except (ValueError, RecursionError):
        return None
    return Call("", name, arguments.strip(), label) if name else None


def _name_inside(field: str) -> CallReader:
    """Make a reader for calls that are one JSON object, with the tool's `name` and its arguments in `field`."""

    def read(match: re.Match[str], _: Schemas) -> Call | None:
        try:
            call = msgspec.json.decode(match["json"], type=_NamedCall)
            return json_call(call.name, bytes(getattr(call, field)).decode())
        except (ValueError, RecursionError):
            return None

    return read


def _name_before(match: re.Match[str], _: Schemas) -> Call | None:
    """Read a call whose name stands before the JSON of its arguments."""
    return json_call(match["name"], match["json"], match.groupdict().get("label", ""))


HERMES = CallSyntax(
    opener="<tool_call>",
    pattern=re.compile(rf"<tool_call>{_JSON}</tool_call>"),
    read=_name_inside("arguments"),
    spelling=('<tool_call>\n{"name": "NAME", "arguments": ', "}\n</tool_call>"),
)

DEEPSEEK = CallSyntax(
    opener="<｜tool▁call▁begin｜>",
    pattern=re.compile(rf"<｜tool▁call▁begin｜>(?P<name>[^\s<>]++)<｜tool▁sep｜>{_JSON}<｜tool▁call▁end｜>"),
    read=_name_before,
    spelling=("<｜tool▁call▁begin｜>NAME<｜tool▁sep｜>", "<｜tool▁call▁end｜>"),
    section=("<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"),
)

KIMI = CallSyntax(
    opener="<|tool_call_begin|>",
    pattern=re.compile(
        r"<\|tool_call_begin\|>\s*+(?P<label>(?:functions\.)?(?P<name>[^\s<>:]++):\d++)\s*+"
        rf"<\|tool_call_argument_begin\|>{_JSON}<\|tool_call_end\|>"
    ),
    read=_name_before,
    spelling=("<|tool_call_begin|>functions.NAME:0<|tool_call_argument_begin|>", "<|tool_call_end|>"),
    section=("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"),
    label="functions.{name}:{index}",
)

LLAMA = CallSyntax(
    opener="",
    pattern=re.compile(r'\s*+(?:<\|python_tag\|>|(?=\{\s*+"(?:name|type)".*?"parameters"))(?P<json>.*)', re.DOTALL),
    read=_name_inside("parameters"),
    spelling=('{"name": "NAME", "parameters": ', "}"),
)

HARMONY = CallSyntax(
    opener="to=functions.",
    pattern=re.compile(rf"to=functions\.(?P<name>[^\s<>=]++)(?:(?!to=).){{0,80}}?<\|message\|>{_JSON}"),
    read=_name_before,
    spelling=("<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>", ""),
)
