"""The call syntaxes that are written as Python is, such as LFM2's. Nothing is evaluated.

<|tool_call_start|>[search(query='tea', exact=True), now()]<|tool_call_end|>

Names and keys may be any that a schema has, such as `-n`, and values may be spelt as in Python or in JSON.
"""

import re
from dataclasses import replace
from functools import partial

import msgspec

from gateway.templates.parsers.argument_types import ValueSchema, json_of_literal, python_string
from gateway.templates.parsers.base import CallSyntax
from recorder.messages import Call, Schemas

_NAME = r"[^\s<>()\[\]{},='\"]++"
_KEY = r"[^\s<>(){},='\"][^\n<>(){},='\"]*+"
_CALL_START = re.compile(rf"\s*+({_NAME})\(\s*+")
_ARGUMENT_START = re.compile(rf"({_KEY})=\s*+")
_COMMA = re.compile(r"\s*+,?\s*+")
_STRING_OR_PUNCTUATION = re.compile(rf"{python_string()}|[()\[\]{{}},'\"]", re.DOTALL)
_QUOTE_BEFORE_MORE = re.compile(rf"['\"](?=\s*+(?:,\s*+(?P<key>{_KEY})=|\)\s*+(?:\Z|,\s*+(?P<name>{_NAME})\()))")


def _read(match: re.Match[str], schemas: Schemas, *, has_escapes: bool = True) -> list[Call] | None:
    """Read the calls in the group `calls` of a match. If one of them is malformed, they all are.

    Without `has_escapes`, the template prints a string's quotes and backslashes as they are.
    """
    text = match["calls"].rstrip()
    calls = []
    position = 0
    try:
        while position < len(text):
            start = _expect(_CALL_START, text, position)
            arguments, position = _arguments(text, start, schemas, has_escapes)
            calls.append(Call("", start[1], msgspec.json.encode(arguments).decode()))
            position = _expect(_COMMA, text, position).end()
    except ValueError:
        return None
    return calls


def _arguments(text: str, call: re.Match[str], schemas: Schemas, has_escapes: bool) -> tuple[dict[str, object], int]:
    """The arguments of one call, and the position after its closing parenthesis."""
    declared = ValueSchema(schemas.get(call[1])).keys
    arguments: dict[str, object] = {}
    position = call.end()
    while not text.startswith(")", position):
        start = _expect(_ARGUMENT_START, text, position)
        key = start[1].rstrip()
        if key in arguments:
            raise ValueError("An argument is given twice.")
        if has_escapes or not text.startswith(("'", '"'), start.end()):
            end = _end_of_literal(text, start.end())
            arguments[key] = msgspec.Raw(json_of_literal(text[start.end() : end]))
        else:
            end = _end_of_bare_string(text, start.end(), declared - arguments.keys() - {key}, schemas)
            arguments[key] = text[start.end() + 1 : end - 1]
        position = _expect(_COMMA, text, end).end()
    return arguments, position + 1


def _expect(pattern: re.Pattern[str], text: str, position: int) -> re.Match[str]:
    if match := pattern.match(text, position):
        return match
    raise ValueError("This is no call with named arguments.")


def _end_of_literal(text: str, start: int) -> int:
    """Find the comma or parenthesis that follows a value."""
    depth = 0
    for token in _STRING_OR_PUNCTUATION.finditer(text, start):
        if token[0] in ("'", '"'):
            break
        if token[0] in (",", ")") and depth == 0:
            return token.start()
        depth += (token[0] in ("(", "[", "{")) - (token[0] in (")", "]", "}"))
    raise ValueError("A value isn't closed.")


def _end_of_bare_string(text: str, start: int, missing: set[str], schemas: Schemas) -> int:
    """Find the end of a string in which nothing is escaped: its quote, before whatever could well come next.

    That is a parameter that is still `missing`, another tool's call, or the end. A key that the schema lacks ends it
    only if it holds no quote so far, and so can't be quoting code.
    """
    first_quote = text.find(text[start], start + 1)
    for quote in _QUOTE_BEFORE_MORE.finditer(text, start + 1):
        key, name = quote["key"], quote["name"]
        is_expected = key.rstrip() in missing if key else name is None or name in schemas
        if quote[0] == text[start] and (is_expected or quote.start() == first_quote):
            return quote.end()
    raise ValueError("A string isn't closed.")


def _between(start: str, end: str) -> re.Pattern[str]:
    """Compile the pattern of whatever could be calls between two tags. Only a string may hold a tag."""
    calls = rf"(?:{python_string(never_inside=start)}|[^'\"\\<\]]++|\](?!\s*+<))*+"
    return re.compile(rf"{start}(?P<calls>{calls}){end}", re.DOTALL)


_LFM_START = r"<\|tool_call_start\|>\s*+\["
_LFM_END = r"\]\s*+<\|tool_call_end\|>"

LFM2 = CallSyntax(
    opener="<|tool_call_start|>",
    pattern=_between(_LFM_START, _LFM_END),
    read=_read,
    spelling=("<|tool_call_start|>[NAME(", ")]<|tool_call_end|>"),
    argument_style="",
)

LFM2_UNESCAPED = replace(
    LFM2,
    pattern=re.compile(rf"{_LFM_START}(?P<calls>(?:(?!{_LFM_START}|{_LFM_END}).)*+){_LFM_END}", re.DOTALL),
    read=partial(_read, has_escapes=False),
)

OLMO = CallSyntax(
    opener="<function_calls>",
    pattern=_between("<function_calls>", "</function_calls>"),
    read=_read,
    spelling=("<function_calls>NAME(", ")</function_calls>"),
    argument_style="",
)
