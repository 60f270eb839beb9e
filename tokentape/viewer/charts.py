"""Where a small chart's marks go. The template draws them as SVG."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from tokentape.figures import shown, telling_apart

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
