"""Each way in which real harnesses alter what they replay, and what the gateway makes of it."""

import asyncio
import json
import logging
import re
import secrets

import pytest

from gateway.sessions import matching
from tests.support.clients import CLIENTS, Messages, Responses
from tests.support.rig import TOOLS, Agent, assistant, call, quick_rig, results, think, user
from trainer_bridge import export

SYSTEM = {"role": "system", "content": "Be brief."}
START = [SYSTEM, user("Look around.")]
ARGUMENTS = '{ "n" :5000.0 ,  "cmd" :"cd /repo && echo \\u00e9 é  ", "7": 1e3 }'


def without(message, name):
    return {key: value for key, value in message.items() if key != name}


def with_call(**function):
    def alter(message):
        (sampled,) = message["tool_calls"]
        return message | {"tool_calls": [sampled | {"function": sampled["function"] | function}]}

    return alter


SAME_REPLY = {
    "reasoning dropped": lambda m: without(m, "reasoning_content"),
    "reasoning renamed": lambda m: without(m, "reasoning_content") | {"reasoning": m["reasoning_content"]},
    "reasoning copied": lambda m: m | {"provider_specific_fields": {"reasoning": m["reasoning_content"]}},
    "blank text as null": lambda m: m | {"content": None},
    "blank text as empty": lambda m: m | {"content": ""},
    "blank text left out": lambda m: without(m, "content"),
    "text as parts": lambda m: m | {"content": [{"type": "text", "text": m["content"]}]},
    "arguments compact": with_call(arguments=json.dumps(json.loads(ARGUMENTS), separators=",:", ensure_ascii=False)),
    "arguments reordered and escaped": with_call(arguments=json.dumps(json.loads(ARGUMENTS), sort_keys=True)),
    "numbers as JavaScript writes them": with_call(arguments='{"7":1000,"n":5000,"cmd":"cd /repo && echo é é  "}'),
}
REWRITTEN_CALL = {
    "values edited and added": with_call(arguments='{"cmd":"echo é é","replace_all":false}'),
    "call renamed invalid": with_call(name="invalid", arguments='{"tool":"bash","error":"no"}'),
    "name in another case": with_call(name="BASH"),
    "arguments wrapped": with_call(arguments=json.dumps({"INVALID_JSON": ARGUMENTS})),
    "arguments emptied": with_call(arguments=""),
}


@pytest.mark.slow
async def test_four_altered_tool_turns_are_one_stream_with_the_reasoning_kept(rig, subtests):
    for alteration in SAME_REPLY | REWRITTEN_CALL:
        with subtests.test(alteration):
            agent = await rig.session()
            messages = list(START)
            for step in range(4):
                rig.engine.say(think(f"Step {step}.") + " \n" + call(arguments=ARGUMENTS))
                reply = await agent.chat(messages, tools=TOOLS)
                messages += [(SAME_REPLY | REWRITTEN_CALL)[alteration](reply), *results(reply)]
            await agent.chat([*messages, user("Sum up.")], tools=TOOLS)

            counters = {"call_rewritten": 4} if alteration in REWRITTEN_CALL else {}
            assert (await agent.origins(), await agent.counters()) == (["first"], counters)
            assert all(think(f"Step {step}.") in rig.engine.prompt_text() for step in range(4))
    await rig.check()


async def test_a_call_that_is_rewritten_later_is_counted_once_even_across_a_restart(tmp_path):
    async with quick_rig(tmp_path) as rig:
        agent, messages = await rig.session(), list(START)
        for step in range(4):
            if step == 3:
                messages[2] = with_call(arguments="{}")(messages[2])
            rig.engine.say(call())
            reply = await agent.chat(messages, tools=TOOLS)
            messages += [reply, *results(reply)]
    async with quick_rig(tmp_path) as rig:
        agent = Agent(rig, {"id": agent.id, "api_key": agent.key})
        await agent.chat(messages, tools=TOOLS)
        trajectory = await agent.trajectory()
    named = [turn["provenance"].get("rewritten_calls") for turn in trajectory["turns"]]
    assert named == [None, None, None, [messages[2]["tool_calls"][0]["id"]], None]
    assert (len(trajectory["streams"]), trajectory["counters"]) == (1, {"call_rewritten": 1})


async def test_the_defaults_in_a_vendors_item_are_no_rewriting(rig, agent):
    rig.engine.say(call(name="shell", arguments='{"commands": "ls"}'))
    ask = {"tools": [{"type": "shell"}], "input": [user("Look.")]}
    (made,) = (await agent.post("/responses", **ask)).json()["output"]
    ask["input"] += [made | {"call_id": "1"}, {"type": "shell_call_output", "call_id": "1", "output": "ok"}]
    await agent.post("/responses", **ask)
    assert [len(stream["turn_ids"]) for stream in (await agent.trajectory())["streams"]] == [2]
    assert await agent.counters() == {}


