"""Sessions wait for room in a cache. No hold costs an episode, and no way of ending leaves room taken."""

import asyncio

import pytest

from recorder.store.reader import open_store
from tests.support.agents import ask
from tests.support.engine import Step
from tests.support.rig import metric, until, user
from trainer_bridge import ControlError, Recorder, collect_groups, report

CACHE = 1000


def filling(name):
    """A prompt that leaves no room for another like it."""
    return [user(f"{name} " + "word " * 700)]


async def are_waiting(rig, count):
    return await metric(rig, "waiting_sessions") == count


async def occupy(rig):
    """Gives a session whose reply takes the whole cache, that reply, and what lets it end."""
    first, ends = await rig.session(), asyncio.Event()
    rig.engine.then("Done.<|im_end|>", gate=ends)
    reply = asyncio.create_task(first.post(messages=filling("first")))
    await until(lambda: rig.engine.log)
    return first, reply, ends


@pytest.fixture
async def rig(start):
    return await start(kv_tokens=CACHE)


async def test_a_session_waits_for_room_and_is_not_charged_for_it(rig):
    first, reply, ends = await occupy(rig)
    second = await rig.session()
    held = asyncio.create_task(second.chat(filling("second")))
    await until(lambda: are_waiting(rig, 1))
    assert (len(rig.engine.log), await metric(rig, "cache_room_tokens")) == (1, CACHE)
    assert 700 < await metric(rig, "cache_kept_tokens") < CACHE

    ends.set()
    await asyncio.gather(reply, held)
    (turn,) = (await second.trajectory())["turns"]
    assert await second.uncharged() == pytest.approx(turn["held_seconds"], abs=1e-3)
    assert await metric(rig, "longest_hold_seconds") >= turn["held_seconds"] > 0
    assert [await each.verdict() for each in (first, second)] == [("completed", None)] * 2
    figures = report(rig.store)
    assert (figures["waited_share"], figures["longest_hold_seconds"]) == (0.5, turn["held_seconds"])
    assert await metric(rig, "cache_kept_tokens") == 0


@pytest.mark.parametrize("asks_before_the_first_member", [False, True])
async def test_a_group_that_a_take_is_waiting_for_goes_first(rig, asks_before_the_first_member):
    rig.engine.version = "1"
    await rig.control("/policy/resume", version=1)
    _, reply, ends = await occupy(rig)
    if asks_before_the_first_member:
        await rig.control("/groups", name="awaited", size=1)
        await rig.control("/feeds/trainer/take", count=1, max_lag=0)
    older, awaited = await rig.session(), await rig.session(group="awaited", group_size=1)
    held = [asyncio.create_task(each.chat(filling(name))) for each, name in [(older, "older"), (awaited, "awaited")]]
    await until(lambda: are_waiting(rig, 2))
    if not asks_before_the_first_member:
        await rig.control("/feeds/trainer/take", count=1, max_lag=0, wait=0.05)
    ends.set()
    await asyncio.gather(reply, *held)
    assert "awaited" in rig.engine.prompt_text(1)


async def test_with_the_scheduler_off_nobody_waits(start):
    rig = await start(kv_tokens=CACHE, scheduler="off")
    _, reply, ends = await occupy(rig)
    second = await rig.session(wait_for_room=True)
    await second.chat(filling("second"))
    assert await second.counters() == {}
    ends.set()
    await reply


async def test_members_that_share_a_prompt_need_room_for_it_once(start):
    rig = await start(kv_tokens=2 * CACHE)
    ends = asyncio.Event()
    rig.engine.improvise = lambda _: Step(gate=ends)
    members = [await rig.session(group="g") for _ in range(4)]
    replies = asyncio.gather(*(member.chat(filling("task")) for member in members))
    await until(lambda: len(rig.engine.log) == 4)
    ends.set()
    await replies


@pytest.mark.parametrize(
    ("settings", "headers"), [({"longest_hold": 0.05}, {}), ({}, {"x-stainless-read-timeout": "0.1"})]
)
async def test_a_hold_ends_in_time(start, settings, headers):
    rig = await start(kv_tokens=CACHE, **settings)
    _, reply, ends = await occupy(rig)
    second = await rig.session()
    assert (await second.post(messages=filling("second"), headers=headers)).status_code == 200
    assert await second.counters() == {"waited_for_cache": 1}
    ends.set()
    await reply


async def test_a_harness_that_gives_up_in_a_hold_is_not_scored_and_keeps_no_place(rig):
    _, reply, ends = await occupy(rig)
    second = await rig.session()
    held = asyncio.create_task(second.chat(filling("second")))
    await until(lambda: are_waiting(rig, 1))
    held.cancel()
    await until(lambda: are_waiting(rig, 0))
    assert await second.verdict() == ("aborted", "hang_up_while_held")
    ends.set()
    await reply


@pytest.mark.parametrize("ending", ["never finishes", "dies", "is finished", "is deleted", "pause", "outage"])
async def test_whatever_becomes_of_those_ahead_the_next_gets_its_turn(rig, ending):
    first, reply, ends = await occupy(rig)
    second = await rig.session()
    held = asyncio.create_task(second.chat(filling("second")))
    await until(lambda: are_waiting(rig, 1))
    match ending:
        case "dies":
            reply.cancel()
        case "is finished":
            await first.finish()
        case "is deleted":
            await rig.http.delete(f"/sessions/{first.id}")
        case "pause":
            await rig.control("/policy/pause")
            ends.set()
            await reply
            await rig.control("/policy/resume", version="2")
        case "outage":
            rig.engine.failing_with = 503
            ends.set()
            await until(lambda: rig.policy.pool.outage)
            rig.engine.failing_with = None
        case _:
            ends.set()
    await asyncio.wait_for(held, 20)
    ends.set()
    await asyncio.wait([reply])
    assert await second.verdict() == ("completed", None)
    await rig.http.delete(f"/sessions/{first.id}")
    assert (await metric(rig, "cache_kept_tokens"), await metric(rig, "waiting_sessions")) == (0, 0)


