"""The gateway's account of the time in which it served nobody, which no policy should be charged for."""

import time
from collections import deque

from gateway.runtime.stopwatch import Stopwatch

LONG_WAIT_SECONDS = 10.0
"""The shortest wait that can be put down to a pause which the gateway wasn't told of."""


class HeldTime:
    """Adds up the time in which turns were held: by a pause, or for want of an engine. It begins held."""

    def __init__(self) -> None:
        self._released_at = time.monotonic()
        self._stopwatch = Stopwatch()
        self._stopwatch.start(self._released_at)
        self._is_stopping = False

    @property
    def is_held(self) -> bool:
        """Whether turns are being held now."""
        return self._stopwatch.is_running

    @property
    def is_stopping(self) -> bool:
        """Whether the gateway has shut its port, and serves only the requests that it already has."""
        return self._is_stopping

    @property
    def seconds(self) -> float:
        """All the held time so far. It only grows."""
        return self._stopwatch.seconds

    def serving_time(self) -> float:
        """The reading of a clock that stands still while turns are held."""
        return time.monotonic() - self.seconds

    def hold(self, since: float) -> None:
        """Count from the monotonic time `since`. That may be past, since a freeze is found only after a while."""
        self._stopwatch.start(max(since, self._released_at))

    def hold_to_the_end(self) -> None:
        """Count all the time from now on. The gateway is stopping, and its port is shut while running turns drain."""
        self.hold(time.monotonic())
        self._is_stopping = True

    def release(self) -> None:
        """Stop counting, unless the gateway is stopping."""
        if self.is_held and not self._is_stopping:
            self._stopwatch.stop()
            self._released_at = time.monotonic()

    def carry_over(self, seconds: float) -> None:
        """Go on from the held time of an earlier gateway on the same shard, with the time between the two."""
        self._stopwatch.add(seconds)


class Lulls:
    """The stretches in which no engine call came back for anyone. A trainer's own pause shows only as such a lull."""

    def __init__(self) -> None:
        self._last_return = time.monotonic()
        self._long_lulls: deque[tuple[float, float]] = deque(maxlen=1000)

    def call_returned(self) -> None:
        """End the current lull."""
        now = time.monotonic()
        if now - self._last_return > LONG_WAIT_SECONDS / 2:
            self._long_lulls.append((self._last_return, now))
        self._last_return = now

    def explain_wait(self, since: float) -> bool:
        """Whether the wait from the monotonic time `since` until now was long, and mostly spent in long lulls."""
        now = time.monotonic()
        if now - since < LONG_WAIT_SECONDS:
            return False
        lulls = [*self._long_lulls, (self._last_return, now)]
        in_lulls = sum(end - max(start, since) for start, end in lulls if end > since)
        return in_lulls > (now - since) / 2
