"""*Exact* and *Once* hold for any sequence of appends, edits and forks."""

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
MOVES = st.tuples(
    st.sampled_from(["append", "append", "append", "edit", "rewind", "repeat", "forget reasoning", "change tools"]),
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


async def play(moves, store):
    async with quick_rig(store) as rig:
        agent = await rig.session()
        conversations = [([user("Start."), await agent.chat([user("Start.")], tools=TOOLS)], TOOLS)]
        for move, pick, words, sampled in moves:
            messages, tools = altered(*conversations[-1 - pick % 3 % len(conversations)], move, pick, words)
            rig.engine.then(sampled)
            conversations.append(([*messages, await agent.chat(messages, tools=tools)], tools))
        trajectory = await agent.trajectory()
        forks = sum(count for name, count in trajectory["counters"].items() if name.startswith("fork_"))
        assert len(trajectory["streams"]) == 1 + forks
        await rig.check()


@pytest.mark.slow
@settings(max_examples=40)
@given(st.lists(MOVES, min_size=4, max_size=25))
def test_exact_and_once_hold_and_every_fork_is_counted(moves):
    with tempfile.TemporaryDirectory() as store:
        asyncio.run(play(moves, Path(store)))
