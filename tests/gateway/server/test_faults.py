"""A gateway between agents that vanish, engines that stall and a disk that fills."""

import asyncio
import gc
import json
import logging
import resource
import socket
import struct
import threading
import time
import weakref
from contextlib import AsyncExitStack

import httpx
import pytest
from aiohttp import web

from gateway.sessions.open_session import OpenSession
from recorder import read_trajectories
from recorder.store import rows
from tests.support.engine import ScriptedEngine
from tests.support.models import chat_model, smol_folder, tiny_folder
from tests.support.processes import gateway_process, tokentape
from tests.support.rig import Rig, until, user
from trainer_bridge import export

HELLO = [user("Hello.")]


@pytest.fixture
async def served(tmp_path):
    """Starts `tokentape serve` in a process of its own, again and again on one store."""
    async with AsyncExitStack() as stack:
        engine = await stack.enter_async_context(ScriptedEngine(chat_model(tiny_folder()).vocabulary).serving())
        rig = Rig(stack, engine, tmp_path / "tape")

        async def serve(*flags):
            flags = ("--model", tiny_folder(), "--engine", engine.url, *flags)
            url, process = await stack.enter_async_context(gateway_process(tmp_path, *flags))
            rig.attach(url)
            return rig, process

        yield serve


async def last_event(agent):
    async with agent.rig.http.stream(
        "POST",
        f"{agent.url}/chat/completions",
        json={"messages": HELLO, "stream": True},
        headers={"x-api-key": agent.key},
    ) as response:
        async for line in response.aiter_lines():
            if '"finish_reason":"stop"' in line:
                return line
    return None


@pytest.mark.slow
async def test_on_a_slow_store_the_turn_is_there_when_its_last_event_arrives(rig, agent, monkeypatch):
    turn_row = rows.turn_row
    monkeypatch.setattr(rows, "turn_row", lambda *arguments: time.sleep(0.3) or turn_row(*arguments))
    assert await last_event(agent)
    assert [len(session.streams) for session in read_trajectories(rig.store)] == [1]


@pytest.mark.slow
@pytest.mark.parametrize("flags", [(), ("--no-fsync",)])
async def test_a_kill_at_the_last_event_loses_nothing(served, flags):
    rig, process = await served(*flags)
    assert await last_event(await rig.session())
    process.kill()
    process.wait()
    (session,) = read_trajectories(rig.store)
    assert session.streams[0].token_ids.tolist() == rig.engine.log[0].prompt + rig.engine.log[0].ids


@pytest.mark.slow
async def test_sigterm_lets_running_turns_end_within_its_limit(served):
    rig, process = await served("--drain-timeout", 2)
    quick, stuck, gate = await rig.session(), await rig.session(), asyncio.Event()
    requests = []
    for agent, its_gate in ((quick, gate), (stuck, asyncio.Event())):
        rig.engine.say("Late.", gate=its_gate)
        requests.append(asyncio.create_task(agent.post(messages=HELLO)))
        await until(lambda: not rig.engine.script)
    process.terminate()
    await asyncio.sleep(0.5)
    gate.set()
    assert [response.status_code for response in await asyncio.gather(*requests)] == [200, 500]
    assert await asyncio.to_thread(process.wait) == 0
    await served()
    assert [(await agent.finish(reward=0))["outcome"] for agent in (quick, stuck)] == ["completed", "aborted"]
    await rig.check(untrained=[1])


@pytest.mark.slow
async def test_a_full_disk_gives_no_200_and_the_session_goes_on_once_there_is_room(served, tmp_path):
    rig, process = await served()
    agent = await rig.session()
    history = [*HELLO, await agent.chat(HELLO), user("More.")]
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (1, resource.RLIM_INFINITY))
    for response in (
        await agent.post(messages=history),
        await agent.post(messages=history, stream=True),
        await rig.http.post("/sessions"),
    ):
        assert response.status_code == 500
        assert "Can't write to" in response.json()["error"]["message"]
    assert len((await agent.trajectory())["turns"]) == 1
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    await agent.chat(history)
    assert (await agent.origins(), (await agent.finish(reward=1))["outcome"]) == (["first"], "completed")
    await rig.check(untrained=[1, 2])


