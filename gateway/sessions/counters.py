"""What a trajectory counts: endings, forks, overrides, retries and refusals."""

from collections import Counter
from collections.abc import Mapping


class Counters:
    """One session's counts, which go on from those that were `stored`."""

    def __init__(self, stored: Mapping[str, int]) -> None:
        self._counts = Counter(stored)

    def add(self, event: str, times: int = 1) -> None:
        """Count an event. One that has never happened gets no entry."""
        if times:
            self._counts[event] += times

    def as_stored(self) -> dict[str, int]:
        """The counts so far, in the order of their names."""
        return {str(name): count for name, count in sorted(self._counts.items())}
