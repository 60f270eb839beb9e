"""What a parser and a call syntax are, and the parser of the usual reply: reasoning in tags, then text, then calls."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, Protocol

from gateway import limits
from gateway.errors import GatewayError
from recorder.messages import Call, Schemas

_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}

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
            in_style = {"type": "json_schema", "json_schema": schema or _NO_ARGUMENTS, "style": self.argument_style}
            arguments = in_style if self.argument_style else {"type": "any_text"}
            calls.append({"type": "tag", "begin": before.replace("NAME", name), "content": arguments, "end": after})
        return {"type": "or", "elements": calls}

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


@dataclass(frozen=True, slots=True)
class Delta:
    """A piece of a reply's reasoning or text that can be streamed to the harness."""

    kind: Literal["reasoning", "text"]
    text: str


@dataclass(frozen=True, slots=True)
class Parsed:
    """A whole reply, split into its parts."""

    reasoning: str
    text: str
    calls: tuple[Call, ...]
    """Their ids are still blank."""
    malformed_calls: int
    """How many calls were begun but couldn't be read."""


class Parser(Protocol):
    """Reads one reply. The result doesn't depend on how the text was cut into pieces."""

    def feed(self, text: str) -> list[Delta]:
        """Take the next piece of the reply, and return what has become certain.

        The deltas of one kind, joined, are always a prefix of that field in the final result.
        """

    def finish(self) -> Parsed:
        """Return the whole reply, once its last piece has been fed."""


class _Passage:
    """Collects the text before a marker, such as `</think>`, from pieces that may cut the marker in two.

    Newlines just before the marker aren't part of the text. So trailing newlines, and anything that could be the
    start of the marker, are held back until a later piece settles what they are.

    Args:
        marker: What ends the passage. With None, it never ends.
        trim_start: Whether to drop newlines at the start too.
    """

    def __init__(self, marker: str | None, *, trim_start: bool) -> None:
        self._marker = marker
        self._trim_start = trim_start
        self._certain: list[str] = []
        self._newlines = 0
        self._partial = ""

    @property
    def text(self) -> str:
        """The text that is certain so far."""
        return "".join(self._certain)

    @property
    def held(self) -> str:
        """What follows `text`, and belongs to it unless the marker comes next."""
        return "\n" * self._newlines + self._partial

    def feed(self, piece: str) -> tuple[str, str | None]:
        """Take the next piece, and return the text that became certain and the rest.

        The rest is None until the marker comes, and then it is everything from the marker on.
        """
        if self._trim_start:
            piece = piece.lstrip("\n")
            self._trim_start = not piece
        piece = self._partial + piece
        cut = piece.find(self._marker) if self._marker else -1
        if cut >= 0:
            self._partial = ""
            return self._settle(piece[:cut]), piece[cut:]
        cut = len(piece) - unfinished(piece, self._marker or "")
        self._partial = piece[cut:]
        return self._settle(piece[:cut]), None

    def _settle(self, text: str) -> str:
        """Take text that is no part of the marker, and return what it makes certain: all but trailing newlines."""
        certain = text.rstrip("\n")
        trailing = len(text) - len(certain)
        if certain:
            certain = "\n" * self._newlines + certain
            self._certain.append(certain)
            self._newlines = 0
        self._newlines += trailing
        return certain


def unfinished(text: str, marker: str) -> int:
    """Measure the longest end of `text` that more text could turn into `marker`."""
    for length in range(min(len(text), len(marker) - 1), 0, -1):
        if text.endswith(marker[:length]):
            return length
    return 0


