"""Reads calls whose arguments stand between tags, in which nothing is escaped.

A value may spell any of the tags, or quote a whole call, as it will when the model writes a file about tool calls.
So a tag is taken for a tag only where the call is well formed that way, and is otherwise part of a value.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import msgspec

from gateway.templates.parsers.argument_types import ValueSchema, typed
from recorder.messages import Call, Schemas

NAME = r"(?P<name>[^\s<>\"]++)"
"""The pattern of a tool's name."""

_Argument = tuple[re.Match[str], str]
"""The tag that starts an argument, and the text of its value."""


@dataclass(frozen=True, kw_only=True)
class CallTags:
    """The four tags of such a syntax, as regular expressions.

    Args:
        call_start: It holds `NAME`.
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
        value_start = without_groups(self.value_start)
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
        return without_groups(rf"{self.call_start}\s*+(?={self.value_start}|{self.call_end})")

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


def without_groups(pattern: str) -> str:
    """Take the names off a pattern's groups, so that it can be used several times in another."""
    return re.sub(r"\(\?P<\w+>", "(?:", pattern)


def _may_be_parameter(key: str, declared: set[str]) -> bool:
    return key in declared or not declared


def _allowed_types(start: re.Match[str], schema: ValueSchema) -> set[str]:
    """In some syntaxes the model says whether a value is a string. In the others, only the schema can tell."""
    if "is_string" not in start.re.groupindex:
        return schema.of_key(start["key"]).types
    return {"string"} if start["is_string"] else set()
