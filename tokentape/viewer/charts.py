"""Figures by version, as the geometry of the charts that `charts.html` draws."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import NamedTuple

from recorder.figures.evaluations import Evaluation
from recorder.figures.summary import UNNAMED, Figures, Measure
from recorder.figures.totals import Curves
from tokentape.figures import shown, telling_apart

# The edges of the plot, in the units of the SVG.
_LEFT = 52
_RIGHT = 470
_TOP = 12
_BOTTOM = 170

_MOST_LABELS = 6
_MOST_POINTS = 60
MOST_SERIES = 6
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
        lowest, highest = min([0.0, *self._plotted]), max([0.0, *self._plotted])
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
        return telling_apart(self._plotted)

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

    @cached_property
    def _plotted(self) -> list[float]:
        columns = [[value or 0 for value in column] for column in zip(*self.series.values(), strict=True)]
        return list(map(sum, columns) if self.stacked else chain.from_iterable(columns))


def _round_step(least: float) -> float:
    """The smallest of 1, 2 and 5, times a power of ten, that is no less than `least`."""
    power = 10.0 ** math.floor(math.log10(least))
    return next(factor * power for factor in (1, 2, 5, 10) if factor * power >= least)


class Axis:
    """A run's versions as the columns of its charts. Neighbouring ones share a column when there are many."""

    def __init__(self, curves: Curves, most: int = _MOST_POINTS) -> None:
        versions = list(curves.parts("version"))
        named = [version for version in versions if version is not None]
        each = max(1, math.ceil(len(named) / most))
        spans: list[Sequence[str | None]] = [[None]] if None in versions else []
        spans += [named[start : start + each] for start in range(0, len(named), each)]
        self.labels = [f"{span[0]}–{span[-1]}" if len(span) > 1 else span[0] or "none" for span in spans]
        self.first_in_column = {version: span[0] for span in spans for version in span}
        self.column_of = {version: column for column, span in enumerate(spans) for version in span}

    def points(self, cells: Curves) -> list[Figures]:
        """The figures of some cells in each column."""
        columns = cells.grouped_by(lambda cell: self.column_of[cell.version])
        return [Measure().of_totals(columns[n].total()) if n in columns else {} for n in range(len(self.labels))]

    def evaluated(self, evaluations: Sequence[Evaluation]) -> dict[str, list[Figures]]:
        """By the name of its series, each column's newest evaluation. One that spans versions is drawn under none."""
        series: dict[str, list[Figures]] = {}
        has_several = len({each.name for each in evaluations}) > 1
        for each in evaluations:
            points = series.setdefault(f"eval {each.name}" if has_several else "eval", [{} for _ in self.labels])
            version = each.versions[0] if each.versions else None
            if len(each.versions) <= 1 and each.state != "rolled back" and version in self.column_of:
                points[self.column_of[version]] = each.figures
        return series

    def chart(self, title: str, figure: str, points: Mapping[str, Sequence[Figures]]) -> Chart:
        """A line for each series that has the figure."""
        series = {name: [point.get(figure) for point in each] for name, each in points.items()}
        series = {name: values for name, values in series.items() if values != [None] * len(values)}
        return Chart(title, self.labels, series, unit="share" if figure.endswith("share") else "")

    def points_by(self, cells: Curves, by: str) -> dict[str, list[Figures]]:
        """The points of the largest parts."""
        parts = cells.parts(by)
        sizes = Counter({name: sum(totals["reward.n"] for totals in part.values()) for name, part in parts.items()})
        largest = dict(sizes.most_common(MOST_SERIES))
        return {name or UNNAMED: self.points(part) for name, part in parts.items() if name in largest}
