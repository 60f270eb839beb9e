"""Each named policy has its own version, pause, salt, rollbacks and feeds, on borrowed engines or on its own."""

import asyncio
import json
import time
from contextlib import AsyncExitStack

import pytest

from recorder.errors import TokentapeError
from recorder.retention import prune
from tests.support.engine import ScriptedEngine
from tests.support.groups import names, refusal, take, whole_group
from tests.support.models import chat_model, tiny_folder
from tests.support.processes import free_port, gateway_process, tokentape_in_process
from tests.support.rig import Rig, metric, quick_rig, until, user
from trainer_bridge import Recorder, export

HELLO = [user("Hello.")]


async def follow(rig, feed, **settings):
    return (await rig.http.put(f"/feeds/{feed}", json={"policy": feed, **settings})).raise_for_status().json()


async def state(rig, policy):
    return (await rig.http.get("/policy", params={"policy": policy})).json()


async def begins(rig, name, policy):
    return (await rig.control("/groups", name=name, size=2, feed=policy, policy=policy))["begun"]


async def test_an_announced_adapter_is_sampled_until_the_next_version_and_a_begun_reply_keeps_its_own(rig):
    async def sampled(agent):
        await agent.chat(HELLO)
        return await agent.versions(), (await agent.trajectory())["turns"][-1]["provenance"]["adapter"]

    await rig.control("/policy/resume", version=5, adapter="step-5")
    rig.engine.then("Half", abort=True, gate=(slow := asyncio.Event()))
    overtaken = asyncio.create_task(sampled(await rig.session()))
    await until(lambda: rig.engine.log)
    await rig.control("/policy/resume", version=6, adapter="step-6")
    slow.set()
    assert await overtaken == (["5"], "step-5")
    await rig.control("/policy/resume")
    assert await sampled(await rig.session()) == (["6"], "step-6")
    assert await sampled(await rig.session(adapter="step-5")) == (["5"], "step-5")
    await rig.control("/policy/resume", version=7)
    assert await sampled(await rig.session()) == ([rig.engine.version], None)
    assert [call.body.get("lora_path") for call in rig.engine.log] == ["step-5", "step-5", "step-6", "step-5", None]
    assert (await rig.http.post("/policy/resume", json={"adapter": "step-8"})).status_code == 400
    await rig.check()


async def test_an_earlier_adapter_keeps_its_version_through_a_restart(tmp_path):
    async with quick_rig(tmp_path) as rig:
        for step in (5, 6):
            await rig.control("/policy/resume", version=step, adapter=f"step-{step}")
    async with quick_rig(tmp_path) as rig:
        agent = await rig.session(adapter="step-5")
        await agent.chat(HELLO)
        assert await agent.versions() == ["5"]


async def test_two_adapters_have_their_own_versions_and_salts(rig):
    async def sample(policy):
        agent = await rig.session(policy=policy, adapter=f"{policy}-lora")
        await agent.chat(HELLO)
        assert (await agent.trajectory())["policy"] == policy
        assert rig.engine.log[-1].body["lora_path"] == f"{policy}-lora"
        return await agent.versions(), rig.engine.log[-1].body["cache_salt"]

    assert (await sample("solver"))[0] == [None], "the engine's label is not the adapter's version"
    await rig.control("/policy/resume", policy="solver", version=7)
    await rig.control("/policy/resume", policy="critic", version=7)
    solver, critic = await sample("solver"), await sample("critic")
    assert solver[0] == critic[0] == ["7"] and solver[1] != critic[1]

    await rig.control("/policy/resume", policy="solver", version=8)
    versions, salt = await sample("solver")
    assert versions == ["8"] and salt != solver[1]
    assert await sample("critic") == critic
    assert [(await state(rig, name))["version"] for name in ("solver", "critic", "default")] == ["8", "7", None]

    await rig.control("/policy/resume")  # The weights under the adapters may have changed.
    assert (await sample("critic"))[1] != critic[1]
    await rig.check()


