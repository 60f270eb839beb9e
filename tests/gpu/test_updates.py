"""Other weights are loaded under running sessions, with and without a flush of the cache."""

import asyncio

import httpx
import pytest

from tests.gpu.conftest import given
from tests.support.rig import until, user
from trainer_bridge.audit import audit

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(1800)]

TASK = "A long task, which every member of the group shares. " * 40


async def load(url, weights, version, mode, flush):
    """vLLM needs VLLM_SERVER_DEV_MODE=1 for this. `mode` is `abort` or `keep`."""
    async with httpx.AsyncClient(base_url=url, trust_env=False, timeout=600) as engine:
        if (await engine.get("/v1/models")).json()["data"][0]["owned_by"] == "sglang":
            steps = {
                "/pause_generation": {"mode": "in_place" if mode == "keep" else mode},
                "/update_weights_from_disk": {"model_path": weights, "weight_version": version, "flush_cache": flush},
                "/continue_generation": {},
            }
        else:
            steps = {
                f"/pause?mode={mode}&clear_cache={flush}": {},
                "/collective_rpc": {"method": "reload_weights", "kwargs": {"weights_path": weights}},
                "/update_weight_version": {"new_version": version},
                "/resume": {},
            }
        for path, body in steps.items():
            response = await engine.post(path, json=body)
            assert response.is_success or path == "/update_weight_version", response.text  # Older releases have none.


async def converse(agent, has_updated):
    messages = []
    turns_after = 0
    while turns_after < 2:
        turns_after += has_updated.is_set()
        messages.append(user(f"{TASK} Step {len(messages)}."))
        messages.append(await agent.chat(messages))


@pytest.mark.parametrize(("mode", "flush"), [("abort", True), ("abort", False), ("keep", False)])
async def test_each_token_is_what_its_own_version_gives(rig, served, mode, flush):
    updated = given("UPDATED_MODEL", "other weights of the same model, in a folder that the engine can read")
    old, new = f"{mode}-{flush}-old", f"{mode}-{flush}-new"

    async def update(weights, version):
        await rig.control("/policy/pause")
        await load(served.url, weights, version, mode, flush)
        await rig.control("/policy/resume", version=version)

    async def is_under_load():
        return len(await agents[-1].engines()) >= 2 and (await rig.http.get("/policy")).json()["running"] >= 4

    await update(served.model, old)
    has_updated = asyncio.Event()
    caches = ["keep"] * 2 + ["recompute"] * 10
    agents = [await rig.session(sampling={"max_tokens": 24 + 4 * n}, stale_cache=each) for n, each in enumerate(caches)]
    talking = asyncio.gather(*(converse(agent, has_updated) for agent in agents))
    try:
        await until(is_under_load, seconds=600)
        await update(updated, new)
        has_updated.set()
        await talking
    finally:
        await update(served.model, "restored")

    for agent, cache in zip(agents, caches, strict=True):
        trajectory = await agent.trajectory()
        versions = await agent.versions()
        assert (len(trajectory["streams"]), versions[0], versions[-1]) == (1, old, new)
        assert trajectory["turns"][-1]["provenance"].get("stale_cache", False) == (cache == "keep")
    for version, weights in ((old, served.model), (new, updated)):
        result = await asyncio.to_thread(audit, rig.store, weights, version=version)
        print(f"\n{version}: {result.tokens} tokens, mean {result.mean:.3f}, largest {result.largest:.2f}")
        assert result.passed
    crossed = await asyncio.to_thread(audit, rig.store, served.model, version=new)
    print(f"\n{new} on the old weights: mean {crossed.mean:.3f}, largest {crossed.largest:.2f}")
    assert crossed.mean > 2 * result.mean, "The two sets of weights are too alike to prove anything."
