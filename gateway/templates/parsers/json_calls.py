"""The call syntaxes whose arguments are JSON. The harness gets the arguments exactly as they were sampled."""

import re
from collections.abc import Callable
from dataclasses import replace

import msgspec

from gateway.templates.parsers.base import CallReader, CallSyntax
from recorder.messages import Call, Schemas

_STRING = r'"(?:[^"\\\n]++|\\.)*+"'
# Whatever could be JSON. It stops at a tag, unless the tag is inside a string.
_JSON = rf'(?P<json>(?:{_STRING}|[^"\\<]++)*+)'
_MISTRAL_ID = "[A-Za-z0-9]{9}"  # Its templates refuse an id of any other length.


class _NamedCall(msgspec.Struct):
    name: str
    arguments: msgspec.Raw = msgspec.Raw()
    parameters: msgspec.Raw = msgspec.Raw()
    args: msgspec.Raw = msgspec.Raw()
    id: object = None


def _unclosed_json(opener: str, bracket: str) -> str:
    """Make the pattern of JSON that no tag closes. It runs to the last `bracket` before the next `opener`."""
    bracket = re.escape(bracket)
    return rf'(?P<json>(?:(?:{_STRING}|(?!{re.escape(opener)})[^"\\{bracket}])*+{bracket})++)'


def _json_call(name: str, arguments: str, label: str = "") -> Call | None:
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
            return _json_call(call.name, bytes(getattr(call, field)).decode())
        except (ValueError, RecursionError):
            return None

    return read


def _name_before(match: re.Match[str], _: Schemas) -> Call | None:
    """Read a call whose name stands before the JSON of its arguments."""
    return _json_call(match["name"], match["json"], match.groupdict().get("label") or "")


def _several(decode: Callable[[str], list[_NamedCall]]) -> CallReader:
    """Make a reader for calls that share one pair of tags. If one of them is malformed, they all are."""

    def read(match: re.Match[str], _: Schemas) -> list[Call] | None:
        try:
            entries = decode(match["json"])
        except (ValueError, RecursionError):
            return None
        calls = []
        for entry in entries:
            has_id = isinstance(entry.id, str) and re.fullmatch(_MISTRAL_ID, entry.id)
            call = _json_call(entry.name, bytes(entry.arguments).decode(), str(entry.id) if has_id else "")
            if not call:
                return None
            calls.append(call)
        return calls

    return read


_in_a_list = _several(msgspec.json.Decoder(list[_NamedCall]).decode)


def _list_between(start: str, end: str) -> CallSyntax:
    """Make the syntax in which a reply's calls are one JSON list between two tags."""
    return CallSyntax(
        opener=start,
        pattern=re.compile(f"{start}{_JSON}{end}"),
        read=_in_a_list,
        spelling=(start + '[{"name": "NAME", "arguments": ', "}]" + end),
    )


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
    opener="to=",
    pattern=re.compile(
        r"to=(?:functions\.)?(?P<name>[^\s<=]++)(?:(?!to=|<\|end\|>).){0,80}?"
        rf"<\|message\|>{_JSON}(?=<\|end\|>|<\|call\|>|\Z)"
    ),
    read=_name_before,
    spelling=("<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>", ""),
)

INKLING = CallSyntax(
    opener="<|content_invoke_tool_json|>",
    pattern=re.compile(rf"<\|content_invoke_tool_json\|>{_JSON}(?=<\|end_message\|>)"),
    read=_name_inside("args"),
    spelling=('NAME<|content_invoke_tool_json|>{"name":"NAME","args":', "}<|end_message|>"),
)

INKLING_2 = replace(INKLING, spelling=("<|message_model|>" + INKLING.spelling[0], INKLING.spelling[1]))

MISTRAL = CallSyntax(
    opener="[TOOL_CALLS]",
    pattern=re.compile(
        rf"\[TOOL_CALLS\](?P<name>[^\s\[\]]++)(?:\[CALL_ID\](?:(?P<label>{_MISTRAL_ID})|\w*+))?\[ARGS\]"
        + _unclosed_json("[TOOL_CALLS]", "}")
    ),
    read=_name_before,
    spelling=("[TOOL_CALLS]NAME[ARGS]", ""),
    label="{digest:.9}",
)

MISTRAL_WITH_IDS = replace(MISTRAL, spelling=("[TOOL_CALLS]NAME[CALL_ID]call00000[ARGS]", ""))