NEW_IDS = {
    "the first nine characters": lambda call_id: call_id[:9],
    "the last nine characters": lambda call_id: call_id[-9:],
    "ours in form, and new in each request": lambda call_id: f"call_{secrets.token_hex(12)}",
    "one for all": lambda call_id: "call_0",
}


def with_ids(history, rename):
    text = json.dumps(history)
    for call_id in set(re.findall("call_[0-9a-f]{24}", text)):
        text = text.replace(call_id, rename(call_id))
    return json.loads(text)


@pytest.mark.parametrize("api", CLIENTS)
async def test_calls_that_are_replayed_under_other_ids_are_one_stream(rig, subtests, api):
    for ids in NEW_IDS:
        with subtests.test(ids):
            agent = await rig.session()
            await agent.chat([user("Write a title.")])
            client = api(agent, stream=False).tell("Look.")
            for step in range(4):
                rig.engine.say(think(f"Step {step}.") + call("a") + call("b") * (step % 2))
                history, client.history = client.history, with_ids(client.history, NEW_IDS[ids])
                known = len(history)
                await client.ask()
                client.history = history + client.answer("ok").history[known:]
            assert [len(stream["turn_ids"]) for stream in (await agent.trajectory())["streams"]] == [1, 4]
            assert await agent.counters() == {"fork_new_conversation": 1}
    await rig.check()


async def test_results_find_their_calls_under_other_ids_in_any_order_and_late(rig, agent):
    rig.engine.say(call("a") + call("b") + call("c"))
    reply = await agent.chat(START, tools=TOOLS)
    a, b, c = (result | {"content": name} for result, name in zip(results(reply), "abc", strict=True))
    history = [*START, reply, c, a]
    for late in (b, user("More."), None):
        history += [await agent.chat(with_ids(history, lambda call_id: call_id[::-1]), tools=TOOLS), late]
    labels = re.findall(r"\[Result of (.*)\]\n(.)", rig.engine.prompt_text())
    assert labels == [
        ("call 1 of 3, bash", "a"),
        ("call 3 of 3, bash", "c"),
        ('an earlier call, bash {"cmd": "b"}', "b"),
    ]
    assert await agent.origins() == ["first"]


@pytest.mark.parametrize("rename", [str, lambda call_id: call_id[-9:]])
async def test_of_two_equal_calls_the_one_whose_id_is_replayed_is_continued(rig, agent, rename):
    rig.engine.say(think("Older.") + call(), think("Newer.") + call())
    older, _ = [without(await agent.chat(START, tools=TOOLS), "reasoning_content") for _ in range(2)]
    await agent.chat(with_ids([*START, older, *results(older)], rename), tools=TOOLS)
    assert "Older." in rig.engine.prompt_text()


async def test_a_call_that_was_made_twice_is_not_taken_for_the_first_when_that_is_dropped(rig, agent):
    rig.engine.say(think("First.") + call(), think("Second.") + call())
    first = await agent.chat(START, tools=TOOLS)
    second = without(await agent.chat([*START, first, *results(first)], tools=TOOLS), "reasoning_content")
    await agent.chat([*START, second, *results(second)], tools=TOOLS)
    assert ("First." in rig.engine.prompt_text(), await agent.origins()) == (False, ["first", "edited_reply"])


RESPONSES_ITEMS = {
    "null encrypted content added": lambda item: [item | {"encrypted_content": None}],
    "ids and status dropped": lambda item: [without(without(item, "id"), "status")],
    "reasoning dropped": lambda item: [] if item["type"] == "reasoning" else [item],
    "only a summary kept": lambda item: [without(item, "content") if item["type"] == "reasoning" else item],
    "type left out": lambda item: [without(item, "type") if item["type"] == "message" else item],
    "reasoning of a cut stream kept": lambda item: (
        [item | {"content": [{"type": "reasoning_text", "text": "Lost."}]}] * (item["type"] == "reasoning") + [item]
    ),
}


@pytest.mark.parametrize("alteration", RESPONSES_ITEMS)
async def test_altered_responses_items_are_one_stream(rig, agent, alteration):
    client = Responses(agent, stream=False).tell("Look.")
    rig.engine.say(think("Hm.") + "Looking.\n" + call())
    await client.ask()
    client.history[1:] = [altered for item in client.history[1:] for altered in RESPONSES_ITEMS[alteration](item)]
    await client.answer("ok").ask()
    assert await agent.origins() == ["first"]
    await rig.check()


