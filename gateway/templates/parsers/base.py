"""The protocol of a parser, its results, and the search for a marker that parsers share."""

from dataclasses import dataclass
from typing import Literal, Protocol

from recorder.messages import Call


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


class Passage:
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
