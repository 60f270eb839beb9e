"""Adds up stretches of time, on the monotonic clock."""

import time


class Stopwatch:
    """Counts the seconds for which it has run. It begins stopped, at zero."""

    def __init__(self) -> None:
        self.started_at: float | None = None
        """When the current stretch began. None while it is stopped."""
        self._seconds_before = 0.0

    @property
    def is_running(self) -> bool:
        """Whether it is counting now."""
        return self.started_at is not None

    @property
    def seconds(self) -> float:
        """All the time that it has counted, the current stretch included."""
        if self.started_at is None:
            return self._seconds_before
        return self._seconds_before + time.monotonic() - self.started_at

    def start(self, since: float) -> None:
        """Count from the monotonic time `since`, unless it is running already."""
        if self.started_at is None:
            self.started_at = since

    def stop(self) -> float:
        """End the current stretch and give its length, which is 0 if it wasn't running."""
        if self.started_at is None:
            return 0.0
        stretch = time.monotonic() - self.started_at
        self.started_at = None
        self.add(stretch)
        return stretch

    def add(self, seconds: float) -> None:
        """Count time that was measured elsewhere."""
        self._seconds_before += seconds
