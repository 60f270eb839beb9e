"""Weights change under running sessions, and no token is mislabelled."""

import asyncio
import logging

import pytest

from tests.support import virtual_time
from tests.support.engine import Step
from tests.support.models import chat_model, tiny_folder
from tests.support.rig import running_rig, until, user

HELLO = [user("Hello.")]
TWO_SPANS = [{"version": "1", "start": 0, "end": 1}, {"version": "2", "start": 1, "end": 3}]


async def sampling(rig, agent, text="Slow."):
    """A request that the engine is working on, and the event that lets it finish."""
    calls, gate = len(rig.engine.log), asyncio.Event()
    rig.engine.say(text, gate=gate)
    request = asyncio.create_task(agent.chat(HELLO))
    await until(lambda: len(rig.engine.log) > calls)
    return request, gate


@pytest.mark.parametrize(("kind", "expected"), [("vllm", "3"), ("vllm-completions", ["2", "3"])])
async def test_version_changes_while_queued_and_just_before_the_reply_are_not_guessed_at(start, kind, expected):
    rig = await start(kind=kind)
    agent, rig.engine.reports_version, rig.engine.cached_tokens = await rig.session(), True, 0
    await rig.control("/policy/pause")
    rig.engine.say("Slow.", gate=(gate := asyncio.Event()))
    request = asyncio.create_task(agent.chat(HELLO))
    await asyncio.sleep(0.1)
    assert rig.engine.log == []
    rig.engine.version = "2"
    await rig.control("/policy/resume")
    await until(lambda: rig.engine.log)
    rig.engine.version = "3"
    gate.set()
    await agent.chat([*HELLO, await request, user("More.")])
    assert await agent.versions() == [expected, "3"]
    assert await agent.counters() == ({} if kind == "vllm" else {"version_uncertain": 1})
    await rig.check()


@pytest.mark.slow
@pytest.mark.parametrize(("wait", "expected"), [(True, "1"), (False, ["1", "2"])])
async def test_an_announced_version_is_trusted_only_for_calls_that_drained(start, wait, expected):
    rig = await start(kind="vllm-completions")
    agent = await rig.session()
    await rig.control("/policy/resume", version=1)
    request, gate = await sampling(rig, agent)
    pause = asyncio.create_task(rig.control("/policy/pause", wait=wait))
    await asyncio.sleep(0.1)
    assert pause.done() != wait
    gate.set()
    assert (await pause)["running"] == (not wait)
    await asyncio.sleep(0.1)
    await rig.control("/policy/resume", version="2")
    await agent.chat([*HELLO, await request, user("More.")])
    assert await agent.versions() == [expected, "2"]
    await rig.check()


async def test_a_strict_session_samples_again_whatever_shows_two_versions(rig):
    agent = await rig.session(on_version_change="resample")
    rig.engine.say("Mixed.", versions=TWO_SPANS)
    rig.engine.then("Half", abort=True)
    rig.engine.say(" done.", versions=[{"version": "2", "start": 0, "end": 3}])
    rig.engine.say("Pure.")
    assert (await agent.chat(HELLO))["content"] == "Pure."
    assert await agent.counters() == {"version_resampled": 2, "generation_resumed": 1}
    rig.engine.improvise = lambda _: Step("Mixed.<|im_end|>", versions=TWO_SPANS)
    assert (await agent.post(messages=[user("Other.")])).status_code == 503
    await rig.check(untrained=[0, 1, 2, *range(4, 13)])


async def test_a_strict_session_samples_again_when_the_version_is_uncertain(start):
    rig = await start(kind="vllm-completions")
    agent, rig.engine.reports_version = await rig.session(on_version_change="resample"), True
    request, gate = await sampling(rig, agent)
    rig.engine.version = "2"
    gate.set()
    assert ((await request)["content"], await agent.versions()) == ("Done.", ["2"])
    await rig.check(untrained=[0])


async def test_strict_versions_and_live_delivery_do_not_go_together(rig):
    response = await rig.http.post("/sessions", json={"delivery": "live", "on_version_change": "resample"})
    assert (response.status_code, "can't be unsent" in response.text) == (400, True)


