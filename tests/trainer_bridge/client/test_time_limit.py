"""What a time limit is charged for, and what the Recorder makes of the gateway's word on an agent's end."""

import asyncio
import contextlib
import json
import time

import httpx
import pytest
import respx

from tests.support.agents import ask
from tests.support.engine import ScriptedEngine
from tests.support.models import chat_model, tiny_folder
from tests.support.processes import free_port, gateway_process
from tests.support.rig import user
from tests.trainer_bridge.client.simulated import on_virtual_time
from trainer_bridge import BlockingRecorder, ControlError, Recorder

pytestmark = pytest.mark.slow

HELLO = user("Hello.")
CREATED = {"id": "s", "base_url": "", "api_key": ""}


def ending(session):
    return session.trajectory.outcome, session.trajectory.reason, session.trajectory.reward


def open_after(seconds):
    gate = asyncio.Event()
    asyncio.get_running_loop().call_later(seconds, gate.set)
    return gate


async def test_an_agent_that_fails_on_a_cut_reply_is_scored_and_its_exception_is_logged(rig, recorder, caplog):
    rig.engine.say('{"answer": "' + "word " * 50 + '"}')
    async with recorder.session(sampling={"max_tokens": 12}, limit_reward=-1) as session:
        json.loads((await ask(session, HELLO))["content"])
    assert ending(session) == ("truncated", "max_tokens", -1)
    (logged,) = [record for record in caplog.records if record.exc_info]
    assert (logged.exc_info[0], session.id in logged.getMessage()) == (json.JSONDecodeError, True)


async def test_an_abort_keeps_the_gateways_reason_whatever_the_agent_raised(start):
    rig = await start(engine_patience=0)
    async with Recorder.connect(rig.url) as recorder:
        with pytest.raises(RuntimeError):
            async with recorder.session() as session:
                reply = await ask(session, HELLO)
                rig.engine.then("Bad gateway", status=502)
                await ask(session, HELLO, reply, user("More."))
    assert ending(session) == ("aborted", "engine_failed", None)


@pytest.mark.parametrize(
    ("clock", "expected"), [(None, ("truncated", "time_limit", 0)), ("agent", ("completed", None, 1))]
)
@on_virtual_time
async def test_a_slow_reply_is_charged_only_by_the_wall_clock(rig, recorder, clock, expected):
    async with recorder.session(time_limit=1.5, clock=clock) as session:
        reply = await ask(session, HELLO)
        rig.engine.say("Slow.", gate=open_after(2.5))
        await ask(session, HELLO, reply, user("More."))
        session.reward = 1
    assert ending(session) == expected


async def test_sessions_of_one_block_run_out_together_whichever_is_first(recorder):
    async def play(outer_limit, inner_limit):
        async with (
            recorder.group(size=2) as group,
            group.session(time_limit=outer_limit) as outer,
            group.session(time_limit=inner_limit) as inner,
        ):
            await asyncio.gather(ask(outer, HELLO), ask(inner, HELLO))
            await asyncio.Event().wait()
        return ending(outer), ending(inner), outer.trajectory.group_state

    limits = [(1.5, None), (None, 1.5), *((1.5, 1.5 + step / 200) for step in range(-6, 3))]
    out_of_time = ("truncated", "time_limit", 0)
    assert set(await asyncio.gather(*(play(*each) for each in limits))) == {(out_of_time, out_of_time, "complete")}


async def test_a_session_goes_on_after_one_inside_it_has_run_out(recorder):
    async with recorder.session() as outer:
        async with recorder.session(policy_errors=[KeyError]) as inner:
            await ask(inner, HELLO)
            raise KeyError
        await ask(outer, HELLO)
        outer.reward = 1
    assert (ending(outer), ending(inner)) == (("completed", None, 1), ("truncated", "KeyError", 0))


async def test_the_blocking_twin_takes_a_clock(rig):
    def play():
        with BlockingRecorder.connect(rig.url) as recorder, recorder.session(clock="agent") as session:
            pass
        return session.trajectory.options["clock"]

    assert await asyncio.to_thread(play) == "agent"


async def test_an_agent_that_is_nearly_always_waiting_still_runs_out_of_its_own_time(rig, recorder):
    async with recorder.session(time_limit=0.2, clock="agent") as session:
        history = [HELLO]
        while True:
            rig.engine.say("Again.", gate=open_after(0.2))
            history += [await ask(session, *history), HELLO]
            time.sleep(0.1)  # noqa: ASYNC251 - No reading of the clock can fall in this time.
    assert ending(session) == ("truncated", "time_limit", 0)


async def test_a_restart_neither_charges_the_time_limit_nor_loses_the_session(tmp_path):
    port = free_port()
    async with (
        ScriptedEngine(chat_model(tiny_folder()).vocabulary).serving() as engine,
        Recorder.connect(f"http://127.0.0.1:{port}") as recorder,
        contextlib.AsyncExitStack() as lives,
    ):
        serve = (tmp_path, "--model", tiny_folder(), "--engine", engine.url)
        _, gateway = await lives.enter_async_context(gateway_process(*serve, port=port))
        async with recorder.session(time_limit=4) as session:
            reply = await ask(session, HELLO)
            gateway.kill()
            await asyncio.sleep(4.5)
            await lives.enter_async_context(gateway_process(*serve, port=port))
            await ask(session, HELLO, reply, user("More."))
            session.reward = 1
    assert ending(session) == ("completed", None, 1)


@on_virtual_time
async def test_a_clock_that_is_stopped_is_read_sparingly():
    began = time.monotonic()

    def clock(_):
        seconds = time.monotonic() - began
        return httpx.Response(200, json={"is_stopped": seconds < 1.5, "uncharged_seconds": min(seconds, 1.5)})

    with respx.mock(base_url="http://gateway.invalid") as network:
        network.post("/sessions").respond(201, json=CREATED)
        readings = network.get("/sessions/s/clock").mock(side_effect=clock)
        network.post("/sessions/s/finish").respond(409, text="That will do.")
        async with Recorder.connect("http://gateway.invalid") as recorder:
            with pytest.raises(ControlError, match="That will do"):
                async with recorder.session(time_limit=0.01):
                    await asyncio.Event().wait()
    assert time.monotonic() - began > 1.5
    assert readings.call_count <= 4


@on_virtual_time
async def test_a_gateway_that_is_gone_for_good_stops_the_agent_without_a_score():
    with respx.mock(base_url="http://gateway.invalid", assert_all_called=False) as network:
        network.post("/sessions").respond(201, json=CREATED)
        network.get().mock(side_effect=httpx.ConnectError("refused"))
        finish = network.post("/sessions/s/finish").respond(json={})
        async with Recorder.connect("http://gateway.invalid") as recorder:
            with pytest.raises(ControlError, match="No gateway answers"):
                async with recorder.session(time_limit=0.01):
                    await asyncio.Event().wait()
    assert not finish.called
