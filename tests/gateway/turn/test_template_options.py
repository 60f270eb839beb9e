from datetime import datetime

import pytest

from tests.support.families import CASES
from tests.support.oracle import their_ids
from tests.support.rig import TOOLS, call, results, think, user


async def test_template_arguments_hold_for_every_turn(rig):
    agent = await rig.session(template_args={"enable_thinking": False})
    await agent.chat([user("Hi."), await agent.chat([user("Hi.")]), user("More.")])
    assert rig.engine.prompt_text().count("assistant\n<think>\n\n</think>\n\n") == 2
    assert await agent.counters() == {}
    await rig.check()


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"template_args": {"enable_thinkin": False}}, "takes no 'enable_thinkin'. It reads: "),
        ({"template_args": {"messages": []}}, "takes no 'messages'"),
        ({"template_args": {"reasoning_effort": "huge"}}, "Invalid reasoning effort"),
        ({"history": "template", "compaction": {}}, "would undo compaction"),
    ],
)
async def test_settings_that_cannot_be_honoured_are_refused_at_once(start, settings, cause):
    rig = await start(model=CASES["deepseekv4_1_flash"].model)
    response = await rig.http.post("/sessions", json=settings)
    assert (response.status_code, cause in response.json()["error"]["message"]) == (400, True)


async def test_the_date_is_the_one_on_which_the_session_began(start, monkeypatch):
    rig = await start(model=CASES["llama3_2"].model, session_defaults={"idle_timeout": 1e10})
    with monkeypatch.context() as patch:
        patch.setattr("gateway.sessions.registry.time.time", lambda: datetime(2020, 2, 2, 12).timestamp())
        agent = await rig.session()
    rig.engine.then("Hi.<|eot_id|>")
    await agent.chat([user("Hi.")])
    assert "Today Date: 02 Feb 2020" in rig.engine.prompt_text()


async def test_history_template_follows_the_template_at_the_price_of_a_stream(rig, caplog):
    agent = await rig.session(history="template")
    rig.engine.say(think("One.") + call(), think("Two.") + "Seen.", think("Three.") + call(), "Plain.", "Bye.")
    messages = [user("Look.")]
    for follow in (results, lambda _: [user("Again.")], results, lambda _: [user("Thanks.")]):
        reply = await agent.chat(messages, tools=TOOLS)
        messages += [reply | {"content": reply["content"] or ""}, *follow(reply)]
    await agent.chat(messages, tools=TOOLS)

    trajectory = await agent.trajectory()
    assert [(s["origin"], len(s["turn_ids"])) for s in trajectory["streams"]] == [
        ("first", 2), ("template_history", 2), ("template_history", 1),
    ]  # fmt: skip
    assert (trajectory["counters"], caplog.messages) == ({"fork_template_history": 2}, [])
    assert rig.engine.log[-1].prompt == their_ids(rig.model, messages)
    await rig.check()


async def test_history_template_keeps_one_stream_where_the_template_keeps_reasoning(start):
    rig = await start(model=CASES["qwen3_6"].model)
    agent = await rig.session(history="template", template_args={"preserve_thinking": True})
    rig.engine.say("Hm.\n</think>\n\nHi.")
    await agent.chat([user("Hi."), await agent.chat([user("Hi.")]), user("More.")])
    assert await agent.origins() == ["first"]
    await rig.check()
