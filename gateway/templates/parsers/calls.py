"""Describes how a model writes tool calls, and finds them in a reply."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from gateway import limits
from gateway.errors import GatewayError
from recorder.messages import Call, Schemas

CallReader = Callable[[re.Match[str], Schemas], Call | list[Call] | None]
"""Makes the call, or calls, in the match of a `CallSyntax.pattern`. It returns None if they are malformed."""


@dataclass(frozen=True, slots=True, kw_only=True)
class CallSyntax:
    r"""How a model writes tool calls. Make one for a `Family` that none of `CALL_SYNTAXES` fits.

    For calls such as `<call>search {"query": "tea"}</call>`:

        CallSyntax(
            opener="<call>",
            pattern=re.compile(r"<call>(?P<name>\w++) (?P<json>[^<]*+)</call>"),
            read=read_call,
            spelling=("<call>NAME ", "</call>"),
        )

    Args:
        opener: The text that every call begins with. It is empty if a call is always the whole reply.
        pattern: Matches one whole call, from its opener on. It is tried at every opener, so a failing match should
            give up by the next one, or a long reply could take quadratic time.
        read: Is given the match, and the JSON schemas of the tools on offer by name. It returns a `Call` with an
            empty id and a JSON object's text as its arguments, or None if the call is malformed. Where one match
            holds several calls, it returns a list of them. It must not raise.
        spelling: The texts before and after a call's arguments, with NAME in place of the tool's name in the first.
            They go into the grammar that forces a call.
        argument_style: XGrammar's name for the way that the arguments are written, such as "json" or "qwen_xml".
            Leave it empty if XGrammar has none: a forced call is then held to its name, but not to its schema.
        section: The texts that are written once before and once after all of a reply's calls, if there are any.
        label: The format of the id that the model gives a call, if it writes one, such as "functions.{name}:{index}".
            `index` counts calls from 0, and `digest` is hexadecimal digits that differ from call to call. It is used
            for calls to which the model gave no id, such as those in a history that it didn't sample.
    """

    opener: str
    pattern: re.Pattern[str]
    read: CallReader
    spelling: tuple[str, str]
    argument_style: str = "json"
    section: tuple[str, str] = ("", "")
    label: str = ""

    @property
    def first_marker(self) -> str:
        """The text at which a reply's calls begin: the start of the section, or else the opener."""
        return self.section[0].strip() or self.opener

    def find(self, text: str, schemas: Schemas) -> tuple[list[Call], list[str], int]:
        """Find the calls in a reply.

        Args:
            text: The reply, or its end from the first marker on.
            schemas: The JSON schema of each tool on offer, by its name.

        Returns:
            The calls, the pieces of text around them, and the number of malformed calls, which stay in that text.
        """
        calls: list[Call] = []
        between: list[str] = []
        malformed = 0
        end_of_last_call = 0
        start = text.find(self.opener)
        while start >= 0:
            match = self.pattern.match(text, start)
            made = _replayable(self.read(match, schemas)) if match else []
            end = match.end() if match else start + len(self.opener)
            if made:
                calls += made
                between.append(text[end_of_last_call:start])
                end_of_last_call = end
            elif match or self.opener:  # With no opener and no match, nothing says that a call was meant.
                malformed += 1
            if not self.opener:
                break
            start = text.find(self.opener, end)
        between.append(text[end_of_last_call:])
        return calls, self._without_markers(between), malformed

    def grammar(self, schemas: Schemas) -> dict[str, Any]:
        """Build an XGrammar format that admits exactly one call.

        Args:
            schemas: The JSON schema of each tool that may be called, by its name.
        """
        before = self.section[0] + self.spelling[0]
        after = self.spelling[1] + self.section[1]
        calls = []
        for name, schema in schemas.items():
            arguments = self._arguments_grammar(schema)
            calls.append({"type": "tag", "begin": before.replace("NAME", name), "content": arguments, "end": after})
        return {"type": "or", "elements": calls}

    def _arguments_grammar(self, schema: dict[str, Any] | None) -> dict[str, Any]:
        if not self.argument_style:
            return {"type": "any_text"}
        return {"type": "json_schema", "json_schema": schema or _NO_ARGUMENTS, "style": self.argument_style}

    def _without_markers(self, pieces: list[str]) -> list[str]:
        """Take the section's markers out of the text around calls, and drop the pieces that are then blank."""
        for marker in self.section:
            pieces = [piece.replace(marker.strip(), "") for piece in pieces]
        return [piece.strip("\n") for piece in pieces if piece.strip()]


def _replayable(read: Call | list[Call] | None) -> list[Call]:
    """The calls of one match. There are none if a request that replayed them would be refused."""
    calls = [read] if isinstance(read, Call) else read or []
    try:
        for call in calls:
            limits.check_shape(call.arguments.encode(), limits.CALL_NESTING)
    except GatewayError:
        return []
    return calls


_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}
