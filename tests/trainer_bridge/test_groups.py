import asyncio

import pytest
from hypothesis import given
from hypothesis import strategies as st

from recorder import TokentapeError, read_trajectories
from tests.support.records import trajectory
from tests.support.rig import until, user
from trainer_bridge import grpo_groups

HELLO = [user("Hello.")]


def advantages(group):
    return [member.advantage for member in group.members]


def test_advantages_use_the_sample_deviation_of_those_that_count():
    others = [trajectory(0.0, outcome="aborted"), trajectory(None)]
    (group,) = grpo_groups([trajectory(1.0), trajectory(1.0), trajectory(0.0, outcome="truncated"), *others])
    assert advantages(group) == pytest.approx([0.577349, 0.577349, -1.154699], abs=1e-6)
    assert [why for _, why in group.left_out] == ["aborted", "no_reward"]


@given(st.floats(-1e12, 1e12), st.integers(1, 9))
def test_equal_rewards_and_a_lone_survivor_give_exactly_zero(reward, size):
    (group,) = grpo_groups([*[trajectory(reward)] * size, trajectory(5.0, outcome="aborted")])
    assert advantages(group) == [0.0] * size


def test_sessions_without_a_group_never_pool_and_an_open_member_holds_its_group_back():
    sessions = [trajectory(1.0, None), trajectory(1.0), trajectory(0.0, None), trajectory(None, outcome="open")]
    groups = grpo_groups(sessions)
    assert [(group.name, advantages(group)) for group in groups] == [(None, [0.0]), ("g", []), (None, [0.0])]
    assert [why for _, why in groups[1].left_out] == ["held_back", "open"]


@pytest.mark.parametrize(("versions", "is_stale"), [(["8", "10"], False), (["10", "7"], True), ([("7", "9")], True)])
def test_one_stale_member_drops_its_whole_group(versions, is_stale):
    fresh = [trajectory(1.0, versions=["10"]), trajectory(None, outcome="aborted", versions=["1"])]
    (group,) = grpo_groups([trajectory(0.0, versions=versions), *fresh], current_version=10, max_lag=2)
    assert [why for _, why in group.left_out] == ["stale", "stale"] * is_stale + ["aborted"]
    assert len(group.members) == 2 * (not is_stale)


@pytest.mark.parametrize("version", ["ckpt-7", None, ("7", "later")])
def test_a_group_whose_lag_cannot_be_measured_is_left_out_and_stops_no_other(version):
    sessions = [trajectory(1.0, versions=["7", version]), trajectory(0.0), trajectory(1.0, group="other")]
    unmeasured, other = grpo_groups(sessions, current_version=8, max_lag=1)
    assert [why for _, why in unmeasured.left_out] == ["unknown_version"] * 2
    assert len(other.members) == 1


def test_a_lag_needs_both_numbers():
    with pytest.raises(TokentapeError, match="both"):
        grpo_groups([], max_lag=1)


async def test_a_session_counts_once_however_many_streams_it_has(rig):
    branching, plain = await rig.session(group="g"), await rig.session(group="g")
    shared = [*HELLO, await branching.chat(HELLO)]
    for question in ("One?", "Two?", "Three?"):
        await branching.chat([*shared, user(question)])
    await plain.chat(HELLO)
    await branching.finish(reward=1)
    await plain.finish(reward=0)

    (group,) = grpo_groups(read_trajectories(rig.store))
    assert [len(member.trajectory.streams) for member in group.members] == [3, 1]
    assert advantages(group) == pytest.approx([0.5**0.5, -(0.5**0.5)], abs=1e-5)
    await rig.check()


async def test_a_missing_sandbox_is_isolated_and_running_out_of_time_is_not(rig):
    for group in ("outage", "loop"):
        for _ in range(3):
            agent = await rig.session(group=group)
            await agent.chat(HELLO)
            await agent.finish(reward=1)
    await (await rig.session(group="outage")).finish(reward=0)
    looping = await rig.session(group="loop")
    history = [*HELLO, await looping.chat(HELLO), user("Again.")]
    rig.engine.say("Again.", gate=asyncio.Event())
    last_request = asyncio.create_task(looping.post(messages=history))
    await until(lambda: len(rig.engine.log) == 8)
    await looping.finish(reward=0)
    await last_request

    by_name = {group.name: advantages(group) for group in grpo_groups(read_trajectories(rig.store))}
    assert by_name == {"outage": [0, 0, 0], "loop": pytest.approx([0.5, 0.5, 0.5, -1.5], abs=1e-5)}
    await rig.check(untrained=[7])
