"""A turn that the harness has seen is in the store, and the session goes on from it."""

import sqlite3
from contextlib import AsyncExitStack

import pytest

from recorder.store.writer import ShardWriter
from tests.support.engine import ScriptedEngine
from tests.support.models import chat_model, qwen3, qwen3_folder, template_path
from tests.support.processes import gateway_process
from tests.support.rig import TOOLS, Rig, call, results, running_rig, user

HELLO = [user("Hello.")]


@pytest.mark.slow
async def test_after_kill_9_a_session_goes_on_in_the_same_stream_under_the_same_key(tmp_path):
    async with AsyncExitStack() as stack:
        engine = await stack.enter_async_context(ScriptedEngine(qwen3().vocabulary).serving())
        rig = Rig(stack, engine, tmp_path / "tape")
        flags = ("--model", qwen3_folder(), "--engine", engine.url, "--admin-key", "k")
        async with gateway_process(tmp_path, *flags) as (url, process):
            rig.attach(url, "k")
            going_on, left_behind = await rig.session(), await rig.session()
            await left_behind.chat(HELLO)
            engine.say(call())
            reply = await going_on.chat(HELLO, tools=TOOLS)
            process.kill()
        async with gateway_process(tmp_path, *flags) as (url, _):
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
