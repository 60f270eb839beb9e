"""All that is recorded of a session apart from its turns."""

from typing import Any

from msgspec import Struct

from recorder.requests import ClockMarks, Evidence
from recorder.run import LogPlace
from recorder.tally import Tally
from recorder.terms import GroupState, Outcome, Split


class SessionRecord(Struct, frozen=True, kw_only=True):
    """How a session was set up and how it stands, as the store keeps it. Times are in seconds since the epoch."""

    id: str
    group: str | None = None
    group_id: str = ""
    """Tells its group from others that have had the same name."""
    group_size: int | None = None
    group_state: GroupState | None = None
    """A copy of the group's, which the coordinator keeps current from when the session has ended."""
    task: str | None = None
    split: Split = Split.TRAIN
    model: str
    """The digest that names the session's tokenizer and template in the store."""
    created_at: float
    implicit: bool = False
    """The session was opened by its first request, not by a create call."""
    sampling: dict[str, Any] = {}
    options: dict[str, Any] = {}
    metadata: dict[str, Any] = {}

    key_hash: str | None = None
    """The hash of the session's API key. The key itself is never stored."""
    owner: str | None = None
    """The client that created it, and whose heartbeats keep it open."""
    expires_at: float
    evidence: Evidence = Evidence()
    clock: ClockMarks = ClockMarks()
    counters: dict[str, int] = {}
    outcome: Outcome = Outcome.OPEN
    reason: str | None = None
    reward: float | None = None
    rewards: dict[str, float] = {}
    turn_rewards: dict[str, float] = {}
    untrained: tuple[str, ...] = ()
    """The ids of the turns that the caller has taken out of the loss."""
    retried: bool = False
    """It was aborted, and its place in its group was kept for another session."""
    is_abandoned: bool = False
    """It was aborted, or left without its reward, because its owner was interrupted, died or let it expire."""
    rolled_back: bool = False
    """It has a trained token of weights that the trainer has since discarded."""
    logged: LogPlace | None = None
    """Where its group stands in the log that feeds read."""
    finished_at: float | None = None
    tally: Tally | None = None
    """The totals of its turns, or None while the session is open."""

    def is_closed_to(self, caller: str | None) -> bool:
        """Whether a caller without the admin key has to be kept out, since it may be the session's own policy."""
        return self.outcome is Outcome.OPEN and self.owner not in (None, caller)


class Mark(Struct, frozen=True):
    """What the coordinator has found out about a finished session, for its shard to keep."""

    session_id: str
    group_state: GroupState | None
    rolled_back: bool
    logged: LogPlace | None
