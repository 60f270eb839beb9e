"""What the gateway has seen of a session besides its turns. The outcome and the time limit are worked out from it."""

from msgspec import Struct

from recorder.terms import Reason


class Evidence(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """How a session's latest requests ended, in the order of their arrival. None means that nothing went wrong."""

    last_request: Reason | None = None
    """The ending of the last request that was neither a side call nor passed over."""
    side_call: Reason | None = None
    """The ending of the last side call, if one came after that request."""
    stray: Reason | None = None
    """The ending of a later stray request. It is passed over unless the agent failed or ran out of time."""
    refusal: Reason | None = None
    """Why the very last request was refused, if that was for what it asked or for the session's own flood."""
    interruption: Reason | None = None
    """`gateway_crashed` or `gateway_stopped`, if that happened and the session hasn't gone on since."""


class ClockMarks(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Where a session stands against its gateway's held time: all the seconds paused, without an engine, or down."""

    held_at_start: float = 0.0
    """The held time when the session was created."""
    held_at_last_use: float = 0.0
    """The held time when it was last written to. What is held after that doesn't count as idling."""
    excused_seconds: float = 0.0
    """Its own waits that its time limit isn't charged for, although the gateway wasn't held."""