async def test_claude_codes_moving_cache_marker_and_dropped_blank_text_are_one_stream(rig, agent):
    marked = {"cache_control": {"type": "ephemeral"}}
    client = Messages(agent, stream=False).tell([{"type": "text", "text": "Look.", **marked}])
    rig.engine.say(think("Hm.") + " \n" + call(arguments=ARGUMENTS))
    await client.ask()
    thinking, _, use = client.history[1]["content"]
    client.history[:] = [user("Look."), assistant([thinking | {"signature": ""}, use | {"input": {"cmd": "echo"}}])]
    client.answer([{"type": "text", "text": "ok", **marked}])
    await client.ask()
    assert await agent.origins() == ["first"]
    await rig.check()


async def test_results_in_completion_order_reach_the_model_in_call_order(rig, agent):
    rig.engine.say(call("slow") + call("quick"))
    reply = await agent.chat(START, tools=TOOLS)
    slow, quick = results(reply, "slow done")[0], results(reply, "quick done")[1]
    answer = await agent.chat([*START, reply, quick, slow], tools=TOOLS)
    assert "slow done\n</tool_response>\n<tool_response>\nquick done" in rig.engine.prompt_text()
    await agent.chat([*START, reply, slow, quick, answer, user("More.")], tools=TOOLS)
    assert (await agent.origins(), await agent.counters()) == (["first"], {})
    await rig.check()


async def test_a_tool_result_names_its_call_when_order_cannot(rig, agent):
    rig.engine.say(call("a") + call("b"))
    reply = await agent.chat(START, tools=TOOLS)
    history = [*START, reply, results(reply)[1]]
    history += [await agent.chat(history, tools=TOOLS), results(reply, "late")[0]]
    await agent.chat(history, tools=TOOLS)
    assert "<tool_response>\n[Result of call 2 of 2, bash]\nok" in rig.engine.prompt_text()
    assert '[Result of an earlier call, bash {"cmd": "a"}]\nlate' in rig.engine.prompt_text()
    assert await agent.counters() == {"results_labelled": 2}
    await rig.check()


FORKS = {
    "broken turn removed": (lambda h: [*h[:4], user("Format error.")], "dropped_reply", 1),
    "turn dropped and message before extended": (
        lambda h: [*h[:3], h[3] | {"content": "ok, go"}],
        "changed_message",
        1,
    ),
    "system message changed": (lambda h: [SYSTEM | {"content": "AGENTS.md"}, *h[1:]], "changed_message", 0),
    "summary as a message of its own": (lambda h: [*h[:4], assistant("<think>x</think>"), *h[4:]], "edited_reply", 1),
    "reasoning rewritten": (lambda h: [*h[:4], h[4] | {"reasoning_content": "Other."}, h[5]], "edited_reply", 1),
    "another call under another id": (
        lambda h: json.loads(json.dumps(h).replace(': "call_', ': "mine_').replace('"ls', '"pwd')),
        "edited_reply",
        0,
    ),
    "compacted": (lambda h: [SYSTEM, user("A summary."), *h[4:]], "changed_message", 0),
}


@pytest.mark.parametrize("alteration", FORKS)
async def test_a_real_change_to_the_history_forks_at_the_last_turn_that_matches(rig, agent, alteration):
    alter, origin, shared_turns = FORKS[alteration]
    rig.engine.say(call(), think("Hm.") + "Seen.")
    first = await agent.chat(START, tools=TOOLS)
    history = [*START, first, *results(first)]
    history = alter([*history, await agent.chat(history, tools=TOOLS), user("More.")])
    history += [await agent.chat(history, tools=TOOLS), user("And on.")]
    await agent.chat(history, tools=TOOLS)

    trajectory = await agent.trajectory()
    assert [(s["origin"], len(s["turn_ids"])) for s in trajectory["streams"]] == [
        ("first", 2),
        (origin, shared_turns + 2),
    ]
    assert trajectory["counters"] == {f"fork_{origin}": 1}
    await rig.check()


async def test_changed_tools_start_a_new_root(rig, agent):
    await agent.chat([*START, await agent.chat(START), user("More.")], tools=TOOLS)
    assert await agent.origins() == ["first", "changed_tools"]
    await rig.check()


async def test_the_latest_of_equal_replies_is_continued_unless_reasoning_tells_them_apart(rig, agent):
    rig.engine.say(think("A.") + "Same.", think("B.") + "Same.")
    older, _ = await agent.chat(START), await agent.chat(START)
    await agent.chat([*START, assistant("Same."), user("More.")])
    await agent.chat([*START, older, user("Else.")])
    assert ["B." in rig.engine.prompt_text(2), "A." in rig.engine.prompt_text(3)] == [True, True]
    await rig.check()


