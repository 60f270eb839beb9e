"""How each task went, over versions; the pass@k over tasks; and a run's evaluations, each with what sampled it."""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from statistics import fmean, mode
from typing import Literal

from recorder.figures.totals import Curves, Totals, version_order
from recorder.terms import DEFAULT_POLICY, Outcome, Split
from recorder.turn import version_number

Solved = Literal["never", "always", "newly"]
State = Literal["ended", "running", "rolled back"]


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
        environment: Their `environment`. Tasks of one name in two environments are two tasks.
        by_version: How many passed and how many were scored under each version that has any, the oldest first.
    """

    task: str
    scored: int = 0
    passed: int = 0
    reward_sum: float = 0.0
    aborted: int = 0
    left_out: int = 0
    environment: str | None = None
    by_version: dict[str | None, tuple[int, int]] = field(default_factory=dict, compare=False)

    @property
    def reward_mean(self) -> float | None:
        """The mean reward of the sessions that count, if any does."""
        return self.reward_sum / self.scored if self.scored else None

    @property
    def solved(self) -> Solved | None:
        """`never` or `always`; or `newly`, if nothing passed under its first version and some did under its latest."""
        passes = [passed for passed, _ in self.by_version.values()]
        if self.scored and self.passed in (0, self.scored):
            return "always" if self.passed else "never"
        return "newly" if passes and passes[-1] and not passes[0] else None

    @property
    def first_solved(self) -> str | None:
        """The version under which it first passed."""
        return next((version for version, (passed, _) in self.by_version.items() if passed), None)

    def pass_at(self, k: int) -> float | None:
        """The chance that `k` sessions, drawn from those that count, include a pass. None if fewer than `k` count.

        This is the unbiased estimate of pass@k. With 1 pass among 4 sessions, pass@2 is 1 - C(3, 2) / C(4, 2) = 0.5.
        """
        if self.scored < k:
            return None
        return 1 - math.comb(self.scored - self.passed, k) / math.comb(self.scored, k)


def task_scores_of(parts: Iterable[tuple[str | None, Totals]], pass_reward: float) -> list[TaskScore]:
    """Score each task in some totals, each of which comes with its version. They are sorted by environment and name."""
    scores: dict[tuple[str, str], TaskScore] = {}
    for version, totals in parts:
        for (environment, task), attempts in totals.tasks.items():
            key = (environment or "", task)
            score = scores.get(key) or scores.setdefault(key, TaskScore(task, environment=environment))
            passed = sum(reward >= pass_reward for reward in attempts.rewards)
            score.scored += len(attempts.rewards)
            score.passed += passed
            score.reward_sum += sum(attempts.rewards)
            score.aborted += attempts.aborted
            score.left_out += attempts.left_out
            if attempts.rewards:
                earlier = score.by_version.get(version, (0, 0))
                score.by_version[version] = (earlier[0] + passed, earlier[1] + len(attempts.rewards))
    return [scores[key] for key in sorted(scores)]


def pass_figures(scores: Sequence[TaskScore], pass_at: Iterable[int]) -> dict[str, float]:
    """Each pass@k as a mean over the tasks in which `k` sessions count, and how many tasks are short of that."""
    figures: dict[str, float] = {"tasks": len(scores)}
    for k in pass_at:
        chances = [chance for score in scores if (chance := score.pass_at(k)) is not None]
        if chances:
            figures[f"pass_at_{k}"] = fmean(chances)
        figures[f"tasks_short_of_{k}"] = len(scores) - len(chances)
    return figures


@dataclass(frozen=True, slots=True)
class Evaluation:
    """One pass of one policy over one environment's tasks.

    Attributes:
        environment: Its sessions' environment, if they have one.
        policy: Their policy.
        versions: Those that sampled it, the oldest first. It measures a version only if there is just one.
        state: `ended`; `running`, while some of its groups haven't; or `rolled back`, if its weights were discarded.
        figures: Its `reward_mean`, its `tasks`, and their pass@1 and pass@k, where k is a task's usual number of
            sessions. It has a `version` if that is one integer.
    """

    environment: str | None
    policy: str
    versions: tuple[str, ...]
    state: State
    figures: dict[str, float]

    @property
    def name(self) -> str:
        """What tells it from the evaluations of other environments and policies."""
        return "/".join([self.environment or "none", *{self.policy} - {DEFAULT_POLICY}])

    @property
    def version_text(self) -> str:
        """Its version as a reader is shown it, such as `100` or `100 to 105`."""
        return " to ".join(dict.fromkeys(self.versions[:1] + self.versions[-1:])) or "none"


@dataclass(slots=True)
class _Pass:
    versions: list[str]
    totals: Totals

    def goes_on_in(self, later: "_Pass") -> bool:
        """An evaluation that an update overtook goes on under the next version, with its other tasks."""
        if not self.totals.tasks.keys().isdisjoint(later.totals.tasks):
            return False
        if self.totals["scheduled"] or later.totals["scheduled"] or not (self.versions and later.versions):
            return False
        is_next = version_order(later.versions[0]) <= version_order(self.versions[-1]) + 1 < math.inf
        return later.totals.began < self.totals.peaks["finished_at"] or (is_next and not self.totals["without_task"])


def evaluations_in(
    curves: Curves, pass_at: Collection[int], pass_reward: float, version: str | None = None
) -> list[Evaluation]:
    """A run's evaluations, or those in which one `version` had a part. Each environment's oldest comes first."""
    sources = curves.where(split=Split.EVAL).grouped_by(attrgetter("environment", "policy", "is_rolled_back"))
    evaluations = []
    for (environment, policy, is_rolled_back), cells in sources.items():
        for each in _passes(cells):
            if version is None or version in each.versions:
                is_running = each.totals[Outcome.OPEN] or each.totals["groups_filling"]
                state: State = "rolled back" if is_rolled_back else "running" if is_running else "ended"
                figures = _figures_of(each, pass_at, pass_reward)
                evaluations.append(Evaluation(environment, policy, tuple(each.versions), state, figures))
    return sorted(evaluations, key=lambda each: (each.name, version_order(next(iter(each.versions), None))))


def _passes(cells: Curves) -> list[_Pass]:
    passes: list[_Pass] = []
    for part in cells.parts("version").values():
        each = _Pass(sorted({version for cell in part for version in cell.sampled_by}, key=version_order), part.total())
        if passes and passes[-1].goes_on_in(each):
            passes[-1].versions = sorted({*passes[-1].versions, *each.versions}, key=version_order)
            passes[-1].totals.merge(each.totals)
        else:
            passes.append(each)
    return passes


def _figures_of(evaluation: _Pass, pass_at: Collection[int], pass_reward: float) -> dict[str, float]:
    totals, figures = evaluation.totals, {}
    if len(evaluation.versions) != 1:
        figures["versions_spanned"] = len(evaluation.versions)
    elif (number := version_number(evaluation.versions[0])) is not None:
        figures["version"] = number
    scores = task_scores_of([(None, totals)], pass_reward)
    usual = mode([score.scored + score.aborted + score.left_out for score in scores] or [1])
    counts = {"sessions_scored": totals["reward.n"], "sessions_aborted": totals[Outcome.ABORTED]}
    return figures | totals.mean_rewards() | pass_figures(scores, sorted({1, usual, *pass_at})) | counts
