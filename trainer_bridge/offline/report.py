"""How a run is going: figures to log at each step, alarms, where the time goes, and how each task and run compares."""

import math
import os
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from operator import attrgetter
from statistics import fmean, stdev
from typing import Any, cast, get_args

import numpy as np

from recorder.errors import DamagedStore
from recorder.figures.bottleneck import Bottleneck, bottleneck_in, steps_in
from recorder.figures.evaluations import TaskScore
from recorder.figures.summary import Figures, Measure, Summary, alarms_in, described
from recorder.figures.totals import Curves, running_curves
from recorder.sources import Source, open_source, source_at
from recorder.store.reader import Store
from recorder.takes import TakeRecord
from recorder.terms import Split
from recorder.trajectory import Stream, Trajectory
from trainer_bridge.groups import Group, grpo_groups, trained_streams
from trainer_bridge.layouts import Layout, forwarded_tokens
from trainer_bridge.selection import EVERYTHING, Selection, Sessions, newest_trainable, selected_groups

_GROUPS_LAID_OUT = 8
_CELL_FILTERS = ("split", "environment", "policy")


def report(
    sessions: Sessions,
    *,
    current_version: int | None = None,
    only: Selection = EVERYTHING,
    pass_at: Collection[int] = (),
    pass_reward: float = 1.0,
    by: str | None = None,
) -> dict[str, float]:
    """Sum up a run's rewards, outcomes, lengths and lag, by name. A mean or a share of nothing is left out.

    The figures describe training, unless only evaluation sessions are picked. Beside them are those of each
    environment and policy if there are several (`environment/math/reward_mean`), and of each environment's newest
    evaluation (`eval/math/pass_at_1`). Asked for the same store again, it reads only what has changed.

    Args:
        sessions: A store's folder, an archive's path or URI, trajectories, or groups, such as a step's `batch.groups`.
        current_version: The version from which lag is counted. By default it is the newest in each session's group.
        only: Which sessions to look at.
        pass_at: The values of k for which to give the pass@k, as `pass_at_1` and so on.
        pass_reward: The lowest reward that is a pass.
        by: `environment`, `policy`, `version`, `task` or `metadata.KEY`. Every figure is then also given for each
            value of that, as in `task/t7/reward_mean`. Sessions that have no value come under `none`.
    """
    measure = Measure(current_version=current_version, pass_at=pass_at, pass_reward=pass_reward)
    return summary_of(sessions, only, measure, by).flat()


def alarms(figures: Mapping[str, float]) -> list[str]:
    """Say in a sentence what is wrong with each figure that calls for a look. A healthy run gives an empty list.

    Args:
        figures: What `report` returned.
    """
    return [alarm.sentence for alarm in alarms_in(figures)]


def summary_of(sessions: Sessions, only: Selection, measure: Measure, by: str | None) -> Summary:
    """What `report` gives, before it is made flat."""
    sessions = readable_again(sessions)
    version = None if only.version is None else str(only.version)
    with source_at(sessions) if isinstance(sessions, str | os.PathLike) else nullcontext() as source:
        curves = curves_of(sessions, replace(only, version=None), None, bool(measure.pass_at), source)
        summary = Summary.of(curves, measure, version)
        if by:
            _, cells = described(curves_of(sessions, only, by, bool(measure.pass_at), source))
            summary.parts[by] = measure.by(cells, by)
        scope: dict[str, Any] = {"environment": only.environment, "policy": only.policy}
        with source.open() if source else nullcontext() as store:
            summary.whole.update(forwarded(store or cast("list[Any]", sessions), only))
            is_whole = only in (Selection(**scope), Selection(**scope, split=Split.TRAIN))
            return summary.with_takes(store, **scope) if store and is_whole else summary


def forwarded(sessions: Store | Iterable[Trajectory | Group], only: Selection) -> Figures:
    """The tokens that each layout forwards for one that is trained. It takes ids, so a few groups stand for all."""
    sample: list[list[Stream]] = []
    groups = newest_trainable(sessions, replace(only, split=only.split or Split.TRAIN))
    counting = filter(None, ([stream for stream, _ in trained_streams(grpo_groups(group))] for group in groups))
    with suppress(DamagedStore):
        sample += islice(counting, _GROUPS_LAID_OUT)
    trained = sum(int(stream.loss_mask.sum()) for streams in sample for stream in streams)
    return {
        f"forwarded_per_trained_{layout}": sum(forwarded_tokens(streams, layout) for streams in sample) / trained
        for layout in (get_args(Layout) if trained else ())
    }


def readable_again(sessions: Sessions) -> Sessions:
    """Trajectories may come from a generator."""
    return sessions if isinstance(sessions, str | os.PathLike) else list(sessions)


def curves_of(sessions: Sessions, only: Selection, by: str | None, tasks: bool, opened: Source | None = None) -> Curves:
    """The totals of the sessions that a selection picks. `by` and `tasks` are those of `Curves.add_group`.

    `opened` is the sessions' source, if the caller has it, which spares an archive another download.
    """
    values = {name: value for name in _CELL_FILTERS if (value := getattr(only, name)) is not None}
    if isinstance(sessions, str | os.PathLike) and only == Selection(**values, version=only.version):
        with nullcontext(opened) if opened else source_at(sessions) as source:
            curves = running_curves(source, by, tasks).now().where(**values)
    else:
        curves = Curves.of(selected_groups(sessions, replace(only, version=None)), by, tasks).placed()
    return curves if only.version is None else curves.of_version(str(only.version))


def bottleneck(
    store: str | os.PathLike[str], *, environment: str | None = None, policy: str | None = None
) -> Bottleneck | None:
    """Name what limits a run now, and what would help. It is None until a training group has ended.

    Args:
        store: A store's folder, or an archive's path or URI.
        environment: Look only at the groups of this environment.
        policy: Look only at the groups and the feeds of this policy.
    """
    with open_source(store) as opened:
        return bottleneck_in(opened, environment, policy)


def steps(store: str | os.PathLike[str], *, version: int | None = None, policy: str | None = None) -> list[TakeRecord]:
    """List the takes of a run's feeds, oldest first, each with the groups that it gave, skipped and waited for.

    In a run without a feed, the groups of each of the newest versions stand for a take.

    Args:
        store: A store's folder, or an archive's path or URI.
        version: List only the takes under this version.
        policy: List only those of this policy.
    """
    with open_source(store) as opened:
        return steps_in(opened, version, policy)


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