async def test_a_runner_waits_before_its_agent_starts_and_a_plain_session_does_not(rig):
    _, reply, ends = await occupy(rig)
    begun = []

    async def agent(session, task):
        begun.append(task)
        await ask(session, user("Hello."))
        return 1

    async with Recorder.connect(rig.url) as recorder:
        options = {"time_limit": 0.5, "idle_timeout": 0.5}
        playing = asyncio.create_task(collect_groups(recorder, agent, ["a"], group_size=2, progress=False, **options))
        await until(lambda: are_waiting(rig, 2))
        async with recorder.session():
            await asyncio.sleep(1.6)  # Longer than both limits, and than the gateway takes to notice.
        assert not begun
        with open_store(rig.store) as store:  # The next gateway would go by this.
            for waiting in (await rig.http.get("/waiting")).json()["sessions"]:
                record = store.sessions_named(waiting)[0].record
                assert record.expires_at > record.created_at + 0.6
        ends.set()
        await reply
        (group,) = await playing
    assert [member.trajectory.outcome for member in group.members] == ["completed"] * 2


async def test_a_runner_that_is_cancelled_leaves_nobody_waiting(rig):
    _, reply, ends = await occupy(rig)
    async with Recorder.connect(rig.url) as recorder:
        playing = asyncio.create_task(collect_groups(recorder, ask, ["a"], group_size=2, progress=False))
        await until(lambda: are_waiting(rig, 2))
        playing.cancel()
        await asyncio.wait([playing])
    assert (await rig.http.get("/waiting")).json() == {"sessions": []}
    ends.set()
    await reply


async def test_closing_a_recorder_ends_its_waits(rig):
    _, reply, ends = await occupy(rig)
    async with Recorder.connect(rig.url) as recorder:
        opening = asyncio.create_task(recorder.session(wait_for_room=True).__aenter__())
        await until(lambda: recorder._control._waiting)
    with pytest.raises(ControlError, match="closed"):
        await asyncio.wait_for(opening, 5)
    ends.set()
    await reply


async def test_tasks_that_were_long_are_started_first(rig):
    begun = []

    async def agent(session, task):
        begun.append(task)
        for _ in range(int(task)):
            await ask(session, user(f"Hello {len(rig.engine.log)}."))
        return 1

    async with Recorder.connect(rig.url) as recorder:
        for _ in range(2):
            await collect_groups(recorder, agent, "132", group_size=1, concurrency=1, progress=False, task=str)
    assert begun == list("132" + "321")

    rig.engine.log.clear()
    first, reply, _ = await occupy(rig)
    waiting = {task: await rig.session(task=task, wait_for_room=True) for task in "132"}
    await first.finish()
    await reply
    still_waiting = (await rig.http.get("/waiting")).json()["sessions"]
    assert waiting["3"].id not in still_waiting


async def test_what_an_engine_reads_again_is_counted_once_and_not_after_an_update(start):
    rig = await start()
    agent, messages = await rig.session(), filling("first")
    rig.engine.cached_tokens = 0
    for rig.engine.version in "112":
        messages += [await agent.chat(messages), user("Again.")]
    await agent.finish(reward=1)
    prompts = [len(call.prompt) for call in rig.engine.log]
    assert report(rig.store)["reread_share"] == prompts[0] / sum(prompts)
    assert await metric(rig, "reread_tokens_total") == prompts[0]


async def has_lost_its_room(rig):
    """Gives a session that has had a reply, its conversation, and what ends the reply that has taken its room."""
    agent, messages = await rig.session(), filling("own")
    messages.append(await agent.chat(messages))
    rig.engine.log.clear()
    _, reply, ends = await occupy(rig)
    return agent, messages, reply, ends


async def test_a_policy_that_has_found_its_key_cannot_stop_its_clock_in_the_line(rig):
    agent, _, reply, ends = await has_lost_its_room(rig)
    await asyncio.wait_for(agent.chat(filling("stray")), 5)
    assert await agent.uncharged() == 0
    ends.set()
    await reply


async def test_a_harness_that_states_no_timeout_gives_up_only_once(rig):
    agent, messages, reply, ends = await has_lost_its_room(rig)
    held = asyncio.create_task(agent.chat([*messages, user("Go on.")]))
    await until(lambda: are_waiting(rig, 1))
    held.cancel()
    await until(lambda: are_waiting(rig, 0))
    await asyncio.wait_for(agent.chat([*messages, user("Go on.")]), 5)
    assert await agent.verdict() == ("completed", None)
    ends.set()
    await reply


async def test_an_agent_that_waits_to_start_is_not_overtaken_by_later_sessions(rig):
    first, reply, ends = await occupy(rig)
    await rig.session(wait_for_room=True)
    rig.engine.then("Done.<|im_end|>", gate=ends)
    later = asyncio.create_task((await rig.session()).chat(filling("later")))
    await until(lambda: are_waiting(rig, 2))
    await first.finish()
    await until(lambda: are_waiting(rig, 1))
    assert (await rig.http.get("/waiting")).json() == {"sessions": []}
    ends.set()
    later.cancel()
    await asyncio.wait([reply, later])
