"""Real weights that really change, and a real router."""

import asyncio
import time

import httpx
import numpy as np
import pytest
import torch
from transformers import Qwen3MoeConfig

from gateway.backends.embedded.engine import EmbeddedEngine
from gateway.errors import InvalidRequest
from gateway.server.app import running_gateway
from gateway.server.loading import load_policy
from gateway.settings import GatewaySettings
from recorder import read_trajectories
from recorder.threads import cancel_and_wait
from tests.support.agents import ask
from tests.support.models import RANDOM_SIZES, random_model
from tests.support.processes import tokentape_in_process
from tests.support.real import real_rig, three_turns
from tests.support.rig import user
from trainer_bridge import Environment, Recorder, supply_feed
from trainer_bridge.audit import audit

pytestmark = pytest.mark.slow


@pytest.fixture
def _slow_first_weights(monkeypatch):
    """Keeps even a short reply running until its update has arrived."""
    step = EmbeddedEngine._step

    def slow_step(engine):
        if engine._version == "0":
            time.sleep(0.1)
        step(engine)

    monkeypatch.setattr(EmbeddedEngine, "_step", slow_step)


@pytest.mark.usefixtures("_slow_first_weights")
async def test_each_token_passes_the_audit_under_its_own_weights_and_fails_under_the_older(tmp_path):
    old, new, store = tmp_path / "old", tmp_path / "new", tmp_path / "tape"
    random_model(old, 0), random_model(new, 1)
    async with real_rig(store, old, seed=0) as rig:
        agent = await rig.session(delivery="live")
        history = [user("Hello."), await agent.chat([user("Hello.")], max_tokens=8), user("Go on.")]
        chunks = await agent.openai.chat.completions.create(model="m", messages=history, max_tokens=200, stream=True)
        await anext(chunks)
        await rig.control("/policy/weights", path=str(new), version=1)
        assert [chunk async for chunk in chunks][-1].choices[0].finish_reason == "length"
        assert (await agent.versions(), await agent.counters()) == (
            ["0", "0", "1"], {"generation_resumed": 1, "max_tokens": 2},
        )  # fmt: skip

    assert audit(store, str(old), version="0").passed
    assert audit(store, new, version=1).passed
    assert audit(store, str(old), version="1").mean > 1
    assert "Pick that of these weights with --version" in tokentape_in_process("audit", store, "--model", new).stdout


async def test_weights_that_are_loaded_after_an_announcement_are_evaluated(tmp_path):
    async def agent(session, _):
        await ask(session, user("Hello."))
        return 1

    weights = random_model(tmp_path / "model", 0).state_dict()
    held_out = Environment("held-out", agent, ["x"], split="eval", every=2, group_size=1, sampling={"max_tokens": 2})
    async with Recorder.embedded(tmp_path / "model", store=tmp_path / "tape") as recorder:
        await recorder.resume(0)
        training = Environment("a", agent, ["x"], group_size=1, sampling={"max_tokens": 2})
        producer = asyncio.create_task(supply_feed(recorder, [training, held_out], feed="trainer"))
        await recorder.feed("trainer").take(1)
        for version in (1, 2, 3):
            await recorder.load_weights(weights, version)
        await cancel_and_wait([producer])
    sessions = [each for each in read_trajectories(tmp_path / "tape") if each.split == "eval"]
    assert sorted(each.turns[0].versions[0].version for each in sessions) == ["0", "2"]


async def test_a_state_dict_is_taken_whole_or_not_at_all(tmp_path):
    random_model(tmp_path / "old", 0)
    weights = random_model(tmp_path / "new", 1).state_dict()
    settings = GatewaySettings(model=str(tmp_path / "old"), store=tmp_path / "tape", port=0)
    policy = await load_policy(settings)
    async with running_gateway(settings, policy) as url:
        with pytest.raises(InvalidRequest, match=r"lm_head\.weight doesn't fit"):
            await policy.load_weights(weights | {"lm_head.weight": torch.zeros(1)}, "broken")
        await policy.load_weights(weights, "1")
        async with httpx.AsyncClient(base_url=url, trust_env=False) as http:
            await http.post("/sessions/s/v1/chat/completions", json={"messages": [user("Hi.")], "max_tokens": 5})
            failed = (await http.post("/policy/resume", json={"version": 1, "check": True})).json()["failed"]
    await policy.close()
    assert audit(tmp_path / "tape", str(tmp_path / "new"), version="1").passed
    assert "degenerate" in failed["embedded"]


async def test_routed_experts_kept_sets_and_top_logprobs_are_the_models_own(tmp_path):
    config = Qwen3MoeConfig(**RANDOM_SIZES, num_experts=8, num_experts_per_tok=2, moe_intermediate_size=16)
    network = random_model(tmp_path / "moe", 0, config)
    async with real_rig(tmp_path / "tape", tmp_path / "moe", seed=0, device="cpu") as rig:
        options = {"routed_experts": True, "kept_tokens": True, "top_logprobs": 3, "sampling": {"top_k": 4}}
        await asyncio.gather(*[three_turns(await rig.session(**options), stream=False) for _ in range(3)])

    for trajectory in read_trajectories(tmp_path / "tape"):
        (stream,), replay = trajectory.streams, trajectory.streams[0].replay
        with torch.inference_mode():
            output = network(torch.tensor(stream.token_ids[None, :-1], dtype=torch.long), output_router_logits=True)
        chosen = torch.stack(output.router_logits, dim=1).topk(2).indices
        assert np.array_equal(replay["routed_experts"], chosen)
        assert (len(np.unique(replay["routed_experts"])), replay["routed_experts_gaps"].size) == (8, 0)

        trained = stream.loss_mask == 1
        best = output.logits[0, trained[1:]].log_softmax(-1).topk(4)
        assert np.array_equal(replay["top_ids"][trained], best.indices[:, :3])
        assert np.allclose(replay["top_logprobs"][trained], best.values[:, :3], atol=1e-3)
        assert np.array_equal(replay["kept_ids"].reshape(-1, 4), best.indices.sort().values)
        assert (replay["top_ids"][~trained] == -1).all()
