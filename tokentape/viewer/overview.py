"""The pages of figures: the overview, the figures of each part of a run, and its tasks."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

from recorder.figures.bottleneck import bottleneck_in, steps_in
from recorder.figures.drawn import NEWEST_GROUPS, drawn_in
from recorder.figures.evaluations import Evaluation, TaskScore
from recorder.figures.summary import UNNAMED, Figures, Measure, Summary, alarms_in, described
from recorder.figures.totals import Curves, Totals
from recorder.run import Log, RunState
from recorder.store.reader import Store
from recorder.terms import Outcome, Split
from recorder.timeline import Activity, by_activity
from tokentape.figures import HEADLINES, shown, telling_apart
from trainer_bridge.offline.report import forwarded
from trainer_bridge.selection import Selection

Order = Literal["name", "train", "eval"]

_ROWS_A_PAGE = 100
_MOST_POINTS = 60
_MOST_COUNTS = 6
_MOST_STEPS = 12
_MOST_SERIES = 6
_MOST_CAUSES = 10
_MOST_NAMED_REWARDS = 8
_FINISHED = (Outcome.COMPLETED, Outcome.TRUNCATED, Outcome.ABORTED)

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
        columns = cells.apart(lambda cell: self.column_of[cell.version])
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
        largest = dict(sizes.most_common(_MOST_SERIES))
        return {name or UNNAMED: self.points(part) for name, part in parts.items() if name in largest}


def facts(store: Store, whole: Curves, scope: Mapping[str, str]) -> dict[str, Any]:
    """Gather what the overview shows of a store, or of the part of it that is in `scope`."""
    curves = whole.where(**scope)
    axis = Axis(curves)
    pooled = curves.pooled(axis.first_in_column)
    summary = Summary.of(curves, Measure(), pooled=pooled).with_takes(store, **scope)
    summary.whole.update(forwarded(store, Selection(environment=scope.get("environment"), policy=scope.get("policy"))))
    figures = summary.flat()
    _, cells = described(pooled)
    total = pooled.total()
    causes = Counter({total.wordings[cause]: count for cause, count in total.each("cause").items()})
    by_part = {f"Mean reward by {by}": axis.points_by(cells, by) for by in summary.parts}
    return {
        "sessions": sum(total[outcome] for outcome in Outcome),
        "summary": summary,
        "figures": figures,
        "headlines": HEADLINES,
        "alarms": alarms_in(figures),
        "unwhole": {state: total[f"groups_{state}"] for state in ("incomplete", "filling")},
        "feeds": _feeds(store.run(), whole if scope else pooled),
        "charts": [axis.chart(title, "reward_mean", points) for title, points in by_part.items()]
        + _charts(axis, pooled.where(split=Split.TRAIN), summary.evaluations, total),
        "aborted": total[Outcome.ABORTED],
        "aborts": causes.most_common(_MOST_CAUSES),
        "forks": Counter(total.each("fork")).most_common(),
    }


def _feeds(run: RunState, curves: Curves) -> list[tuple[str, int, float, int | None]]:
    """Each feed's name, its backlog, that and the groups which have begun and aren't logged yet, and its `ahead`."""
    totals = {policy: cells.total() for policy, cells in curves.where(split=Split.TRAIN).parts("policy").items()}
    rows = []
    for name, feed in sorted(run.feeds.items()):
        total = totals.get(feed.policy, Totals())
        for peak, last in total.peaks.items():  # The sessions may be ahead of the run's saved state.
            if peak.startswith("logged:"):
                run = run.with_log(peak.removeprefix("logged:"), Log(last=int(last), policy=feed.policy))
        rows.append((name, run.backlog(feed), run.backlog(feed) + total["groups_to_log"], feed.ahead))
    return rows


def _charts(axis: Axis, training: Curves, evaluations: Sequence[Evaluation], total: Totals) -> list[Chart]:
    points = axis.points(training)
    splits = {"train": points, **axis.evaluated(evaluations)}
    outcomes = {str(outcome): [point.get(f"sessions_{outcome}", 0) for point in points] for outcome in _FINISHED}
    lengths = {
        "longest stream": [point.get("longest_stream_mean") for point in points],
        "trained": [point.get("trained_tokens_per_session") for point in points],
    }
    named = sorted(name for name, _ in Counter(total.each("rewarded")).most_common(_MOST_NAMED_REWARDS))
    return [
        axis.chart("Mean reward", "reward_mean", splits),
        Chart("Outcomes", axis.labels, outcomes, stacked=True),
        Chart("Tokens a session", axis.labels, lengths),
        axis.chart("Truncated share", "truncated_share", {"truncated": points}),
        *(axis.chart(f"Reward: {name}", f"reward_{name}_mean", splits) for name in named),
    ]


def figures_by(curves: Curves, by: str, figure: str, start: int) -> dict[str, Any]:
    """Gather every figure of each part from position `start` on, and draw one `figure` of the largest parts."""
    split, cells = described(curves)
    parts = list(cells.parts(by).items())
    rows = {name: Measure().of(part) for name, part in parts[start : start + _ROWS_A_PAGE]}
    found = dict.fromkeys(name for figures in rows.values() for name in figures)
    axis = Axis(cells)
    points = {"all": axis.points(cells)} if by == "version" else axis.points_by(cells, by)
    return {
        "by": by,
        "split": split,
        "count": len(parts),
        "rows": rows,
        "names": [name for name in dict.fromkeys([*HEADLINES, *found]) if name in found],
        "figure": figure,
        "chart": axis.chart(figure.replace("_", " ").capitalize(), figure, points),
        "next_start": _next_start(start, len(parts)),
    }


def time(store: Store, curves: Curves, scope: Mapping[str, str], version: int | None) -> dict[str, Any]:
    """Gather what limits a run, where each environment's time goes, and the newest steps or those of one version."""
    if version is not None:
        return {"version": version, "steps": steps_in(store, version, scope.get("policy"))[::-1][:_ROWS_A_PAGE]}
    _, cells = described(curves)
    axis = Axis(cells)
    cells = cells.pooled(axis.first_in_column)
    points = axis.points_by(cells, "environment")
    names = {activity: f"{activity}_seconds_per_session" for activity in Activity}
    spent = by_activity(cells.total().each("spent"))
    noticed = sum(spent.values()) / 200
    parts = list(cells.parts("environment").items())[:_ROWS_A_PAGE]
    return {
        "version": None,
        "bottleneck": bottleneck_in(store, **scope),
        "rows": {name: Measure().of_totals(part.total()) for name, part in parts},
        "names": list(names.values()),
        "charts": [axis.chart(each.capitalize(), names[each], points) for each in Activity if spent[each] > noticed],
        "feeds": drawn_in(store, **scope),
        "steps": steps_in(store, None, scope.get("policy"), NEWEST_GROUPS)[::-1][:_MOST_STEPS],
    }