@pytest.mark.parametrize(("paused", "other"), [("critic", "default"), ("default", "critic"), ("critic", "solver")])
async def test_a_pause_holds_only_its_own_policy_and_stops_only_its_clocks(rig, paused, other):
    held, served = await rig.session(policy=paused), await rig.session(policy=other)
    rig.engine.say("Slow.", gate=(slow := asyncio.Event()))
    running = asyncio.create_task(served.chat(HELLO))
    await until(lambda: rig.engine.log)
    assert (await rig.control("/policy/pause", policy=paused, wait=True))["running"] == 0

    waiting = asyncio.create_task(held.chat(HELLO))
    slow.set()
    await served.chat([*HELLO, await running, user("More.")])
    assert not waiting.done() and len(rig.engine.log) == 2
    assert await held.uncharged() > 0 == await served.uncharged()

    await rig.control("/policy/resume", policy=paused, version=1)
    await waiting
    assert await held.versions() == ["1"]


async def test_a_policy_keeps_to_its_own_engines(start):
    rig = await start(engine_patience=0.05)
    critic, usual = await rig.session(policy="critic"), await rig.session()
    await rig.control("/policy/pause", policy="critic")
    held = asyncio.create_task(critic.chat(HELLO))
    await until(lambda: metric(rig, "running_turns"))
    own = await rig.another_engine(policy="critic")
    own.version = "40"
    await rig.control("/policy/resume", policy="critic")
    await held
    await usual.chat(HELLO)
    assert (await critic.engines(), await critic.versions()) == ([own.url], ["40"])
    assert await usual.engines() == [rig.engine.url]
    assert [(each["url"], each["policy"]) for each in (await state(rig, "critic"))["engines"]] == [(own.url, "critic")]
    assert (await refusal(rig, "/engines", url=own.url))[0] == 409

    await rig.http.delete("/engines", params={"url": own.url})
    assert (await critic.post(messages=[user("Again.")])).status_code == 503, "other weights must not stand in"
    await usual.chat([user("Again.")])
    await rig.check()


async def test_an_engine_that_is_refused_leaves_a_policy_on_the_shared_ones(rig):
    assert (await refusal(rig, "/engines", url=f"http://127.0.0.1:{free_port()}", policy="critic"))[0] >= 400
    await (await rig.session(policy="critic")).chat(HELLO)
    assert "has none" in (await refusal(rig, "/policy/resume", policy="critic", check=True))[1]


async def test_a_feed_counts_lag_rollbacks_and_room_for_its_own_policy(rig):
    await follow(rig, "solver", ahead=2)
    await follow(rig, "critic", ahead=2)
    for version in (1, 2):
        for policy in ("solver", "critic"):
            await rig.control("/policy/resume", policy=policy, version=version)
            assert await begins(rig, f"{policy}-{version}", policy)
            await whole_group(rig, f"{policy}-{version}", policy=policy)
    await whole_group(rig, "usual")
    assert not await begins(rig, "solver-3", "solver")

    await rig.control("/policy/resume", policy="critic", version=1)
    await rig.control("/policy/resume", policy="solver", version=3)
    solvers, critics = await take(rig, feed="solver", max_lag=1), await take(rig, feed="critic", max_lag=1)
    assert (names(solvers), solvers["skipped"]) == (["solver-2"], {"stale": 1})
    assert (names(critics), critics["skipped"]) == (["critic-1"], {"rolled_back": 1})
    assert names(await take(rig)) == ["usual"]
    assert export(rig.store, rig.store / "rows.jsonl").groups == 4
    flags = ("--policy", "solver", "-o", rig.store / "solver.jsonl")
    assert (await asyncio.to_thread(tokentape_in_process, "export", rig.store, *flags)).exit_code == 0
    assert [json.loads(row)["policy"] for row in (rig.store / "solver.jsonl").read_text().splitlines()] == [
        "solver"
    ] * 4

    assert "another store or policy" in (await refusal(rig, "/feeds/critic/commit", position=solvers["position"]))[1]
    committed = await rig.control("/feeds/solver/commit", position=solvers["position"])
    assert (committed["backlog"], committed["policy"]) == (0, "solver")
    assert await begins(rig, "solver-3", "solver")
    assert [(await rig.http.get(f"/feeds/{name}")).json()["begun"] for name in ("solver", "critic")] == [1, 2]
    assert (await asyncio.to_thread(prune, rig.store, time.time(), committed=True)).sessions == 4
    assert names(await take(rig, feed="critic")) == ["critic-1"]