MISTRAL_LIST = CallSyntax(
    opener="[TOOL_CALLS]",
    pattern=re.compile(r"\[TOOL_CALLS\]" + _unclosed_json("[TOOL_CALLS]", "]")),
    read=_in_a_list,
    spelling=('[TOOL_CALLS][{"name": "NAME", "arguments": ', "}]"),
    label="{digest:.9}",
)

NEMOTRON_LIST = _list_between("<TOOLCALL>", "</TOOLCALL>")

APRIEL = _list_between("<tool_calls>", "</tool_calls>")

MINIMAX_M1 = CallSyntax(
    opener="<tool_calls>",
    pattern=re.compile(rf"<tool_calls>{_JSON}</tool_calls>"),
    read=_several(msgspec.json.Decoder(_NamedCall).decode_lines),
    spelling=('<tool_calls>\n{"name": "NAME", "arguments": ', "}\n</tool_calls>"),
)

FUNCTIONARY = CallSyntax(
    opener="<function=",
    pattern=re.compile(rf"<function=(?P<name>[^\s<>]++)>{_JSON}</function>"),
    read=_name_before,
    spelling=("<function=NAME>", "</function>"),
)

GIGACHAT = CallSyntax(
    opener="<|function_call|>",
    pattern=re.compile(r"<\|function_call\|>" + _unclosed_json("<|function_call|>", "}")),
    read=_name_inside("arguments"),
    spelling=('<|function_call|>{"name": "NAME", "arguments": ', "}"),
)

SOLAR = CallSyntax(
    opener="<|tool_call:begin|>",
    pattern=re.compile(
        r"<\|tool_call:begin\|>(?P<label>[^\s<>]*+)<\|tool_call:name\|>(?P<name>[^\s<>]++)"
        rf"<\|tool_call:args\|>{_JSON}<\|tool_call:end\|>"
    ),
    read=_name_before,
    spelling=("<|tool_call:begin|>call00000<|tool_call:name|>NAME<|tool_call:args|>", "<|tool_call:end|>"),
    section=("<|tool_calls|>", ""),
)


# Gemma 4's arguments are like JSON, but keys are bare, and strings stand unescaped between two tokens:
# <|tool_call>call:search{limit:3,query:<|"|>tea<|"|>}<tool_call|>

_QUOTE = r'<\|"\|>'
_END = r"<tool_call\|>"
_NAME = r"[^\s<>{}]++"
_WORD = r"[^\s<>{}\[\],:][^<>{}\[\],:]*+"  # A key, a number or a constant.
_FIRST_ARGUMENT = rf"(?=\{{\s*+(?:\}}|{_WORD}:|{_QUOTE}))"
_ANOTHER_CALL = rf"<\|tool_call>call:{_NAME}{_FIRST_ARGUMENT}"

# A string may quote a whole call, and may hold the quoting token wherever no string could end.
_QUOTED_CALL = rf"{_ANOTHER_CALL}(?:(?!{_ANOTHER_CALL}|{_END}).)*+{_END}"
_LAST_QUOTE = rf"{_QUOTE}(?=\s*+[,:}}\]])"
_INSIDE_STRING = rf"(?:{_QUOTED_CALL}|(?!{_LAST_QUOTE}|{_ANOTHER_CALL}).)*+"

_STRING_OR_WORD = re.compile(rf"{_QUOTE}(?P<string>{_INSIDE_STRING}){_QUOTE}|(?P<word>{_WORD})(?P<colon>:?)", re.DOTALL)


def _read_gemma(call: re.Match[str], _: Schemas) -> Call | None:
    return _json_call(call["name"], _STRING_OR_WORD.sub(_as_json, call["arguments"]))


def _as_json(found: re.Match[str]) -> str:
    if found["string"] is not None:
        return msgspec.json.encode(found["string"]).decode()
    word = found["word"].rstrip()
    if found["colon"]:
        return msgspec.json.encode(word).decode() + ":"
    return "null" if word == "None" else word  # Some of its templates print None with str().


GEMMA = CallSyntax(
    opener="<|tool_call>",
    pattern=re.compile(
        rf"<\|tool_call>call:(?P<name>{_NAME}){_FIRST_ARGUMENT}"
        rf"(?P<arguments>(?:{_QUOTE}{_INSIDE_STRING}{_QUOTE}|[^<]++)*+){_END}",
        re.DOTALL,
    ),
    read=_read_gemma,
    spelling=("<|tool_call>call:NAME{", "}<tool_call|>"),
    argument_style="",
)
