"""What a parser is given and what it gives back."""

from dataclasses import dataclass
from typing import Literal, Protocol

from recorder.messages import Call


@dataclass(frozen=True, slots=True)
class Delta:
    kind: Literal["reasoning", "text"]
    text: str


@dataclass(frozen=True, slots=True)
class Parsed:
    reasoning: str
    text: str
    calls: tuple[Call, ...]
    """Their ids are still blank."""
    malformed_calls: int


class Parser(Protocol):
    """Reads one reply. The result doesn't depend on how the text was cut into pieces."""

    def feed(self, text: str) -> list[Delta]:
        """What is now certain. The deltas of each kind add up to a beginning of that field of the result."""

    def finish(self) -> Parsed: ...


class Passage:
    """Text up to a marker, less the newlines before that marker, handed on as soon as it is certain."""

    def __init__(self, marker: str | None, *, trim_start: bool) -> None:
        self._marker = marker
        self._trim_start = trim_start
        self._certain: list[str] = []
        self._newlines = 0
        self._partial = ""

    @property
    def text(self) -> str:
        return "".join(self._certain)

    @property
    def held(self) -> str:
        """What follows `text`, and belongs to it unless the marker comes next."""
        return "\n" * self._newlines + self._partial

    def feed(self, piece: str) -> tuple[str, str | None]:
        """The text that became certain; and, once the marker has come, everything from the marker on."""
        if self._trim_start:
            piece = piece.lstrip("\n")
            self._trim_start = not piece
        piece = self._partial + piece
        found = piece.find(self._marker) if self._marker else -1
        cut = found if found >= 0 else len(piece) - unfinished(piece, self._marker or "")
        self._partial = "" if found >= 0 else piece[cut:]
        certain = piece[:cut].rstrip("\n")
        trailing = cut - len(certain)
        if certain:
            certain = "\n" * self._newlines + certain
            self._certain.append(certain)
            self._newlines = 0
        self._newlines += trailing
        return certain, piece[cut:] if found >= 0 else None


def unfinished(text: str, marker: str) -> int:
    """The length of the longest end of `text` that more text could turn into `marker`."""
    return next((n for n in range(min(len(text), len(marker) - 1), 0, -1) if text.endswith(marker[:n])), 0)
