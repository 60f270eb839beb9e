"""Reads calls whose arguments stand between tags, in which nothing is escaped.

A value may spell any of the tags, or quote a whole call, as it will when the model writes a file about tool calls.
So a tag is taken for a tag only where the call is well formed that way, and is otherwise part of a value.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import msgspec

from gateway.templates.parsers.argument_types import ValueSchema, typed
from gateway.templates.parsers.base import CallSyntax
from recorder.messages import Call, Schemas

_NAME = r"(?P<name>[^\s<>\"]++)"

_Argument = tuple[re.Match[str], str]
"""The tag that starts an argument, and the text of its value."""


@dataclass(frozen=True, kw_only=True)
class CallTags:
    """The four tags of such a syntax, as regular expressions.

    Args:
        call_start: It holds `_NAME`.
        call_end: What follows the last argument.
        value_start: It has the group `key`. If the model says whether the value is a string, it also has the group
            `is_string`, which takes part in the match only for a string.
        value_end: What follows each value.
        convert: Turns a value's text into a value of one of the given JSON types.
    """

    call_start: str
    call_end: str
    value_start: str
    value_end: str
    convert: Callable[[str, set[str]], object] = typed

    def pattern(self) -> re.Pattern[str]:
        """Compile the pattern of a whole call, which has the groups `name` and `body`.

        A match gives up where another call starts and isn't closed, so a broken call swallows no later one.
        """
        value_start = _without_groups(self.value_start)
        # The tags that end a call are part of a value if a value is ended after them that was never started.
        stray_end = rf"(?:(?!{value_start}).)*?{self.value_end}\s*+(?:{self.call_end}|{value_start})"
        last_end = rf"{self.value_end}\s*+{self.call_end}(?!{stray_end})"
        inside = rf"(?:{self.quoted_call}|(?!{self._another_call}|{last_end}).)*+"
        body = rf"(?:{value_start}{inside}{self.value_end})?"
        return re.compile(rf"{self.call_start}\s*+(?P<body>{body})\s*+{self.call_end}", re.DOTALL)

    def read(self, call: re.Match[str], schemas: Schemas) -> Call | None:
        """Make a call from a match of `pattern`, or return None if its arguments are malformed."""
        schema = ValueSchema(schemas.get(call["name"]))
        found = self._split(call["body"].strip(), schema.keys)
        if found is None:
            return None
        arguments = {}
        for start, text in found:
            if start["key"] in arguments:
                return None
            arguments[start["key"]] = self.convert(text, _allowed_types(start, schema))
        return Call("", call["name"], msgspec.json.encode(arguments).decode())

    @property
    def _another_call(self) -> str:
        return _without_groups(rf"{self.call_start}\s*+(?={self.value_start}|{self.call_end})")

    @property
    def quoted_call(self) -> str:
        """The pattern of a whole call that stands inside a value."""
        return rf"{self._another_call}(?:(?!{self._another_call}|{self.call_end}).)*+{self.call_end}"

    @cached_property
    def _any_tag(self) -> re.Pattern[str]:
        """A quoted call is matched whole, so that its tags are passed over. A start leaves its newline to an end."""
        return re.compile(rf"{self.quoted_call}|(?={self.value_start})|(?P<end>{self.value_end})", re.DOTALL)

    @cached_property
    def _next_start(self) -> re.Pattern[str]:
        return re.compile(rf"\s*+{self.value_start}")

    def _split(self, body: str, declared: set[str]) -> list[_Argument] | None:
        """Cut a call's body into its arguments. `declared` has the names of the tool's parameters."""
        arguments: list[_Argument] = []
        unclosed: set[str] = set()
        start = self._next_start.match(body)
        while start:
            value = self._value_after(start, body, declared)
            if value is None:
                return None
            end, opened_inside = value
            arguments.append((start, body[start.end() : end.start()]))
            unclosed.update(opened_inside)
            start = self._next_start.match(body, end.end())
        if body and not arguments:
            return None
        # If a parameter starts inside a value and is given nowhere else, the model forgot to end that value.
        missing = unclosed - {start["key"] for start, _ in arguments}
        if any(_may_be_parameter(key, declared) for key in missing):
            return None
        return arguments

    def _value_after(
        self, start: re.Match[str], body: str, declared: set[str]
    ) -> tuple[re.Match[str], list[str]] | None:
        """Find the tag that ends a value, and the keys of the arguments that start inside it and don't end."""
        opened: list[str] = []
        for tag in self._any_tag.finditer(body, start.end()):
            if tag["key"]:
                opened.append(tag["key"])
            if not tag["end"]:
                continue
            if tag.end() == len(body):
                return tag, opened
            following = self._next_start.match(body, tag.end())
            if following and (not opened or _may_be_parameter(following["key"], declared)):
                return tag, opened
            if opened:
                opened.pop()
        return None


