"""Gives a type to an argument that was written as bare text, from what the tool's schema allows for it."""

import ast
import json
from typing import Any

import msgspec

_JSON_TYPES = {bool: "boolean", int: "integer", float: "number", list: "array", dict: "object", type(None): "null"}
_PYTHON_LITERALS = {"True": "true", "False": "false", "None": "null"}  # Several templates print values with str().
_MAX_SCHEMA_NODES = 64


class ValueSchema:
    """What a tool's schema says of one value, with its references and alternatives followed.

    Args:
        root: The tool's whole schema, to which references point.
        nodes: The parts of it that describe the value. By default the value is the object of all arguments.
    """

    def __init__(self, root: dict[str, Any] | None, nodes: list[Any] | None = None) -> None:
        self._root = root
        self._nodes: list[dict[str, Any]] = []
        waiting = [root] if nodes is None else nodes
        for _ in range(_MAX_SCHEMA_NODES):  # A schema may refer to itself.
            if not waiting:
                break
            node = waiting.pop()
            if not isinstance(node, dict):
                continue
            self._nodes.append(node)
            for keyword in ("anyOf", "oneOf", "allOf"):
                waiting += _listed(node.get(keyword))
            if isinstance(node.get("$ref"), str):
                waiting.append(_follow(root, node["$ref"]))

    @property
    def types(self) -> set[str]:
        """The JSON types that the value may have. The set is empty if the schema doesn't say."""
        types: set[str] = set()
        for node in self._nodes:
            types |= {kind for kind in _listed(node.get("type")) if isinstance(kind, str)}
            choices = [*_listed(node.get("enum")), *_listed(node.get("const"))]
            types |= {_JSON_TYPES.get(type(choice), "string") for choice in choices}
        return types

    @property
    def keys(self) -> set[str]:
        """The names of the properties that the schema lists."""
        return set[str]().union(*self._properties())

    def of_key(self, key: str) -> "ValueSchema":
        """Get the schema of one property of this value."""
        nodes = [properties[key] for properties in self._properties() if key in properties]
        return ValueSchema(self._root, nodes or [node.get("additionalProperties") for node in self._nodes])

    def of_items(self) -> "ValueSchema":
        """Get the schema of this value's items."""
        return ValueSchema(self._root, [node.get("items") for node in self._nodes])

    def _properties(self) -> list[dict[str, Any]]:
        return [node["properties"] for node in self._nodes if isinstance(node.get("properties"), dict)]


def typed(text: str, types: set[str]) -> object:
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


def typed_as_python(text: str, types: set[str]) -> object:
    """Read a value as `typed` does, for a template that prints lists and objects as Python would."""
    value = typed(text, types)
    if not isinstance(value, str) or "string" in types or not text.lstrip().startswith(("[", "{")):
        return value
    try:
        as_json = json.dumps(ast.literal_eval(text.strip()))
        msgspec.json.decode(as_json)  # It refuses what Python's JSON lets through: infinities and lone surrogates.
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return text
    return msgspec.Raw(as_json)


def _listed(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def _follow(schema: Any, reference: str) -> Any:
    """The part of `schema` that a reference such as `#/$defs/Point` names, or None."""
    for name in reference.split("/")[1:]:
        schema = schema.get(name) if isinstance(schema, dict) else None
    return schema
