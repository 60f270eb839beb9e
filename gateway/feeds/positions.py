"""A feed's position: for each log, by its id, the number of the last entry that has been dealt with.

A position keeps the numbers of logs that aren't served at the moment, so it outlasts a run with fewer replicas. A log
that it doesn't name, such as that of a replica which replaced a lost one, is read from its start.
"""

import re
from collections.abc import Sequence

from gateway.errors import InvalidRequest, PositionPruned
from gateway.feeds.log import LogState

Position = dict[str, int]

_PART = re.compile(r"([0-9a-f]{12})-([0-9]{1,18})")


def position_text(position: Position) -> str:
    """A position as callers see it."""
    return ".".join(f"{log_id}-{number}" for log_id, number in sorted(position.items()))


def committed_position(states: Sequence[LogState]) -> Position:
    """Where a feed stands in these logs."""
    return {state.log_id: state.start for state in states}


def read_position(text: str, states: Sequence[LogState]) -> Position:
    """Read a caller's position, and complete it for these logs. Raises unless it is one of theirs."""
    position = {}
    for part in text.split("."):
        match = _PART.fullmatch(part)
        if not match:
            raise InvalidRequest(f"{text[:80]!r} isn't a position. Use one that a take gave, unchanged.")
        position[match[1]] = int(match[2])
    if not any(state.log_id in position for state in states):
        raise InvalidRequest("The position is from another store. Leave it out to start from the committed one.")
    for state in states:
        number = position.setdefault(state.log_id, state.pruned)
        if number > state.last:
            raise InvalidRequest(
                "The position lies beyond the end of this store's log, so it is from another copy of the store, "
                "or the store has lost its newest commits."
            )
    return position


def require_unpruned(number: int, state: LogState) -> None:
    """Raise unless a log still has every entry after this number."""
    if number < state.pruned:
        raise PositionPruned(
            "Groups that follow the position have been pruned. To go on with those that are left, "
            f"DELETE /feeds/{state.feed}, and take without a position."
        )