def _without_groups(pattern: str) -> str:
    """Take the names off a pattern's groups, so that it can be used several times in another."""
    return re.sub(r"\(\?P<\w+>", "(?:", pattern)


def _may_be_parameter(key: str, declared: set[str]) -> bool:
    return key in declared or not declared


def _allowed_types(start: re.Match[str], schema: ValueSchema) -> set[str]:
    """In some syntaxes the model says whether a value is a string. In the others, only the schema can tell."""
    if "is_string" not in start.re.groupindex:
        return schema.of_key(start["key"]).types
    return {"string"} if start["is_string"] else set()


_typed_as_python = partial(typed, prints_python=True)
_QUOTED_KEY = r'"(?P<key>[^"<>]++)"'


def _syntax(tags: CallTags, *, style: str = "", **facts: Any) -> CallSyntax:
    return CallSyntax(pattern=tags.pattern(), read=tags.read, argument_style=style, **facts)


def _function_and_parameters(tag: str, *, values_on_lines: bool) -> CallSyntax:
    """Qwen's XML inside a `tag`. With `values_on_lines`, a newline at either end of a value is no part of it."""
    tags = CallTags(
        call_start=rf"<{tag}>\s*+<function={_NAME}>",
        call_end=rf"</function>\s*+</{tag}>",
        value_start=r"<parameter=(?P<key>[^<>\n]++)>" + (r"\n?+" if values_on_lines else ""),
        value_end=(r"\n?" if values_on_lines else "") + "</parameter>",
        convert=_typed_as_python,
    )
    spelling = (f"<{tag}>\n<function=NAME>\n", f"\n</function>\n</{tag}>")
    return _syntax(tags, opener=f"<{tag}>", spelling=spelling, style="qwen_xml")


def _key_and_value_tags(suffix: str = "") -> CallTags:
    """GLM's tags. Hunyuan uses them with a `suffix` on the name of each."""
    call, key, value = (name + suffix for name in ("tool_call", "arg_key", "arg_value"))
    return CallTags(
        call_start=f"<{call}>{_NAME}",
        call_end=f"</{call}>",
        value_start=rf"<{key}>(?P<key>[^<>]++)</{key}>\s*+<{value}>",
        value_end=f"</{value}>",
    )


def _invoke_tags(prefix: str = "") -> CallTags:
    """The tags `invoke` and `parameter`, with a `prefix` on the name of each."""
    return CallTags(
        call_start=f'<{prefix}invoke name="{_NAME}">',
        call_end=f"</{prefix}invoke>",
        value_start=f"<{prefix}parameter name={_QUOTED_KEY}>",
        value_end=f"</{prefix}parameter>",
    )


def _dsml(prefix: str, section: str, style: str) -> CallSyntax:
    """DeepSeek's markup. Its versions differ in the `prefix` of each tag, and in the tag around all of the calls."""
    value_start = f'<{prefix}parameter name={_QUOTED_KEY} string="(?:(?P<is_string>true)|false)">'
    return _syntax(
        replace(_invoke_tags(prefix), value_start=value_start),
        opener=f"<{prefix}invoke",
        spelling=(f'<{prefix}invoke name="NAME">\n', f"</{prefix}invoke>"),
        style=style,
        section=(f"<{prefix}{section}>\n", f"\n</{prefix}{section}>"),
    )


def _out_of_cdata(text: str, types: set[str]) -> object:
    if text.startswith("<![CDATA["):
        text = text.removeprefix("<![CDATA[").removesuffix("]]>")
    return _typed_as_python(text, types)


