"""All that is recorded of a session apart from its turns."""

from typing import Any

from msgspec import Struct

from recorder.evidence import ClockMarks, Evidence
from recorder.tally import Tally
from recorder.terms import Outcome, Split


class SessionRecord(Struct, frozen=True, kw_only=True):
    """How a session was set up and how it stands, as the store keeps it. Times are in seconds since the epoch."""

    id: str
    group: str | None = None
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
    expires_at: float
    evidence: Evidence = Evidence()
    clock: ClockMarks = ClockMarks()
    counters: dict[str, int] = {}
    outcome: Outcome = Outcome.OPEN
    reason: str | None = None
    reward: float | None = None
    finished_at: float | None = None
    tally: Tally | None = None
    """The totals of its turns, or None while the session is open."""
