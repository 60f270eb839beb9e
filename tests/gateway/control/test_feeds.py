import asyncio
import time

import pytest

from recorder.retention import prune
from tests.support.groups import member, names, refusal, take, whole_group
from tests.support.rig import quick_rig, until


async def state(rig, feed="trainer"):
    return (await rig.http.get(f"/feeds/{feed}")).raise_for_status().json()


async def test_a_take_gives_rewards_and_advantages_and_changes_nothing(rig):
    won, lost = await member(rig, "g", 3, 1), await member(rig, "g", 3, 0)
    aborted = await member(rig, "g", 3, 5, outcome="aborted")
    await whole_group(rig, "evaluation", split="eval")
    taken = await take(rig)
    (group,) = taken["groups"]
    members = [(each["session_id"], each["reward"], round(each["advantage"], 3)) for each in group["members"]]
    assert (members, group["aborted"]) == ([(won.id, 1, 0.707), (lost.id, 0, -0.707)], [aborted.id])
    assert await take(rig) == taken


async def test_feeds_commit_apart_may_move_back_and_outlast_a_restart(tmp_path):
    async with quick_rig(tmp_path) as rig:
        for name in "abc":
            await whole_group(rig, name)
        first = await take(rig, 1)
        second = await take(rig, 1, after=first["position"])
        assert (await rig.control("/feeds/trainer/commit", position=second["position"]))["backlog"] == 1
        assert (names(await take(rig)), names(await take(rig, feed="other"))) == (["c"], ["a", "b", "c"])
        await rig.control("/feeds/trainer/commit", position=first["position"])
        await member(rig, "d", 2)
    async with quick_rig(tmp_path) as rig:
        await member(rig, "d", 2)
        assert names(await take(rig)) == ["b", "c", "d"]
        assert (await rig.http.delete("/feeds/trainer")).json()["backlog"] == 4


async def test_a_waiting_take_returns_once_it_is_filled_or_with_what_there_is(rig):
    await whole_group(rig, "a")
    assert names(await take(rig, 2, wait=0.05)) == ["a"]
    taking = asyncio.create_task(take(rig, 2, wait=100))
    await member(rig, "b", 2)
    assert not taking.done()
    await member(rig, "b", 2)
    assert names(await asyncio.wait_for(taking, 20)) == ["a", "b"]


async def test_a_position_that_is_not_this_stores_is_refused(rig, tmp_path):
    async with quick_rig(tmp_path / "other") as other:
        foreign = (await take(other))["position"]
    own = (await take(rig))["position"]
    for position, words in [("", "isn't a position"), ("7", "isn't a"), (foreign, "another store"), (own + "9", "end")]:
        for path, body in [("take", {"count": 1, "after": position}), ("commit", {"position": position})]:
            status, message = await refusal(rig, f"/feeds/trainer/{path}", **body)
            assert (status, words in message) == (400, True)


async def test_each_skipped_group_is_counted_by_its_reason_and_once_in_the_metrics(rig):
    for version in ("3", "ckpt-7", "9", "7"):
        rig.engine.version = version
        await whole_group(rig, version)
    await whole_group(rig, "flat", (1, 1))
    await member(rig, "lost", 1, outcome="aborted")
    await rig.control("/policy/resume", version=8)
    await rig.http.put("/feeds/trainer")
    skipped = {"stale": 1, "unknown_version": 1, "future_version": 1, "no_spread": 1, "aborted": 1}
    for _ in range(2):
        taken = await take(rig, max_lag=1, needs_spread=True)
        assert (names(taken), taken["skipped"]) == (["7"], skipped)
    assert names(await take(rig, max_lag=0, current_version=3)) == ["3"]
    metrics = (await rig.http.get("/metrics")).text
    assert 'tokentape_feed_skipped_groups_total{feed="trainer",why="stale"} 1.0' in metrics
    assert 'tokentape_feed_backlog{feed="trainer"} 6.0' in metrics