QWEN_XML = _function_and_parameters("tool_call", values_on_lines=True)
SEED = _function_and_parameters("seed:tool_call", values_on_lines=False)

GLM = _syntax(
    _key_and_value_tags(), opener="<tool_call>", spelling=("<tool_call>NAME", "</tool_call>"), style="glm_xml"
)

HUNYUAN = _syntax(
    replace(
        _key_and_value_tags(suffix=":opensource"), call_start=f"<tool_call:opensource>{_NAME}<tool_sep:opensource>"
    ),
    opener="<tool_call:opensource>",
    spelling=("<tool_call:opensource>NAME<tool_sep:opensource>\n", "</tool_call:opensource>"),
    section=("<tool_calls:opensource>\n", "\n</tool_calls:opensource>"),
)

DSML = _dsml("｜DSML｜ ", "calls", "deepseek_v4_1_xml")
DSML_V4 = _dsml("｜DSML｜", "tool_calls", "deepseek_xml")
DSML_V3_2 = _dsml("｜DSML｜", "function_calls", "deepseek_xml")

MINIMAX_M2 = _syntax(
    _invoke_tags(),
    opener="<invoke name=",
    spelling=('<invoke name="NAME">\n', "</invoke>"),
    style="minimax_xml",
    section=("<minimax:tool_call>\n", "\n</minimax:tool_call>"),
)

MUSE = _syntax(
    _invoke_tags("atem:"),
    opener="<atem:invoke",
    spelling=(' to=NAME<|message|><atem:function_calls>\n<atem:invoke name="NAME">\n', "</atem:invoke>"),
    section=("", "\n</atem:function_calls>"),
)

MINICPM = _syntax(
    CallTags(
        call_start=f'<function name="{_NAME}">',
        call_end="</function>",
        value_start=f"<param name={_QUOTED_KEY}>",
        value_end="</param>",
        convert=_out_of_cdata,
    ),
    opener="<function name=",
    spelling=('<function name="NAME">', "</function>"),
)

KIMI_K3 = _syntax(
    CallTags(
        call_start=rf'<\|open\|>call tool="{_NAME}" index="\d++"<\|sep\|>',
        call_end=r"<\|close\|>call<\|sep\|>",
        value_start=rf'<\|open\|>argument key={_QUOTED_KEY} type="(?:(?P<is_string>string)|\w++)"<\|sep\|>',
        value_end=r"<\|close\|>argument<\|sep\|>",
    ),
    opener="<|open|>call",
    spelling=('<|open|>call tool="NAME" index="1"<|sep|>', "<|close|>call<|sep|>"),
    style="kimi_k3_xml",
    section=("<|close|>response<|sep|><|open|>tools<|sep|>", "<|close|>tools<|sep|><|close|>message<|sep|>"),
)


# In MiniMax M3's calls each key is a tag, and lists and objects are tags within tags.

_PREFIX = "]<]minimax[>["  # This token stands before every tag.
_TAG = re.escape(_PREFIX) + "<"
_KEY = r'(?!invoke[ >]|tool_call>)(?P<key>[^<>/"\n][^<>"\n]*+)'
_TAGS = CallTags(
    call_start=f'{_TAG}invoke name="{_NAME}">',
    call_end=f"{_TAG}/invoke>",
    value_start=f"{_TAG}{_KEY}>",
    value_end=rf'{_TAG}/(?!invoke>|tool_call>)[^<>"\n]++>',
)
_ANY_TAG = re.compile(rf"{_TAGS.quoted_call}|{_TAG}(?P<slash>/?){_KEY}>", re.DOTALL)
_NEXT_START = re.compile(rf"\s*+{_TAG}{_KEY}>")
_MAX_DEPTH = 32

_Element = tuple[str, str]
"""A tag's name, and all that stands between it and its closing tag."""


def _read_nested(call: re.Match[str], schemas: Schemas) -> Call | None:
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
    read=_read_nested,
    spelling=(f'{_PREFIX}<invoke name="NAME">', f"{_PREFIX}</invoke>"),
    argument_style="minimax_m3_xml",
    section=(f"{_PREFIX}<tool_call>\n", f"\n{_PREFIX}</tool_call>"),
)
