"""Where a small chart's marks go. The template draws them as SVG."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

_LEFT, _RIGHT, _TOP, _BOTTOM = 52, 470, 12, 170
_MOST_LABELS = 8


class Mark(NamedTuple):
    label: str
    value: float
    x: float
    y: float
    height: float


@dataclass(frozen=True)
class Chart:
    title: str
    labels: Sequence[str]
    series: Mapping[str, Sequence[float | None]]
    stacked: bool = False
    unit: str = ""

    @cached_property
    def ticks(self) -> list[float]:
        """Round numbers that take in 0 and every value."""
        columns = [[value or 0 for value in column] for column in zip(*self.series.values(), strict=True)]
        extremes = [0, *(value for column in columns for value in ([sum(column)] if self.stacked else column))]
        rough = (max(extremes) - min(extremes) or 1) / 4
        power = 10.0 ** math.floor(math.log10(rough))
        step = max(int(self.stacked), next(factor * power for factor in (1, 2, 5, 10) if factor * power >= rough))
        first = math.floor(min(extremes) / step)
        return [n * step for n in range(first, max(first + 1, math.ceil(max(extremes) / step)) + 1)]

    @property
    def bar_width(self) -> float:
        return min(48, 0.8 * (_RIGHT - _LEFT) / len(self.labels))

    def x(self, index: int) -> float:
        return round(_LEFT + (index + 0.5) * (_RIGHT - _LEFT) / len(self.labels), 1)

    def y(self, value: float) -> float:
        return round(_BOTTOM - (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0]) * (_BOTTOM - _TOP), 1)

    def axis(self) -> list[tuple[float, str]]:
        every = math.ceil(len(self.labels) / _MOST_LABELS)
        return [(self.x(at), label[:10]) for at, label in enumerate(self.labels) if at % every == 0]

    def marks(self, name: str) -> Iterator[Mark]:
        below = list(self.series)[: list(self.series).index(name)] if self.stacked else []
        for at, value in enumerate(self.series[name]):
            if value is not None:
                base = sum(self.series[other][at] or 0 for other in below)
                yield Mark(
                    self.labels[at], value, self.x(at), self.y(base + value), self.y(base) - self.y(base + value)
                )