async def test_resuming_an_aborted_generation_can_be_turned_off(rig):
    agent = await rig.session(max_resumes=0)
    rig.engine.then("Half", abort=True)
    assert ((await agent.post(messages=HELLO)).status_code, len(rig.engine.log)) == (503, 1)


async def test_a_drain_ends_at_its_timeout_or_at_a_later_resume(rig, agent):
    request, gate = await sampling(rig, agent)
    assert (await rig.control("/policy/pause", wait=True, timeout=0.05))["running"] == 1
    draining = asyncio.create_task(rig.control("/policy/pause", wait=True))
    await asyncio.sleep(0.1)
    await rig.control("/policy/resume")
    assert (await draining)["paused"] is False
    gate.set()
    await request


@pytest.mark.slow
async def test_a_pause_and_a_finish_wait_for_a_resume_that_is_still_checking(rig, agent):
    history = [*HELLO, await agent.chat(HELLO), user("More.")]
    rig.engine.say("Never.", gate=asyncio.Event())
    request = asyncio.create_task(agent.post(messages=history))
    await until(lambda: len(rig.engine.log) == 2)
    await rig.control("/policy/pause")
    rig.engine.say("The sun is a star.", gate=(gate := asyncio.Event()))
    calls = []
    for path in ("/policy/resume", f"/sessions/{agent.id}/finish", "/policy/pause"):
        calls.append(asyncio.create_task(rig.control(path, **({"check": True} if "resume" in path else {}))))
        await asyncio.sleep(0.1)
    gate.set()
    _, finished, state = await asyncio.gather(*calls)
    assert (finished["reason"], state["paused"], (await request).status_code) == ("hang_up", True, 410)


@pytest.mark.slow
async def test_a_hang_up_during_a_pause_is_not_the_policys_and_nothing_expires(start):
    rig = await start(session_defaults={"idle_timeout": 1})
    agent, idle = await rig.session(), await rig.session()
    history = [*HELLO, await agent.chat(HELLO), user("More.")]
    await rig.control("/policy/pause")
    request = asyncio.create_task(agent.post(messages=history))
    await asyncio.sleep(2.2)
    request.cancel()
    assert (await agent.finish(reward=0, hit_limit=True))["reason"] == "hang_up_while_held"
    assert (await idle.trajectory())["outcome"] == "open"


def test_an_engine_that_refuses_while_paused_uses_up_no_retry(tmp_path):
    async def play():
        async with running_rig(tmp_path, chat_model(tiny_folder()), engine_timeout=5) as rig:
            agent = await rig.session()
            for _ in range(3):
                rig.engine.then("Overloaded", status=500)
            rig.engine.say("Frozen.", gate=asyncio.Event())
            request = asyncio.create_task(agent.chat(HELLO))
            await until(lambda: len(rig.engine.log) == 4)
            await rig.control("/policy/pause")
            await asyncio.sleep(20)
            await rig.control("/policy/resume")
            return await request

    assert virtual_time.run(play())["content"] == "Done."


async def test_provenance_says_where_and_how_a_turn_was_sampled(rig, caplog):
    await rig.http.delete("/engines", params={"url": rig.engine.url})
    rig.engine.raw_logprobs = True
    await rig.control("/engines", url=rig.engine.url, labels={"device": "h100"})
    agents = [await rig.session(sampling={"temperature": t}, adapter="mine") for t in (0.6, 0.6, 1)]
    with caplog.at_level(logging.WARNING):
        for agent in agents:
            await agent.chat(HELLO, temperature=0)
    first, second, plain = [(await agent.trajectory())["turns"][0]["provenance"] for agent in agents]

    assert (rig.engine.log[0].params["temperature"], rig.engine.log[0].body["lora_path"]) == (0.6, "mine")
    assert first["sampling"] == second["sampling"] != plain["sampling"]
    assert first | {"sampling": ""} == {
        "engine": "sglang", "engine_version": None, "replica": rig.engine.url, "model": "scripted", "adapter": "mine",
        "dtype": None, "quantization": None, "labels": {"device": "h100"}, "sampling": "", "logprobs": "raw",
        "family": "qwen3",
    }  # fmt: skip
    (warning,) = caplog.messages
    assert "are raw, so they may leave out the temperature" in warning
    await rig.check()
