"""Under a limit on the lag, no group is lost for being slow."""

import asyncio
import secrets
import sys

import pytest

from benchmarks.slow_groups import train
from recorder.threads import cancel_and_wait
from tests.support import virtual_time
from tests.support.agents import ask
from tests.support.engine import ScriptedEngine
from tests.support.groups import member, names, take, whole_group
from tests.support.models import chat_model, tiny_folder
from tests.support.processes import gateway_process
from tests.support.rig import quick_rig, running_rig, user
from trainer_bridge import Recorder, steps, supply_feed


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


async def room(rig):
    """How many groups the feed's producers are let begin now."""
    for count in range(20):
        if not (await rig.control("/groups", name=secrets.token_hex(4), size=1, feed="trainer"))["begun"]:
            return count
    return None


async def test_a_step_of_several_takes_lets_no_more_begin_than_the_steps_can_take(rig):
    await announce(rig, 1)
    await member(rig, "a", 1)
    await take(rig, 1, max_lag=1, after=(await take(rig, 1, max_lag=1))["position"])
    assert await room(rig) == 1 + 2


async def test_producers_are_paced_after_a_restart_as_before_it(tmp_path):
    async with quick_rig(tmp_path) as rig:
        await announce(rig, 1)
        for name in "ab":
            await member(rig, name, 1)
        await take(rig, 2, max_lag=1)
    async with quick_rig(tmp_path) as rig:
        assert await room(rig) == 2
        await announce(rig, 2)
        assert await room(rig) == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("counts", "is_one_trainer"),
    [({"solver": 5, "critic": 1}, True), ({"solver": 1, "critic": 5}, True), ({"solver": 1, "critic": 1}, False)],
    ids=str,
)
def test_a_full_feed_holds_up_another_policys_trainer_and_never_its_own(tmp_path, counts, is_one_trainer):
    async def agent(session, _):
        for each in (session, session.of_policy("critic")):
            await ask(each, user("Hello."))
            each.reward = 1

    async def train_on(recorder, *policies):
        """Gives the most groups that were ever begun and not committed."""
        feeds, begun = [recorder.feed(policy) for policy in policies], []
        for _ in range(3):
            batches = [await feed.take(counts[feed.name]) for feed in feeds]
            await asyncio.sleep(5 if "critic" in policies else 0)
            begun += [(await feed.state())["begun"] for feed in feeds]
            for batch in batches:
                await batch.commit()
        return max(begun)

    async def run():
        async with running_rig(tmp_path, chat_model(tiny_folder())) as rig, Recorder.connect(rig.url) as recorder:
            for policy in counts:
                await recorder.feed(policy, policy=policy).set_ahead(1)
            settings = {"policy": "solver", "feed": "solver", "other_policies": {"critic": {"feed": "critic"}}}
            producer = asyncio.create_task(supply_feed(recorder, agent, range(99), group_size=1, **settings))
            trainers = [counts] if is_one_trainer else [["solver"], ["critic"]]
            async with asyncio.timeout(100):
                begun = await asyncio.gather(*(train_on(recorder, *policies) for policies in trainers))
            await cancel_and_wait([producer])
            return max(begun)

    assert virtual_time.run(run()) <= (17 if is_one_trainer else 1)


def test_a_feeds_limit_gives_way_only_once_it_has_itself_held_up_a_partner_for_a_minute(tmp_path):
    async def run():
        async with quick_rig(tmp_path) as rig, Recorder.connect(rig.url) as recorder:
            await recorder.feed("trainer").set_ahead(1)
            await recorder.feed("critic", policy="critic").set_ahead(1)
            await whole_group(rig, "a")
            await rig.control("/feeds/critic/take", count=1, wait=0)
            begun = []
            for seconds in (70, 50, 20):
                await asyncio.sleep(seconds)
                asked = {"name": "b", "size": 1, "feed": "trainer", "other_feeds": ["critic"]}
                begun.append((await rig.control("/groups", **asked))["begun"])
            return begun

    assert virtual_time.run(run()) == [False, False, True]


@pytest.mark.parametrize("damage", [b"", b'{"trainer": {"lag": 1, "version": 1, "stride": 0}}', None], ids=str)
async def test_a_damaged_or_unwritable_file_of_paces_is_done_without(tmp_path, damage):
    async with quick_rig(tmp_path) as rig:
        await announce(rig, 1)
        await whole_group(rig, "a")
    paces = rig.store / "run-000.pace"
    if damage is None:
        paces.mkdir()
    else:
        paces.write_bytes(damage)
    async with quick_rig(tmp_path) as rig:
        await member(rig, "slow", 2)
        assert names(await take(rig, 1, max_lag=1)) == ["a"]
        assert await room(rig) == 0


