"""*Exact* and *Once* hold for any sequence of appends, edits, forks, helpers, branches and untrained turns."""

import asyncio
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.rig import TOOLS, call, quick_rig, results, think, user

WORDS = st.lists(st.sampled_from([*"ab é日\n", "<|im_start|>", "</think>"]), max_size=6).map("".join)
REPLIES = st.builds(
    lambda reasoning, text, calls, end: (think(reasoning) if reasoning else "") + text + call() * calls + end,
    WORDS, WORDS, st.integers(0, 2), st.sampled_from(["<|im_end|>", "<|endoftext|>", "."]),
)  # fmt: skip
EDITS = ["edit", "rewind", "repeat", "forget reasoning", "change tools"]
MOVES = st.tuples(
    st.sampled_from([*["append"] * 3, *EDITS, "ask a helper", "leave untrained", "branch"]),
    st.integers(0, 1000),
    WORDS,
    REPLIES,
)


def altered(history, tools, move, pick, words):
    """The next request, from an earlier conversation that ends with a reply."""
    follow_up = results(history[-1], words) if history[-1].get("tool_calls") else [user(words)]
    at = pick % len(history)
    if move == "edit":
        history = [*history[:at], history[at] | {"content": f"{history[at]['content']} edited"}, *history[at + 1 :]]
    elif move == "forget reasoning":
        history = [message | {"reasoning_content": None} for message in history]
    elif move == "change tools":
        tools = [] if tools else TOOLS
    elif move in ("rewind", "repeat"):
        return history[: at + 1] if move == "rewind" else history[:-1], tools
    return history + follow_up, tools


async def ask(agent, messages, tools, model="policy"):
    """The conversation with its reply, the tools, and that reply's id."""
    reply = (await agent.post(messages=messages, tools=tools, model=model)).raise_for_status().json()
    return [*messages, reply["choices"][0]["message"]], tools, reply["id"]


async def play(moves, store):
    async with quick_rig(store) as rig:
        agent = await rig.session(policy_models=["policy"])
        conversations = [await ask(agent, [user("Start.")], TOOLS)]
        untrained = []
        for move, pick, words, sampled in moves:
            history, tools, reply_id = conversations[-1 - pick % 3 % len(conversations)]
            messages, tools = altered(history, tools, move, pick, words)
            rig.engine.then(sampled)
            if move == "ask a helper":
                await ask(agent, messages, tools, model="judge")
            elif move == "branch":
                await ask(await rig.session(start_from={"session": agent.id, "turn": reply_id}), messages, tools)
            else:
                conversations.append(await ask(agent, messages, tools))
            if move == "leave untrained":
                untrained.append(reply_id)
        await agent.finish(untrained=untrained)
        trajectory = await agent.trajectory()
        forks = sum(count for name, count in trajectory["counters"].items() if name.startswith("fork_"))
        assert len([stream for stream in trajectory["streams"] if stream["purpose"] != "helper"]) == 1 + forks
        assert len(trajectory["untrained"]) == len(set(untrained))
        await rig.check()


@pytest.mark.slow
@settings(max_examples=40)
@given(st.lists(MOVES, min_size=4, max_size=25))
def test_exact_and_once_hold_and_every_fork_is_counted(moves):
    with tempfile.TemporaryDirectory() as store:
        asyncio.run(play(moves, Path(store)))
