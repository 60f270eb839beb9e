"""A session's turns in a few figures. They are kept at its finish, so that an overview needn't read any tokens."""

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

from msgspec import Struct

from recorder.turn import Turn

if TYPE_CHECKING:
    from recorder.trajectory import PlacedTurn


class Tally(Struct, frozen=True):
    """Of the turns that are trained."""

    turns: int = 0
    streams: int = 0
    trained_tokens: int = 0
    longest_stream: int = 0
    finish_reasons: dict[str, int] = {}
    versions: tuple[str | None, ...] = ()
    """Each once, in the order in which they came. A token between two counts as the older."""


def tally_of(turns: "Sequence[Turn] | Sequence[PlacedTurn]", streams: int) -> Tally:
    versions = (span.oldest for turn in turns for span in turn.versions)
    return Tally(
        turns=len(turns),
        streams=streams,
        trained_tokens=sum(turn.end - turn.start for turn in turns),
        longest_stream=max((turn.end for turn in turns), default=0),
        finish_reasons=dict(Counter(str(turn.finish_reason) for turn in turns)),
        versions=tuple(dict.fromkeys(versions)),
    )
