import itertools
import json
import math
from statistics import fmean

import pytest

from recorder import TokentapeError, read_trajectories
from tests.support.processes import tokentape_in_process
from tests.support.rig import user
from trainer_bridge import Selection, TaskScore, compare_runs, report, task_scores
from trainer_bridge.offline.report import _critical_t

ABORT = {"outcome": "aborted", "reward": 0}
INTERRUPT = {"interrupted": True}


async def record(rig, run, task, *endings, **settings):
    """One group. An ending is a reward, or the body of a finish before which nothing is sampled."""
    group = f"{run}/{task}/{len(rig.engine.log)}"
    for ending in endings:
        agent = await rig.session(group=group, group_size=len(endings), task=task, **settings)
        if not isinstance(ending, dict):
            await agent.chat([user("Hello.")])
            ending = {"reward": ending, "rewards": {"style": 0.25} if task == "a" else {}}
        await agent.finish(**ending)


@pytest.fixture
async def store(rig):
    await record(rig, "base", "a", 0, 0)
    await record(rig, "base", "b", 0, 0)
    await record(rig, "base", "c", 1, 0)
    await record(rig, "base", "only-here", 1, 1, split="eval")
    rig.engine.version = "2"
    await record(rig, "tuned", "a", 1, 0, 0, 0)
    await record(rig, "tuned", "b", ABORT, 2, 1, 0)
    await record(rig, "tuned", "c", 1, INTERRUPT)
    await record(rig, "tuned", "c", 0.5, 0.5, 0, 0)
    await record(rig, "tuned", "[d]", ABORT)
    return rig.store


def test_the_estimate_is_the_share_of_all_draws_that_hold_a_pass():
    for scored, passed, k in itertools.product(range(1, 7), repeat=3):
        if passed <= scored and k <= scored:
            draws = itertools.combinations([True] * passed + [False] * (scored - passed), k)
            assert TaskScore("t", scored, passed).pass_at(k) == pytest.approx(fmean(map(any, draws)))


@pytest.mark.slow
async def test_pass_at_k_is_as_worked_out_by_hand_and_no_abort_or_broken_group_counts(store):
    only = Selection(run="tuned")
    figures = report(store, only=only, pass_at=[1, 2, 4, 5])
    assert figures == report(read_trajectories(store), only=only, pass_at=[1, 2, 4, 5])
    scores = {name: value for name, value in figures.items() if name.startswith(("pass", "task", "reward"))}
    assert scores == pytest.approx({
        "pass_at_1": (1 / 4 + 2 / 3 + 0) / 3, "pass_at_2": (1 / 2 + 1 + 0) / 3, "pass_at_4": (1 + 0) / 2, "tasks": 4,
        "tasks_short_of_1": 1, "tasks_short_of_2": 1, "tasks_short_of_4": 2, "tasks_short_of_5": 4,
        "reward_mean": 5 / 11, "reward_style_mean": 0.25,
    })  # fmt: skip
    assert task_scores(store, only=only, pass_reward=0.5) == [
        TaskScore("[d]", aborted=1),
        TaskScore("a", scored=4, passed=1, reward_sum=1),
        TaskScore("b", scored=3, passed=2, reward_sum=3, aborted=1),
        TaskScore("c", scored=4, passed=2, reward_sum=1, aborted=1, left_out=1),
    ]

    def sessions(**filters):
        figures = report(store, only=Selection(**filters))
        return figures["sessions_completed"], figures["sessions_aborted"]

    assert [sessions(split="eval"), sessions(task="b"), sessions(version=2)] == [(2, 0), (5, 1), (12, 2)]
    assert sessions(run="tune") == (0, 0)


@pytest.mark.slow
async def test_two_runs_are_compared_on_their_common_tasks(store):
    _, first = compare_runs(store, Selection(run="tuned"), Selection(run="base"), pass_at=[1, 4])  # None has 4 twice.
    # The tasks' differences are 1/4, 2/3 and -1/2. Their mean is 5/36, and their variance 151/432.
    margin = 4.302653 * math.sqrt(151 / 432 / 3)
    assert (first.figure, first.tasks) == ("pass_at_1", 3)
    assert (first.value, first.baseline, first.difference) == pytest.approx((11 / 36, 1 / 6, 5 / 36))
    assert first.interval == pytest.approx((5 / 36 - margin, 5 / 36 + margin))
    (single,) = compare_runs(store, Selection(version=2, task="a"), Selection(version=1))
    assert (single.difference, single.interval) == (0.25, None)

    flags = ("report", store, "--run", "tuned", "--pass-at", "1,4", "--by-task", "--against", "base")
    printed = " ".join(tokentape_in_process(*flags).stdout.split())
    assert "[d] 0 0 – – – 1 0 a 4 1 0.25 0.25 1 0 0" in printed
    assert "pass at 1 3 0.306 0.167 +0.139 -1.33 to +1.61" in printed
    found = json.loads(tokentape_in_process(*flags, "--json").stdout)
    assert (found["figures"]["pass_at_4"], found["tasks"][2]["pass_at_4"], len(found["comparison"])) == (0.5, None, 2)
    for mistake in (("--run", "tune"), ("--run", "tuned", "--against", "bass")):
        with pytest.raises(TokentapeError, match="Its runs include: base, tuned"):
            tokentape_in_process("report", store, *mistake)


@pytest.mark.parametrize(("freedom", "tabled"), [(1, 12.7062), (2, 4.3027), (9, 2.2622), (120, 1.9799), (10**5, 1.96)])
def test_the_critical_values_are_those_of_the_tables(freedom, tabled):
    assert _critical_t(freedom) == pytest.approx(tabled, abs=1e-4)
