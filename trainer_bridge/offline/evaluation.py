"""How each task went, and whether one run did better than another."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from statistics import fmean, stdev

import numpy as np

from recorder.figures.evaluations import TaskScore
from recorder.figures.summary import Measure, described
from trainer_bridge.offline.report import curves_of, readable_again
from trainer_bridge.selection import EVERYTHING, Selection, Sessions

_CONFIDENCE = 0.95
_STEPS = 200_000


def task_scores(
    sessions: Sessions, *, only: Selection = EVERYTHING, pass_reward: float = 1.0, solved: str | None = None
) -> list[TaskScore]:
    """Give the score of each task, in the order of their names. As in `report`, they are of training if there is any.

    Args:
        sessions: A store's folder, an archive's path or URI, or trajectories.
        only: Which sessions to look at. A task's sessions are pooled, whichever run they are from.
        pass_reward: The lowest reward that is a pass.
        solved: Only the tasks that are `never`, `always` or `newly` solved. Of the last, the newest come first.
    """
    _, cells = described(curves_of(sessions, only, by=None, tasks=True))
    return Measure(pass_reward=pass_reward).tasks(cells, solved)


@dataclass(frozen=True, slots=True)
class Comparison:
    """One figure in two runs, as a mean over the tasks that have it in both.

    Attributes:
        figure: `reward_mean`, or a name such as `pass_at_4`.
        tasks: How many tasks that is.
        value: The figure in the run that is judged.
        baseline: The figure in the other.
        difference: The first less the second.
        interval: The 95% confidence interval of the difference, from Student's t on the tasks' own differences. It is
            None for a single task.
    """

    figure: str
    tasks: int
    value: float
    baseline: float
    difference: float
    interval: tuple[float, float] | None


def compare_runs(
    sessions: Sessions, only: Selection, baseline: Selection, *, pass_at: Collection[int] = (), pass_reward: float = 1.0
) -> list[Comparison]:
    """Compare the mean reward and each pass@k of two runs, task by task. A figure with no common task is left out.

    Args:
        sessions: A store's folder, an archive's path or URI, or trajectories.
        only: The run to judge, such as `Selection(run="tuned")`.
        baseline: What to hold it against: another run, or another version.
        pass_at: The values of k.
        pass_reward: The lowest reward that is a pass.
    """
    measure = Measure(pass_at=pass_at, pass_reward=pass_reward)
    sessions = readable_again(sessions)
    split, cells = described(curves_of(sessions, only, by=None, tasks=True))
    others = curves_of(sessions, baseline, by=None, tasks=True)
    others = others.where(split=split) or others  # A run may be held against one that has only the other split.
    has_several = any(len(each.parts("environment")) > 1 for each in (cells, others))
    ours, theirs = (
        {(score.environment if has_several else None, score.task): score for score in measure.tasks(each)}
        for each in (cells, others)
    )
    measures: dict[str, Callable[[TaskScore], float | None]] = {"reward_mean": attrgetter("reward_mean")}
    for k in pass_at:
        measures[f"pass_at_{k}"] = partial(TaskScore.pass_at, k=k)
    common = [task for task in ours if task in theirs]
    comparisons = []
    for figure, value_of in measures.items():
        pairs = []
        for task in common:
            our_value = value_of(ours[task])
            their_value = value_of(theirs[task])
            if our_value is not None and their_value is not None:
                pairs.append((our_value, their_value))
        if pairs:
            comparisons.append(_compared(figure, pairs))
    return comparisons


def _compared(figure: str, pairs: list[tuple[float, float]]) -> Comparison:
    differences = [ours - theirs for ours, theirs in pairs]
    difference = fmean(differences)
    interval = None
    if len(pairs) > 1:
        margin = _critical_t(len(pairs) - 1) * stdev(differences) / math.sqrt(len(pairs))
        interval = (difference - margin, difference + margin)
    values, baselines = zip(*pairs, strict=True)
    return Comparison(figure, len(pairs), fmean(values), fmean(baselines), difference, interval)


def _critical_t(freedom: int) -> float:
    """The two-sided critical value of Student's t, without a dependency on SciPy.

    With t = sqrt(freedom) * tan(angle), the angle's density is proportional to cos(angle) ** (freedom - 1).
    """
    edges = np.linspace(0, math.pi / 2, _STEPS + 1)
    middles = (edges[:-1] + edges[1:]) / 2
    mass = np.cumsum(np.cos(middles) ** (freedom - 1))
    angle = np.interp(_CONFIDENCE * mass[-1], mass, edges[1:])
    return math.sqrt(freedom) * math.tan(angle)
