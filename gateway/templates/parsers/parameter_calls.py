"""The call syntaxes whose arguments are written one by one between tags. Their types come from the tool's schema."""

import re
from typing import Any

import msgspec

from gateway.templates.parsers.calls import CallReader, CallSyntax
from recorder.messages import Call, Schemas

_NAME = r"[^\s<>\"]++"
_JSON_TYPES = {bool: "boolean", int: "integer", float: "number", list: "array", dict: "object", type(None): "null"}
_PYTHON_LITERALS = {"True": "true", "False": "false", "None": "null"}  # Several templates print values with str().
_MAX_SCHEMA_NODES = 64


def _whole_call(start: str, end: str) -> re.Pattern[str]:
    """Make the pattern of a call from those of its two ends.

    The body can't hold the start of another call, so a call that is never closed swallows no later one.
    """
    another = start.replace("(?P<name>", "(?:")
    return re.compile(rf"{start}(?P<body>(?:(?!{another}).)*?){end}", re.DOTALL)


def _reader(start: str, end: str, next_start: str) -> CallReader:
    """Make a reader for calls in which each argument is the pattern `start`, a value and the pattern `end`.

    A value may itself contain `end`. It is only over where `next_start`, or the end of the call, follows that.
    """
    value = rf"(?P<value>(?:(?!{next_start}).)*?)"
    argument = re.compile(rf"\s*+{start}{value}{end}(?=\s*+(?:{next_start}|\Z))", re.DOTALL)

    def read(call: re.Match[str], schemas: Schemas) -> Call | None:
        schema = schemas.get(call["name"]) or {}
        body = call["body"].rstrip()
        arguments: dict[str, object] = {}
        position = 0
        while position < len(body):
            found = argument.match(body, position)
            if not found or found["key"] in arguments:
                return None
            arguments[found["key"]] = _typed(found["value"], _allowed_types(found, schema))
            position = found.end()
        return Call("", call["name"], msgspec.json.encode(arguments).decode())

    return read


def _allowed_types(argument: re.Match[str], schema: dict[str, Any]) -> set[str]:
    """In DSML the model says whether a value is a string. In the other syntaxes, only the schema can tell."""
    is_string = argument.groupdict().get("is_string")
    if is_string is None:
        return _schema_types(schema, argument["key"])
    return {"string"} if is_string == "true" else set()


def _typed(text: str, types: set[str]) -> object:
    """Read a value as JSON where `types` call for that. Text that isn't JSON stays a string, for the tool to refuse."""
    literal = text.strip()
    if types:
        literal = _PYTHON_LITERALS.get(literal, literal)
    try:
        kind = _JSON_TYPES.get(type(msgspec.json.decode(literal)))
    except (ValueError, RecursionError):
        return text
    if kind is None:  # It is a quoted string, and the quotes are part of the value.
        return text
    is_allowed = kind in types or (kind == "integer" and "number" in types)
    if is_allowed or "string" not in types:
        return msgspec.Raw(literal)
    return text


def _schema_types(schema: dict[str, Any], key: str) -> set[str]:
    """The JSON types that a tool's schema allows for the argument `key`. The set is empty if it doesn't say."""
    properties = schema.get("properties")
    if not isinstance(properties, dict):
        return set()
    types: set[str] = set()
    nodes = [properties.get(key)]
    for _ in range(_MAX_SCHEMA_NODES):  # A schema may refer to itself.
        if not nodes:
            break
        node = nodes.pop()
        if not isinstance(node, dict):
            continue
        types |= {kind for kind in _listed(node.get("type")) if isinstance(kind, str)}
        choices = [*_listed(node.get("enum")), *_listed(node.get("const"))]
        types |= {_JSON_TYPES.get(type(choice), "string") for choice in choices}
        for keyword in ("anyOf", "oneOf", "allOf"):
            nodes += _listed(node.get(keyword))
        if isinstance(node.get("$ref"), str):
            nodes.append(_follow(schema, node["$ref"]))
    return types


def _listed(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def _follow(schema: Any, reference: str) -> Any:
    """The part of `schema` that a reference such as `#/$defs/Point` names, or None."""
    for name in reference.split("/")[1:]:
        schema = schema.get(name) if isinstance(schema, dict) else None
    return schema


QWEN_XML = CallSyntax(
    opener="<tool_call>",
    pattern=_whole_call(rf"<tool_call>\s*+<function=(?P<name>{_NAME})>", r"</function>\s*+</tool_call>"),
    read=_reader(r"<parameter=(?P<key>[^<>\n]++)>\n?+", r"\n?</parameter>", r"<parameter=[^<>\n]++>"),
    spelling=("<tool_call>\n<function=NAME>\n", "\n</function>\n</tool_call>"),
    argument_style="qwen_xml",
)

GLM = CallSyntax(
    opener="<tool_call>",
    pattern=_whole_call(
        rf"<tool_call>(?P<name>{_NAME})\s*+(?=<arg_key>|</tool_call>)", "</tool_call>(?![^<]*+</arg_value>)"
    ),
    read=_reader(r"<arg_key>(?P<key>[^<>]++)</arg_key>\s*+<arg_value>", "</arg_value>", "<arg_key>"),
    spelling=("<tool_call>NAME", "</tool_call>"),
    argument_style="glm_xml",
)

DSML = CallSyntax(
    opener="<｜DSML｜ invoke",
    pattern=_whole_call(rf'<｜DSML｜ invoke name="(?P<name>{_NAME})">', "</｜DSML｜ invoke>"),
    read=_reader(
        r'<｜DSML｜ parameter name="(?P<key>[^"<>]++)" string="(?P<is_string>true|false)">',
        "</｜DSML｜ parameter>",
        "<｜DSML｜ parameter",
    ),
    spelling=('<｜DSML｜ invoke name="NAME">\n', "</｜DSML｜ invoke>"),
    argument_style="deepseek_v4_1_xml",
    section=("<｜DSML｜ calls>\n", "\n</｜DSML｜ calls>"),
)
