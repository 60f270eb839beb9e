"""Routed experts and kept sets, as the servers send them."""

from dataclasses import replace

import numpy as np
import pyarrow.parquet as pq
import pytest
import safetensors.numpy

from tests.support.models import model_from, qwen3
from tests.support.rig import user
from trainer_bridge import export

HELLO = [user("Hello.")]


@pytest.fixture(scope="module")
def model():
    return model_from(replace(qwen3().files, expert_shape=(3, 2)))


@pytest.fixture(params=["sglang", "vllm"])
async def rig(request, start, model):
    return await start(kind=request.param, model=model)


def routes(expert, start=0):
    return lambda prompt, ids: np.full((len(prompt) + len(ids) - 1 - start, 3, 2), expert)


def asked_from(call):
    return call.body.get("routed_experts_start_len") or call.params.get("routed_experts_prompt_start", 0)


async def test_a_turn_keeps_its_own_routed_experts_and_a_gap_is_flagged(rig, tmp_path):
    agent, messages = await rig.session(routed_experts=True), HELLO
    for experts in (routes(1), routes(2), None, routes(4)):  # Each reports every position, as if it had not been told.
        rig.engine.say("Some words.", experts=experts)
        messages = [*messages, await agent.chat(messages), user("More.")]
    trajectory = await agent.trajectory()
    (stream,), (first, second, third, last) = trajectory["streams"], (turn["end"] - 1 for turn in trajectory["turns"])

    assert [asked_from(call) for call in rig.engine.log] == [0, first, second, third]
    expected = [1] * first + [2] * (second - first) + [-1] * (third - second) + [4] * (last - third)
    assert stream["routed_experts"] == [[[expert] * 2] * 3 for expert in expected]
    assert (stream["routed_experts_gaps"], trajectory["counters"]) == ([[second, third]], {"routed_experts_missing": 1})

    await agent.finish(reward=1)
    await (plain := await rig.session()).chat(HELLO)
    await plain.finish(reward=1)
    export(rig.store, tmp_path / "rows.parquet")
    exported = pq.read_table(tmp_path / "rows.parquet").to_pydict()
    assert exported["routed_experts"] == [stream["routed_experts"], None]
    assert exported["routed_experts_gaps"] == [[[second, third]], None]
    packed = await rig.http.get(f"/sessions/{agent.id}", headers={"Accept": "application/x-safetensors"})
    assert safetensors.numpy.load(packed.content)["streams.0.routed_experts"].tolist() == stream["routed_experts"]
    await rig.check()


async def test_a_resumed_reply_asks_only_for_the_rest_and_each_fork_has_the_shared_routes(rig):
    agent = await rig.session(routed_experts=True)
    rig.engine.then("One two", abort=True, experts=routes(1))
    rig.engine.say(" three.", experts=lambda prompt, ids: routes(2, len(prompt) - 1)(prompt, ids))
    rig.engine.say("A.", "B.", experts=routes(3))
    history = [*HELLO, await agent.chat(HELLO)]
    for question in ("A?", "B?"):
        await agent.chat([*history, user(question)])
    joined = len(rig.engine.log[1].prompt) - 1
    assert asked_from(rig.engine.log[1]) == joined
    for stream in (await agent.trajectory())["streams"]:
        assert [position[0][0] for position in stream["routed_experts"]][joined - 1 : joined + 4] == [1, 2, 2, 2, 3]
        assert (len(stream["routed_experts"]), stream["routed_experts_gaps"]) == (len(stream["token_ids"]) - 1, [])
    await rig.check()


@pytest.mark.parametrize(
    ("options", "step", "cause"),
    [
        ({"routed_experts": True}, {}, "--enable-return-routed-experts"),
        ({"routed_experts": True}, {"experts": routes(1, start=2)}, "routed experts shaped"),
        ({"kept_tokens": True, "sampling": {"top_k": 2}}, {}, "kept_tokens"),
        ({"top_logprobs": 2}, {}, "top_logprobs"),
    ],
)
async def test_an_engine_that_ignores_an_option_is_an_error(rig, options, step, cause):
    rig.engine.say("Hi.", **step)
    response = await (await rig.session(**options)).post(messages=HELLO)
    assert (response.status_code, cause in response.text) == (502, True)
    await rig.check(untrained=[0])


async def test_kept_sets_line_up_with_the_trained_tokens(rig):
    assert "top_k" in (await rig.http.post("/sessions", json={"kept_tokens": True})).text
    agent = await rig.session(kept_tokens=True, sampling={"top_k": 2})
    rig.engine.say("One.", "Two.", kept=True)
    await agent.chat([*HELLO, await agent.chat(HELLO), user("More.")])
    (stream,) = (await agent.trajectory())["streams"]
    assert stream["kept_counts"] == [2 * trained for trained in stream["loss_mask"]]
    assert stream["kept_ids"][::2] == [token_id for call in rig.engine.log for token_id in call.ids]
    await rig.check()
