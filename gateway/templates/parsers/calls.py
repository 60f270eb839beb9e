"""A way of spelling tool calls, and the one loop that finds them in a reply."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from recorder.messages import Call, Schemas

Reader = Callable[[re.Match[str], Schemas], Call | None]


@dataclass(frozen=True, slots=True, kw_only=True)
class CallSyntax:
    opener: str
    """The text that every call begins with. Empty if a call is the whole reply."""
    pattern: re.Pattern[str]
    """Matches one whole call from its opener on. Failed matches must not add up to more than linear time."""
    read: Reader
    """None if the call is malformed after all."""
    spelling: tuple[str, str]
    """What the template writes before and after the arguments. NAME stands for the tool's name."""
    argument_style: str = "json"
    """XGrammar's name for the way that arguments are written."""
    section: tuple[str, str] = ("", "")
    """What is written once around all of a reply's calls."""
    label: str = ""
    """How the model names a call, if it does: a format with `name` and `index`."""

    @property
    def first_marker(self) -> str:
        return self.section[0].strip() or self.opener

    def find(self, text: str, schemas: Schemas) -> tuple[list[Call], list[str], int]:
        """The calls in `text`, the text around them, and how many openers led to no call."""
        calls: list[Call] = []
        between: list[str] = []
        malformed = done = position = 0
        while (start := text.find(self.opener, position)) >= 0:
            match = self.pattern.match(text, start)
            if match and (call := self.read(match, schemas)):
                calls.append(call)
                between.append(text[done:start])
                done = position = match.end()
            else:
                malformed += bool(match or self.opener)
                position = match.end() if match else start + len(self.opener)
            if not self.opener:
                break
        between.append(text[done:])
        for marker in filter(None, map(str.strip, self.section)):
            between = [piece.replace(marker, "") for piece in between]
        return calls, [piece.strip("\n") for piece in between if piece.strip()], malformed

    def grammar(self, schemas: Schemas) -> dict[str, Any]:
        """An XGrammar format that admits exactly one call, to any one of these tools."""
        before, after = self.section[0] + self.spelling[0], self.spelling[1] + self.section[1]
        calls = [
            {
                "type": "tag",
                "begin": before.replace("NAME", name),
                "content": {
                    "type": "json_schema",
                    "json_schema": schema or _NO_ARGUMENTS,
                    "style": self.argument_style,
                },
                "end": after,
            }
            for name, schema in schemas.items()
        ]
        return {"type": "or", "elements": calls}


_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}
