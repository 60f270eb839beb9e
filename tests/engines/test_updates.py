"""The version changes under running sessions, in each way that the real engines offer."""

import asyncio
import os
import signal
from contextlib import asynccontextmanager
from functools import partial

import aiohttp
import httpx
import pytest
from aiohttp import web

from tests.engines.conftest import running_server
from tests.support.models import smol_folder
from tests.support.processes import tokentape
from tests.support.real import real_rig
from tests.support.rig import until, user
from tests.support.stacks import ROUTERS, running_router
from trainer_bridge.audit import audit

pytestmark = [pytest.mark.engines, pytest.mark.timeout(1200)]

MODES = {"sglang": ("abort", "in_place", "retract"), "vllm": ("abort", "keep", "wait")}


@asynccontextmanager
async def witness(url):
    """A relay in front of the engine. Gives its address, and the engine's version for each (ids so far, logprob)."""
    versions = {}

    async def relay(request):
        call = client.request(request.method, url + request.path_qs, data=await request.read(), headers=JSON)
        async with call as response:
            body = await response.read()
            if response.status == 200 and request.path.endswith("/generate"):
                versions.update(labelled_tokens(await request.json(), await response.json()))
        return web.Response(body=body, status=response.status)

    app = web.Application()
    app.add_routes([web.route("*", "/{path:.*}", relay)])
    runner = web.AppRunner(app)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(force_close=True)) as client:
        yield f"http://127.0.0.1:{runner.addresses[0][1]}", versions
    await runner.cleanup()


JSON = {"Content-Type": "application/json"}


def labelled_tokens(call, answer):
    if meta := answer.get("meta_info"):
        prompt, labels = call["input_ids"], meta.get("weight_versions")
        tokens = [(token_id, logprob) for logprob, token_id, _ in meta.get("output_token_logprobs", ())]
    else:
        (choice,) = answer["choices"]
        prompt, labels = call["token_ids"], choice.get("weight_versions")
        tokens = [(each["token_id"], each["logprob"]) for each in choice["logprobs"]["content"]]
    keys, ids = [], tuple(prompt)
    for token_id, logprob in tokens:
        ids += (token_id,)
        keys.append((ids, logprob))
    return {keys[at]: s["version"] for s in labels or () for at in range(s["start"], s["end"])}


async def update(name, url, mode, version):
    steps = {
        "sglang": [
            ("/pause_generation", {"mode": mode}),
            ("/update_weight_version", {"new_version": version, "abort_all_requests": False}),
            ("/continue_generation", {}),
        ],
        "vllm": [(f"/pause?mode={mode}", {}), ("/update_weight_version", {"new_version": version}), ("/resume", {})],
    }
    headers = {"Authorization": "Bearer test-admin"}
    async with httpx.AsyncClient(base_url=url, headers=headers, trust_env=False, timeout=300) as engine:
        for path, body in steps[name]:
            (await engine.post(path, json=body)).raise_for_status()


async def converse(agent, topic, done):
    messages = []
    while len(messages) < 6 or not done.is_set():
        messages.append(user(f"Tell a long story about {topic} dragons."))
        messages.append(await agent.chat(messages))


async def is_sampling(rig):
    return (await rig.http.get("/policy")).json()["running"] >= 4


@pytest.mark.parametrize("way", range(3))
async def test_eight_sessions_live_through_three_updates(server, tmp_path, way):
    name, url = server
    if name not in MODES:
        pytest.skip("This server runs without the development routes that pause it.")
    mode, done = MODES[name][way], asyncio.Event()
    async with witness(url) as (relay, engines_versions), real_rig(tmp_path, engines=(relay,)) as rig:
        agents = [await rig.session(sampling={"temperature": t, "max_tokens": 16}) for t in (1, 0.7) * 4]
        talking = asyncio.gather(*(converse(agent, n + 2, done) for n, agent in enumerate(agents)))
        for step in range(1, 4):
            await until(lambda: is_sampling(rig))
            await asyncio.sleep(2.5)
            await rig.control("/policy/pause")
            await update(name, url, mode, version := f"{way + 1}{step}")
            assert (await rig.control("/policy/resume", version=version, check=step == 3))["failed"] == {}
        await asyncio.sleep(1)
        done.set()
        await talking
        trajectories = await rig.trajectories()

    spans = [(s, span) for trajectory in trajectories for s in trajectory["streams"] for span in s["versions"]]
    assert [len(trajectory["streams"]) for trajectory in trajectories] == [1] * 8
    assert {span["version"] for _, span in spans} >= {f"{way + 1}{step}" for step in range(1, 4)}
    for stream, span in spans:
        ids, logprobs = tuple(stream["token_ids"]), stream["logprobs"]
        keys = ((ids[: at + 1], logprobs[at]) for at in range(span["start"], span["end"]))
        assert {engines_versions[key] for key in keys} == {span["version"]}
    split_turns = len(spans) - sum(len(trajectory["turns"]) for trajectory in trajectories)
    assert (split_turns > 0) == (mode != "wait")
    result = audit(tmp_path, str(smol_folder()))
    print(f"\n{name} {mode}: {result.tokens} tokens, {split_turns} changes inside a turn, largest {result.largest:.1e}")
    assert result.largest < 1e-3


