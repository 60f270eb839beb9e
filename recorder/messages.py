"""A conversation's text, in the one shape that every API is translated to."""

from collections.abc import Mapping
from typing import Any, Literal

from msgspec import Struct

Role = Literal["system", "user", "assistant", "tool"]

Schemas = Mapping[str, dict[str, Any] | None]
"""The tools that a reply may call: the JSON schema of each one's arguments, by its name."""


class Call(Struct, frozen=True, omit_defaults=True, gc=False):
    id: str
    name: str
    arguments: str
    """A JSON object, as text."""
    label: str = ""
    """The model's own name for this call, in families that write one. Its result is headed by it."""


class Message(Struct, frozen=True, omit_defaults=True, gc=False):
    role: Role
    text: str = ""
    reasoning: str = ""
    calls: tuple[Call, ...] = ()
    call_id: str = ""
    """In a tool result, the call that it answers."""


class Tool(Struct, frozen=True, omit_defaults=True):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
