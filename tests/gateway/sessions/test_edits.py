"""What becomes of histories that a harness repackages or edits, in the prompt, the log and the report."""

import json
import logging
import sys

import pytest

from tests.support.models import ROOT
from tests.support.rig import TOOLS, assistant, call, results, think, user
from trainer_bridge import alarms, report

SYSTEM = {"role": "system", "content": "Be brief."}
START = [SYSTEM, user("Look around.")]


def elided(history, step):
    outputs = [message for message in history if message["role"] == "tool"]
    return [message | {"content": "Omitted."} if message in outputs[:-2] else message for message in history]


EDITS = {
    "elision": (elided, "(tool)", "earlier tool results"),
    "passing note": (lambda h, step: [*h, user(f"{step} steps used.")], "(user)", "an earlier message of the user's"),
    "clock": (lambda h, step: [SYSTEM | {"content": f"Time: {step}"}, *h[1:]], "1 (system)", "a system message"),
}


async def play(rig, agent, edit, steps=8, output="Output {}."):
    history = list(START)
    for step in range(steps):
        rig.engine.say(think(f"Step {step}.") + call())
        reply = await agent.chat(edit(history, step), tools=TOOLS)
        history += [reply, *results(reply, output.format(step))]
    return history


@pytest.mark.parametrize("name", EDITS)
async def test_edits_that_multiply_the_tokens_are_told_with_their_cost_and_their_remedy(rig, agent, caplog, name):
    edit, place, subject = EDITS[name]
    with caplog.at_level(logging.WARNING):
        await play(rig, agent, edit)
    (warning,) = caplog.messages
    assert "multiplied the session's tokens by " in warning
    assert 'on_edit: "ignore"' in warning
    assert place in warning

    await agent.finish(reward=1)
    lengths = [len(stream["token_ids"]) for stream in (await agent.trajectory())["streams"]]
    figures = report(rig.store)
    assert figures["fork_cost"] == pytest.approx(sum(lengths) / max(lengths))
    (alarm,) = [alarm for alarm in alarms(figures) if "on_edit" in alarm]
    assert f"by {figures['fork_cost']:.1f}" in alarm
    assert subject in alarm


@pytest.mark.parametrize(("name", "ignored"), [("elision", 5), ("passing note", 7), ("clock", 7)])
async def test_a_session_that_ignores_edits_is_one_stream_of_what_the_model_first_saw(rig, name, ignored):
    agent = await rig.session(on_edit="ignore")
    await play(rig, agent, EDITS[name][0])
    assert (await agent.origins(), await agent.counters()) == (["first"], {"edit_ignored": ignored})
    assert all(f"Output {step}." in rig.engine.prompt_text() for step in range(7))
    assert "Time: 1" not in rig.engine.prompt_text()
    await rig.check()


STILL_FORKS = {
    "early replies dropped": lambda h: {"messages": [*START, user("A summary."), *h[-2:]], "tools": TOOLS},
    "late replies dropped": lambda h: {"messages": [SYSTEM, user("Other."), *h[2:4]], "tools": TOOLS},
    "no reply replayed": lambda h: {"messages": [SYSTEM, user("Other.")], "tools": TOOLS},
    "other tools": lambda h: {"messages": h, "tools": [*TOOLS, {"function": {"name": "more"}}]},
    "other purpose": lambda h: {"messages": h[1:], "tools": TOOLS, "headers": {"x-tokentape-purpose": "subagent"}},
}


@pytest.mark.parametrize("name", STILL_FORKS)
async def test_ignoring_edits_still_forks_what_is_no_longer_the_same_conversation(rig, name):
    agent = await rig.session(on_edit="ignore")
    history = await play(rig, agent, lambda history, step: history, steps=3)
    await agent.chat(**STILL_FORKS[name](history))
    streams = (await agent.trajectory())["streams"]
    assert [len(stream["turn_ids"]) for stream in streams] == [3, 1]
    await rig.check()


async def test_a_kept_stream_that_fills_the_context_gives_way_to_the_harnesss_shorter_history(start):
    rig = await start(engine_context=1500)
    agent = await rig.session(on_edit="ignore")
    await play(rig, agent, elided, steps=9, output="{} " + "word " * 150)
    assert await agent.origins() == ["first", "changed_message"]
    assert (await agent.finish(reward=1))["outcome"] == "completed"
    await rig.check()


async def test_a_retry_of_an_edited_request_gets_the_reply_that_it_had(rig):
    agent = await rig.session(on_edit="ignore")
    edited = [SYSTEM | {"content": "Later."}, START[1], await agent.chat(START), user("More.")]
    rig.engine.say("Once.")
    assert await agent.chat(edited) == await agent.chat(edited, headers={"x-stainless-retry-count": "1"})
    assert (len(rig.engine.log), await agent.origins()) == (2, ["first"])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["elision", "clock"])
async def test_a_history_that_is_edited_each_turn_costs_in_proportion_to_its_length(rig, agent, name):
    """Work is counted as calls of the gateway's functions, in the event loop's thread."""
    folder, work = str(ROOT / "gateway"), []

    def count(frame, event, _):
        work[-1] += event == "call" and frame.f_code.co_filename.startswith(folder)

    history = list(START)
    for step in range(61):
        rig.engine.say(call(str(step)))
        edited = EDITS[name][0](history, step)
        work.append(0)
        sys.setprofile(count if step in (15, 60) else None)
        reply = await agent.chat(edited, tools=TOOLS)
        sys.setprofile(None)
        history += [reply, *results(reply, f"Output {step}.")]
    assert 0 < work[60] < 4.5 * work[15]