@pytest.mark.parametrize("router", ROUTERS)
async def test_sessions_behind_a_router_live_through_an_update_and_pass_the_audit(server, tmp_path, router):
    name, url = server
    if name != "sglang" and (name, router) != ("vllm", "vllm-router"):
        pytest.skip("Only vllm-router carries token ids to vLLM, and only one of the two servers can be updated.")
    old, new, done = f"{router}-1", f"{router}-2", asyncio.Event()
    await update(name, url, "abort", old)
    async with running_router(router, [url], tmp_path) as front, real_rig(tmp_path / "tape", engines=(front,)) as rig:
        agents = [await rig.session(sampling={"temperature": t, "max_tokens": 12}) for t in (1, 0.7) * 2]
        talking = asyncio.gather(*(converse(agent, n + 2, done) for n, agent in enumerate(agents)))
        await until(agents[0].engines, seconds=300)
        await until(lambda: is_sampling(rig), seconds=300)
        await rig.control("/policy/pause")
        await update(name, url, "abort", new)
        assert (await rig.control("/policy/resume", version=new, check=True))["failed"] == {}
        done.set()
        await talking
        assert [await agent.origins() for agent in agents] == [["first"]] * 4
        versions = await agents[0].versions()
        assert (versions[0], versions[-1], set(versions)) == (old, new, {old, new})
        overflow = await (await rig.session()).post(messages=[user("a " * 2100)])
        assert "maximum context length is 2048" in overflow.text

        flags = ("--model", smol_folder(), "--engine", front)
        checked = await asyncio.to_thread(tokentape, "check", *flags)
        print(checked.stdout)
        assert (checked.returncode, router in checked.stdout) == (0, True)
        scored = await asyncio.to_thread(tokentape, "audit", rig.store, *flags, "--dtype", "float32")
        can_score = (name, router) != ("sglang", "vllm-router")
        assert (scored.returncode == 0, "logprob_start_len" in scored.stderr) == (can_score, not can_score), scored
    result = audit(tmp_path / "tape", str(smol_folder()), dtype="float32")
    print(f"\n{name} behind {router}: {result.tokens} tokens, mean {result.mean:.1e}, largest {result.largest:.1e}")
    assert result.largest < 1e-3


async def has_served(agents, url):
    engines = await asyncio.gather(*(agent.engines() for agent in agents))
    return any(url in each for each in engines)


def test_killing_one_of_two_engines_loses_no_session(server, tmp_path):
    if server[0] != "vllm":
        pytest.skip("Once is enough: the engine that is killed is SGLang, and vLLM takes over.")

    async def run(doomed_url, doomed):
        async with real_rig(tmp_path / "tape", engines=(doomed_url, server[1])) as rig:
            agents, done = [await rig.session(sampling={"max_tokens": 24}) for _ in range(4)], asyncio.Event()
            done.set()
            talking = asyncio.gather(*(converse(agent, n + 2, done) for n, agent in enumerate(agents)))
            await until(partial(has_served, agents, doomed_url), seconds=120)
            os.killpg(doomed.pid, signal.SIGKILL)
            await talking
            assert [await agent.origins() for agent in agents] == [["first"]] * 4
            moves = [await agent.engines() for agent in agents]
            assert doomed_url in {replicas[0] for replicas in moves}
            assert {replicas[-1] for replicas in moves} == {server[1]}

    with running_server("sglang", tmp_path) as doomed:
        asyncio.run(run(*doomed))
    assert audit(tmp_path / "tape", str(smol_folder())).largest < 1e-3
