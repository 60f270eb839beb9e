"""Gives a type to an argument that was written as bare text, from what the tool's schema allows for it."""

import re
from typing import Any

import msgspec

_JSON_TYPES = {bool: "boolean", int: "integer", float: "number", list: "array", dict: "object", type(None): "null"}
_PYTHON_LITERALS = {"True": "true", "False": "false", "None": "null"}  # Several templates print values with str().
_MAX_SCHEMA_NODES = 64


def python_string(never_inside: str = "(?!)") -> str:
    """Make the pattern of a string in any of Python's quotes. It needs `re.DOTALL`.

    A string in triple quotes can't hold `never_inside`, which keeps a failing match from running to the reply's end.
    """
    triple = [rf"{mark * 3}(?:(?!{mark * 3}|{never_inside})[^\\]|\\.)*+{mark * 3}" for mark in "'\""]
    single = [rf"(?!{mark * 3}){mark}(?:[^{mark}\\]++|\\.)*+{mark}" for mark in "'\""]
    return "|".join(triple + single)


_PYTHON_TOKEN = re.compile(rf"{python_string()}|True|False|None|[()'\"]|,(?=\s*+[)\]}}])", re.DOTALL)
_JSON_TOKENS = _PYTHON_LITERALS | {"(": "[", ")": "]", ",": ""}
_ESCAPE = re.compile(r"\\(?:[\\'\"abfnrtv\n]|x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|[0-3]?[0-7]{1,2})")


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


def typed(text: str, types: set[str], *, prints_python: bool = False) -> object:
    """Read a value as JSON where `types` call for that. Text that is no value stays a string, for the tool to refuse.

    Python's spelling is read too. But if the schema allows anything, such text may well be meant as a string, and stays
    one unless the template itself `prints_python`.
    """
    literal = text.strip()
    try:
        if (types or prints_python) and (literal in _PYTHON_LITERALS or literal.startswith(("[", "{"))):
            literal = json_of_literal(literal)
        kind = _JSON_TYPES.get(type(msgspec.json.decode(literal)))
    except (ValueError, RecursionError):
        return text
    if kind is None:  # It is a quoted string, and the quotes are part of the value.
        return text
    is_allowed = kind in types or (kind == "integer" and "number" in types)
    if is_allowed or "string" not in types:
        return msgspec.Raw(literal)
    return text


def json_of_literal(text: str) -> str:
    """Get the JSON of a value that is spelt as in JSON, in Python or in both. Raises ValueError if it is none."""
    try:
        try:
            msgspec.json.decode(text)
        except ValueError:
            text = _PYTHON_TOKEN.sub(_as_json, text)
            msgspec.json.decode(text)
    except RecursionError:
        raise ValueError("The value is nested too deeply.") from None
    return text.strip()


def _as_json(token: re.Match[str]) -> str:
    spelt = token[0]
    if spelt in _JSON_TOKENS:
        return _JSON_TOKENS[spelt]
    if len(spelt) == 1:
        raise ValueError("A string isn't closed.")
    quotes = 3 if spelt.startswith(spelt[0] * 3) else 1
    string = _ESCAPE.sub(lambda escape: escape[0].encode().decode("unicode_escape"), spelt[quotes:-quotes])
    # JSON escapes a character such as an emoji as two halves. One half alone raises.
    return msgspec.json.encode(string.encode("utf-16", "surrogatepass").decode("utf-16")).decode()


def _listed(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def _follow(schema: Any, reference: str) -> Any:
    """The part of `schema` that a reference such as `#/$defs/Point` names, or None."""
    for name in reference.split("/")[1:]:
        schema = schema.get(name) if isinstance(schema, dict) else None
    return schema
