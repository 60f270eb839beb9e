"""Feeds, exports and the archive agree on a run, through rollbacks, prunes and the loss of files."""

import asyncio
import json
import shutil
import sqlite3
import subprocess
import time

import pytest

from recorder import StoreError, read_trajectories
from recorder.retention import prune
from tests.support.archives import files_of
from tests.support.groups import member, names, refusal, take, whole_group
from tests.support.models import tiny
from tests.support.namespaces import fill, run_on_small_disk
from tests.support.rig import quick_rig, running_rig, user
from trainer_bridge import export, grpo_groups


async def sample(rig, version, name):
    rig.engine.version = str(version)
    await rig.control("/policy/resume", version=version)
    await whole_group(rig, name)


def counting(store, **options):
    return [group.name for group in grpo_groups(read_trajectories(store), **options) if group.members]


def exported(source, folder, **options):
    summary = export(source, folder / "rows.jsonl", **options)
    return summary.groups, dict(summary.groups_left_out)


async def test_a_discarded_version_stays_discarded_when_its_number_comes_round_again(tmp_path):
    async with quick_rig(tmp_path) as rig:
        await sample(rig, 5, "kept")
        await sample(rig, 6, "discarded")
        straddling = await rig.session(group="straddling", group_size=1)
        reply = await straddling.chat([user("Hello.")])
        await sample(rig, 5, "again")
        await sample(rig, 6, "new")
        await straddling.chat([user("Hello."), reply, user("More.")])
        await straddling.finish(reward=1)
    for path in tmp_path.glob("run-*"):
        path.unlink()
    async with quick_rig(tmp_path) as rig:
        for lag in ({}, {"max_lag": 1}):
            taken = await take(rig, **lag)
            assert (names(taken), taken["skipped"]) == (["kept", "again", "new"], {"rolled_back": 2})
    assert exported(tmp_path, tmp_path) == (3, {"rolled_back": 2})
    assert counting(tmp_path) == ["again", "kept", "new"]


async def test_a_rollback_finds_a_session_that_began_unlabelled_and_one_that_is_scored_from_a_file(rig, tmp_path):
    rig.engine.version = "default"
    early = await rig.session(group="early", group_size=1)
    reply = await early.chat([user("Hello.")])
    await sample(rig, 6, "plain")
    await early.chat([user("Hello."), reply, user("More.")])
    await early.finish(reward=1)
    unfinished = await rig.session(group="unfinished")
    await unfinished.chat([user("Hello.")])
    await sample(rig, 5, "kept")
    assert names(await take(rig)) == ["kept"]

    joining = await member(rig, None, None)
    late = [{"session_id": unfinished.id, "reward": 1}, {"session_id": joining.id, "reward": 1, "group": "kept"}]
    (tmp_path / "late.jsonl").write_text("\n".join(map(json.dumps, late)))
    assert exported(rig.store, tmp_path, rewards=tmp_path / "late.jsonl") == (1, {"rolled_back": 3})


async def test_a_version_above_the_current_one_counts_nowhere(rig, tmp_path):
    await sample(rig, 5, "now")
    await sample(rig, 6, "later")
    lag = {"current_version": 5, "max_lag": 1}
    taken = await take(rig, **lag)
    assert (names(taken), taken["skipped"]) == (["now"], {"future_version": 1})
    assert exported(rig.store, tmp_path, **lag) == (1, {"future_version": 1})
    assert counting(rig.store, **lag) == ["now"]


async def test_a_lag_goes_by_the_announced_step_where_the_engines_label_is_no_number_and_is_otherwise_an_error(rig):
    rig.engine.version = "default"
    await whole_group(rig, "unannounced")
    status, message = await refusal(rig, "/feeds/trainer/take", count=1, max_lag=1, current_version=3)
    assert (status, "POST /policy/resume" in message) == (400, True)
    await rig.control("/policy/resume", version=3)
    await whole_group(rig, "announced")
    taken = await take(rig, max_lag=1)
    assert (names(taken), taken["skipped"]) == (["announced"], {"unknown_version": 1})


async def test_a_group_that_awaits_rewards_is_held_back_everywhere(rig, tmp_path):
    members = [await member(rig, "g", 4, reward) for reward in (1, 0, None, None)]
    assert (names(await take(rig)), exported(rig.store, tmp_path)) == ([], (0, {"held_back": 1}))
    assert counting(rig.store) == []
    for late in members[2:]:
        await late.finish(reward=1)
    assert (names(await take(rig)), exported(rig.store, tmp_path)) == (["g"], (1, {}))


