"""Whether a share of sessions, such as those that are aborted, climbs with the policy's version.

Two things look like a climb and aren't one. An outage spoils a few neighbouring versions and then passes, so each end
of the run is judged by its calmer half. And chance moves a share, the more so when a group's members fail together.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

_FEWEST_VERSIONS = 4
_MOST_SPANS = 12
_STANDARD_ERRORS = 3.5


class _GroupCount(NamedTuple):
    affected: int
    sessions: int


_Span = Counter[_GroupCount]
"""The groups of some neighbouring versions. Those with the same counts are kept once, with their number."""


class Trend:
    """Collects how many of each group's sessions were affected, and tells how far their share has risen."""

    def __init__(self) -> None:
        self._by_version: defaultdict[int, _Span] = defaultdict(Counter)

    def add_group(self, version: int, affected: int, sessions: int) -> None:
        """Count a group that began under `version`, of whose finished `sessions` some are `affected`."""
        self._by_version[version][_GroupCount(affected, sessions)] += 1

    def rise(self) -> float | None:
        """Return the share in the last third of the versions, less that in the first third.

        It is 0 if the share fell, if chance could explain the rise, or if the rise is over by the newest versions.
        It is None if there are too few versions to tell.
        """
        if len(self._by_version) < _FEWEST_VERSIONS:
            return None
        spans = self._spans()
        third = max(2, len(spans) // 3)
        early = _calmer_half(spans[:third])
        late = _calmer_half(spans[-third:])
        rise = _share(late) - _share(early)
        if rise <= _STANDARD_ERRORS * _standard_error(early, late):
            return 0.0
        if _share(spans[-1]) < _share(early) + rise / 2:
            return 0.0
        return rise

    def _spans(self) -> list[_Span]:
        versions = sorted(self._by_version)
        spans: list[_Span] = [Counter() for _ in range(min(len(versions), _MOST_SPANS))]
        for position, version in enumerate(versions):
            spans[position * len(spans) // len(versions)].update(self._by_version[version])
        return spans


def _calmer_half(spans: Sequence[_Span]) -> _Span:
    calmest_first = sorted(spans, key=_share)
    return _merged(calmest_first[: math.ceil(len(spans) / 2)])


def _merged(spans: Iterable[_Span]) -> _Span:
    return sum(spans, Counter())


def _sessions(span: _Span) -> int:
    return sum(group.sessions * times for group, times in span.items())


def _share(span: _Span) -> float:
    return sum(group.affected * times for group, times in span.items()) / _sessions(span)


def _standard_error(early: _Span, late: _Span) -> float:
    """Of the difference between two shares: if sessions fail one by one, or as their groups did, whichever is more."""
    pooled = _share(_merged([early, late]))
    one_by_one = pooled * (1 - pooled) * (1 / _sessions(early) + 1 / _sessions(late))
    by_group = _variance_by_group(early) + _variance_by_group(late)
    return math.sqrt(max(one_by_one, by_group))


def _variance_by_group(span: _Span) -> float:
    share = _share(span)
    squares = sum((group.affected - share * group.sessions) ** 2 * times for group, times in span.items())
    return squares / _sessions(span) ** 2
