"""The record of a feed's takes."""

import asyncio
import sqlite3
import time

from recorder.retention import prune
from recorder.store import queries
from tests.support.groups import member, names, take, whole_group
from tests.support.rig import quick_rig
from trainer_bridge import Recorder, steps


def named(groups):
    return [group.name for group in groups]


async def announce(rig, version):
    rig.engine.version = str(version)
    await rig.control("/policy/resume", version=version)


async def test_a_take_is_kept_through_a_prune_and_reaches_the_archive(tmp_path):
    store, archive = tmp_path / "tape", tmp_path / "archive"
    async with quick_rig(store, archive=str(archive)) as rig:
        await announce(rig, 1)
        await whole_group(rig, "old", task="sums", environment="maths")
        await announce(rig, 3)
        await member(rig, "slow", 2)
        await announce(rig, 4)
        await whole_group(rig, "quick")
        await whole_group(rig, "spare")
        assert names(await take(rig, 2, max_lag=1)) == ["quick"]
        taking = asyncio.create_task(take(rig, 2, max_lag=1, wait=30))
        last = await member(rig, "slow", 2)
        await rig.control("/feeds/trainer/commit", position=(await taking)["position"])

    (record,) = steps(store)
    assert (record.feed, record.version, named(record.given)) == ("trainer", 4, ["slow", "quick"])
    (old,), (slow,) = record.skipped, record.waited_for
    assert (old.name, old.task, old.environment, old.skipped, old.mean_reward) == ("old", "sums", "maths", "stale", 0.5)
    assert (slow.name, slow.kept_a_place, slow.last_session, record.waited_in_vain) == ("slow", True, last.id, ())
    assert slow.began_at < record.began_at < slow.ready_at < record.ended_at
    assert prune(store, time.time(), uncommitted=True).sessions == 8
    assert steps(store) == steps(archive) == [record]


async def test_repeats_and_polls_are_one_take(rig):
    for _ in range(3):
        await take(rig, 2)
    assert steps(rig.store) == []
    await whole_group(rig, "a")
    position = (await take(rig, 2))["position"]
    await take(rig, 1, after=position)
    await whole_group(rig, "b")
    for _ in range(3):
        await take(rig, 1, after=position)
    (record,) = steps(rig.store)
    assert (record.count, named(record.given), named(record.waited_for)) == (2, ["a", "b"], ["b", "a"])


async def test_groups_that_the_trainers_own_rewards_leave_without_spread_are_skipped_in_the_same_take(rig):
    await whole_group(rig, "flat", (2.0, 3.0))
    await whole_group(rig, "spread")
    async with Recorder.connect(rig.url) as recorder:
        await recorder.feed("trainer").take(1, needs_spread=True, reward_function=lambda each: min(1, each.reward))
    (record,) = steps(rig.store)
    assert (named(record.given), named(record.skipped)) == (["spread"], ["flat"])


async def test_a_take_that_could_not_be_written_goes_with_the_next(rig, monkeypatch):
    def on_a_full_disk(*_, **__):
        raise sqlite3.OperationalError("database or disk is full")

    await whole_group(rig, "a")
    with monkeypatch.context() as patch:
        patch.setattr(queries, "keep_takes", on_a_full_disk)
        position = (await take(rig, 1))["position"]
    assert not any(step.feed for step in steps(rig.store))
    await take(rig, 1, after=position)
    assert [named(record.given) for record in steps(rig.store)] == [["a"]]
