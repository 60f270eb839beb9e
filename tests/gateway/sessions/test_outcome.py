"""An outage is never scored, and a failure of the policy's never escapes its score."""

import asyncio

import pytest

from tests.support.rig import TOOLS, until, user

HELLO = [user("Hello.")]


@pytest.fixture
async def history(agent):
    """After one good turn, the messages of the next request."""
    return [*HELLO, await agent.chat(HELLO), user("More.")]


async def verdict(agent, **body):
    finished = await agent.finish(reward=0, **body)
    return finished["outcome"], finished["reason"]


def engine_down(rig):
    for _ in range(4):
        rig.engine.then("Overloaded", status=500)


async def test_a_reply_cut_by_its_limit_truncates(agent, history):
    await agent.chat(history, max_tokens=1)
    assert await verdict(agent) == ("truncated", "max_tokens")


async def test_a_context_overflow_truncates_the_session(agent, history):
    assert (await agent.post(messages=[*history, user("a " * 200_000)])).status_code == 400
    assert await verdict(agent) == ("truncated", "context_overflow")


async def test_an_engine_failure_aborts_whatever_is_refused_after_it(rig, agent, history):
    engine_down(rig)
    assert (await agent.post(messages=history)).status_code == 503
    assert (await agent.post(messages=history, temperature=9)).status_code == 400
    assert await verdict(agent, reason="the agent gave up") == ("aborted", "engine_failed")


async def test_a_session_that_goes_on_after_a_failure_completes(rig, agent, history):
    engine_down(rig)
    await agent.post(messages=history)
    await agent.chat(history)
    assert await verdict(agent) == ("completed", None)
    await rig.check()


async def test_an_outcome_given_at_finish_overrides_the_gateways(rig, agent, history):
    engine_down(rig)
    await agent.post(messages=history)
    assert await verdict(agent, outcome="truncated", reason="too slow") == ("truncated", "too slow")


async def test_a_session_with_no_trained_token_is_aborted_whatever_the_caller_says(agent):
    for _ in range(2):
        assert await verdict(agent, outcome="completed", reason="fine") == ("aborted", "no_trained_tokens")


async def test_a_failed_side_call_does_not_decide_the_outcome(rig, agent):
    await agent.chat(HELLO, tools=TOOLS)
    engine_down(rig)
    assert (await agent.post(messages=[user("Write a title.")])).status_code == 503
    assert await verdict(agent) == ("completed", None)


@pytest.mark.parametrize(
    ("faults", "expected"), [(0, ("truncated", "hang_up")), (1, ("aborted", "hang_up_while_held"))]
)
@pytest.mark.parametrize("ended_by", ["hang-up", "finish"])
async def test_a_request_that_is_cut_short_stops_the_engine(rig, agent, history, ended_by, faults, expected):
    for _ in range(faults):
        rig.engine.then("Overloaded", status=500)
    rig.engine.say("Never seen.", gate=asyncio.Event())
    request = asyncio.create_task(agent.post(messages=history))
    await until(lambda: len(rig.engine.log) == 2 + faults)
    if ended_by == "hang-up":
        request.cancel()
    else:
        await verdict(agent)
        assert (await request).status_code == 410
    await until(lambda: rig.engine.log[-1].stopped)
    assert await verdict(agent) == expected
    await rig.check(untrained=[1 + faults])


@pytest.mark.parametrize("later", ["count_tokens", "side_call", "refused_by_the_engine"])
async def test_a_later_request_that_is_refused_hides_no_outage(rig, later):
    agent, gate, hello = await rig.session(allow=["grammars"]), asyncio.Event(), [user("Hello.")]
    await agent.chat(hello)
    rig.engine.say("Broken.", gate=gate, damage=lambda ids, logprobs: logprobs.clear())
    rig.engine.then("Bad schema", status=400)
    main = asyncio.create_task(agent.post(messages=hello))
    await until(lambda: len(rig.engine.log) == 2)
    asked = {
        "count_tokens": {"route": "/messages/count_tokens", "messages": [user(" a" * 900_000)]},
        "side_call": {"headers": {"X-Tokentape-Purpose": "side_call"}, "messages": hello * 30_000},
        "refused_by_the_engine": {"messages": hello, "response_format": {"type": "json_object"}},
    }
    assert (await agent.post(**asked[later])).status_code in (400, 413)
    gate.set()
    await main
    assert (await agent.finish(reward=0))["reason"] == "bad_evidence"


async def test_a_hang_up_just_after_a_long_pause_is_not_the_policys(rig, agent, history):
    await rig.control("/policy/pause")
    rig.engine.say("Late.", gate=asyncio.Event())
    request = asyncio.create_task(agent.post(messages=history))
    await asyncio.sleep(1)
    await rig.control("/policy/resume")
    request.cancel()
    await until(agent.counters)
    assert (await agent.finish(reward=0))["reason"] == "hang_up_while_held"
