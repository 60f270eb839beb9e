"""Which groups a take gives when their lag is limited, and how many may be begun, so that none is lost for being slow.

Slow groups are the hard tasks. So a take gives the groups that would go stale first, and keeps places for those that
are still running, unless the later takes have room for them. Producers begin no more than those takes can hold.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from recorder.run import Feed, LogEntry
from recorder.session import VersionRange


class Candidate(NamedTuple):
    """A group that a feed hasn't dealt with. They sort by urgency.

    Attributes:
        version: The oldest that has sampled it or, while it runs, the one that it began under.
        group: Its number, which gives the order in which they were begun. 0 if it is gone.
        entry: Its place in the log. None while it runs.
    """

    version: float
    group: int
    entry: LogEntry | None


@dataclass(slots=True)
class Pace:
    """What a feed's latest takes show of its trainer. A restarted gateway learns it anew, from the next take.

    Attributes:
        dealt_with: What they have given or skipped, committed or not.
        lag: How many versions a group may be behind. None if stale groups aren't waited for.
        stride: By how much the version rises from step to step.
        wanted: How many groups the take asks for that is waiting now. 0 if none is.
        is_filled: Whether the last take got all that it asked for.
    """

    dealt_with: Feed = field(default_factory=Feed)
    lag: int | None = None
    version: int | None = None
    stride: int = 1
    wanted: int = 0
    is_filled: bool = False
    _asked: int = 0
    _start: str = ""
    _given: dict[str, int] = field(default_factory=dict)
    """Under this version, the groups of the take that began at each position. One that is repeated so counts once."""
    _given_earlier: int = 0
    """How many of them the takes before the latest have got."""
    _last_step: int = 0

    @property
    def step(self) -> int:
        """How many groups are trained under one version."""
        return max(self._last_step, self._given_earlier + self._asked)

    def note_take(self, start: str, count: int, allowed: VersionRange) -> None:
        """Take note of a take that begins at the position `start`, and waits for groups that would go stale."""
        if self.version is not None and allowed.newest != self.version:
            self.stride = max(1, allowed.newest - self.version)
            self._last_step = sum(self._given.values())
            self._given.clear()
        self.version, self.lag = allowed.newest, allowed.newest - allowed.oldest
        self._start, self._asked = start, count
        self._given_earlier = sum(self._given.values()) - self._given.get(start, 0)

    def note_given(self, count: int) -> None:
        """Take note of how many groups that take has got."""
        self._given[self._start] = count

    def later_room(self, version: float) -> float:
        """How many groups of this version or older ones the steps after the current one can take."""
        assert self.version is not None and self.lag is not None
        return max(0, version + self.lag - self.version) // self.stride * self.step

    def most_untaken(self, current: int | None) -> float:
        """How many groups may be begun and not taken, when the policy has the `current` version."""
        if self.lag is None or self.version is None:
            return float("inf")
        if current is not None and current > self.version:  # The next step is about to take.
            return self.later_room(self.version) + self.step
        # A trainer may take the next step's batch early, while new groups still begin under the version before.
        later = self.later_room(self.version if current is None else current)
        return later + (0 if self.is_filled and current is not None else self.step - self._given_earlier)

    def in_turn(self, candidates: Iterable[Candidate]) -> Iterator[Candidate]:
        """The candidates, which come by urgency, less the running ones that can be left to later steps."""
        left_for_later = 0
        for candidate in candidates:
            if not candidate.entry and left_for_later < self.later_room(candidate.version):
                left_for_later += 1
            else:
                yield candidate