async def test_a_batch_that_is_taken_a_step_early_lets_none_begin_that_would_be_stale(rig):
    await announce(rig, 1)
    await take(rig, 2, max_lag=1, current_version=2)
    assert await room(rig) == 2


async def test_a_group_that_began_before_its_engines_new_label_was_seen_keeps_its_place(rig):
    rig.engine.version = "1"
    await member(rig, "old", 1)
    rig.engine.version = "2"
    await member(rig, "slow", 2)
    await member(rig, "quick", 1)
    assert names(await take(rig, 1, max_lag=0)) == []
    await member(rig, "slow", 2)
    assert names(await take(rig, 1, max_lag=0)) == ["slow"]


async def test_a_slow_group_is_found_behind_any_number_of_quick_ones(rig):
    await announce(rig, 1)
    await member(rig, "slow", 2)
    for number in range(70):
        await member(rig, f"quick {number}", 1)
    await member(rig, "slow", 2)
    assert names(await take(rig, 1, max_lag=0)) == names(await take(rig, 1, max_lag=sys.maxsize)) == ["slow"]
    assert len(names(await take(rig, max_lag=0))) == 71


async def test_discarded_groups_leave_no_gap_in_the_position_until_their_version_comes_round(rig):
    await announce(rig, 100)
    await member(rig, "logged", 1)
    await member(rig, "running", 2)
    await announce(rig, 1)
    await member(rig, "running", 2, outcome="aborted")
    await member(rig, "new", 1)
    taken = await take(rig, 1, max_lag=1)
    assert (names(taken), taken["skipped"], taken["position"][-2:]) == (["new"], {"rolled_back": 2}, "-3")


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
@pytest.mark.parametrize(("size", "reward"), [(1, None), (2, 1)], ids=["reward", "member"])
def test_a_reward_or_a_member_that_never_comes_holds_a_take_up_for_five_minutes(tmp_path, size, reward):
    async def wait_for_the_take():
        async with running_rig(tmp_path, chat_model(tiny_folder())) as rig:
            await announce(rig, 1)
            await member(rig, "deserted", size, reward)
            await whole_group(rig, "scored")
            return [names(await take(rig, 1, max_lag=0, wait=110)) for _ in range(3)]

    assert virtual_time.run(wait_for_the_take()) == [[], [], ["scored"]]


def test_a_dead_producers_wait_for_room_does_not_keep_its_groups_alive(tmp_path):
    async def begun_after_its_silence():
        async with running_rig(tmp_path, chat_model(tiny_folder())) as rig:
            await rig.http.put("/feeds/trainer", json={"ahead": 1})
            for name in "ab":
                new = {"name": name, "size": 1, "feed": "trainer", "wait": 50}
                await rig.http.post("/groups", json=new, headers={"X-Tokentape-Owner": "dead"})
            await asyncio.sleep(15)
            return (await rig.http.get("/feeds/trainer")).json()["begun"]

    assert virtual_time.run(begun_after_its_silence()) == 0


@pytest.mark.slow
def test_a_group_whose_scorer_has_died_does_not_starve_a_trainer_that_polls(tmp_path):
    async def poll():
        async with running_rig(tmp_path, chat_model(tiny_folder())) as rig:
            await rig.http.put("/feeds/trainer", json={"ahead": 1})
            await member(rig, "unscored", 1, reward=None)
            await asyncio.sleep(310)
            before_the_take = await room(rig)
            await take(rig, 1)
            return before_the_take, await room(rig)

    assert virtual_time.run(poll()) == (0, 1)


@pytest.mark.slow
async def test_what_was_committed_out_of_order_stays_so_when_two_runs_are_joined(tmp_path):
    async with quick_rig(tmp_path / "tape", shard=1) as rig:
        await announce(rig, 1)
        await member(rig, "slow", 2)
        await member(rig, "quick", 1)
        await member(rig, "slow", 2)
        await rig.control("/feeds/trainer/commit", position=(await take(rig, 1, max_lag=1))["position"])
    async with quick_rig(tmp_path / "tape", shard=0) as rig:
        await take(rig)
    async with (
        ScriptedEngine(chat_model(tiny_folder()).vocabulary).serving() as engine,
        gateway_process(tmp_path, "--model", tiny_folder(), "--engine", engine.url, "--workers", 2) as (url, _),
        Recorder.connect(url) as recorder,
    ):
        assert [group.name for group in (await recorder.feed("trainer").take(2, wait=0)).groups] == ["quick"]
    assert [group.name for group in steps(tmp_path / "tape")[-1].given] == ["quick"]
