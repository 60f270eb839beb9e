import random
from functools import cache
from itertools import product

import pytest

from recorder.figures.summary import Measure
from recorder.figures.totals import Curves
from recorder.session import Tally
from recorder.terms import Outcome
from recorder.trajectory import build_trajectory
from recorder.tree import Tree
from tests.support.records import record, trajectory
from tests.support.rig import user
from trainer_bridge import TaskHistory, alarms, learnable, report

GROUP_SIZE = 8


@cache
def group_of(version, affected, outcome):
    """Some members have this outcome and a reward of 0, and the others have completed with 1."""
    tally = Tally(streams=1, versions=(str(version),))
    endings = [(outcome, 0)] * affected + [(Outcome.COMPLETED, 1)] * (GROUP_SIZE - affected)
    return Curves.of([[record("s", outcome=outcome, reward=reward, tally=tally) for outcome, reward in endings]])


def figures_of(shares, seed, outcome, groups=8, together=False):
    """`shares` has each version's chance. With `together`, a group is affected as a whole or not at all."""
    chance, curves = random.Random(seed), Curves()
    for version, share in enumerate(shares):
        for _ in range(groups):
            draws = [chance.random()] * GROUP_SIZE if together else [chance.random() for _ in range(GROUP_SIZE)]
            curves.merge(group_of(version, sum(draw < share for draw in draws), outcome).items())
    return Measure().of(curves)


def rise(shares, seed, **options):
    return figures_of(shares, seed, Outcome.ABORTED, **options)["rise_in_aborted_share"]


def fell_at(rewards, seed, **options):
    shares = [1 - reward for reward in rewards]
    return figures_of(shares, seed, Outcome.COMPLETED, **options).get("reward_fell_at_version")


def climbs(figures):
    return [sentence for sentence in alarms(figures) if "climbed" in sentence]


@pytest.mark.parametrize("together", [False, True])
@pytest.mark.parametrize("versions", [4, 10, 40])
@pytest.mark.parametrize("share", [0.02, 0.3])
def test_a_steady_share_hardly_ever_rises(share, versions, together):
    assert sum(rise([share] * versions, seed, together=together) > 0 for seed in range(100)) <= 1


@pytest.mark.parametrize(("versions", "spoiled"), [(6, 1), (12, 2), (36, 5)])
def test_one_outage_is_no_rise_wherever_it_falls(versions, spoiled):
    for first in range(versions - spoiled + 1):
        shares = [0.03] * versions
        shares[first : first + spoiled] = [0.9] * spoiled
        is_over_by_the_newest_span = first + spoiled <= versions * 11 / 12
        if is_over_by_the_newest_span or spoiled == 1:
            assert [seed for seed in range(10) if rise(shares, seed)] == [], first


def test_a_long_outage_that_is_over_is_no_rise():
    assert rise([0.02] * 7 + [0.8] * 4 + [0.02], seed=0) == 0


@pytest.mark.parametrize(
    "shares",
    [
        [0, 0.1, 0.2, 0.3, 0.4, 0.5],
        [0.01 + 0.0015 * version for version in range(60)],
        [0.02] * 22 + [0.3] * 8,
        [0.02, 0.9, 0.02, 0.02, 0.02, 0.1, 0.15, 0.2, 0.25, 0.3, 0.35, 0.4],
    ],
    ids=["a short run", "a slow climb to 10%", "a late jump", "after an early outage"],
)
def test_a_climb_is_nearly_always_seen(shares):
    assert sum(rise(shares, seed) > 0.02 for seed in range(100)) >= 90


@pytest.mark.parametrize("together", [False, True])
@pytest.mark.parametrize("rewards", [[0.1] * 20, [0.5] * 20, [0.9] * 20, [n / 20 for n in range(20)]])
def test_a_reward_that_is_steady_or_climbs_hardly_ever_falls(rewards, together):
    assert sum(fell_at(rewards, seed, groups=4, together=together) is not None for seed in range(100)) <= 1


@pytest.mark.parametrize(
    ("rewards", "version"),
    [
        ([0.5] * 8 + [0] * 4, 8),
        ([n / 50 for n in range(40)] + [0.1], 40),
        ([0.6] * 3 + [0.1] * 20, 3),
        ([0.5] * 8 + [0] * 3 + [0.5], None),
    ],
    ids=["a scorer that broke", "back to where it began, in the newest version", "long ago", "mended since"],
)
def test_a_fall_of_the_reward_is_found_at_its_version(rewards, version):
    assert sum(fell_at(rewards, seed) == version for seed in range(20)) >= 19


