import asyncio

import pytest

from tests.support.engine import KINDS
from tests.support.rig import TOOLS, call, user

HELLO = [user("Hello.")]


@pytest.mark.parametrize("kind", KINDS)
async def test_aborts_at_token_0_and_inside_a_call_give_one_reply(start, kind):
    rig = await start(kind=kind)
    agent, rig.engine.cached_tokens = await rig.session(sampling={"max_tokens": 100}), 0
    rig.engine.then("", abort=True)
    rig.engine.then(call()[:25], abort=True)
    rig.engine.say(call()[25:], versions=[{"version": "2", "start": 0, "end": 3}])
    reply = await agent.chat(HELLO, tools=TOOLS)

    _, cut, rest = rig.engine.log
    assert reply["tool_calls"][0]["function"] == {"name": "bash", "arguments": '{"cmd": "ls"}'}
    assert rest.prompt == cut.prompt + cut.ids
    assert rest.params["max_new_tokens" if kind == "sglang" else "max_tokens"] == 100 - len(cut.ids)
    trajectory = await agent.trajectory()
    versions = [span["version"] for span in trajectory["streams"][0]["versions"]]
    assert versions == ([None] if kind == "vllm-completions" else ["1", "2", None])
    assert (len(trajectory["turns"]), trajectory["counters"]) == (1, {"generation_resumed": 2})
    await rig.check()


async def test_a_stop_string_is_found_across_a_resume(rig, agent):
    rig.engine.then("one two", abort=True)
    rig.engine.say(" three four")
    assert (await agent.chat(HELLO, stop="wo thr"))["content"] == "one t"
    ids = (await agent.trajectory())["streams"][0]["token_ids"]
    assert rig.engine.vocabulary.decode(ids).endswith("one two three")
    await rig.check(untrained_tokens=2)


async def test_under_penalties_an_aborted_reply_is_sampled_again_whole(rig):
    agent = await rig.session(allow=["penalties"], sampling={"presence_penalty": 1})
    rig.engine.then("Half", abort=True)
    rig.engine.say("Whole.")
    assert (await agent.chat(HELLO))["content"] == "Whole."
    assert await agent.counters() == {"generation_restarted": 1}
    await rig.check(untrained=[0])


async def test_an_engine_that_only_aborts_fails_the_turn(rig, agent):
    for _ in range(40):
        rig.engine.then(" more", abort=True)
    assert (await agent.post(messages=HELLO)).status_code == 503
    await rig.check(untrained=range(40))


async def test_transient_engine_faults_are_retried(rig, agent):
    rig.engine.then("Overloaded", status=500)
    rig.engine.say("Lost.", cut=True)
    rig.engine.say("Kept.")
    assert (await agent.chat(HELLO))["content"] == "Kept."
    assert await agent.counters() == {"engine_retried": 2}
    await rig.check(untrained=[1])


async def test_an_engines_refusal_is_not_retried_and_names_its_cause(rig, agent):
    rig.engine.then("No such adapter", status=400)
    response = await agent.post(messages=HELLO)
    assert (response.status_code, len(rig.engine.log)) == (502, 1)
    assert "No such adapter" in response.json()["error"]["message"]


async def test_an_engine_with_a_shorter_context_than_it_stated_still_gives_the_overflow_error(rig, agent):
    rig.engine.then("This model's maximum context length is 5 tokens on this server.", status=400)
    assert (await agent.post(messages=HELLO)).json()["error"]["code"] == "context_length_exceeded"


@pytest.mark.slow
async def test_a_silent_engine_ends_in_an_error(start):
    rig = await start(engine_timeout=0.1)
    for _ in range(4):
        rig.engine.say("Never.", gate=asyncio.Event())
    assert (await (await rig.session()).post(messages=HELLO)).status_code == 503
    await rig.check(untrained=range(4))


async def test_an_engine_timeout_of_0_sets_no_limit(start):
    rig, gate = await start(engine_timeout=0, keep_alive=0), asyncio.Event()
    rig.engine.say("Slow.", gate=gate)
    asyncio.get_running_loop().call_later(0.1, gate.set)
    assert (await (await rig.session()).chat(HELLO))["content"] == "Slow."


async def test_stop_strings_work_on_a_vllm_that_takes_none(start):
    rig = await start(kind="vllm")
    rig.engine.then("stop strings are not supported on a --tokens-only server", status=400)
    rig.engine.say("one two three")
    assert (await (await rig.session()).chat(HELLO, stop=" two"))["content"] == "one"
    assert rig.engine.log[1].params["stop"] == []
    await rig.check(untrained_tokens=2)
