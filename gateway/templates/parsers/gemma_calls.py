"""Gemma 4's calls. Their arguments are like JSON, but keys are bare, and strings stand unescaped between two tokens.

<|tool_call>call:search{limit:3,query:<|"|>tea<|"|>}<tool_call|>
"""

import re

import msgspec

from gateway.templates.parsers.calls import CallSyntax
from gateway.templates.parsers.json_calls import json_call
from recorder.messages import Call, Schemas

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


def _read(call: re.Match[str], _: Schemas) -> Call | None:
    return json_call(call["name"], _STRING_OR_WORD.sub(_as_json, call["arguments"]))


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
    read=_read,
    spelling=("<|tool_call>call:NAME{", "}<tool_call|>"),
    argument_style="",
)
