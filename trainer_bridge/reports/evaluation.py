"""How each task went, the pass@k over all of them, and whether one run did better than another."""

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from statistics import fmean, stdev

import numpy as np

from recorder.errors import TokentapeError
from recorder.groups import exclusions_of
from recorder.session import SessionRecord
from recorder.terms import Outcome
from trainer_bridge.selection import EVERYTHING, Selection, Sessions, groups_in, picked_from, selected_groups

_CONFIDENCE = 0.95
_STEPS = 200_000


@dataclass(slots=True)
class TaskScore:
    """What became of one task's sessions.

    Attributes:
        task: Their `task`. For sessions that have none, it is their group's name, or else the session's id.
        scored: How many count: those that have a reward, aren't aborted, and are in a whole group.
        passed: How many of those have the passing reward, or more.
        reward_sum: The sum of their rewards.
        aborted: How many are aborted. They are neither passes nor failures.
        left_out: How many others don't count, because they are open, lack a reward or are in a group that isn't whole.
    """

    task: str
    scored: int = 0
    passed: int = 0
    reward_sum: float = 0.0
    aborted: int = 0
    left_out: int = 0

    @property
    def reward_mean(self) -> float | None:
        """The mean reward of the sessions that count, if any does."""
        return self.reward_sum / self.scored if self.scored else None

    def pass_at(self, k: int) -> float | None:
        """The chance that `k` sessions, drawn from those that count, include a pass. None if fewer than `k` count.

        This is the unbiased estimate of pass@k. With 1 pass among 4 sessions, pass@2 is 1 - C(3, 2) / C(4, 2) = 0.5.
        """
        if self.scored < k:
            return None
        return 1 - math.comb(self.scored - self.passed, k) / math.comb(self.scored, k)


class Scoreboard:
    """Adds up groups by their task."""

    def __init__(self, pass_reward: float) -> None:
        if not math.isfinite(pass_reward):
            raise TokentapeError(f"The reward of a pass has to be a finite number, and is {pass_reward}.")
        self._pass_reward = pass_reward
        self.by_task: dict[str, TaskScore] = {}

    def add_group(self, group: Sequence[SessionRecord]) -> None:
        """Count one group's sessions. Those of a group that isn't whole would be the quick ones, and are left out."""
        for session, exclusion in zip(group, exclusions_of(group), strict=True):
            task = session.task or session.group or session.id
            score = self.by_task.setdefault(task, TaskScore(task))
            if session.outcome is Outcome.ABORTED:
                score.aborted += 1
            elif exclusion or session.reward is None:
                score.left_out += 1
            else:
                score.scored += 1
                score.reward_sum += session.reward
                if session.reward >= self._pass_reward:
                    score.passed += 1

    def figures(self, pass_at: Iterable[int]) -> dict[str, float]:
        """Each pass@k as a mean over the tasks in which `k` sessions count, and how many tasks are short of that."""
        figures: dict[str, float] = {"tasks": len(self.by_task)}
        for k in pass_at:
            chances = [chance for score in self.by_task.values() if (chance := score.pass_at(k)) is not None]
            if chances:
                figures[f"pass_at_{k}"] = fmean(chances)
            figures[f"tasks_short_of_{k}"] = len(self.by_task) - len(chances)
        return figures


def task_scores(sessions: Sessions, *, only: Selection = EVERYTHING, pass_reward: float = 1.0) -> list[TaskScore]:
    """Give the score of each task, in the order of their names.

    Args:
        sessions: A store's folder, an archive's path or URI, or trajectories.
        only: Which sessions to look at. A task's sessions are pooled, whichever run or version they are from.
        pass_reward: The lowest reward that is a pass.
    """
    board = Scoreboard(pass_reward)
    for group in selected_groups(sessions, only):
        board.add_group(group)
    return sorted(board.by_task.values(), key=lambda score: score.task)


def check_pass_at(pass_at: Collection[int]) -> None:
    """Refuse anything but a collection of whole numbers from 1."""
    if not isinstance(pass_at, Collection) or not all(isinstance(k, int) and k >= 1 for k in pass_at):
        raise TokentapeError(f"pass_at takes whole numbers from 1, such as [1, 4], and not {pass_at!r}.")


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
    check_pass_at(pass_at)
    ours = Scoreboard(pass_reward)
    theirs = Scoreboard(pass_reward)
    for group in groups_in(sessions):
        ours.add_group(picked_from(group, only))
        theirs.add_group(picked_from(group, baseline))

    measures: dict[str, Callable[[TaskScore], float | None]] = {"reward_mean": attrgetter("reward_mean")}
    for k in pass_at:
        measures[f"pass_at_{k}"] = partial(TaskScore.pass_at, k=k)
    common = sorted(ours.by_task.keys() & theirs.by_task.keys())
    comparisons = []
    for figure, measure in measures.items():
        pairs = []
        for task in common:
            our_value = measure(ours.by_task[task])
            their_value = measure(theirs.by_task[task])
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
