"""MiniMax M3's calls, in which each key is a tag, and lists and objects are tags within tags."""

import re

import msgspec

from gateway.templates.parsers.argument_types import ValueSchema, typed
from gateway.templates.parsers.call_tags import NAME, CallTags
from gateway.templates.parsers.calls import CallSyntax
from recorder.messages import Call, Schemas

_PREFIX = "]<]minimax[>["  # This token stands before every tag.
_TAG = re.escape(_PREFIX) + "<"
_KEY = r'(?!invoke[ >]|tool_call>)(?P<key>[^<>/"\n][^<>"\n]*+)'
_TAGS = CallTags(
    call_start=f'{_TAG}invoke name="{NAME}">',
    call_end=f"{_TAG}/invoke>",
    value_start=f"{_TAG}{_KEY}>",
    value_end=rf'{_TAG}/(?!invoke>|tool_call>)[^<>"\n]++>',
)
_ANY_TAG = re.compile(rf"{_TAGS.quoted_call}|{_TAG}(?P<slash>/?){_KEY}>", re.DOTALL)
_NEXT_START = re.compile(rf"\s*+{_TAG}{_KEY}>")
_MAX_DEPTH = 32

_Element = tuple[str, str]
"""A tag's name, and all that stands between it and its closing tag."""


def _read(call: re.Match[str], schemas: Schemas) -> Call | None:
    schema = ValueSchema(schemas.get(call["name"]))
    try:
        arguments = _object(_elements(call["body"], schema), schema, depth=0)
    except ValueError:
        return None
    return Call("", call["name"], msgspec.json.encode(arguments).decode())


def _elements(text: str, schema: ValueSchema) -> list[_Element]:
    """Cut `text` into its outermost elements. Raises ValueError if it holds anything else."""
    elements = []
    text = text.rstrip()
    position = 0
    while position < len(text):
        start = _NEXT_START.match(text, position)
        if not start:
            raise ValueError("There is text between the elements.")
        end = _closing_tag(text, start, is_string=schema.of_key(start["key"]).types == {"string"})
        elements.append((start["key"], text[start.end() : end.start()]))
        position = end.end()
    return elements


def _closing_tag(text: str, start: re.Match[str], *, is_string: bool) -> re.Match[str]:
    """Find the tag that closes `start`: one that has no other to close, and that no bare text follows."""
    nested = 0
    for tag in _ANY_TAG.finditer(text, start.end()):
        if tag["key"] != start["key"]:
            continue
        if not tag["slash"]:
            if not is_string:
                nested += 1
        elif tag.end() == len(text):
            return tag
        elif nested:
            nested -= 1
        elif _NEXT_START.match(text, tag.end()):
            return tag
    raise ValueError("An element isn't closed.")


def _object(elements: list[_Element], schema: ValueSchema, depth: int) -> dict[str, object]:
    values = {key: _value(text, schema.of_key(key), depth + 1) for key, text in elements}
    if len(values) < len(elements):
        raise ValueError("A key is given twice.")
    return values


def _value(text: str, schema: ValueSchema, depth: int) -> object:
    if depth > _MAX_DEPTH:
        raise ValueError("The elements are nested too deeply.")
    types = schema.types
    containers = types & {"array", "object"}
    if "string" in types and not (containers and text):
        return typed(text, types)
    if containers and not text.strip():
        return [] if "array" in containers else {}
    if types and not text:  # The template writes a null in a list or an object as nothing.
        return None
    if not _NEXT_START.match(text):
        return typed(text, types)
    elements = _elements(text, schema)
    if containers != {"object"} and all(key == "item" for key, _ in elements):
        return [_value(item, schema.of_items(), depth + 1) for _, item in elements]
    return _object(elements, schema, depth)


MINIMAX_M3 = CallSyntax(
    opener=f"{_PREFIX}<invoke",
    pattern=_TAGS.pattern(),
    read=_read,
    spelling=(f'{_PREFIX}<invoke name="NAME">', f"{_PREFIX}</invoke>"),
    argument_style="minimax_m3_xml",
    section=(f"{_PREFIX}<tool_call>\n", f"\n{_PREFIX}</tool_call>"),
)