async def test_tool_call_ids_are_never_issued_twice(rig, agent):
    rig.engine.say(*[call() * 2] * 3)
    replies = [(await agent.post(messages=START, tools=TOOLS)).json() for _ in range(3)]
    calls = [call["id"] for reply in replies for call in reply["choices"][0]["message"]["tool_calls"]]
    assert (len({reply["id"] for reply in replies}), len(set(calls))) == (3, 6)


@pytest.mark.slow
async def test_subagents_and_a_title_are_whole_streams_and_the_title_can_be_left_out(rig, agent, tmp_path):
    async def converse(task, **headers):
        messages = [user(task)]
        for _ in range(3):
            messages += [await agent.chat(messages, tools=TOOLS, headers=headers), user("On.")]

    rig.engine.then("A title that is cut", gate=(gate := asyncio.Event()))
    title = asyncio.create_task(agent.chat([user("Write a title.")]))
    await asyncio.sleep(0.1)
    subagents = ({"x-openai-subagent": "worker"}, {"x-claude-code-agent-id": "a1"})
    await asyncio.gather(converse("Main."), *(converse(f"Part {n}.", **hint) for n, hint in enumerate(subagents)))
    gate.set()
    await title

    streams = (await agent.trajectory())["streams"]
    assert sorted((s["purpose"], len(s["turn_ids"])) for s in streams) == [
        ("main", 3), ("side_call", 1), ("subagent", 3), ("subagent", 3),
    ]  # fmt: skip
    assert (await agent.finish(reward=1))["outcome"] == "completed"
    summary = export(rig.store, tmp_path / "rows.jsonl", side_calls=False)
    assert (summary.rows, summary.side_calls_left_out) == (3, 1)
    await rig.check()


@pytest.mark.parametrize(
    ("headers", "purpose"),
    [
        ({"x-codex-turn-metadata": '{"request_kind": "compaction"}'}, "side_call"),
        ({"x-codex-turn-metadata": "not JSON"}, "main"),
        ({"x-claude-code-request-class": "compaction"}, "side_call"),
        ({"x-claude-code-request-class": "auxiliary"}, "side_call"),
        ({"x-claude-code-request-class": "main"}, "main"),
        ({"x-parent-session-id": "ses_1"}, "subagent"),
        ({"x-tokentape-purpose": "side_call"}, "side_call"),
    ],
)
async def test_headers_label_a_stream(agent, headers, purpose):
    await agent.chat(START, headers=headers)
    assert (await agent.trajectory())["streams"][0]["purpose"] == purpose


async def test_a_summary_that_follows_a_conversation_does_not_make_it_a_side_call(rig, agent, tmp_path):
    history = [*START, await agent.chat(START), user("Sum it up.")]
    await agent.chat(history, headers={"x-claude-code-request-class": "compaction"})
    streams = (await agent.trajectory())["streams"]
    assert [(stream["purpose"], len(stream["turn_ids"])) for stream in streams] == [("main", 1), ("side_call", 2)]
    await agent.finish(reward=1)
    assert export(rig.store, tmp_path / "rows.jsonl", side_calls=False).rows == 1
    await rig.check()


async def test_a_history_that_keeps_changing_is_warned_of_once_by_name(agent, caplog):
    history = [user("Go.")]
    with caplog.at_level(logging.WARNING):
        for second in range(8):
            history += [await agent.chat([{"role": "system", "content": f"Time: {second}"}, *history]), user("On.")]
    (warning,) = caplog.messages
    assert warning.endswith("keeps changing message 1 (system), from character 6.")


async def test_a_side_call_does_not_make_later_requests_compare_their_whole_history(rig, agent, monkeypatch):
    history = [user("Start.")]
    for _ in range(6):
        history += [await agent.chat(history), user("More.")]
    rig.engine.say("A title.")
    await agent.chat([user("Give it a title.")])

    compared = []
    read = matching._after_contexts
    monkeypatch.setattr(matching, "_after_contexts", lambda *args: compared.append(len(args[1])) or read(*args))
    await agent.chat(history)
    assert sum(compared) == 2
    assert [len(stream["turn_ids"]) for stream in (await agent.trajectory())["streams"]] == [1, 7]


async def test_of_two_replies_with_the_same_words_the_newer_is_continued_whatever_matched_last(rig, agent):
    rig.engine.say(think("First.") + "Yes.", "Done.", think("Second.") + "Yes.", "Done.")
    for _ in range(2):
        await agent.chat([user("Ready?")])
        await agent.chat([user("Ready?"), assistant("Yes."), user("Go.")])
    assert "Second." in rig.engine.prompt_text()
    assert [len(stream["turn_ids"]) for stream in (await agent.trajectory())["streams"]] == [2, 2]