async def test_a_prune_spares_what_a_feed_has_taken_and_not_committed(rig):
    await whole_group(rig, "g")
    taken = await take(rig)
    assert prune(rig.store, time.time()).sessions == 0
    await rig.control("/feeds/trainer/commit", position=taken["position"])
    assert prune(rig.store, time.time()).sessions == 2


async def test_pruning_what_is_left_of_a_group_that_lost_a_member_costs_a_feed_nothing(rig):
    await rig.control("/feeds/trainer/commit", position=(await take(rig))["position"])
    _, (deleted, _), _ = [await whole_group(rig, name) for name in "abc"]
    await rig.http.delete(f"/sessions/{deleted.id}")
    await take(rig)
    assert prune(rig.store, time.time()).sessions == 1
    assert names(await take(rig)) == ["a", "c"]


@pytest.mark.parametrize("is_coordinator_lost_again", [False, True])
async def test_going_back_to_a_checkpoint_whose_next_groups_were_pruned_is_refused(tmp_path, is_coordinator_lost_again):
    def lose_the_coordinator():
        for path in tmp_path.glob("run-*"):
            path.unlink()

    async with quick_rig(tmp_path) as rig:
        await sample(rig, 1, "trained")
        checkpoint = (await take(rig))["position"]
    lose_the_coordinator()
    async with quick_rig(tmp_path) as rig:
        await sample(rig, 1, "needed")
        await sample(rig, 2, "discarded")
        await rig.control("/feeds/trainer/commit", position=(await take(rig, after=checkpoint))["position"])
        assert prune(tmp_path, time.time()).sessions == 6
    if is_coordinator_lost_again:
        lose_the_coordinator()
    async with quick_rig(tmp_path) as rig:
        await sample(rig, 1, "new")
        assert (await refusal(rig, "/feeds/trainer/take", count=1, after=checkpoint))[0] == 410
        assert (await refusal(rig, "/feeds/trainer/commit", position=checkpoint))[0] == 410


async def test_a_position_before_pruned_groups_is_refused_by_a_coordinator_that_never_saw_them(tmp_path):
    async with quick_rig(tmp_path) as rig:
        positions = [(await take(rig))["position"]]
        await whole_group(rig, "a")
        positions.append((await take(rig))["position"])
    for path in tmp_path.glob("run-*"):
        path.unlink()
    for position in positions:  # The second is at the end of the lost coordinator's log, and doesn't name the next.
        assert prune(tmp_path, time.time(), uncommitted=True).sessions == 2
        async with quick_rig(tmp_path) as rig:
            assert (await refusal(rig, "/feeds/trainer/take", count=1, after=position))[0] == 410
            await whole_group(rig, "b")


@pytest.mark.parametrize("size", [2, None])
async def test_a_name_that_is_used_again_the_moment_after_a_prune_is_another_group(rig, size):
    sessions = []
    for _ in range(3):
        await member(rig, "g", size)
        sessions += read_trajectories(rig.store)
        assert prune(rig.store, time.time()).sessions == 1
    assert len(grpo_groups(sessions)) == 3


async def test_gateways_share_a_group_without_a_size_although_only_one_has_had_its_name_before(tmp_path):
    async with quick_rig(tmp_path) as first, quick_rig(tmp_path) as second:
        await member(first, "g", None)
        assert prune(tmp_path, time.time()).sessions == 1
        await member(first, "g", None, 1)
        await member(second, "g", None, 0)
    assert (exported(tmp_path, tmp_path), counting(tmp_path)) == ((1, {}), ["g"])


@pytest.mark.slow
@pytest.mark.parametrize("size", [2, None])
async def test_a_name_that_is_used_again_after_a_prune_is_another_group_in_the_archive(tmp_path, size):
    store, archive = tmp_path / "tape", tmp_path / "archive"
    for _ in range(2):
        async with quick_rig(store, archive=str(archive)) as rig:
            for reward in (1, 0):
                await member(rig, "g", size, reward)
        assert prune(store, time.time()).sessions == 2
    assert exported(archive, tmp_path) == (2, {})
    files_of(archive)[0].unlink()
    with pytest.raises(StoreError, match="it is missing"):
        exported(archive, tmp_path)