def tasks(curves: Curves, order: Order, solved: str | None, pass_reward: float, start: int) -> dict[str, Any]:
    """Gather the tasks from position `start` on, by name or by the lowest reward in a split."""
    measure = Measure(pass_reward=pass_reward)
    split, cells = described(curves)
    scores = {each: {_key(score): score for score in measure.tasks(curves.where(split=each))} for each in Split}
    if solved:
        names = list(map(_key, measure.tasks(cells, solved)))
    else:
        names = sorted({name for each in scores.values() for name in each})
    if order != "name":
        means = {name: score.reward_mean for name, score in scores[Split(order)].items() if score.scored}
        names.sort(key=lambda name: means.get(name, math.inf) or 0)
    axis = Axis(cells, _MOST_COUNTS)
    rows = {}
    for name in names[start : start + _ROWS_A_PAGE]:
        rows[name] = {each: scores[each].get(name, TaskScore("")) for each in Split}
    return {
        "split": split,
        "tasks": rows,
        "labels": axis.labels,
        "counts": {name: _solved_counts(row[split], axis) for name, row in rows.items()},
        "count": len(names),
        "kinds": Counter(score.solved for score in scores[split].values()),
        "order": order,
        "pass_reward": pass_reward,
        "written": telling_apart((score.reward_mean for row in rows.values() for score in row.values()), least=3),
        "next_start": _next_start(start, len(names)),
    }


def _key(score: TaskScore) -> tuple[str, str]:
    return score.environment or "", score.task


def _solved_counts(score: TaskScore, axis: Axis) -> list[list[int]]:
    counts = [[0, 0] for _ in axis.labels]
    for version, (passed, scored) in score.by_version.items():
        counts[axis.column_of[version]][0] += passed
        counts[axis.column_of[version]][1] += scored
    return counts


def _next_start(start: int, count: int) -> int | None:
    return start + _ROWS_A_PAGE if start + _ROWS_A_PAGE < count else None
