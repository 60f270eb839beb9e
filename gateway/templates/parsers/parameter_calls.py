"""Calls whose arguments are written one by one between tags. Their types come from the tool's schema."""

import re
from typing import Any

import msgspec

from gateway.templates.parsers.calls import CallSyntax, Reader
from recorder.messages import Call, Schemas

_NAME = r"[^\s<>\"]++"
_JSON_TYPES = {bool: "boolean", int: "integer", float: "number", list: "array", dict: "object", type(None): "null"}
_PYTHON_SPELLINGS = {"True": "true", "False": "false", "None": "null"}  # Several templates print values with str().
_MAX_SCHEMA_NODES = 64


def _whole_call(start: str, end: str) -> re.Pattern[str]:
    """A call's body can't hold the start of another, so a call that is never closed swallows no later one."""
    another = start.replace("(?P<name>", "(?:")
    return re.compile(rf"{start}(?P<body>(?:(?!{another}).)*?){end}", re.DOTALL)


def _reader(start: str, end: str, next_start: str) -> Reader:
    """An argument is `start`, a value and `end`. The value may spell `end`, unless another argument follows that."""
    value = rf"(?P<value>(?:(?!{next_start}).)*?)"
    argument = re.compile(rf"\s*+{start}{value}{end}(?=\s*+(?:{next_start}|\Z))", re.DOTALL)

    def read(call: re.Match[str], schemas: Schemas) -> Call | None:
        schema, body, position = schemas.get(call["name"]) or {}, call["body"].rstrip(), 0
        arguments: dict[str, object] = {}
        while position < len(body):
            if not (found := argument.match(body, position)) or found["key"] in arguments:
                return None
            stated = found.groupdict().get("is_string")
            types = _types(schema, found["key"]) if stated is None else {"string"} if stated == "true" else set()
            arguments[found["key"]], position = _typed(found["value"], types), found.end()
        return Call("", call["name"], msgspec.json.encode(arguments).decode())

    return read


def _typed(text: str, types: set[str]) -> object:
    """Text that isn't of the type that the schema asks for stays a string, for the harness to complain of."""
    spelled = _PYTHON_SPELLINGS.get(text.strip(), text.strip()) if types else text.strip()
    try:
        kind = _JSON_TYPES.get(type(msgspec.json.decode(spelled)))
    except (ValueError, RecursionError):
        return text
    fits = kind in types or (kind == "integer" and "number" in types) or "string" not in types
    return msgspec.Raw(spelled) if kind and fits else text


def _types(schema: dict[str, Any], key: str) -> set[str]:
    """The JSON types that a tool's schema allows for an argument; none if it doesn't say."""
    properties = schema.get("properties")
    nodes, types = [properties.get(key)] if isinstance(properties, dict) else [], set()
    for _ in range(_MAX_SCHEMA_NODES):  # A schema may refer to itself.
        node = nodes.pop() if nodes else None
        if isinstance(node, dict):
            types |= {kind for kind in _listed(node.get("type")) if isinstance(kind, str)}
            choices = [*_listed(node.get("enum")), *_listed(node.get("const"))]
            types |= {_JSON_TYPES.get(type(choice), "string") for choice in choices}
            nodes += [part for name in ("anyOf", "oneOf", "allOf") for part in _listed(node.get(name))]
            nodes += [_follow(schema, node["$ref"])] if isinstance(node.get("$ref"), str) else []
    return types


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _follow(schema: Any, reference: str) -> Any:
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
