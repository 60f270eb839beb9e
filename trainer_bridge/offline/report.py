"""How a run is going: figures to log at each step, alarms, where the time goes, and how each task and run compares."""

import math
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from operator import attrgetter
from statistics import fmean, stdev
from typing import Any, get_args

import numpy as np

from recorder.errors import DamagedStore
from recorder.figures.bottleneck import Bottleneck, bottleneck_in, steps_in
from recorder.figures.evaluations import TaskScore
from recorder.figures.summary import Figures, Measure, Summary, alarms_in, described
from recorder.figures.totals import Curves, running_curves
from recorder.groups import exclusions_of
from recorder.session import SessionRecord
from recorder.sources import Source, open_source, source_at
from recorder.store.queries import newest_groups
from recorder.store.reader import Store
from recorder.takes import TakeRecord
from recorder.terms import Split
from recorder.trajectory import Stream, Trajectory, record_of
from trainer_bridge.groups import Group, by_group, grpo_groups, trained_streams
from trainer_bridge.layouts import Layout, forwarded_tokens
from trainer_bridge.selection import EVERYTHING, Selection, columns_of, picked_from, run_of

Sessions = str | os.PathLike[str] | Iterable[Trajectory | Group]
"""A store's folder, an archive's path or URI, trajectories, or groups of them."""

_Groups = list[list[Trajectory]]

_CELL_FILTERS = ("split", "environment", "policy")
_GROUPS_LOOKED_AT = 1024  # The newest are still being played.
_GROUPS_LAID_OUT = 8
_TOKENS_LAID_OUT = 250_000
_CONFIDENCE = 0.95
_STEPS = 200_000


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
    version = None if only.version is None else str(only.version)
    with _opened(sessions) as source:
        curves = _curves(source, replace(only, version=None), None, bool(measure.pass_at))
        summary = Summary.of(curves, measure, version)
        if by:
            _, cells = described(_curves(source, only, by, bool(measure.pass_at)))
            summary.parts[by] = measure.by(cells, by)
        if isinstance(source, list):
            summary.whole.update(forwarded(source, only))
            return summary
        with source.open() as store:
            summary.whole.update(forwarded(store, only))
            scope: dict[str, Any] = {"environment": only.environment, "policy": only.policy}
            is_whole = only in (Selection(**scope), Selection(**scope, split=Split.TRAIN))
            return summary.with_takes(store, **scope) if is_whole else summary


def forwarded(sessions: Store | _Groups, only: Selection) -> Figures:
    """The tokens that each layout forwards for one that is trained. It takes ids, so a few groups stand for all."""
    sample: list[list[Stream]] = []
    tokens = 0
    with suppress(DamagedStore):
        for group in _newest(sessions, replace(only, split=only.split or Split.TRAIN)):
            if streams := [stream for stream, _ in trained_streams(grpo_groups(group))]:
                sample.append(streams)
                tokens += sum(len(stream.token_ids) for stream in streams)
            if len(sample) == _GROUPS_LAID_OUT or tokens >= _TOKENS_LAID_OUT:
                break
    trained = sum(int(stream.loss_mask.sum()) for streams in sample for stream in streams)
    return {
        f"forwarded_per_trained_{layout}": sum(forwarded_tokens(streams, layout) for streams in sample) / trained
        for layout in (get_args(Layout) if trained else ())
    }


def runs_in(sessions: Sessions) -> list[str]:
    """The names of the runs, in order."""
    with _opened(sessions) as source:
        return sorted({run for group in _records(source) if (run := run_of(group[0].group))})


@contextmanager
def _opened(sessions: Sessions) -> Iterator[Source | _Groups]:
    """What can be read several times: a generator is drained, and an archive downloaded, only once."""
    if isinstance(sessions, str | os.PathLike):
        with source_at(sessions) as source:
            yield source
        return
    trajectories: list[Trajectory] = []
    for each in sessions:
        if isinstance(each, Group):
            trajectories += [member.trajectory for member in each.members]
            trajectories += [trajectory for trajectory, _ in each.left_out]
        else:
            trajectories.append(each)
    yield by_group(trajectories)


def _curves(source: Source | _Groups, only: Selection, by: str | None, tasks: bool) -> Curves:
    """The totals of the sessions that a selection picks. `by` and `tasks` are those of `Curves.add_group`."""
    values = {name: value for name in _CELL_FILTERS if (value := getattr(only, name)) is not None}
    of_any_version = replace(only, version=None)
    if not isinstance(source, list) and of_any_version == Selection(**values):
        curves = running_curves(source, by, tasks).now().where(**values)
    else:
        picked = (picked_from(group, of_any_version) for group in _records(source))
        curves = Curves.of(filter(None, picked), by, tasks).placed()
    return curves if only.version is None else curves.of_version(str(only.version))


def _records(source: Source | _Groups) -> Iterator[Sequence[SessionRecord]]:
    """All the sessions of each group. A store is read a group at a time, and without its tokens."""
    if isinstance(source, list):
        yield from (list(map(record_of, group)) for group in source)
        return
    with source.open() as store:
        yield from store.pruned_groups()
        yield from ([member.record for member in members] for members in store.groups())


def _newest(sessions: Store | _Groups, only: Selection) -> Iterator[list[Trajectory]]:
    """The picked sessions of the newest groups, with their tokens. A store's are read only if the group has members."""
    if isinstance(sessions, list):
        for group in sorted(sessions, key=lambda group: -max(session.created_at for session in group)):
            picked = {record.id for record in picked_from(list(map(record_of, group)), only)}
            yield [session for session in group if session.id in picked]
        return
    found = (picked_from(members, only) for _, members in newest_groups(sessions, columns_of(only)))
    for records in islice(filter(None, found), _GROUPS_LOOKED_AT):
        if not all(exclusions_of(records)):
            yield [stored.trajectory() for record in records for stored in sessions.sessions_named(record.id)]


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
    with _opened(sessions) as source:
        _, cells = described(_curves(source, only, by=None, tasks=True))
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
    with _opened(sessions) as source:
        split, cells = described(_curves(source, only, by=None, tasks=True))
        others = _curves(source, baseline, by=None, tasks=True)
    others = others.where(split=split) or others  # A run may be held against one that has only the other split.
    has_several = any(len(each.parts("environment")) > 1 for each in (cells, others))
    ours, theirs = (
        {(score.environment if has_several else None, score.task): score for score in measure.tasks(each)}
        for each in (cells, others)
    )
    measures: dict[str, Callable[[TaskScore], float | None]] = {"reward_mean": attrgetter("reward_mean")}
    for k in pass_at:
        measures[f"pass_at_{k}"] = partial(TaskScore.pass_at, k=k)
    comparisons = []
    for figure, value_of in measures.items():
        values = [(value_of(ours[task]), value_of(theirs[task])) for task in ours if task in theirs]
        pairs = [(our, their) for our, their in values if our is not None and their is not None]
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