async def test_what_would_mix_two_policies_is_refused(rig):
    await whole_group(rig, "first", policy="critic")
    await rig.session(group="mixed")
    assert (await refusal(rig, "/sessions", group="mixed", policy="critic"))[0] == 409
    async with Recorder.connect(rig.url) as recorder:
        batch = await recorder.feed("critic", policy="critic").take(1)
        assert batch.groups[0].members[0].trajectory.policy == "critic"
        await batch.commit()
        with pytest.raises(TokentapeError, match="follows the policy critic"):
            await recorder.feed("critic", policy="solver").take(1)
        with pytest.raises(TokentapeError, match="would never get a group of default"):
            async with recorder.group(2, feed="critic"):
                pass


async def test_a_pause_is_not_charged_after_a_restart(tmp_path):
    async with quick_rig(tmp_path) as rig:
        critic, usual = await rig.session(policy="critic"), await rig.session()
        await rig.control("/policy/pause", policy="critic")
        await asyncio.sleep(0.2)
    async with quick_rig(tmp_path) as rig:
        critic.rig = usual.rig = rig
        assert (await state(rig, "critic"))["paused"] and not (await state(rig, "default"))["paused"]
        assert await critic.uncharged() >= await usual.uncharged() + 0.2


@pytest.mark.slow
async def test_workers_follow_each_policy_through_a_restart(tmp_path):
    async with AsyncExitStack() as stack:
        vocabulary = chat_model(tiny_folder()).vocabulary
        shared, own = [
            await stack.enter_async_context(ScriptedEngine(vocabulary, "vllm-completions").serving()) for _ in range(2)
        ]
        rig, port = Rig(stack, shared, tmp_path / "tape"), free_port()
        rig.attach(f"http://127.0.0.1:{port}")
        recorder = await stack.enter_async_context(Recorder.connect(rig.url))
        flags = ("--model", tiny_folder(), "--engine", shared.url, "--workers", 2)

        async def play(policy, name):
            async with recorder.group(1, name=f"{policy}-{name}", policy=policy) as group, group.session() as session:
                reply = await rig.http.post(
                    f"{session.base_url}/chat/completions",
                    json={"messages": HELLO},
                    headers={"x-api-key": session.api_key},
                )
                session.reward = reply.status_code
            (turn,) = session.trajectory.turns
            return turn.versions[0].version, turn.provenance["replica"], session.base_url.split("/")[2]

        async def assert_served(policy, version, engine, names):
            played = await asyncio.gather(*(play(policy, name) for name in names))
            assert {each[:2] for each in played} == {(version, engine.url)} and len({each[2] for each in played}) == 2

        async with gateway_process(tmp_path, *flags, port=port):
            await rig.control("/engines", url=own.url, policy="critic")
            await recorder.resume(3, policy="critic")
            await recorder.resume(9, policy="solver")
            await assert_served("critic", "3", own, "abcd")
            await (await recorder.feed("critic", policy="critic").take(3)).commit()
            await recorder.pause(policy="critic")
        async with gateway_process(tmp_path, *flags, port=port):
            held = asyncio.create_task(assert_served("critic", "4", own, "mnop"))
            await assert_served("solver", "9", shared, "abcd")
            await recorder.resume(4, policy="critic")
            await held
            batch = await recorder.feed("critic").take(9, wait=0, max_lag=1)
            assert [group.name[:6] for group in batch.groups] == ["critic"] * 5
