"""What only a trainer asks of sampling: stop tokens of its own, and slime's top-p sets."""

import pytest

from tests.support.engine import KINDS
from tests.support.rig import TOOLS, call, results, user

HELLO = [user("Hello.")]


@pytest.mark.parametrize("kind", KINDS)
async def test_a_sessions_stop_token_ends_a_reply_whose_call_is_still_read(start, kind):
    rig = await start(kind=kind)
    closer = rig.model.vocabulary.added["</tool_call>"]
    agent = await rig.session(sampling={"stop_token_ids": [closer]})
    rig.engine.say(call("ls") + call("rm"), "Done.")
    reply = await agent.chat(HELLO, tools=TOOLS)
    await agent.chat([*HELLO, reply, *results(reply)], tools=TOOLS)

    assert [each["function"]["arguments"] for each in reply["tool_calls"]] == ['{"cmd": "ls"}']
    assert "</tool_call><|im_end|>\n<|im_start|>user" in rig.engine.prompt_text()
    trajectory = await agent.trajectory()
    assert [turn["finish_reason"] for turn in trajectory["turns"]] == ["stop", "stop"]
    assert trajectory["sampling"]["stop_token_ids"] == [closer]
    assert await agent.origins() == ["first"]
    await rig.check()


async def test_a_stop_token_outside_the_vocabulary_is_refused_when_the_session_is_created(rig):
    refused = await rig.http.post("/sessions", json={"sampling": {"stop_token_ids": [rig.model.vocabulary.size]}})
    assert refused.status_code == 400
    assert "outside the vocabulary" in refused.text


@pytest.mark.parametrize(
    ("is_slimes_build", "size", "convention"), [(True, 2, "after_top_p"), (False, 0, "after_temperature")]
)
async def test_top_p_sets_are_recorded_where_the_engine_gives_them(rig, is_slimes_build, size, convention):
    rig.engine.is_slimes_build = is_slimes_build
    agent = await rig.session(top_p_sets=True, sampling={"top_p": 0.95})
    rig.engine.then("Half", abort=True)
    rig.engine.say(" way.")
    await agent.chat(HELLO)

    trajectory = await agent.trajectory()
    (stream,) = trajectory["streams"]
    sampled = [token_id for each in rig.engine.log for token_id in each.ids]
    assert stream["kept_counts"] == [size * is_trained for is_trained in stream["loss_mask"]]
    assert stream["kept_ids"] == [token_id + offset for token_id in sampled for offset in range(size)]
    assert trajectory["turns"][0]["provenance"]["logprobs"] == convention
    await rig.check()
