"""Whether a share has climbed, the reward fallen, or tools or scorers slowed, by more than chance explains."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain, product, repeat
from operator import itemgetter
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from recorder.figures.totals import Curves, Totals, version_order

_FEWEST_VERSIONS = 4
_MOST_SPANS = 12
_ERRORS_OF_A_RISE = 3.5

_ERRORS_OF_A_FALL = 4.5  # More, since every version is tried as the one at which it fell.
_LEAST_FALL = 1 / 3
_LEAST_SLOWING = 2
_LEAST_SHARE_OF_TIME = 0.2
_FEWEST_GROUPS_BEFORE, _FEWEST_GROUPS_AFTER = 8, 4
_LATELY_GROUPS = 32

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

_SHARES = ("aborted", "refused", "unrewarded")
_MEANS = (*_SHARES, "reward", "tool", "scorer")
_SUMS = [*(f"{name}.{field}" for name in _MEANS for field in _Span._fields), "spent"]
_NEGATED = _Span(groups=1, n=1, x=-1, nn=1, xn=-1, xx=1)


class Trends:
    """The trends of some cells. They take four integer versions, and leave out weights that were discarded."""

    def __init__(self, curves: Curves) -> None:
        cells = defaultdict(list)
        for cell, totals in curves.items():
            if not cell.is_rolled_back and math.isfinite(version := version_order(cell.version)):
                cells[cell.policy, cell.environment].append((version, totals))
        self._histories = [_History(*key, each) for key, each in cells.items()]

    def figures(self, **values: object) -> dict[str, float]:
        """Those of all the cells, or of one `policy` or `environment`. Of several policies the worst is given.

        So it is of several environments' rewards and times, since a change in their mix would move a common mean.
        """
        histories = [each for each in self._histories if all(getattr(each, by) == values[by] for by in values)]
        figures: dict[str, float] = {}
        for policy, name in product({each.policy for each in histories}, _SHARES):
            _, rows, _ = _by_version([each for each in histories if each.policy == policy], name)
            if len(rows) >= _FEWEST_VERSIONS:
                figures[f"rise_in_{name}_share"] = max(_rise(rows), figures.get(f"rise_in_{name}_share", 0.0))
        for name, change, version in sorted(chain.from_iterable(each.changes for each in histories)):
            if change > figures.setdefault(name, 0.0):
                figures |= {name: change, DATED[name]: int(version)}
        return figures


class _History:
    """One policy in one environment. `table` has a row of `_SUMS` for each of its cells, in the order of `versions`."""

    def __init__(self, policy: str, environment: str | None, cells: list[tuple[float, Totals]]) -> None:
        self.policy = policy
        self.environment = environment
        versions, self._totals = zip(*sorted(cells, key=itemgetter(0)), strict=True)
        self.versions = np.array(versions)
        sums = chain.from_iterable(map(totals.sums.get, _SUMS, repeat(0)) for totals in self._totals)
        self.table = np.fromiter(sums, float).reshape(-1, len(_SUMS))
        self.changes = list(self._changes())

    def _changes(self) -> Iterator[tuple[str, float, int]]:
        versions, rows, _ = _by_version([self], "reward")
        if len(rows) >= _FEWEST_VERSIONS:
            fall, start, since = _fall(rows, _LEAST_FALL)
            while fall and self._comes_of_harder_tasks(fall, versions[start], versions[since]):
                versions, rows = versions[since:], rows[since:]  # A curriculum's doing, which may hide a later fall.
                fall, start, since = _fall(rows, _LEAST_FALL)
            yield "fall_in_reward_mean", fall, versions[since]
        for name in ("tool", "scorer"):
            versions, rows, seconds = _by_version([self], name)
            if len(rows) >= _FEWEST_VERSIONS:
                rise, since = _slowing(rows, seconds)
                yield f"rise_in_{name}_seconds", rise, versions[since]

    def _comes_of_harder_tasks(self, fall: float, start: int, since: int) -> bool:
        """Whether the choice of tasks explains a fall between the versions from `start` on and those from `since` on.

        It does if the tasks that were played on both sides have kept their rewards, or if a run that was repeating its
        tasks has moved on to new ones. A run that never repeats a task gives nothing to tell a harder one by.
        """
        first, cut = np.searchsorted(self.versions, [start, since])
        earlier, before, after = (
            [play for totals in part for play in totals.plays]
            for part in (self._totals[:first], self._totals[first:cut], self._totals[cut:])
        )
        rewards = defaultdict(list)
        for task, reward in before:
            rewards[task].append(reward)
        usual = dict(earlier) | {task: fmean(each) for task, each in rewards.items()}
        losses = [usual[task] - reward for task, reward in after if task in usual]
        if len(losses) >= _FEWEST_GROUPS_BEFORE or 2 * len(losses) > len(after):
            return fmean(losses) < fall / 2
        tasks = [task for task, _ in earlier + before]
        new_of_late = set(tasks[-_LATELY_GROUPS:]) - set(tasks[:-_LATELY_GROUPS])
        was_repeating = 2 * len(new_of_late) <= min(len(tasks), _LATELY_GROUPS)
        is_flat = len({reward for task, reward in after if task not in usual}) < 2  # As from a scorer that has broken.
        return was_repeating and not is_flat


def _by_version(histories: Sequence[_History], name: str) -> tuple[NDArray[Any], _Rows, NDArray[Any]]:
    """The versions that have the mean of this name, their rows, and the seconds that their sessions took."""
    columns = [_SUMS.index(f"{name}.{field}") for field in _Span._fields]
    table = np.concatenate([each.table[:, [*columns, -1]] for each in histories])
    is_known = table[:, 0] > 0
    versions, row_of = np.unique(np.concatenate([each.versions for each in histories])[is_known], return_inverse=True)
    *sums, seconds = (np.bincount(row_of, column) for column in table[is_known].T)
    return versions, np.column_stack(sums), seconds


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


def _slowing(rows: _Rows, seconds: NDArray[np.float64]) -> tuple[float, int]:
    """The steepest rise in a mean time. It is 0 unless that has doubled, at a fifth of the sessions' `seconds`."""
    rise, _, since = _fall(rows * _NEGATED, _LEAST_SLOWING - 1)
    is_costly = rise * _Span(*rows[since:].sum(axis=0)).n > _LEAST_SHARE_OF_TIME * seconds[since:].sum()
    return (rise if is_costly else 0.0), since