class TaggedParser:
    """Passes reasoning and text on as they come. Everything from the first call on is held back until the end.

    Args:
        reasoning: The tags that open and close reasoning, if the model reasons.
        syntax: How the model writes calls, if that is known.
        schemas: The tools on offer. With none, what looks like a call is text.
        in_reasoning: Whether the prompt has already opened the reasoning.
    """

    def __init__(
        self, reasoning: tuple[str, str] | None, syntax: CallSyntax | None, schemas: Schemas, in_reasoning: bool
    ) -> None:
        self._open, self._close = reasoning or ("", "")
        self._syntax = syntax if schemas else None
        self._schemas = schemas
        self._reasoning = _Passage(self._close, trim_start=True)
        self._text = _Passage(self._syntax.first_marker if self._syntax else None, trim_start=bool(reasoning))
        self._blank: list[str] = []
        """The whitespace that the reply starts with. It is text unless a reasoning tag follows."""
        self._undecided = ""
        """What follows that, for as long as it could still become a reasoning tag."""
        self._calls: list[str] = []
        # `_step` is the method that reads the part of the reply which has been reached.
        if in_reasoning:
            self._step = self._in_reasoning
        elif reasoning:
            self._step = self._at_start
        else:
            self._step = self._in_text

    def feed(self, text: str) -> list[Delta]:
        """Take the next piece of the reply, and return the reasoning and text that have become certain."""
        return [delta for delta in self._step(text) if delta.text]

    def finish(self) -> Parsed:
        """Return the whole reply. If none of its calls can be read, they stay in its text just as they were sampled."""
        if self._step == self._in_reasoning:  # A call inside reasoning that never ends isn't made, and is malformed.
            reasoning = (self._reasoning.text + self._reasoning.held).rstrip("\n")
            has_call = self._syntax is not None and self._syntax.first_marker in reasoning
            return Parsed(reasoning, "", (), 1 if has_call else 0)
        if self._step == self._at_start:
            return Parsed("", "".join(self._blank).lstrip("\n") + self._undecided, (), 0)
        reasoning = self._reasoning.text
        tail = "".join(self._calls)
        verbatim = self._text.text + self._text.held + tail
        if not (self._syntax and tail):
            return Parsed(reasoning, verbatim, (), 0)
        calls, between, malformed = self._syntax.find(tail, self._schemas)
        if not calls:
            return Parsed(reasoning, verbatim, (), max(malformed, 1))
        text = "\n".join(piece for piece in (self._text.text, *between) if piece)
        return Parsed(reasoning, text, tuple(calls), malformed)

    def _at_start(self, piece: str) -> list[Delta]:
        piece = self._undecided + piece
        start = piece.lstrip()
        self._blank.append(piece.removesuffix(start))
        if start.startswith(self._open):
            self._step = self._in_reasoning
            return self._step(start.removeprefix(self._open))
        if start.startswith(self._close):  # A model that may choose whether to reason declines like this.
            self._step = self._in_text
            return self._step(start.removeprefix(self._close))
        if self._open.startswith(start) or self._close.startswith(start):
            self._undecided = start
            return []
        self._step = self._in_text
        return self._step("".join(self._blank) + start)

    def _in_reasoning(self, piece: str) -> list[Delta]:
        certain, rest = self._reasoning.feed(piece)
        if rest is None:
            return [Delta("reasoning", certain)]
        self._step = self._in_text
        return [Delta("reasoning", certain), *self._step(rest.removeprefix(self._close))]

    def _in_text(self, piece: str) -> list[Delta]:
        certain, rest = self._text.feed(piece)
        if rest is not None:
            self._step = self._in_calls
            self._step(rest)
        return [Delta("text", certain)]

    def _in_calls(self, piece: str) -> list[Delta]:
        self._calls.append(piece)
        return []


class BareParser:
    """Passes text on as it comes, but holds back the whole of a reply whose first character could begin a call."""

    def __init__(self, _reasoning: object, syntax: CallSyntax | None, schemas: Schemas, _in_reasoning: bool) -> None:
        self._syntax = syntax if schemas else None
        self._schemas = schemas
        self._pieces: list[str] = []
        self._is_text: bool | None = None if self._syntax else True
        """None until the first character that isn't whitespace decides it."""

    def feed(self, text: str) -> list[Delta]:
        """Take the next piece of the reply, and return whatever is now known to be text."""
        self._pieces.append(text)
        if self._is_text is None and text.strip():
            self._is_text = text.lstrip()[0] not in "{<"
            text = "".join(self._pieces)
        return [Delta("text", text)] if self._is_text and text else []

    def finish(self) -> Parsed:
        """Read the whole reply as a call, or else as text."""
        text = "".join(self._pieces)
        if not self._syntax:
            return Parsed("", text, (), 0)
        calls, _, malformed = self._syntax.find(text, self._schemas)
        return Parsed("", "" if calls else text, tuple(calls), malformed)
