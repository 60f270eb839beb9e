"""The estimator that gives each turn an advantage of its own."""

import json

import pyarrow.parquet as pq
import pytest

from recorder import read_trajectories
from tests.support.rig import user
from trainer_bridge import Filter, Recorder, export, grpo_groups

UNSCALED = {"estimator": "reward_to_go", "scale": False}


async def play(rig, reward, turn_rewards, forks=False, session=None, **finish):
    """A session with a turn for each of the turn rewards. With `forks`, each is in a stream of its own."""
    agent = await rig.session(**session or {"group": "g"})
    messages = []
    given = {}
    for number, turn_reward in enumerate(turn_rewards):
        messages = [*([] if forks else messages), user(f"Step {number}.")]
        answer = (await agent.post(messages=messages)).json()
        messages.append(answer["choices"][0]["message"])
        given[answer["id"]] = turn_reward
    await agent.finish(reward=reward, turn_rewards=given, **finish)


def by_turn(rig, **options):
    (group,) = grpo_groups(read_trajectories(rig.store), **options)
    return [[member.turn_advantages[turn.id] for turn in member.trajectory.turns] for member in group.members]


@pytest.mark.parametrize("forks", [False, True])
async def test_a_turn_is_credited_with_what_follows_it_and_not_with_what_came_before(rig, forks):
    await play(rig, 0, [4, 0, 1], forks)  # Its turns have 5, 1 and 1 to go.
    await play(rig, 2, [0, 1], forks)  # These have 3 and 3, and after its end it stands at 2.
    await play(rig, 9, [9], outcome="aborted")
    assert by_turn(rig, **UNSCALED) == [[1, -1, -0.5], [-1, 1]]


async def test_without_turn_rewards_it_is_grpo(rig):
    for reward, turns in ((1, 1), (1, 3), (0, 2)):
        await play(rig, reward, [0] * turns)
    (plain,) = grpo_groups(read_trajectories(rig.store))
    expected = [[member.advantage] * len(member.trajectory.turns) for member in plain.members]
    assert by_turn(rig, estimator="reward_to_go") == expected


async def test_a_choice_gets_no_credit_for_its_sibling(rig):
    agent = await rig.session(group="g", id="two")
    await agent.chat([user("Go.")], n=2)
    await agent.finish(reward=0)
    first = next(iter(read_trajectories(rig.store))).turns[0]
    await agent.finish(turn_rewards={first.id: 4})
    await play(rig, 0, [2])
    assert by_turn(rig, **UNSCALED) == [[1, -1], [0]]


async def test_each_export_has_the_turns_advantages(rig, tmp_path):
    await play(rig, 1, [2, 0])
    await play(rig, 1, [0, 2])  # The totals are equal, and only the second turns differ.

    def rows(name="rows.jsonl", **options):
        export(rig.store, tmp_path / name, only=Filter(needs_spread=True), **UNSCALED, **options)
        if name.endswith(".parquet"):
            return pq.read_table(tmp_path / name).to_pylist()
        return [json.loads(line) for line in (tmp_path / name).read_text().splitlines()]

    row = rows()[0]
    second = row["turns"][1]
    expected = [-(second["start"] <= position < second["end"]) for position in range(len(row["token_ids"]))]
    assert (row["advantage"], row["advantages"]) == (0, expected)
    assert rows("rows.parquet")[0]["advantages"] == expected
    assert rows(format="tinker")[0]["loss_fn_inputs"]["advantages"]["data"] == expected[1:]
    assert [step["extra"]["advantage"] for step in rows(format="atif")[0]["steps"] if "extra" in step] == [0, -1]


async def test_a_feed_keeps_a_group_whose_only_spread_is_in_its_turn_rewards(rig):
    for group, turn_rewards in (("flat", (1, 1)), ("kept", (0, 2))):
        for turn_reward in turn_rewards:
            await play(rig, 1, [turn_reward], session={"group": group, "group_size": 2})
    async with Recorder.connect(rig.url) as recorder:
        (group,) = (await recorder.feed("f").take(1, wait=20, needs_spread=True, **UNSCALED)).groups
    assert (group.name, [member.advantage for member in group.members]) == ("kept", [-1, 1])
