"""A session's flood meets its own limits, and costs no other session its episode."""

import asyncio

import pytest

from gateway import limits
from tests.support.rig import until, user

HELLO = [user("Hello.")]


@pytest.mark.slow
async def test_a_flood_costs_its_own_session_and_earns_it_no_abort(start, monkeypatch):
    monkeypatch.setattr(limits, "SESSION_REQUESTS", 4)
    rig, gate = await start(max_running_turns=5), asyncio.Event()
    rig.engine.say(*["Held."] * 2, gate=gate)
    flooding, bystander = await rig.session(), await rig.session()
    flood = [asyncio.create_task(flooding.post(messages=HELLO)) for _ in range(80)]
    await until(lambda: sum(request.done() for request in flood) == 76 and len(rig.engine.log) == 2)
    await bystander.chat(HELLO)
    gate.set()
    answers = await asyncio.gather(*flood)
    assert sorted((each.status_code, each.headers.get("retry-after")) for each in answers) == (
        [(200, None)] * 4 + [(503, "1")] * 76
    )
    assert [await agent.verdict() for agent in (flooding, bystander)] == [("completed", None)] * 2
    await rig.check()


async def test_a_harness_that_fails_on_its_own_sessions_flood_is_scored(rig, agent, monkeypatch):
    monkeypatch.setattr(limits, "SESSION_REQUESTS", 4)
    history, gate = [*HELLO, await agent.chat(HELLO), user("More.")], asyncio.Event()
    rig.engine.say(*["Held."] * 4, gate=gate)
    flood = asyncio.create_task(agent.chat([user("Flood.")], n=4))
    await until(lambda: not rig.engine.script)
    assert (await agent.post(messages=history)).json()["error"]["code"] == "session_busy"
    gate.set()
    await flood
    await agent.chat([user("More flood.")])
    assert await agent.verdict(agent_failed=True) == ("truncated", "session_busy")


@pytest.mark.slow
async def test_a_harness_that_gives_up_waiting_behind_its_own_sessions_flood_is_scored(start):
    rig = await start(max_running_turns=4)
    agent = await rig.session()
    history = [*HELLO, await agent.chat(HELLO), user("More.")]
    rig.engine.say(*["Held."] * 2, gate=asyncio.Event())
    flood = asyncio.create_task(agent.post(messages=[user("Flood.")], n=2))
    await until(lambda: not rig.engine.script)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(agent.post(messages=history), 1)

    async def has_hung_up():
        return "hang_up" in await agent.counters()

    await until(has_hung_up)
    assert await agent.verdict(agent_failed=True) == ("truncated", "session_busy")
    await flood


async def test_a_session_that_others_crowd_out_waits_uncharged_and_goes_before_their_backlog(start):
    rig = await start(max_running_turns=2)
    first, second, late, impatient = [await rig.session() for _ in range(4)]
    history = [*HELLO, await impatient.chat(HELLO), user("More.")]
    gates = [asyncio.Event(), asyncio.Event()]
    for gate in gates:
        rig.engine.say("Held.", gate=gate)
    floods = [asyncio.create_task(agent.chat(HELLO, n=20)) for agent in (first, second)]
    await until(lambda: not rig.engine.script)
    waiting = asyncio.create_task(late.chat([user("Late.")]))
    giving_up = asyncio.create_task(impatient.post(messages=history))

    async def both_wait():
        return await late.uncharged() > 0 and await impatient.uncharged() > 0

    await until(both_wait)
    assert await impatient.verdict(hit_limit=True) == ("aborted", "hang_up_while_held")
    gates[0].set()
    await waiting
    assert "Late." in rig.engine.prompt_text(3)
    gates[1].set()
    await asyncio.gather(giving_up, *floods)
    assert await first.verdict() == await late.verdict() == ("completed", None)
    await rig.check()


@pytest.mark.parametrize(("limit", "allowed"), [("SESSION_TURNS", 6), ("SESSION_FORKS", 5)])
async def test_the_limits_on_turns_and_forks_count_what_is_in_flight(rig, agent, monkeypatch, limit, allowed):
    monkeypatch.setattr(limits, limit, allowed)
    gate = asyncio.Event()
    rig.engine.say(*["Held."] * 6, gate=gate)
    asking = [asyncio.create_task(agent.post(messages=HELLO, n=3)) for _ in range(5)]
    await until(lambda: sum(request.done() for request in asking) == 3)
    gate.set()
    assert sorted(each.status_code for each in await asyncio.gather(*asking)) == [200, 200, 400, 400, 400]
    assert len((await agent.trajectory())["turns"]) == 6
