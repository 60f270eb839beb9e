import asyncio

import pytest

from recorder import read_trajectories
from tests.support.groups import member, names, refusal, take, whole_group
from tests.support.rig import until, user
from trainer_bridge import export, grpo_groups


@pytest.fixture(autouse=True)
def _quick_sweeps(monkeypatch):
    monkeypatch.setattr("gateway.sessions.registry.SWEEP_SECONDS", 0.02)
    monkeypatch.setattr("gateway.control.coordinator.SWEEP_SECONDS", 0.02)


def sizes(rig, **rules):
    return [len(group.members) for group in grpo_groups(read_trajectories(rig.store), **rules)]


def states(rig):
    return {session.group_state for session in read_trajectories(rig.store)}


async def test_a_group_is_offered_only_at_its_full_size(rig, tmp_path):
    for _ in range(3):
        await member(rig, "g", 4)
        assert (sizes(rig), names(await take(rig))) == ([0], [])
    summary = export(rig.store, tmp_path / "rows.jsonl")
    assert (summary.rows, summary.groups_left_out) == (0, {"held_back": 1})
    await member(rig, "g", 4)
    assert (sizes(rig), names(await take(rig)), states(rig)) == ([4], ["g"], {"complete"})


async def test_a_session_that_does_not_fit_its_group_is_refused_and_leaves_no_trace(rig):
    await rig.session(group="g", group_size=2)
    await rig.session(group="unsized")
    for body, words in [
        ({"group": "g", "group_size": 3}, "group_size 2"),
        ({"group": "g", "group_size": 2, "split": "eval"}, "split train"),
        ({"group": "unsized", "group_size": 2}, "declared no group_size"),
    ]:
        status, message = await refusal(rig, "/sessions", **body)
        assert (status, words in message) == (409, True)
    await rig.session(group="g")  # It takes the group's size.
    assert (await refusal(rig, "/sessions", id="third", group="g", group_size=2))[0] == 409
    assert (await rig.http.post("/sessions/third/finish")).status_code == 404
    assert (await refusal(rig, "/sessions", group_size=2))[0] == 400


async def test_a_repeated_create_or_finish_counts_once(rig):
    for _ in range(2):
        first = await rig.session(id="first", group="g", group_size=2)
    await first.chat([user("Hello.")])
    for _ in range(2):
        await first.finish(reward=1)
    assert names(await take(rig)) == []
    last = await member(rig, "g", 2)
    await last.finish(reward=1)
    assert names(await take(rig)) == ["g"]


async def test_a_group_enters_the_log_when_its_last_reward_comes(rig):
    late = await member(rig, "late", 2, reward=None)
    await member(rig, "late", 2, reward=None, outcome="aborted")
    await whole_group(rig, "prompt")
    assert names(await take(rig)) == ["prompt"]
    await late.finish(reward=0.5)
    assert names(await take(rig)) == ["prompt", "late"]


async def test_a_retry_keeps_the_place_only_if_the_session_is_aborted(rig):
    await member(rig, "g", 2, retry=True)
    aborted = await member(rig, "g", 2, outcome="aborted", retry=True)
    assert (sizes(rig), names(await take(rig)), (await aborted.trajectory())["retried"]) == ([0], [], True)
    await member(rig, "g", 2, reward=0)
    (group,) = (await take(rig))["groups"]
    assert ([each["reward"] for each in group["members"]], group["aborted"], sizes(rig)) == ([1, 0], [], [2])


async def test_an_interrupted_member_makes_its_group_incomplete(rig, tmp_path):
    await member(rig, "g", 3)
    await member(rig, "g", 3, interrupted=True, retry=True)
    await member(rig, "g", 3, reward=0)
    assert (states(rig), sizes(rig), names(await take(rig))) == ({"incomplete"}, [0], [])
    assert export(rig.store, tmp_path / "rows.jsonl").groups_left_out == {"incomplete": 1}
    assert export(rig.store, tmp_path / "rows.jsonl", incomplete=True).sessions == 2


@pytest.mark.slow
@pytest.mark.parametrize("has_open_member", [False, True], ids=["stops growing", "a member expires"])
async def test_a_group_that_is_left_is_given_up(rig, has_open_member):
    await member(rig, "g", 2, settings={"idle_timeout": 60 if has_open_member else 1.0})
    if has_open_member:
        await rig.session(group="g", group_size=2, idle_timeout=0.1)
    await until(lambda: states(rig) == {"incomplete"})
    assert (sizes(rig), names(await take(rig))) == ([0], [])
    assert (await rig.http.get("/feeds/trainer")).json()["begun"] == 0


async def test_a_group_that_loses_a_member_to_a_delete_is_not_fed(rig):
    first, _ = await whole_group(rig, "g")
    await rig.http.delete(f"/sessions/{first.id}")
    taken = await take(rig)
    assert (taken["groups"], taken["skipped"], sizes(rig)) == ([], {"incomplete": 1}, [0])


async def test_a_name_is_free_again_once_all_its_sessions_are_deleted(rig):
    for agent in await whole_group(rig, "g"):
        await rig.http.delete(f"/sessions/{agent.id}")
    await whole_group(rig, "g", (1, 0, 0))
    assert [len(group["members"]) for group in (await take(rig))["groups"]] == [3]


async def test_the_least_size_applies_only_to_groups_that_declared_none(rig, tmp_path):
    await whole_group(rig, "declared", (1,))
    for name in ("one", "two", "two"):
        await member(rig, name, None)
    summary = export(rig.store, tmp_path / "rows.jsonl", min_group_size=2)
    assert (summary.groups, summary.sessions, summary.groups_left_out) == (2, 3, {"too_small": 1})


async def test_a_feed_gives_members_that_joined_at_once_in_the_order_that_the_store_has(rig):
    agents = await asyncio.gather(*(rig.session(group="g", group_size=32) for _ in range(32)))
    for agent in agents:
        await agent.chat([user("Hello.")])
        await agent.finish(reward=1)
    (group,) = (await take(rig))["groups"]
    assert [each["session_id"] for each in group["members"]] == [each.id for each in read_trajectories(rig.store)]
