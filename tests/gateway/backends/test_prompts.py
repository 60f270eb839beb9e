"""The JSON that is kept of a session's last prompt never stands for other ids."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.backends.prompts import PromptWriter
from recorder.encoding import encode_json
from recorder.turn import pack_ids
from tests.support.rig import user

IDS = st.lists(st.sampled_from([0, 1, 256, 151_643]), max_size=3)


@given(st.lists(st.tuples(st.sampled_from("ab"), st.integers(0, 9), IDS)))
def test_a_prompt_is_written_as_it_is_whatever_came_before(calls):
    writer = PromptWriter()
    prompt = []
    for session_id, kept, added in calls:
        prompt = prompt[:kept] + added
        assert json.loads(encode_json(writer.json(session_id, pack_ids(prompt)))) == prompt


def test_a_prompt_that_has_grown_many_times_is_written_as_it_is():
    writer = PromptWriter()
    for length in range(0, 200, 2):
        assert json.loads(encode_json(writer.json("a", pack_ids(range(length))))) == list(range(length))


@pytest.mark.parametrize("kind", ["sglang", "vllm"])
async def test_nothing_is_kept_of_a_finished_sessions_prompt(start, monkeypatch, kind):
    writer = PromptWriter()
    monkeypatch.setattr("gateway.backends.base.PromptWriter", lambda: writer)
    agent = await (await start(kind=kind)).session()
    await agent.chat([user("Hello.")])
    assert agent.id in writer._last
    await agent.finish(reward=1)
    assert agent.id not in writer._last
