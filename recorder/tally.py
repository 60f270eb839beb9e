"""A few figures that sum up a session's turns. They are stored at its finish, so that an overview reads no tokens."""

from collections import Counter
from collections.abc import Sequence
from typing import Protocol

from msgspec import Struct

from recorder.forks import ForkTally, LinkedTurn, tally_forks
from recorder.terms import FinishReason
from recorder.turn import VersionSpan
from recorder.versions import VersionRange


class Tally(Struct, frozen=True):
    """The totals of a session's trained turns."""

    turns: int = 0
    streams: int = 0
    trained_tokens: int = 0
    longest_stream: int = 0
    finish_reasons: dict[str, int] = {}
    versions: tuple[str | None, ...] = ()
    """Each version once, in order of appearance. A token that lies between two versions counts as the older one."""
    version_range: VersionRange | None = None
    forks: ForkTally = ForkTally()


class _CountableTurn(LinkedTurn, Protocol):
    """What a tally reads of a turn. The turns of a tree and those of a trajectory both fit."""

    @property
    def start(self) -> int: ...

    @property
    def finish_reason(self) -> FinishReason: ...

    @property
    def versions(self) -> Sequence[VersionSpan]: ...


def tally_of(turns: Sequence[_CountableTurn], streams: int) -> Tally:
    """Sum up a session, given its trained turns and the number of streams that they form."""
    spans: list[VersionSpan] = []
    for turn in turns:
        spans += turn.versions
    return Tally(
        turns=len(turns),
        streams=streams,
        trained_tokens=sum(turn.end - turn.start for turn in turns),
        longest_stream=max((turn.end for turn in turns), default=0),
        finish_reasons=dict(Counter(str(turn.finish_reason) for turn in turns)),
        versions=tuple(dict.fromkeys(span.oldest for span in spans)),
        version_range=VersionRange.of(spans),
        forks=tally_forks(turns),
    )
