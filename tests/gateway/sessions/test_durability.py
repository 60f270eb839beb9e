"""A turn that the harness has seen is in the store, and the session goes on from it."""

import shutil
import sqlite3
import subprocess
from contextlib import AsyncExitStack

import pytest

from gateway.server.shard_choice import open_writer
from gateway.settings import GatewaySettings
from recorder import read_trajectories
from recorder.store.writer import ShardWriter
from tests.support.engine import ScriptedEngine
from tests.support.models import chat_model, qwen3, qwen3_folder, template_path, tiny, tiny_folder
from tests.support.processes import gateway_process
from tests.support.rig import TOOLS, Agent, Rig, call, quick_rig, results, running_rig, until, user
from trainer_bridge import export

HELLO = [user("Hello.")]


@pytest.mark.slow
async def test_after_kill_9_a_session_goes_on_in_the_same_stream_under_the_same_key(tmp_path):
    async with AsyncExitStack() as stack:
        engine = await stack.enter_async_context(ScriptedEngine(tiny().vocabulary).serving())
        rig = Rig(stack, engine, tmp_path / "tape")
        flags = ("--model", tiny_folder(), "--engine", engine.url, "--admin-key", "k")
        async with gateway_process(tmp_path, *flags) as (url, process):
            rig.attach(url, "k")
            going_on, left_behind = await rig.session(), await rig.session()
            await left_behind.chat(HELLO)
            engine.say(call())
            reply = await going_on.chat(HELLO, tools=TOOLS)
            process.kill()
        async with gateway_process(tmp_path, *flags, start=subprocess.Popen) as (url, _):  # With a new seed for hash().
            rig.attach(url, "k")
            assert await going_on.chat(HELLO, tools=TOOLS, headers={"x-stainless-retry-count": "1"}) == reply
            body = {"messages": [*HELLO, reply, *results(reply)], "tools": TOOLS}
            response = await rig.http.post("/v1/chat/completions", json=body, headers={"x-api-key": going_on.key})
            assert response.status_code == 200
            assert await going_on.origins() == ["first"]
            assert (await going_on.finish(reward=1))["outcome"] == "completed"
            assert (await left_behind.finish(reward=0))["reason"] == "gateway_crashed"
            await rig.check()


async def test_a_clean_restart_aborts_nothing_and_another_template_continues_nothing(tmp_path):
    async with running_rig(tmp_path) as rig:
        agent, done = await rig.session(), await rig.session()
        await done.chat(HELLO)
        history = [*HELLO, await agent.chat(HELLO), user("More.")]
    async with running_rig(tmp_path, chat_model(qwen3_folder(), template_path("qwen2_5"))) as agent.rig:
        response = await agent.post(messages=history)
        assert response.status_code == 410
        assert "another tokenizer or template" in response.text
        assert (await agent.finish(reward=0))["reason"] == "model_changed"
        assert (await agent.rig.control(f"/sessions/{done.id}/finish"))["outcome"] == "completed"


async def test_a_turn_that_the_store_did_not_take_is_not_answered(rig, agent, monkeypatch):
    def full_disk(*_):
        raise sqlite3.OperationalError("database or disk is full")

    history = [*HELLO, await agent.chat(HELLO), user("More.")]
    with monkeypatch.context() as patch:
        patch.setattr("recorder.store.rows.turn_row", full_disk)
        response = await agent.post(messages=history)
    assert response.status_code == 500
    assert "disk is full" in response.json()["error"]["message"]
    assert (await agent.finish(reward=0))["reason"] == "gateway_failed"
    await rig.check(untrained=[1])


async def test_the_store_keeps_a_model_folder_that_renders_the_same(tmp_path):
    async with running_rig(tmp_path) as rig:
        second = ShardWriter(rig.store)
    (kept,) = (rig.store / "models").iterdir()
    assert chat_model(kept).digest == kept.name == qwen3().digest
    assert second.path.name == "shard-001.sqlite"
    await second.close()


async def test_a_turn_that_a_full_disk_failed_is_not_scored_after_a_clean_stop(tmp_path, monkeypatch):
    def full_disk(*_, **__):
        raise sqlite3.OperationalError("database or disk is full")

    async with quick_rig(tmp_path / "tape") as rig:
        agent = await rig.session(id="s")
        history = [*HELLO, await agent.chat(HELLO), user("More.")]
        with monkeypatch.context() as patch:
            patch.setattr("recorder.store.rows.update_session", full_disk)
            assert (await agent.post(messages=history)).status_code == 500
            assert await agent.counters() == {}
    (tmp_path / "rewards.csv").write_text("session_id,reward\ns,0\n")
    summary = export(tmp_path / "tape", tmp_path / "rows.jsonl", rewards=tmp_path / "rewards.csv")
    assert summary.abort_reasons == {"gateway_failed": 1}


@pytest.mark.slow
async def test_a_session_that_nobody_created_and_that_ended_on_a_call_is_not_aborted_by_a_later_start(tmp_path):
    async with quick_rig(tmp_path, session_defaults={"idle_timeout": 1}) as rig:
        agent = Agent(rig, {"id": "unasked", "api_key": "x"})
        rig.engine.say(call("submit"))
        await agent.chat(HELLO, tools=TOOLS)

    async def outcome():
        return (await agent.trajectory())["outcome"].replace("open", "")

    async with quick_rig(tmp_path) as agent.rig:
        await until(outcome)
        assert await outcome() == "completed"


async def test_a_shard_that_was_copied_in_under_another_name_is_read(tmp_path):
    async with quick_rig(tmp_path / "tape") as rig:
        await rig.session()
    shutil.copy(tmp_path / "tape" / "shard-000.sqlite", tmp_path / "tape" / "shard-1.sqlite")
    (tmp_path / "tape" / "shard-003.sqlite.gz").touch()
    assert len(list(read_trajectories(tmp_path / "tape"))) == 2


async def test_an_embedded_gateway_leaves_the_shard_of_a_server_that_is_restarting(tmp_path):
    await ShardWriter(tmp_path, address="127.0.0.1:8400").close()
    writer = await open_writer(GatewaySettings(model="m", store=tmp_path, port=0), is_new_run=True)
    await writer.close()
    assert writer.number == 1
