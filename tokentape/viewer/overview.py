"""The overview: the run by version, its feeds, why sessions abort and fork, and the health of the latest groups."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

from recorder.session import SessionRecord
from recorder.store import queries
from recorder.store.queries import SplitTotals
from recorder.store.reader import Store
from recorder.terms import Outcome, Split
from recorder.turn import version_number
from tokentape.figures import shown, telling_apart
from trainer_bridge.reports.health import alarms, figures_of
from trainer_bridge.selection import ANYTHING, Selection, picked_from

_LATEST_GROUPS = 200
_MOST_POINTS = 60
_MOST_CAUSES = 10
_MOST_NAMED_REWARDS = 8
_CAUSE_CHARACTERS = 120
_FINISHED = (Outcome.COMPLETED, Outcome.TRUNCATED, Outcome.ABORTED)
_WORD = re.compile(r"\btmp\w{8}\b|[^\W_]+")
_RANDOM_NAME = re.compile(r"tmp\w{8}|[a-f]{8,}")  # One of Python's temporary files, or hex that has no digit.

# The edges of the plot, in the units of the SVG.
_LEFT = 52
_RIGHT = 470
_TOP = 12
_BOTTOM = 170

_MOST_LABELS = 6
_SMALLEST_STEP = 1e-300


class Mark(NamedTuple):
    """One value as it is drawn: a point at `x` and `y`, or a bar that reaches down from there by `height`."""

    label: str
    value: float
    x: float
    y: float
    height: float


@dataclass(frozen=True)
class Chart:
    """A line for each series, or stacked bars.

    Args:
        title: The heading above it.
        labels: The name of each column, from the left.
        series: By name, a value for each column. None leaves that column out.
        stacked: Whether the series are counts, to be drawn as bars on top of each other.
        unit: `share` writes the values as percentages.
    """

    title: str
    labels: Sequence[str]
    series: Mapping[str, Sequence[float | None]]
    stacked: bool = False
    unit: str = ""

    @cached_property
    def ticks(self) -> list[float]:
        """The values on the vertical axis: about five round numbers, which span 0 and every value."""
        values = [0.0, *self._plotted_values()]
        lowest = min(values)
        highest = max(values)
        step = _round_step(max((highest - lowest or 1) / 4, _SMALLEST_STEP))
        if self.stacked:
            step = max(1, step)  # Counts are whole numbers.
        first = math.floor(lowest / step)
        last = max(first + 1, math.ceil(highest / step))
        return [multiple * step for multiple in range(first, last + 1)]

    @cached_property
    def written(self) -> Callable[[float], str]:
        """Writes one of its values, with enough digits to tell it from the others."""
        if self.unit:
            return lambda value: shown(self.unit, value)
        return telling_apart(self._plotted_values())

    @property
    def bar_width(self) -> float:
        """How wide a bar is drawn, leaving a gap to the next."""
        return min(48, 0.8 * (_RIGHT - _LEFT) / len(self.labels))

    def x(self, index: int) -> float:
        """The horizontal position of a column's middle."""
        return round(_LEFT + (index + 0.5) * (_RIGHT - _LEFT) / len(self.labels), 1)

    def y(self, value: float) -> float:
        """The vertical position of a value. In SVG it grows downwards."""
        share = (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0])
        return round(_BOTTOM - share * (_BOTTOM - _TOP), 1)

    def axis(self) -> list[tuple[float, str]]:
        """The position and text of as many labels as fit on the horizontal axis."""
        every = math.ceil(len(self.labels) / _MOST_LABELS)
        return [(self.x(index), label[:10]) for index, label in enumerate(self.labels) if index % every == 0]

    def marks(self, name: str) -> Iterator[Mark]:
        """Where each value of one series is drawn."""
        names = list(self.series)
        below = names[: names.index(name)] if self.stacked else []
        for index, value in enumerate(self.series[name]):
            if value is None:
                continue
            base = sum(self.series[other][index] or 0 for other in below)
            top = self.y(base + value)
            yield Mark(self.labels[index], value, self.x(index), top, height=self.y(base) - top)

    def _plotted_values(self) -> Iterator[float]:
        for column in zip(*self.series.values(), strict=True):
            values = [value or 0 for value in column]
            if self.stacked:
                yield sum(values)
            else:
                yield from values


def _round_step(least: float) -> float:
    """The smallest of 1, 2 and 5, times a power of ten, that is no less than `least`."""
    power = 10.0 ** math.floor(math.log10(least))
    return next(factor * power for factor in (1, 2, 5, 10) if factor * power >= least)


class _Feed(NamedTuple):
    name: str
    backlog: int
    begun: int
    ahead: int | None


def facts(store: Store) -> dict[str, Any]:
    """Gather what the overview's template shows."""
    by_version = queries.totals_by_version(store)
    latest = _latest_groups(store)
    figures = figures_of(latest)
    causes = _causes(queries.abort_reasons(store))
    return {
        "sessions": store.count(),
        "latest": len(latest),
        "figures": figures,
        "alarms": alarms(figures),
        "evaluation": _newest_evaluation(by_version),
        "unwhole": queries.unwhole_groups(store),
        "feeds": [_Feed(*figures) for figures in queries.feeds(store)],
        "charts": _charts(by_version),
        "aborted": causes.total(),
        "aborts": causes.most_common(_MOST_CAUSES),
        "forks": queries.fork_origins(store).most_common(),
    }


