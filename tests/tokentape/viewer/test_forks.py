"""A fork is explained by changes that really happened."""

import html
import json
import random
import re

import pytest

from tests.support.pages import words
from tests.support.rig import TOOLS, assistant, call, results, user
from tokentape.forks import runs, text_difference

HELLO = user("Hello.")
LONG = "".join(f"row {number % 7} of the output\n" for number in range(600))


async def explanation(agent):
    """What the page of the newest turn says has changed, and the text that it marks."""
    last = (await agent.trajectory())["turns"][-1]
    page = await agent.rig.http.get(f"/ui/sessions/{agent.id}", params={"turn": last["id"]})
    marked = [(tag, html.unescape(text)) for tag, text in re.findall(r"<(del|ins)>(.*?)</", page.text, re.DOTALL)]
    return re.findall("<h4>It (.*?)<", page.text), marked


async def steps(agent, outputs):
    history = [HELLO]
    for number, output in enumerate(outputs):
        agent.rig.engine.say(call(f"step {number}"))
        reply = await agent.chat(history, tools=TOOLS)
        history += [reply, *results(reply, output)]
    return history


@pytest.mark.parametrize(
    ("second", "what", "marked"),
    [
        ({"messages": [HELLO, assistant("The blue one."), HELLO]}, "changed the assistant message", ["red", "blue"]),
        ({"messages": [HELLO]}, "sampled another reply", ["The red one", "Done"]),
        ({"messages": [user("Hullo.")]}, "changed the user message", ["Hello", "Hullo"]),
        ({"messages": [HELLO], "tools": TOOLS}, "changed the tools", None),
    ],
)
async def test_the_viewer_shows_where_a_fork_differs(rig, agent, second, what, marked):
    rig.engine.say("The red one.")
    await agent.chat([HELLO])
    await agent.chat(**second)
    changes, pieces = await explanation(agent)
    assert changes == [what]
    assert marked in (None, [text for _, text in pieces])


@pytest.mark.parametrize(("before", "after"), [("NOTE " * 50, ""), ("A note.\n", "And another.")])
async def test_text_that_is_put_around_a_long_result_deletes_nothing(agent, before, after):
    history = await steps(agent, [LONG, "ok"])
    history[2] = history[2] | {"content": before + LONG + after}
    await agent.chat(history, tools=TOOLS)
    inserted = [("ins", text) for text in (before, after) if text]
    changes, pieces = await explanation(agent)
    assert changes == ["changed the tool message"]
    assert [(tag, text.strip()) for tag, text in pieces] == [(tag, text.strip()) for tag, text in inserted]


@pytest.mark.parametrize(
    "new",
    [
        "[The output of the tool was cleared.]",
        "Traceback (most recent call last):\n  in row 3 of the file\nKeyError: the output has no such row\n",
    ],
)
async def test_a_result_that_is_replaced_whole_is_shown_as_old_and_new(agent, new):
    old = LONG[:300].strip() + "\n"
    history = await steps(agent, [old, "ok"])
    history[2] = history[2] | {"content": new}
    await agent.chat(history, tools=TOOLS)
    assert await explanation(agent) == (["changed the tool message"], [("del", old.strip()), ("ins", new.strip())])


def test_edits_that_lie_apart_stay_apart():
    pieces = text_difference("It is 12:00 on Monday, in /tmp/a.", "It is 12:01 on Monday, in /tmp/b.")
    assert [text for tag, text in pieces if tag != "span"] == ["00", "01", "a", "b"]


async def test_sibling_branches_are_told_apart_in_the_tree(rig, agent):
    history = await steps(agent, ["ok"])
    for result in ("one", "other"):
        branch = [*history[:2], history[2] | {"content": result}]
        await agent.chat([*branch, await agent.chat(branch, tools=TOOLS), HELLO], tools=TOOLS)
    tree = words(await rig.http.get(f"/ui/sessions/{agent.id}")).partition(" Turns ")[2].partition("Conversation")[0]
    lines = re.findall(r"branch \d of 2|turn \d", tree)
    assert lines == ["turn 1", "branch 1 of 2", "turn 2", "turn 3", "branch 2 of 2", "turn 4", "turn 5"]


async def test_a_dropped_step_is_called_that_and_repackaging_is_no_change(agent):
    history = await steps(agent, ["ok"] * 4)
    del history[3:5]
    function = history[3]["tool_calls"][0]["function"]
    function["arguments"] = json.dumps(json.loads(function["arguments"]), indent=4)
    await agent.chat(history, tools=TOOLS)
    dropped = '[assistant] bash {"cmd": "step 1"}\n[tool] ok'
    assert await explanation(agent) == (["dropped 2 messages"], [("del", dropped)])


async def test_a_summary_of_the_last_steps_is_said_to_drop_them(agent):
    history = await steps(agent, ["ok"] * 5)
    await agent.chat([*history[:3], assistant("I did the rest."), user("Go on.")], tools=TOOLS)
    assert (await explanation(agent))[0] == ["dropped 7 messages", "added 2 messages"]


@pytest.mark.parametrize(("replayed", "shown"), [("ok\n\n", "↵↵"), ("  ok", "··")])
async def test_whitespace_that_causes_a_fork_is_made_visible(agent, replayed, shown):
    history = await steps(agent, ["ok", "ok"])
    history[2] = history[2] | {"content": replayed}
    await agent.chat(history, tools=TOOLS)
    assert await explanation(agent) == (["changed the whitespace around the tool message"], [("ins", shown)])


async def test_a_sub_agents_opening_is_no_edit_of_the_main_conversation(rig, agent):
    await agent.chat([HELLO], tools=TOOLS)
    await agent.chat([user("Look around.")], tools=TOOLS, headers={"x-tokentape-purpose": "subagent"})
    assert "Fork (" not in words(await rig.http.get(f"/ui/sessions/{agent.id}?turn=2"))


def test_runs_cover_both_sequences_and_keep_as_much_as_can_be_kept():
    chance = random.Random(0)
    for _ in range(300):
        old, new = (chance.choices("abc", k=chance.randrange(14)) for _ in range(2))
        longest = [0] * (len(new) + 1)
        for item in old:
            above = list(longest)
            for j, other in enumerate(new, 1):
                longest[j] = above[j - 1] + 1 if item == other else max(above[j], longest[j - 1])
        found = list(runs(old, new))
        assert [item for run in found for item in old[run.old]] == old
        assert [item for run in found for item in (old[run.old] if run.is_equal else new[run.new])] == new
        assert sum(len(old[run.old]) for run in found if run.is_equal) == longest[-1]


def test_texts_with_too_many_words_are_compared_by_their_lines():
    lines = [f"{number} " + "word " * 10 + "\n" for number in range(5000)]
    pieces = text_difference("".join(lines), "".join(["new\n", *lines[:2000], *lines[2001:], "end\n"]))
    changed = [piece for piece in pieces if piece.tag != "span"]
    assert [(tag, text.strip()) for tag, text in changed] == [
        ("ins", "new"),
        ("del", lines[2000].strip()),
        ("ins", "end"),
    ]
