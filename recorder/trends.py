"""Whether a share has climbed, the reward fallen, or tools or scorers slowed, by more than chance explains."""

import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import compress, repeat
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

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
    """Sums over the groups of some neighbouring versions. A group has `n` sessions, whose values add up to `x`.

    Each field may also be an array, for many spans at once.
    """

    groups: Any
    n: Any
    x: Any
    nn: Any
    xn: Any
    xx: Any

    @property
    def mean(self) -> Any:
        return self.x / self.n

    @property
    def squares(self) -> Any:
        """Of how far each group's sum lies from what the mean would give it."""
        return np.maximum(0.0, self.xx - 2 * self.mean * self.xn + self.mean**2 * self.nn)

    @property
    def variance(self) -> Any:
        """Of the mean."""
        return self.squares / self.n**2


_Rows = NDArray[np.float64]
"""A row for each version, the oldest first, with the fields of its `_Span`."""

_TRENDS = ("aborted", "refused", "unrewarded", "reward", "tool", "scorer")
_SUMS = [*(f"{name}.{field}" for name in _TRENDS for field in _Span._fields), "spent"]
_NEGATED = _Span(groups=1, n=1, x=-1, nn=1, xn=-1, xx=1)


def figures_of(by_version: Mapping[str | None, Iterable[Totals]]) -> dict[str, float]:
    """The trends of one policy, whose versions are in order. They take four versions that are integers."""
    numbered = {n: cells for version, cells in by_version.items() if (n := version_number(version)) is not None}
    if len(numbered) < _FEWEST_VERSIONS:
        return {}
    table = np.zeros((len(numbered), len(_SUMS)))
    for row, cells in zip(table, numbered.values(), strict=True):
        for totals in cells:
            row += np.fromiter(map(totals.sums.get, _SUMS, repeat(0)), float)
    figures: dict[str, float] = {}
    for name, columns in zip(_TRENDS, np.hsplit(table[:, :-1], len(_TRENDS)), strict=True):
        is_known = _Span(*columns.T).n > 0
        rows, versions = columns[is_known], list(compress(numbered, is_known))
        if len(versions) < _FEWEST_VERSIONS:
            continue
        if name == "reward":
            figures |= _dated("fall_in_reward_mean", versions, *_fall(rows, _LEAST_FALL))
        elif name in ("tool", "scorer"):
            figures |= _dated(f"rise_in_{name}_seconds", versions, *_slowing(rows, seconds=table[is_known, -1]))
        else:
            figures[f"rise_in_{name}_share"] = _rise(rows)
    return figures


def _rise(rows: _Rows) -> float:
    """The share in the last third of the versions, less that in the first third.

    It is 0 if the share fell, if chance could explain the rise, or if the rise is over by the newest versions. An
    outage spoils a few neighbouring versions and then passes, so each end of the run is judged by its calmer half.
    """
    count = min(len(rows), _MOST_SPANS)
    spans = np.add.reduceat(rows, [math.ceil(n * len(rows) / count) for n in range(count)])
    third = max(2, count // 3)
    early, late = _calmer_half(spans[:third]), _calmer_half(spans[-third:])
    rise = float(late.mean - early.mean)
    # Sessions fail one by one, or as their groups did, whichever leaves more to chance.
    pooled = (early.x + late.x) / (early.n + late.n)
    variance = max(pooled * (1 - pooled) * (1 / early.n + 1 / late.n), early.variance + late.variance)
    if rise <= _ERRORS_OF_A_RISE * math.sqrt(variance) or _Span(*spans[-1]).mean < early.mean + rise / 2:
        return 0.0
    return rise


def _calmer_half(spans: _Rows) -> _Span:
    calmest_first = spans[np.argsort(_Span(*spans.T).mean, kind="stable")]
    return _Span(*calmest_first[: math.ceil(len(spans) / 2)].sum(axis=0))


def _dated(name: str, versions: Sequence[int], change: float, row: int) -> dict[str, float]:
    return {name: change, DATED[name]: versions[row]} if change else {name: 0.0}


def _slowing(rows: _Rows, seconds: NDArray[np.float64]) -> tuple[float, int]:
    """The steepest rise in a mean time. It is 0 unless that has doubled, at a fifth of the sessions' `seconds`."""
    rise, since = _fall(rows * _NEGATED, _LEAST_SLOWING - 1)
    is_costly = rise * _Span(*rows[since:].sum(axis=0)).n > _LEAST_SHARE_OF_TIME * seconds[since:].sum()
    return (rise if is_costly else 0.0), since


def _fall(rows: _Rows, least_share: float) -> tuple[float, int]:
    """The steepest fall of a mean, between the rows from some one on and a stretch before, and the number of that row.

    It is 0 if it is less than a share of the mean, if chance could explain it, or if it is over by the newest.
    """
    cuts = np.arange(1, len(rows))
    starts = np.maximum(0, cuts - np.maximum(_FEWEST_GROUPS_BEFORE, 2 * (len(rows) - cuts)))
    onward = np.cumsum(rows[::-1], axis=0)[::-1]
    before, after = _Span(*(onward[starts] - onward[cuts]).T), _Span(*onward[cuts].T)
    has_enough = (before.groups >= _FEWEST_GROUPS_BEFORE) & (after.groups >= _FEWEST_GROUPS_AFTER)
    if not has_enough.any():
        return 0.0, 0
    newest_mean = after.mean[after.groups >= _FEWEST_GROUPS_AFTER][-1]
    fall = before.mean - after.mean
    # A few groups may agree by chance, so they are held to the spread of all.
    spread = (before.squares + after.squares) / (before.nn + after.nn)
    variance = np.maximum(spread * (before.nn / before.n**2 + after.nn / after.n**2), before.variance + after.variance)
    least = np.maximum(_ERRORS_OF_A_FALL * np.sqrt(variance), least_share * np.abs(before.mean))
    counts = has_enough & (fall > least) & (newest_mean < before.mean - fall / 2)
    steepest = np.argmax(counts * fall / np.sqrt(1 / before.n + 1 / after.n))
    return (float(fall[steepest]), int(cuts[steepest])) if counts.any() else (0.0, 0)
