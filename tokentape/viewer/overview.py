"""The pages of figures: the overview, the figures of each part of a run, its time and its tasks."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Literal

from recorder.figures.bottleneck import bottleneck_in, steps_in
from recorder.figures.drawn import NEWEST_GROUPS, drawn_in
from recorder.figures.evaluations import Evaluation, TaskScore
from recorder.figures.summary import Measure, Summary, alarms_in, described
from recorder.figures.totals import Curves, Totals, running_curves
from recorder.run import Log, RunState
from recorder.terms import Outcome, Split
from recorder.timeline import Activity, by_activity
from tokentape.figures import HEADLINES, telling_apart
from tokentape.viewer.charts import Axis, Chart
from tokentape.viewer.pages import Position, Variables, Visit
from tokentape.viewer.search import every_tag
from trainer_bridge.offline.report import forwarded
from trainer_bridge.selection import Selection

_ROWS_A_PAGE = 100
_MOST_COUNTS = 6
_MOST_STEPS = 12
_MOST_CAUSES = 10
_MOST_NAMED_REWARDS = 8
_FINISHED = (Outcome.COMPLETED, Outcome.TRUNCATED, Outcome.ABORTED)


def overview(visit: Visit) -> Variables:
    """The alarms, the main figures and their charts, the feeds, the tags, and the reasons for aborts and forks."""
    store, scope, whole = visit.store, visit.scope, running_curves(visit.source).now()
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
        **every_tag(visit),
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


def figures(visit: Visit, by: str = "environment", figure: str = "reward_mean", start: Position = 0) -> Variables:
    """Every figure of each part from position `start` on, and a chart of one `figure` of the largest parts."""
    split, cells = described(visit.curves(by))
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


def time(visit: Visit, version: int | None = None) -> Variables:
    """What limits a run, where each environment's time goes, and the newest steps or those of one version."""
    store, scope = visit.store, visit.scope
    if version is not None:
        return {"version": version, "steps": steps_in(store, version, scope.get("policy"))[::-1][:_ROWS_A_PAGE]}
    _, cells = described(visit.curves())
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


def tasks(
    visit: Visit,
    order: Literal["name", "train", "eval"] = "name",
    solved: str | None = None,
    split: Split | None = None,
    pass_reward: float = 1,
    start: Position = 0,
) -> Variables:
    """The tasks from position `start` on, by name or by the lowest reward in a split."""
    measure, curves = Measure(pass_reward=pass_reward), visit.curves(tasks=True)
    if split:
        curves = curves.where(split=split)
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