async def test_text_added_to_a_reply_that_a_stop_string_cut_is_context_in_that_reply(rig, agent):
    history = list(START)
    for step in range(3):
        rig.engine.say(think("Hm.") + f"<code>\nprint({step})\n</code>\nMore.")
        reply = await agent.chat(history, stop=["</code>"])
        parts = [{"type": "text", "text": f"{reply['content']}</code>"}, {"type": "text", "text": "Calling tools."}]
        history += [assistant(parts), user("Observation.")]
    assert "print(1)\n</code>\nCalling tools.<|im_end|>\n<|im_start|>user\nObservation." in rig.engine.prompt_text()
    assert (await agent.origins(), await agent.counters()) == (["first"], {})
    await rig.check()


async def test_text_added_to_a_reply_that_ended_by_itself_is_an_edit(rig, agent):
    rig.engine.say("Yes.")
    await agent.chat(START)
    await agent.chat([*START, assistant("Yes. And more."), user("On.")])
    assert await agent.origins() == ["first", "edited_reply"]


async def test_a_changed_indentation_is_an_edit(rig, agent):
    rig.engine.say("if a:\n    b")
    await agent.chat(START)
    await agent.chat([*START, assistant("if a:\nb"), user("On.")])
    assert await agent.origins() == ["first", "edited_reply"]


async def test_a_repackaged_history_reaches_the_model_as_it_was_sampled(rig, agent):
    tools = [*TOOLS, {"type": "function", "function": {"name": "other"}}]
    rig.engine.say(think("Hm.") + call("a") + "\n" + call("b"))
    reply = await agent.chat(START, tools=tools)
    history = [assistant("<think>Hm.</think>(empty)") | {"tool_calls": reply["tool_calls"]}, *results(reply)[::-1]]
    history = json.loads(json.dumps(history).replace(': "call_', ': "call'))
    await agent.chat([*START, *history], tools=tools[::-1])
    assert (await agent.origins(), await agent.counters()) == (["first"], {})
    assert "(empty)" not in rig.engine.prompt_text()
    await rig.check()


def summarised(history, step):
    return [SYSTEM, user(f"A summary of {step} steps."), *history[2:][-4:]]


async def test_on_edit_is_not_named_as_the_remedy_for_forks_that_it_would_not_prevent(rig, agent, caplog):
    with caplog.at_level(logging.WARNING):
        await play(rig, agent, lambda history, step: summarised(history, step) if step > 2 else history, steps=9)
    await agent.finish(reward=1)
    (alarm,) = [alarm for alarm in alarms(report(rig.store)) if "Forks multiply" in alarm]
    for said in (alarm, *caplog.messages):
        assert "the harness has to replay each reply" in said


REASONING_TAGS = [
    ('<think signature="abc">', "</think>"),
    ("<seed:think>", "</seed:think>"),
    ("<|channel>thought\n", "<channel|>"),
    ("◁think▷", "◁/think▷"),
    ("<scratchpad>\n", "\n</scratchpad>\n\n"),
    ("<thinking>", "</thinking>"),
]


@pytest.mark.parametrize(("inside", "origins"), [("", ["first"]), (" Or not.", ["first", "edited_reply"])])
async def test_reasoning_may_be_replayed_between_any_tags(rig, inside, origins):
    reasoning = "I end with </thinking> later."
    for opening, closing in REASONING_TAGS:
        agent = await rig.session()
        rig.engine.say(think(reasoning) + "Yes.")
        await agent.chat(START)
        await agent.chat([*START, assistant(f"{opening}{reasoning}{inside}{closing}Yes."), user("On.")])
        assert await agent.origins() == origins, opening


@pytest.mark.parametrize(
    ("sampled", "replayed"),
    [
        ("[Thought] I look. [Action] ls", "[Thought] I look."),
        ("[Thought] I look. [Action] ls", "(omitted)"),
        (call(), "我决定先删除所有的文件，然后再运行测试。"),
    ],
)
async def test_an_edit_that_resembles_lost_reasoning_or_filler_is_an_edit(rig, agent, sampled, replayed):
    rig.engine.say(sampled)
    reply = await agent.chat(START, tools=TOOLS)
    following = results(reply) if "tool_calls" in reply else [user("On.")]
    await agent.chat([*START, reply | {"content": replayed}, *following], tools=TOOLS)
    assert await agent.origins() == ["first", "edited_reply"]


async def test_text_added_to_a_cut_reply_with_calls_is_context_too(rig, agent):
    history = list(START)
    for _ in range(3):
        rig.engine.say(f"Two.\n{call('a')}\n{call('b')}\nObservation: none")
        reply = await agent.chat(history, tools=TOOLS, stop=["\nObservation:"])
        first, second = results(reply)
        noted = reply | {"content": reply["content"] + "\nObservation: follows."}
        history += [noted, second | {"content": "second"}, first | {"content": "first"}]
    seam = "</tool_call>\nObservation: follows.<|im_end|>\n<|im_start|>user\n<tool_response>\nfirst\n"
    assert rig.engine.prompt_text().count(seam) == 2
    assert (await agent.origins(), await agent.counters()) == (["first"], {})
    await rig.check()
