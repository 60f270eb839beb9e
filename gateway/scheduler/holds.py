"""The waits that all of a policy's requests share."""

import math
import time
from collections import defaultdict, deque
from collections.abc import Iterable
from itertools import takewhile

from recorder.requests import Cause, Wait

LONG_SILENCE_SECONDS = 5.0
"""The shortest time without a returning call that can be put down to a pause which the gateway wasn't told of."""

_MOST_KEPT = 100_000


class Holds:
    """When a policy served nobody, and why: for a pause or for an outage, and never for both at once."""

    def __init__(self) -> None:
        self.cause: Cause | None = None
        """Why it serves nobody now. None if it does serve."""
        self.is_stopping = False
        """Whether it has shut its port, and serves only the requests that it already has."""
        self._holds: deque[Wait] = deque(maxlen=_MOST_KEPT)
        self._ended_seconds: defaultdict[Cause, float] = defaultdict(float)
        self._changed_at = time.time()
        self._silences: deque[Wait] = deque(maxlen=_MOST_KEPT)
        self._last_return = time.time()

    def change(self, cause: Cause | None, seconds_ago: float = 0.0) -> float:
        """Hold for `cause`, or for None no longer. Gives the length of the hold that this ends.

        An outage may have begun some `seconds_ago`, since a freeze is found only after a while.
        """
        if self.is_stopping:
            cause = cause or Cause.OUTAGE
        if cause is self.cause:
            return 0.0
        now = time.time()
        seconds = 0.0
        if self.cause:
            self._holds[-1].end = self._changed_at = now
            seconds = max(0.0, now - self._holds[-1].start)
            self._ended_seconds[self.cause] += seconds
        if cause:
            self._holds.append(Wait(max(now - seconds_ago, self._changed_at), math.inf, cause))
        self.cause = cause
        return seconds

    def stop(self) -> None:
        """Hold to the end, since the port is shut while the running turns drain."""
        self.is_stopping = True
        self.change(self.cause)

    def carry_over(self, seconds: float) -> None:
        """Go on from the total of an earlier gateway on the same shard, which includes the time between the two."""
        self._ended_seconds[Cause.OUTAGE] += seconds - self.seconds()

    def go_on_from(self, other: "Holds") -> None:
        """Begin with another policy's total, so that only the difference between the two has to be saved."""
        self.carry_over(other.seconds())
        if other.is_stopping:
            self.stop()

    def seconds(self, cause: Cause | None = None) -> float:
        """All the time that has been held so far: for one `cause`, or for any."""
        seconds = self._ended_seconds[cause] if cause else sum(self._ended_seconds.values())
        if self.cause and cause in (None, self.cause):
            seconds += time.time() - self._holds[-1].start
        return seconds

    def since(self, moment: float) -> list[Wait]:
        """The pauses and outages that have gone on since a moment."""
        return _since(reversed(self._holds), moment)

    def call_returned(self) -> None:
        """End the current silence."""
        now = time.time()
        if self.is_silent:
            self._silences.append(Wait(self._last_return, now, Cause.SILENCE))
        self._last_return = now

    @property
    def is_silent(self) -> bool:
        """Whether no engine call has come back for a long time."""
        return time.time() - self._last_return > LONG_SILENCE_SECONDS

    def silences_since(self, moment: float) -> list[Wait]:
        """The long silences that have ended since a moment."""
        return _since(reversed(self._silences), moment)


def _since(newest_first: Iterable[Wait], moment: float) -> list[Wait]:
    return list(takewhile(lambda wait: wait.end > moment, newest_first))