@pytest.mark.slow
async def test_a_shard_that_is_named_is_never_shared(served):
    rig, _ = await served("--shard", 3)
    flags = ("--model", tiny_folder(), "--engine", rig.engine.url, "--store", rig.store, "--port", 0, "--shard", 3)
    assert "Another gateway is writing to" in (await asyncio.to_thread(tokentape, "serve", *flags)).stderr


@pytest.mark.slow
async def test_a_slow_engine_succeeds_and_a_silent_one_ends_in_an_error_after_keep_alives(start):
    rig, slow = await start(engine_timeout=0.6, keep_alive=0.05), asyncio.Event()
    agent = await rig.session()
    rig.engine.say("Slow.", gate=slow)
    asyncio.get_running_loop().call_later(0.3, slow.set)
    assert '"content":"Slow."' in (await agent.post(messages=HELLO, stream=True)).text
    rig.engine.say(*["Never."] * 4, gate=asyncio.Event())
    text = (await agent.post(messages=HELLO, stream=True)).text
    assert text.count(": keep-alive") > 4
    assert json.loads(text.strip().rpartition("data: ")[2])["error"]["code"] == "engine_unavailable"
    assert (await agent.finish(reward=0))["reason"] == "engine_failed"
    await rig.check(untrained=range(1, 5))


async def test_a_reset_and_half_a_body_are_retried(rig, agent, monkeypatch):
    async def reset(request):
        request.transport.get_extra_info("socket").setsockopt(
            socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0)
        )

    async def half_a_body(request):
        request.transport.write(b'HTTP/1.1 200 OK\r\nContent-Length: 99\r\n\r\n{"output_ids": [1')

    async def answer(request, *rest):
        if not faults:
            return await sound(request, *rest)
        await faults.pop()(request)
        request.transport.close()
        return web.Response()

    faults, sound = [reset, half_a_body], rig.engine._answer
    monkeypatch.setattr(rig.engine, "_answer", answer)
    await agent.chat(HELLO)
    assert await agent.counters() == {"engine_retried": 2}
    await rig.check()


async def test_no_id_outside_the_vocabulary_reaches_the_engine(rig):
    agent = await rig.session(allow=["logit_bias"])
    assert (await agent.post(messages=HELLO, logit_bias={"999999": 1})).status_code == 400
    assert not rig.engine.log


@pytest.mark.slow
async def test_a_thousand_abandoned_sessions_expire_with_their_keys_and_leave_memory(start):
    rig = await start(admin_key="k")
    agents = [await rig.session(idle_timeout=0.5, group="abandoned") for _ in range(1000)]

    async def expired():
        listed = (await rig.http.get("/sessions", params={"outcome": "aborted", "limit": 1000})).json()["sessions"]
        return [(each["reason"], each["counters"]) for each in listed] == [("expired", {"expired": 1})] * 1000

    await until(expired, 60)
    assert (await agents[0].post(messages=HELLO)).status_code == 410

    def are_all_gone():
        gc.collect()
        return not [each for each in gc.get_objects() if type(each) is OpenSession and each.record.group == "abandoned"]

    await until(are_all_gone)  # The last to expire is listed a moment before it is let go.


