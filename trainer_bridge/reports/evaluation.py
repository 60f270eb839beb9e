"""How each task went, and the pass@k over all of them."""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean

from recorder.errors import TokentapeError
from recorder.groups import exclusions_of
from recorder.session import SessionRecord
from recorder.terms import Outcome
from trainer_bridge.reports.selection import EVERYTHING, Selection, Sessions, selected_groups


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
