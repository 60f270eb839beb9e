"""Under a limit on the lag, no group is lost for being slow."""

import pytest

from benchmarks.slow_groups import train
from tests.support import virtual_time
from tests.support.groups import member, names, take, whole_group
from tests.support.models import chat_model, tiny_folder
from tests.support.rig import quick_rig, running_rig


async def announce(rig, version):
    rig.engine.version = str(version)
    await rig.control("/policy/resume", version=version)


async def test_a_running_group_keeps_its_place_and_a_position_holds_what_was_taken_out_of_order(tmp_path):
    async with quick_rig(tmp_path) as rig:
        await announce(rig, 1)
        await member(rig, "slow", 2)
        await announce(rig, 2)
        for name in "abc":
            await whole_group(rig, name)
        assert names(await take(rig, 2, max_lag=2)) == ["a", "b"]
        assert names(await take(rig, 2, max_lag=1, on_stale="skip")) == ["a", "b"]
        assert names(await take(rig, 2, max_lag=1)) == ["a"]
        await member(rig, "slow", 2)
        taken = await take(rig, 2, max_lag=1)
        assert names(taken) == ["slow", "a"]
        assert (await rig.control("/feeds/trainer/commit", position=taken["position"]))["backlog"] == 2
    async with quick_rig(tmp_path) as rig:
        rest = await take(rig)
        assert names(rest) == names(await take(rig, after=taken["position"], feed="other")) == ["b", "c"]
        assert rest["position"].endswith("-4")


async def test_a_skipped_group_is_named_with_its_task_and_reward(rig):
    await whole_group(rig, "old", task="sums")
    await announce(rig, 5)
    taken = await take(rig, max_lag=1)
    assert taken["skipped_groups"] == [{"name": "old", "task": "sums", "cause": "stale", "mean_reward": 0.5}]


@pytest.mark.slow
@pytest.mark.parametrize(
    "how",
    [{"max_lag": 0}, {"max_lag": 1}, {"max_lag": 2, "commits_first": True}, {"max_lag": 1, "stride": 10, "wait": 0}],
    ids=str,
)
def test_a_quarter_of_what_is_trained_is_slow_if_a_quarter_of_the_tasks_are(tmp_path, how):
    run = virtual_time.run(train(tmp_path, 8, 0.5, **how))
    assert (run.skipped, len(set(run.trained))) == ([], 64)
    assert max(run.lags) <= how["max_lag"]
    assert run.slow_share == pytest.approx(0.25, abs=0.05)


@pytest.mark.slow
def test_a_reward_that_never_comes_holds_a_take_up_for_five_minutes(tmp_path):
    async def wait_for_the_take():
        async with running_rig(tmp_path, chat_model(tiny_folder())) as rig:
            await announce(rig, 1)
            await member(rig, "unscored", 1, reward=None)
            await whole_group(rig, "scored")
            return [names(await take(rig, 1, max_lag=0, wait=110)) for _ in range(3)]

    assert virtual_time.run(wait_for_the_take()) == [[], [], ["scored"]]