@pytest.mark.parametrize("fields", [{}, {"stream": True}, {"n": 2}, {"n": 0}], ids=["whole", "live", "two", "refused"])
@pytest.mark.parametrize("status", [None, 500])
async def test_a_finished_session_leaves_memory_without_waiting_for_the_garbage_collector(rig, fields, status):
    """A busy gateway seldom collects its oldest objects, and by then many sessions would have piled up."""
    gc.disable()
    try:
        agent = await rig.session(delivery="live")
        reply = await agent.chat(HELLO)
        rig.engine.then("Done.", status=status)
        await agent.post(messages=[*HELLO, reply, user("Go on.")], **fields)
        (session,) = [each for each in gc.get_objects() if type(each) is OpenSession and each.id == agent.id]
        tree = weakref.ref(session.tree)
        del session
        await agent.finish(reward=1)
        await rig.check()
        assert tree() is None
    finally:
        gc.enable()


async def test_a_download_that_breaks_can_be_repeated(rig, agent):
    await agent.chat([user(" a" * 150_000)])
    await agent.finish(reward=1)
    async with (
        httpx.AsyncClient(trust_env=False) as http,
        http.stream("GET", f"{rig.url}/sessions/{agent.id}") as broken,
    ):
        beginning = await anext(broken.aiter_raw())
    assert len(beginning) < len((await rig.http.get(f"/sessions/{agent.id}")).content)
    await rig.check()


async def test_no_key_is_stored_logged_or_exported(start, caplog, tmp_path):
    caplog.set_level(logging.DEBUG, "tokentape")
    rig = await start(admin_key="admin-secret")
    agent = await rig.session()
    rig.engine.then("Broken", status=400)
    await agent.post(messages=HELLO)
    await agent.chat(HELLO)
    await agent.finish(reward=1)
    assert export(rig.store, rig.store / "rows.jsonl").rows == 1
    seen = b"".join(path.read_bytes() for path in rig.store.glob("*.*"))
    seen += (caplog.text + (await rig.http.get("/sessions")).text + str(await agent.trajectory())).encode()
    assert b"Broken" in seen
    assert agent.key.encode() not in seen
    assert b"admin-secret" not in seen


@pytest.mark.slow
def test_no_code_from_a_model_folder_runs(tmp_path):
    for path in smol_folder().glob("*"):
        (tmp_path / path.name).symlink_to(path)
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (tmp_path / "config.json").unlink()
    own = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    (tmp_path / "config.json").write_text(json.dumps(own))
    done = tokentape("serve", "--model", tmp_path, "--store", tmp_path / "tape", "--port", 0, input="y\n")
    assert "Can't load the weights" in done.stderr
    assert not (tmp_path / "ran").exists()


@pytest.mark.slow
async def test_a_turn_whose_harness_left_during_its_commit_is_not_trained_although_a_finish_was_waiting(
    rig, agent, monkeypatch
):
    await agent.chat(HELLO)
    committing, may_go_on, turn_row = threading.Event(), threading.Event(), rows.turn_row
    monkeypatch.setattr(rows, "turn_row", lambda *given: committing.set() or (may_go_on.wait() and turn_row(*given)))
    request = asyncio.create_task(agent.chat(HELLO))
    await until(committing.is_set)
    request.cancel()
    await asyncio.sleep(0.2)
    asyncio.get_running_loop().call_later(0.2, may_go_on.set)
    await agent.finish(reward=1)
    await rig.check(untrained=[1])


@pytest.mark.slow
async def test_uploads_that_stall_give_their_places_up(rig, agent, monkeypatch):
    async def stalling():
        yield b"{"
        await asyncio.sleep(1)

    monkeypatch.setattr("gateway.limits.BODY_SECONDS", 0.3)
    url, key = f"{agent.url}/chat/completions", {"x-api-key": agent.key}
    answers = await asyncio.gather(*(rig.http.post(url, content=stalling(), headers=key) for _ in range(2)))
    assert [answer.status_code for answer in answers] == [408, 408]


@pytest.mark.slow
async def test_a_shard_that_is_left_with_open_sessions_is_named(served, tmp_path):
    rig, process = await served("--shard", 1)
    await rig.session()
    process.terminate()
    await asyncio.to_thread(process.wait)
    await served()
    await until(lambda: "shard-001.sqlite has open sessions" in (tmp_path / "gateway.log").read_text())
