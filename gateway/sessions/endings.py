"""Keeps the evidence of how a session's requests ended, in the order of their arrival and not of their ending."""

from dataclasses import dataclass
from typing import NamedTuple

from recorder.evidence import Evidence
from recorder.terms import Reason


@dataclass(frozen=True, slots=True)
class Arrival:
    """A request's place among its session's, and what kind of request it is."""

    number: int
    is_side_call: bool = False
    """It is a side call or a helper's, so the limits that it meets don't truncate the session."""
    is_stray: bool = False
    """It isn't the first, replays none of the session's replies, and isn't labelled a compaction.

    Such a request may be the policy's own, sent with the key that it found in its sandbox.
    """
    replays_a_reply: bool = False


class _Latest(NamedTuple):
    number: int
    reason: Reason | None


_BEFORE_THE_RESTART = 0
_LATER_BEFORE_THE_RESTART = 1
FIRST_ARRIVAL = 2


class Endings:
    """The latest ending of each kind, starting from the evidence that the store had."""

    def __init__(self, stored: Evidence) -> None:
        self._request = _Latest(_BEFORE_THE_RESTART, stored.last_request)
        self._side_call = _Latest(_LATER_BEFORE_THE_RESTART, stored.side_call)
        self._stray = _Latest(_LATER_BEFORE_THE_RESTART, stored.stray)
        self._refusal = _Latest(_LATER_BEFORE_THE_RESTART, stored.refusal)
        self._refused: Arrival | None = None
        self._interruption = stored.interruption
        self._last_continuation = _BEFORE_THE_RESTART

    @property
    def evidence(self) -> Evidence:
        """What the outcome rule is given. A later request of the conversation supersedes all that came before it."""
        return Evidence(
            last_request=self._request.reason,
            side_call=self._unless_superseded(self._side_call),
            stray=self._unless_superseded(self._stray),
            refusal=self._standing_refusal(),
            interruption=self._interruption,
        )

    def ended(self, arrival: Arrival, ending: Reason | None) -> None:
        """Record a request's ending, or with None that it ended well. A second call for one request corrects it."""
        if arrival.is_side_call:
            self._side_call = _later(self._side_call, arrival, ending)
            if ending is None and self._refused and self._refused.is_side_call:
                self._refusal = _later(self._refusal, arrival, None)
            return
        self._request = _later(self._request, arrival, ending)
        self._interruption = None
        if not arrival.is_stray:
            self._last_continuation = max(self._last_continuation, arrival.number)

    def broke_off(self, arrival: Arrival, ending: Reason) -> None:
        """Record an ending that any request can bring about: a hang-up, or a 500 from a healthy engine."""
        if not arrival.is_stray:
            self.ended(arrival, ending)
        elif ending is not Reason.HANG_UP or arrival.number == self._stray.number:
            # A plain hang-up excuses nothing, so it displaces no other request's excuse.
            self._stray = _later(self._stray, arrival, ending)

    def refused(self, arrival: Arrival, reason: Reason) -> None:
        """Record a request that was refused for what it asked, or for its own session's flood."""
        is_conversations = not (self._refused and self._refused.is_side_call)
        if arrival.is_side_call and is_conversations and self._standing_refusal():
            return  # The next side call that is served would clear this one, and so hide what the conversation met.
        if arrival.number >= self._refusal.number:
            self._refusal = _Latest(arrival.number, reason)
            self._refused = arrival
        if not arrival.is_side_call and reason is not Reason.SESSION_BUSY:
            self._interruption = None

    def overlook_clean_stop(self) -> None:
        """Forget that the gateway stopped cleanly while the session was idle."""
        if self._interruption is Reason.GATEWAY_STOPPED:
            self._interruption = None

    def gateway_stops(self) -> None:
        """Record that the harness can no longer reach the gateway. An earlier crash that it never got over stands."""
        self._interruption = self._interruption or Reason.GATEWAY_STOPPED

    def _unless_superseded(self, latest: _Latest) -> Reason | None:
        return latest.reason if latest.number > self._request.number else None

    def _standing_refusal(self) -> Reason | None:
        was_in_a_conversation = self._refused and self._refused.replays_a_reply
        if was_in_a_conversation or self._refusal.reason is Reason.SESSION_BUSY:
            # A stray request that is served, such as the rest of a flood, mustn't hide what the harness met.
            superseded_by = self._last_continuation
        else:
            superseded_by = self._request.number
        return self._refusal.reason if self._refusal.number >= superseded_by else None


def _later(standing: _Latest, arrival: Arrival, reason: Reason | None) -> _Latest:
    if arrival.number >= standing.number:
        return _Latest(arrival.number, reason)
    return standing