async def test_a_lag_is_refused_while_the_policy_has_no_step_number(rig):
    await rig.control("/policy/resume", version="latest")
    status, message = await refusal(rig, "/feeds/trainer/take", count=1, max_lag=1)
    assert (status, "current_version" in message) == (400, True)


async def test_producers_that_arrive_together_do_not_pass_the_limit(rig):
    await rig.http.put("/feeds/trainer", json={"ahead": 2})

    async def begin(name, **more):
        return (await rig.control("/groups", name=name, size=1, feed="trainer", **more))["begun"]

    begun = await asyncio.gather(*map(begin, "abcde"))
    assert sum(begun) == 2
    first, second = (name for name, has_begun in zip("abcde", begun, strict=True) if has_begun)
    assert (await begin(first), await begin("evaluation", split="eval")) == (True, True)

    waiting = asyncio.create_task(begin("next", wait=100))
    await member(rig, first, 1)
    taken = await take(rig)
    assert not waiting.done()
    await rig.control("/feeds/trainer/commit", position=taken["position"])
    assert await asyncio.wait_for(waiting, 20)
    await rig.http.post("/groups/close", json={"name": second})
    assert (await begin("after one was given up"), await begin("too many")) == (True, False)


@pytest.mark.slow
async def test_a_take_whose_caller_has_left_lifts_the_limit_no_longer(rig):
    await rig.http.put("/feeds/trainer", json={"ahead": 1})
    await rig.control("/groups", name="first", size=1)
    numbers = iter(range(10_000))

    async def has_room():
        return (await rig.control("/groups", name=str(next(numbers)), size=1, feed="trainer"))["begun"]

    async def has_no_room():
        return not await has_room()

    taking = asyncio.create_task(take(rig, wait=100))
    await until(has_room)
    taking.cancel()
    await until(has_no_room)


async def test_a_stop_ends_the_waits(tmp_path):
    async with asyncio.timeout(20), quick_rig(tmp_path, drain_timeout=100) as rig:
        reader, writer = await asyncio.open_connection("127.0.0.1", rig.http.base_url.port)
        body = b'{"count": 1, "wait": 100}'
        writer.write(
            b"POST /feeds/f/take HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body)
        )
        await state(rig)
    assert b'"groups":[]' in await reader.read()
    writer.close()


@pytest.fixture
async def two_feeds(rig):
    """Of the groups a, b and c, `fast` has committed two and `slow` one. Gives the positions before each."""
    positions = [(await take(rig))["position"]]
    for name in "abc":
        await whole_group(rig, name)
        positions.append((await take(rig))["position"])
    await member(rig, "unsized", None)
    await member(rig, "filling", 2)
    await rig.http.delete("/feeds/trainer")
    await rig.control("/feeds/fast/commit", position=positions[2])
    await rig.control("/feeds/slow/commit", position=positions[1])
    return positions


async def test_a_prune_removes_what_every_feed_has_committed(rig, two_feeds):
    pruned = prune(rig.store, time.time(), committed=True)
    assert (pruned.sessions, pruned.uncommitted) == (2, {"slow": 3, "fast": 2})
    assert names(await take(rig, feed="slow")) == names(await take(rig, feed="new")) == ["b", "c"]
    assert (await refusal(rig, "/feeds/slow/take", count=1, after=two_feeds[0]))[0] == 410
    assert (await refusal(rig, "/feeds/slow/commit", position=two_feeds[0]))[0] == 410


async def test_a_prune_by_age_takes_a_feeds_backlog_only_when_told_to(rig, two_feeds):
    assert prune(rig.store, time.time()).sessions == 3
    await member(rig, "filling", 2)
    assert names(await take(rig, feed="slow")) == ["b", "c", "filling"]
    assert prune(rig.store, time.time(), uncommitted=True).sessions == 6
    status, message = await refusal(rig, "/feeds/slow/take", count=1)
    assert (status, "DELETE /feeds/slow" in message) == (410, True)
    await rig.http.delete("/feeds/slow")
    await whole_group(rig, "a")
    assert names(await take(rig, feed="slow")) == ["a"]
