"""A session's clock: how much of the time since its creation its time limit isn't charged for."""

from gateway.policy.held import HeldTime
from recorder.evidence import ClockMarks


class SessionClock:
    """Adds the waits that are excused for one session to the time in which the whole gateway was held.

    Its own waits are measured in serving time, which stands still while the gateway is held, so none counts twice.
    """

    def __init__(self, marks: ClockMarks, held: HeldTime) -> None:
        self._held = held
        self._held_at_start = marks.held_at_start
        self._held_at_last_use = marks.held_at_last_use
        self._excused = marks.excused_seconds
        self._excused_until = 0.0
        self._stopped_by: set[object] = set()

    @property
    def uncharged_seconds(self) -> float:
        """The pauses, outages and excused waits so far, including one that is going on."""
        return max(0.0, self._held.seconds - self._held_at_start) + self._excused_seconds()

    @property
    def is_stopped(self) -> bool:
        """Whether the present moment is uncharged."""
        return self._held.is_held or bool(self._stopped_by)

    @property
    def held_since_last_use(self) -> float:
        """The held time that doesn't count toward the session's idle timeout."""
        return max(0.0, self._held.seconds - self._held_at_last_use)

    def stop(self, cause: object) -> None:
        """Charge nothing until `restart` has been called for this cause, and for every other."""
        if not self._stopped_by:
            self._excused_until = self._held.serving_time()
        self._stopped_by.add(cause)

    def restart(self, cause: object) -> None:
        """Take back a cause for which the clock was stopped, if it was."""
        if cause in self._stopped_by:
            self._excused = self._excused_seconds()
            self._excused_until = self._held.serving_time()
            self._stopped_by.remove(cause)

    def give_back(self, since: float) -> None:
        """Excuse the time from the serving time `since` until now, which turned out to be lost to a fault."""
        if not self._stopped_by:
            now = self._held.serving_time()
            self._excused += max(0.0, now - max(since, self._excused_until))
            self._excused_until = now

    def give_back_since_last_use(self, wall_seconds: float) -> None:
        """Excuse the `wall_seconds` since the last write, since a crash loses the record of a wait in progress."""
        self._excused += max(0.0, wall_seconds - self.held_since_last_use)

    def mark_use(self) -> ClockMarks:
        """Start the idle time anew, and give what the store has to keep."""
        self._held_at_last_use = self._held.seconds
        return ClockMarks(
            held_at_start=self._held_at_start,
            held_at_last_use=self._held_at_last_use,
            excused_seconds=self._excused_seconds(),
        )

    def _excused_seconds(self) -> float:
        if not self._stopped_by:
            return self._excused
        return self._excused + max(0.0, self._held.serving_time() - self._excused_until)
