"""A time limit is charged for what the agent did with its time."""

import asyncio
import shutil
import time

import pytest

from tests.support.releases import VLLMS
from tests.support.rig import quick_rig, until, user

pytestmark = pytest.mark.slow

HELLO = [user("Hello.")]
COMPACTION = {"x-codex-turn-metadata": '{"request_kind": "compaction"}'}


async def waiting(agent, messages, **more):
    """A request that the engine keeps waiting, and the gate that lets it go."""
    engine, gate = agent.rig.engine, asyncio.Event()
    engine.say("Late.", gate=gate)
    request = asyncio.create_task(agent.post(messages=messages, **more))
    await until(lambda: not engine.script)
    return request, gate


async def is_stopped(agent):
    return (await agent.rig.http.get(f"/sessions/{agent.id}/clock")).json()["is_stopped"]


@pytest.mark.parametrize(
    ("clock", "kind", "stops"),
    [
        ("agent", "main", True),
        ("agent", "changed history", True),
        ("agent", "compaction", True),
        ("agent", "stray", False),
        ("agent", "forged compaction", False),
        ("agent", "subagent", False),
        ("wall", "main", False),
    ],
)
async def test_only_the_main_conversations_wait_stops_the_agents_clock(rig, clock, kind, stops):
    agent = await rig.session(clock=clock)
    reply = await agent.chat(HELLO)
    messages = {"main": [*HELLO, reply, user("More.")], "changed history": [user("It is noon."), reply, user("More.")]}
    messages["compaction"] = [*HELLO, reply, user("Sum up.")]
    headers = {"compaction": COMPACTION, "forged compaction": COMPACTION, "subagent": {"x-openai-subagent": "1"}}
    before = await agent.uncharged()
    request, gate = await waiting(agent, messages.get(kind, [user("Other.")]), headers=headers.get(kind))
    await asyncio.sleep(0.1)
    assert await is_stopped(agent) is stops
    gate.set()
    await request
    assert (await agent.uncharged() - before >= 0.1, await is_stopped(agent)) == (stops, False)


async def test_a_request_that_was_left_running_stops_the_clock_no_longer(rig):
    agent = await rig.session(clock="agent")
    history = [*HELLO, await agent.chat(HELLO), user("More.")]
    left_running, gate = await waiting(agent, history)
    await agent.chat(history)
    assert not await is_stopped(agent)
    gate.set()
    await left_running


async def test_a_wait_through_a_pause_is_given_back_once(rig):
    now = asyncio.get_running_loop().time
    began = now()
    agent = await rig.session(clock="agent")
    await rig.control("/policy/pause")
    asking = asyncio.create_task(agent.chat(HELLO))
    await asyncio.sleep(0.2)
    await rig.control("/policy/resume")
    await asking
    assert 0.2 <= await agent.uncharged() <= now() - began


@pytest.mark.parametrize(
    ("clock", "engine", "verdict"),
    [
        ("agent", "paused", ("aborted", "hang_up_while_held")),
        ("agent", "just resumed", ("aborted", "hang_up_while_held")),
        ("agent", "sampling it alone", ("truncated", "hang_up")),
        ("wall", "paused", ("truncated", "hang_up")),
    ],
)
async def test_a_pause_that_the_gateway_is_not_told_of_excuses_a_hang_up_on_the_agents_clock(
    stacks, monkeypatch, clock, engine, verdict
):
    for name in (
        "scheduler.holds.LONG_SILENCE_SECONDS",
        "turn.exchange.LONG_SILENCE_SECONDS",
        "backends.probes.PING_SECONDS",
    ):
        monkeypatch.setattr(f"gateway.{name}", 0.4)
    rig = await stacks.gateway(await stacks.engine(VLLMS[3]))
    agent, other = await rig.session(clock=clock), await rig.session()
    request, _ = await waiting(agent, [*HELLO, await agent.chat(HELLO), user("More.")])
    await asyncio.sleep(1)
    if engine == "paused":
        rig.engine.unpaused.clear()
    elif engine == "just resumed":
        await other.chat(HELLO)
    request.cancel()
    await until(agent.counters)
    assert await agent.verdict() == verdict


async def test_a_turn_says_when_it_was_taken_and_where_its_time_went(rig, agent):
    began = time.time()
    await rig.control("/policy/pause")
    rig.engine.say("Late.", gate=(gate := asyncio.Event()))
    request = asyncio.create_task(agent.chat(HELLO))
    await asyncio.sleep(0.6)
    await rig.control("/policy/resume")
    await until(lambda: rig.engine.log)
    await asyncio.sleep(0.2)
    gate.set()
    await agent.chat([*HELLO, await request, user("More.")])
    first, second = (await agent.trajectory())["turns"]
    assert began < first["started_at"] < first["finished_at"] < second["started_at"] < time.time()
    assert (first["held_seconds"] > 0.3, first["engine_seconds"] > 0.2, second["held_seconds"]) == (True, True, 0)
    assert first["held_seconds"] + first["engine_seconds"] <= first["finished_at"] - first["started_at"]


async def test_pauses_and_the_gateways_own_downtime_stay_given_back_after_a_restart(tmp_path):
    async with quick_rig(tmp_path) as rig:
        agent = await rig.session(idle_timeout=1)
        await rig.control("/policy/pause")
        await asyncio.sleep(0.3)
        await rig.control("/policy/resume")
        paused = await agent.uncharged()
    await asyncio.sleep(1)
    async with quick_rig(tmp_path) as agent.rig:
        assert await agent.uncharged() >= paused + 1
        await agent.chat(HELLO)


async def test_a_wait_that_a_crash_cut_stays_given_back(tmp_path):
    async with quick_rig(tmp_path / "tape") as rig:
        agent = await rig.session(clock="agent")
        request, gate = await waiting(agent, [*HELLO, await agent.chat(HELLO), user("More.")])
        await asyncio.sleep(2.5)  # Past a beat, or all of it would pass for downtime.
        before = await agent.uncharged()
        shutil.copytree(tmp_path / "tape", tmp_path / "as a kill leaves it")
        gate.set()
        await request
    async with quick_rig(tmp_path / "as a kill leaves it") as agent.rig:
        assert await agent.uncharged() >= before


async def test_a_request_that_is_running_shows_that_its_session_has_got_over_a_restart(tmp_path):
    """An agent that has given up on it may say that it has ended before the gateway learns of the hang-up."""

    async def is_interrupted():
        return (await rig.http.get(f"/sessions/{agent.id}/clock")).json()["is_interrupted"]

    async with quick_rig(tmp_path) as rig:
        agent = await rig.session()
    async with quick_rig(tmp_path) as agent.rig:
        rig = agent.rig
        assert await is_interrupted()
        rig.engine.then(gate=(ends := asyncio.Event()))
        reply = asyncio.create_task(agent.chat([user("Hello.")]))
        await until(lambda: rig.engine.log)
        assert not await is_interrupted()
        ends.set()
        await reply