@pytest.mark.parametrize("epochs", [3, 6])
@pytest.mark.parametrize("broken_versions", [0, 3])
def test_a_curriculum_that_passes_over_solved_tasks_is_no_fall_and_hides_none(epochs, broken_versions):
    chance, curriculum, histories, played = random.Random(0), learnable(), [[] for _ in range(200)], []
    for epoch, (task, history) in product(range(epochs), enumerate(histories)):
        if chance.random() < curriculum(TaskHistory(str(task), epoch, history)):
            history.append([float(task % 10 < 7 or chance.random() < 0.3) for _ in range(GROUP_SIZE)])
            played.append((task, history[-1]))
    broken_from, curves = (len(played) - 1) // 16 + 1 - broken_versions, Curves()
    for number, (task, rewards) in enumerate(played):
        tally = Tally(streams=1, versions=(str(number // 16),))
        fields = {"task": str(task), "outcome": Outcome.COMPLETED, "tally": tally}
        curves.add_group([record("s", reward=each * (number // 16 < broken_from), **fields) for each in rewards])
    assert Measure().of(curves).get("reward_fell_at_version") == (broken_from if broken_versions else None)


@pytest.mark.parametrize(
    ("stages", "version"),
    [
        ([("easy", 40, 0.8), ("hard", 40, 0.2)], None),
        ([("easy", 8, 0.9), ("harder", 1000, 0.5), ("harder", 1000, 0.5)], None),
        ([("easy", 40, 0.9), ("harder", 40, 0.5), ("hardest", 40, 0.15)], None),
        ([("easy", 40, 0.9), ("hard", 40, 0.4), ("hard", 40, 0)], 16),
        ([("easy", 40, 0.8), ("hard", 40, 0)], 8),
        ([("same", 40, 0.8), ("same", 40, 0.2)], 8),
        ([("endless", 1000, 0.8), ("endless", 1000, 0.2)], 8),
    ],
    ids=["new tasks", "endless new tasks", "twice", "then a break", "a break", "a collapse", "one in a single epoch"],
)
def test_a_move_to_new_and_harder_tasks_is_no_fall_and_hides_none(stages, version):
    """A stage has a set of tasks, their number, and the chance of solving one. It lasts eight versions."""
    chance, curves = random.Random(0), Curves()
    for number in range(len(stages) * 8 * 16):
        name, tasks, solved = stages[number // 16 // 8]
        tally = Tally(streams=1, versions=(str(number // 16),))
        fields = {"task": f"{name}-{number % tasks}", "outcome": Outcome.COMPLETED, "tally": tally}
        curves.add_group([record("s", reward=float(chance.random() < solved), **fields) for _ in range(4)])
    assert Measure().of(curves).get("reward_fell_at_version") == version


def test_the_rise_is_the_one_worked_out_by_hand_and_counts_sessions_that_never_sampled():
    sessions = []
    for version in range(6):
        for number in range(100):
            member = trajectory(1, f"{version}-{number // 50}", versions=(str(version),))
            if number % 50 < 4 * version:
                member = build_trajectory(record("s", group=member.group, outcome=Outcome.ABORTED), Tree())
            sessions.append(member)
    figures = report(sessions)
    assert (figures["rise_in_aborted_share"], figures["rise_in_refused_share"]) == (pytest.approx(0.32), 0)
    (alarm,) = climbs(figures)
    assert "The aborted share has climbed with the version, by 32%" in alarm
    assert "rise_in_aborted_share" not in report(sessions[:300])


@pytest.mark.slow
async def test_refused_requests_that_climb_raise_the_alarm_from_a_store(rig):
    for version in range(4):
        rig.engine.version = str(version)
        for _ in range(8):
            agent = await rig.session()
            await agent.chat([user("Hello.")])
            if version >= 2:
                assert (await agent.post(messages="none")).status_code == 400
            await agent.finish(reward=1)
    figures = report(rig.store)
    assert [figures[name] for name in ("refused_share", "rise_in_refused_share", "aborted_share")] == [0.5, 1, 0]
    (alarm,) = climbs(figures)
    assert "refused requests" in alarm