def _latest_groups(store: Store) -> list[list[SessionRecord]]:
    groups = islice(queries.newest_groups(store, {"split": Split.TRAIN}), _LATEST_GROUPS)
    return [picked_from(members, Selection(split=Split.TRAIN)) for _, members in groups]


def _newest_evaluation(by_version: dict[str | None, SplitTotals]) -> dict[str, Any] | None:
    for version in sorted(by_version, key=_version_order)[::-1]:
        total = by_version[version][Split.EVAL]
        if total["rewarded"]:
            return {"version": version, "sessions": total["rewarded"], "mean": total["reward"] / total["rewarded"]}
    return None


def _causes(reasons: Counter[str]) -> Counter[str]:
    """Count reasons as one cause if they differ only in numbers and ids. Each cause works as a search for them."""
    alike: dict[str, Counter[str]] = defaultdict(Counter)
    for reason, count in reasons.items():
        line = _telling_line(reason)
        pattern = _WORD.sub(_blank_if_an_id, line)[:_CAUSE_CHARACTERS]
        alike[pattern][line[:_CAUSE_CHARACTERS]] += count
    causes: Counter[str] = Counter()
    for pattern, wordings in alike.items():
        causes[pattern if len(wordings) > 1 else next(iter(wordings))] += wordings.total()
    return causes


def _telling_line(reason: str) -> str:
    """A reason's first line or, if that begins a traceback, the line with the exception."""
    first, *others = reason.strip().split("\n")
    if not first.rstrip().endswith("(most recent call last):"):
        return first
    return next((line for line in others if line[:1].strip()), first)


def _blank_if_an_id(word: re.Match[str]) -> str:
    if word[0].isalpha() and not _RANDOM_NAME.fullmatch(word[0]):
        return word[0]
    return ANYTHING


def _charts(by_version: dict[str | None, SplitTotals]) -> list[Chart]:
    labels, points = _points(by_version)
    training = [point[Split.TRAIN] for point in points]

    def means(total: str, count: str) -> dict[str, list[float | None]]:
        series = {str(split): _ratios([point[split] for point in points], total, count) for split in Split}
        return {split: values for split, values in series.items() if values != [None] * len(values)}

    outcomes: dict[str, list[int]] = {}
    for outcome in _FINISHED:
        outcomes[outcome] = [total[outcome] for total in training]
    trained = (Outcome.COMPLETED, Outcome.TRUNCATED)
    lengths = {
        "longest stream": _ratios(training, "length", *trained),
        "trained": _ratios(training, "trained_tokens", *trained),
    }
    charts = [
        Chart("Mean reward", labels, means("reward", "rewarded")),
        Chart("Outcomes", labels, outcomes, stacked=True),
        Chart("Tokens a session", labels, lengths),
        Chart("Truncated share", labels, {"truncated": _ratios(training, Outcome.TRUNCATED, *trained)}, unit="share"),
    ]
    for name in _commonest_named_rewards(points):
        charts.append(Chart(f"Reward: {name}", labels, means(f"reward:{name}", f"rewarded:{name}")))
    return charts


def _commonest_named_rewards(points: list[SplitTotals]) -> list[str]:
    names: Counter[str] = Counter()
    for point in points:
        for key, count in (point[Split.TRAIN] + point[Split.EVAL]).items():
            if key.startswith("rewarded:"):
                names[key.removeprefix("rewarded:")] += count
    return sorted(name for name, _ in names.most_common(_MOST_NAMED_REWARDS))


def _ratios(totals: Sequence[Counter[str]], part: str, *whole: str) -> list[float | None]:
    ratios = []
    for total in totals:
        divisor = sum(total[name] for name in whole)
        ratios.append(total[part] / divisor if divisor else None)
    return ratios


def _points(by_version: dict[str | None, SplitTotals]) -> tuple[list[str], list[SplitTotals]]:
    """The label and the totals of each point on the charts. Neighbouring versions share one when there are many."""
    numbered = sorted((version for version in by_version if version is not None), key=_version_order)
    versions_a_point = max(1, math.ceil(len(numbered) / _MOST_POINTS))
    spans: list[Sequence[str | None]] = [[None]] if None in by_version else []
    spans += [numbered[start : start + versions_a_point] for start in range(0, len(numbered), versions_a_point)]
    labels = []
    points = []
    for span in spans:
        point = queries.no_totals()
        for version in span:
            for split in Split:
                point[split].update(by_version[version][split])
        labels.append(f"{span[0]}–{span[-1]}" if len(span) > 1 else span[0] or "none")
        points.append(point)
    return labels, points


def _version_order(version: str | None) -> float:
    """Put numbered versions in order, and any others after them. No version at all comes first."""
    if version is None:
        return -math.inf
    number = version_number(version)
    return math.inf if number is None else number
