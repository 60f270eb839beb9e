"""SGLang's events repeat all the tokens before them, so a live reply is taken in calls of a bounded length."""

import asyncio

import pytest

from tests.support.rig import until, user


async def streamed_text(agent, **request):
    chunks = await agent.openai.chat.completions.create(model="m", messages=[user("Go.")], stream=True, **request)
    return "".join([chunk.choices[0].delta.content or "" async for chunk in chunks])


@pytest.fixture(autouse=True)
def _short_calls(monkeypatch):
    monkeypatch.setattr("gateway.backends.sglang._LONGEST_LIVE_CALL", 4)
    monkeypatch.setattr("gateway.backends.sglang._EVENTS_IN_A_CALL", 2)


async def test_a_live_reply_is_one_exact_turn_however_many_calls_it_takes(rig):
    agent = await rig.session(delivery="live", max_resumes=0)
    rig.engine.then("one two three four")
    rig.engine.then(" five six seven eight")
    rig.engine.say(" nine")
    assert await streamed_text(agent, stop="four six") == "one two three four five six seven eight nine"
    assert [(call.params["max_new_tokens"], call.params["stream_interval"]) for call in rig.engine.log] == [(4, 2)] * 3
    session = await agent.trajectory()
    assert (len(session["turns"]), session["counters"]) == (1, {})
    await rig.check()


async def test_a_stop_string_between_two_calls_ends_the_reply_and_is_never_sent(rig):
    agent = await rig.session(delivery="live")
    rig.engine.then("one two three four")
    rig.engine.then(" five six seven eight")
    assert await streamed_text(agent, stop=" four five") == "one two three"


@pytest.mark.parametrize(("kind", "options"), [("vllm", {}), ("sglang", {"sampling": {"presence_penalty": 1}})])
async def test_a_reply_is_one_call_where_events_do_not_repeat_or_it_cannot_be_resumed(start, kind, options):
    rig = await start(kind=kind)
    rig.engine.say("one two three four five six")
    agent = await rig.session(delivery="live", allow=["penalties"], **options)
    assert await streamed_text(agent) == "one two three four five six"
    assert len(rig.engine.log) == 1


@pytest.mark.parametrize("has_moved", [False, True])
async def test_a_live_reply_is_finished_by_an_engine_that_is_removed_under_it(rig, has_moved):
    agent = await rig.session(delivery="live")
    rig.engine.then("one two three four", gate=(gate := asyncio.Event()))
    rig.engine.say(" five")
    asking = asyncio.create_task(streamed_text(agent))
    await until(lambda: rig.engine.log)
    second = await rig.another_engine()
    await rig.http.delete("/engines", params={"url": rig.engine.url})
    if has_moved:
        await agent.chat([user("Meanwhile.")])
    gate.set()
    assert await asking == "one two three four five"
    await agent.chat([user("Next.")])
    assert (await agent.engines())[-2:] == [rig.engine.url, second.url]
    await rig.check()


async def test_a_live_reply_is_not_decoded_again_after_each_call(rig, monkeypatch):
    agent = await rig.session(delivery="live")
    for _ in range(10):
        rig.engine.then(" one two three four")
    rig.engine.say(".")
    decoded, text_of = [], rig.model.text_of
    monkeypatch.setattr(rig.model, "text_of", lambda ids: decoded.append(len(ids)) or text_of(ids))
    await streamed_text(agent)
    assert decoded == [42]