@pytest.mark.slow
async def test_the_archive_leaves_out_a_group_that_was_pruned_before_its_version_was_discarded(tmp_path):
    store, archive = tmp_path / "tape", tmp_path / "archive"
    for version in (6, 5):
        async with quick_rig(store, archive=str(archive)) as rig:
            await sample(rig, version, f"at-{version}")
        assert prune(store, time.time()).sessions == 2
    assert (exported(archive, tmp_path), counting(archive)) == ((1, {"rolled_back": 1}), ["at-5"])


async def test_the_coordinators_database_is_made_anew_from_the_shards(tmp_path):
    async with quick_rig(tmp_path) as rig:
        for name in "abc":
            await sample(rig, 7, name)
        await member(rig, "half", 2)
        first, second = await take(rig, 1), await take(rig, 2)
        await rig.control("/feeds/trainer/commit", position=first["position"])
        await rig.control("/policy/pause")
    for path in tmp_path.glob("run-*"):
        path.unlink()
    async with quick_rig(tmp_path) as rig:
        policy = (await rig.http.get("/policy")).json()
        assert (policy["paused"], policy["version"]) == (True, "7")
        await rig.control("/policy/resume")
        await member(rig, "half", 2)
        assert names(await take(rig)) == ["b", "c", "half"]
        assert names(await take(rig, after=second["position"])) == ["c", "half"]


async def test_a_crashed_store_that_is_copied_without_its_log_is_an_error(rig, tmp_path):
    await whole_group(rig, "g")
    copy = shutil.copytree(rig.store, tmp_path / "copy", ignore=shutil.ignore_patterns("*-wal", "*-shm"))
    with pytest.raises(StoreError, match="-wal"):
        exported(copy, tmp_path)
    with pytest.raises(StoreError, match="-wal"):
        async with quick_rig(copy):
            pass


async def test_a_turn_a_finish_a_commit_and_a_pause_are_synced_before_they_are_answered(tmp_path, monkeypatch):
    """SQLite syncs a commit if its connection's `synchronous` is FULL, which is 2."""
    commits, connect = [], sqlite3.connect

    class Watched(sqlite3.Connection):
        def __exit__(self, *failure):
            if self.in_transaction:
                commits.append((self.path.suffix, self.execute("PRAGMA synchronous").fetchone()[0]))
            return super().__exit__(*failure)

    def watched(path, **options):
        db = connect(path, factory=Watched, **options)
        db.path = path
        return db

    async def synced_by(call):
        commits.clear()
        await call
        return {suffix for suffix, level in commits if level == 2}

    monkeypatch.setattr(sqlite3, "connect", watched)
    async with quick_rig(tmp_path) as rig:
        agent = await rig.session(group="g", group_size=1)
        assert await synced_by(agent.chat([user("Hello.")])) == {".sqlite"}
        assert await synced_by(agent.finish(reward=1)) == {".sqlite", ".db"}
        position = (await take(rig))["position"]
        assert ".db" in await synced_by(rig.control("/feeds/trainer/commit", position=position))
        assert ".db" in await synced_by(rig.control("/policy/pause"))


async def read_from_a_read_only_disk(disk):
    async with running_rig(disk.parent / "tape", tiny()) as rig:
        await whole_group(rig, "g")
        copy = shutil.copytree(rig.store, disk / "copy", ignore=shutil.ignore_patterns("*-shm", "reserve-*"))
    await asyncio.to_thread(subprocess.run, ["mount", "-o", "remount,bind,ro", disk], check=True)
    assert counting(copy) == ["g"]


async def pause_on_a_full_disk(disk):
    async with running_rig(disk / "tape", tiny()) as rig:
        agent = await rig.session()
        filler = fill(disk)
        answer = await rig.http.post("/policy/pause")
        is_paused = (await rig.http.get("/policy")).json()["paused"]
        assert is_paused == answer.is_success
        filler.unlink()
        await asyncio.sleep(0.5)
        assert (await rig.http.get(f"/sessions/{agent.id}/clock")).json()["is_stopped"] == is_paused


async def on_a_full_disk_and_then_a_read_only_one(disk):
    await pause_on_a_full_disk(disk)
    await read_from_a_read_only_disk(disk)


@pytest.mark.slow
def test_a_pause_on_a_full_disk_does_as_it_answers_and_a_crashed_store_is_read_on_a_read_only_one(tmp_path):
    run_on_small_disk(on_a_full_disk_and_then_a_read_only_one, tmp_path, megabytes=32)
