"""Whether a share has climbed, the reward fallen, or tools or scorers slowed, by more than chance explains."""

import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

from recorder.totals import Totals
from recorder.turn import version_number

_FEWEST_VERSIONS = 4
_MOST_SPANS = 12
_ERRORS_OF_A_RISE = 3.5

_ERRORS_OF_A_FALL = 4.5  # More, since every version is tried as the one at which it fell.
_LEAST_FALL = 1 / 3
_LEAST_SLOWING = 2
_LEAST_SHARE_OF_TIME = 0.2
_FEWEST_GROUPS_BEFORE, _FEWEST_GROUPS_AFTER = 8, 4

DATED = {
    "fall_in_reward_mean": "reward_fell_at_version",
    "rise_in_tool_seconds": "tool_slowed_at_version",
    "rise_in_scorer_seconds": "scorer_slowed_at_version",
}
"""The figures of a change, each with the figure of the version at which it happened."""


class _Span(NamedTuple):
    """Sums over the groups of some neighbouring versions. A group has `n` sessions, whose values add up to `x`."""

    groups: float = 0
    n: float = 0
    x: float = 0
    nn: float = 0
    xn: float = 0
    xx: float = 0

    @property
    def mean(self) -> float:
        return self.x / self.n

    @property
    def squares(self) -> float:
        """Of how far each group's sum lies from what the mean would give it."""
        return max(0.0, self.xx - 2 * self.mean * self.xn + self.mean**2 * self.nn)

    @property
    def variance(self) -> float:
        """Of the mean."""
        return self.squares / self.n**2


def _merged(spans: Iterable[_Span]) -> _Span:
    return _Span(*map(sum, zip(*spans, strict=True)))


def figures_of(by_version: Mapping[str | None, Iterable[Totals]]) -> dict[str, float]:
    """The trends of one policy, whose versions are in order. They take four versions that are integers."""
    numbered = {n: list(cells) for version, cells in by_version.items() if (n := version_number(version)) is not None}
    figures: dict[str, float] = {}
    for name in (
        ("aborted", "refused", "unrewarded", "reward", "tool", "scorer") if len(numbered) >= _FEWEST_VERSIONS else ()
    ):
        keys = [f"{name}.{field}" for field in _Span._fields]
        spans = {n: _Span(*(sum(each[key] for each in cells) for key in keys)) for n, cells in numbered.items()}
        spans = {n: span for n, span in spans.items() if span.n}
        if len(spans) < _FEWEST_VERSIONS:
            continue
        if name == "reward":
            figures |= _dated("fall_in_reward_mean", *_fall(spans, _LEAST_FALL))
        elif name in ("tool", "scorer"):
            seconds = {n: sum(each["spent"] for each in numbered[n]) for n in spans}
            figures |= _dated(f"rise_in_{name}_seconds", *_slowing(spans, seconds))
        else:
            figures[f"rise_in_{name}_share"] = _rise(list(spans.values()))
    return figures


def _rise(versions: Sequence[_Span]) -> float:
    """The share in the last third of the versions, less that in the first third.

    It is 0 if the share fell, if chance could explain the rise, or if the rise is over by the newest versions. An
    outage spoils a few neighbouring versions and then passes, so each end of the run is judged by its calmer half.
    """
    heaps: list[list[_Span]] = [[] for _ in range(min(len(versions), _MOST_SPANS))]
    for position, version in enumerate(versions):
        heaps[position * len(heaps) // len(versions)].append(version)
    spans = list(map(_merged, heaps))
    third = max(2, len(spans) // 3)
    early, late = _calmer_half(spans[:third]), _calmer_half(spans[-third:])
    rise = late.mean - early.mean
    # Sessions fail one by one, or as their groups did, whichever leaves more to chance.
    pooled = _merged([early, late]).mean
    variance = max(pooled * (1 - pooled) * (1 / early.n + 1 / late.n), early.variance + late.variance)
    if rise <= _ERRORS_OF_A_RISE * math.sqrt(variance) or spans[-1].mean < early.mean + rise / 2:
        return 0.0
    return rise


def _calmer_half(spans: Sequence[_Span]) -> _Span:
    return _merged(sorted(spans, key=lambda span: span.mean)[: math.ceil(len(spans) / 2)])


def _dated(name: str, change: float, version: int) -> dict[str, float]:
    return {name: change, DATED[name]: version} if change else {name: 0.0}


def _slowing(by_version: Mapping[int, _Span], seconds: Mapping[int, float]) -> tuple[float, int]:
    """The steepest rise in a mean time. It is 0 unless that has doubled, at a fifth of the sessions' `seconds`."""
    negated = {version: span._replace(x=-span.x, xn=-span.xn) for version, span in by_version.items()}
    rise, since = _fall(negated, _LEAST_SLOWING - 1)
    slow = [version for version in by_version if version >= since]
    is_costly = rise * sum(by_version[n].n for n in slow) > _LEAST_SHARE_OF_TIME * sum(seconds[n] for n in slow)
    return (rise if is_costly else 0.0), since


def _fall(by_version: Mapping[int, _Span], least_share: float) -> tuple[float, int]:
    """The steepest fall of a mean, between the versions from some one on and a stretch before, and that version.

    It is 0 if it is less than a share of the mean, if chance could explain it, or if it is over by the newest.
    """
    versions = list(by_version)
    running = list(accumulate(by_version.values(), lambda *pair: _merged(pair), initial=_Span()))

    def between(start: int, end: int) -> _Span:
        return _Span(*(later - earlier for later, earlier in zip(running[end], running[max(0, start)], strict=True)))

    end = len(versions)
    newest = next((span for n in range(end)[::-1] if (span := between(n, end)).groups >= _FEWEST_GROUPS_AFTER), None)
    falls = []
    for cut in range(1, end):
        before, after = between(cut - max(_FEWEST_GROUPS_BEFORE, 2 * (end - cut)), cut), between(cut, end)
        if not newest or before.groups < _FEWEST_GROUPS_BEFORE or after.groups < _FEWEST_GROUPS_AFTER:
            continue
        fall = before.mean - after.mean
        # A few groups may agree by chance, so they are held to the spread of all.
        spread = (before.squares + after.squares) / (before.nn + after.nn)
        variance = max(spread * (before.nn / before.n**2 + after.nn / after.n**2), before.variance + after.variance)
        least = max(_ERRORS_OF_A_FALL * math.sqrt(variance), least_share * abs(before.mean))
        if fall > least and newest.mean < before.mean - fall / 2:
            falls.append((fall / math.sqrt(1 / before.n + 1 / after.n), fall, versions[cut]))
    _, fall, version = max(falls, default=(0.0, 0.0, 0))
    return fall, version