def _fall(rows: _Rows, least_share: float) -> tuple[float, int, int]:
    """The steepest fall of a mean between a stretch of rows and all those after it, and where each of the two begins.

    It is 0 if it is less than a share of the mean, if chance could explain it, or if it is over by the newest.
    """
    cuts = np.arange(1, len(rows))
    starts = np.maximum(0, cuts - np.maximum(_FEWEST_GROUPS_BEFORE, 2 * (len(rows) - cuts)))
    onward = np.cumsum(rows[::-1], axis=0)[::-1]
    before, after = _Span(*(onward[starts] - onward[cuts]).T), _Span(*onward[cuts].T)
    has_enough = (before.groups >= _FEWEST_GROUPS_BEFORE) & (after.groups >= _FEWEST_GROUPS_AFTER)
    if not has_enough.any():
        return 0.0, 0, 0
    newest_mean = after.mean[after.groups >= _FEWEST_GROUPS_AFTER][-1]
    fall = before.mean - after.mean
    # A few groups may agree by chance, so they are held to the spread of all.
    spread = (before.squares + after.squares) / (before.nn + after.nn)
    variance = np.maximum(spread * (before.nn / before.n**2 + after.nn / after.n**2), before.variance + after.variance)
    least = np.maximum(_ERRORS_OF_A_FALL * np.sqrt(variance), least_share * np.abs(before.mean))
    counts = has_enough & (fall > least) & (newest_mean < before.mean - fall / 2)
    steepest = np.argmax(counts * fall / np.sqrt(1 / before.n + 1 / after.n))
    return (float(fall[steepest]), int(starts[steepest]), int(cuts[steepest])) if counts.any() else (0.0, 0, 0)
