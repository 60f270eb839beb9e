"""While no engine can serve, calls are held, and nobody's clock runs."""

import asyncio
import socket
from contextlib import AsyncExitStack

import httpx
import pytest

from gateway.backends import http
from gateway.server.app import running_gateway
from gateway.server.loading import load_policy
from gateway.settings import GatewaySettings
from recorder import TokentapeError
from tests.support.engine import ScriptedEngine, Step
from tests.support.models import qwen3
from tests.support.processes import free_port
from tests.support.rig import Rig, quick_rig, until, user

pytestmark = pytest.mark.slow

HELLO = [user("Hello.")]
SIDE = {"X-Tokentape-Purpose": "side_call"}


@pytest.fixture
def quick_probes(monkeypatch):
    monkeypatch.setattr("gateway.backends.watch.SILENCE_SECONDS", 0.1)
    monkeypatch.setattr("gateway.backends.watch.MOVE_SECONDS", 0.3)
    monkeypatch.setattr("gateway.backends.probes.PING_SECONDS", 0.5)


async def statuses(rig):
    return [(await rig.http.get(path)).status_code for path in ("/live", "/health", "/ready")]


async def until_not_ready(rig):
    async def is_not_ready():
        return (await rig.http.get("/ready")).status_code == 503

    await until(is_not_ready)
    return (await rig.http.get("/ready")).json()["cause"]


async def going_on(agent):
    return [*HELLO, await agent.chat(HELLO), user("More.")]


async def frozen_under(rig, request):
    """Freezes the first engine once the request has reached it, and waits until the gateway has noticed."""

    async def is_down():
        return (await rig.http.get("/policy")).json()["engines"][0]["problem"]

    rig.engine.say("Done.", gate=rig.engine.thawed, damage=lambda *_: rig.engine.thawed.clear())
    asking = asyncio.create_task(request)
    await until(lambda: not rig.engine.script)
    await until(is_down)
    return asking


def port_of(engine):
    return int(engine.url.rpartition(":")[2])


@pytest.mark.parametrize("status", [429, 500, 502, 503, 504])
async def test_an_engine_that_fails_every_route_gives_slow_replies_and_meets_no_stampede(rig, status):
    agents = [await rig.session() for _ in range(16)]
    rig.engine.failing_with = status
    asking = [asyncio.create_task(agent.chat(HELLO)) for agent in agents]
    assert str(status) in await until_not_ready(rig)
    await asyncio.sleep(0.3)
    before = rig.engine.requests
    began = asyncio.get_running_loop().time()
    await asyncio.sleep(0.5)
    rounds = (asyncio.get_running_loop().time() - began) / 0.05
    assert rig.engine.requests - before <= rounds + 2  # One probe for each round, and none from the held calls.
    assert await statuses(rig) == [200, 200, 503]
    assert not any(request.done() for request in asking)

    rig.engine.failing_with = None
    await asyncio.gather(*asking)
    assert await statuses(rig) == [200, 200, 200]
    assert await agents[0].uncharged() >= 0.8
    assert {await agent.verdict() for agent in agents} == {("completed", None)}
    await rig.check()


async def test_an_engine_that_comes_back_with_a_shorter_context_is_asked_for_what_fits(rig, agent):
    await rig.engine.stack.aclose()
    asking = asyncio.create_task(agent.chat(HELLO))
    assert "doesn't answer" in await until_not_ready(rig)
    rig.engine.context_length = 500
    async with rig.engine.serving(port_of(rig.engine)):
        await asking
    (call,) = rig.engine.log
    assert len(call.prompt) + call.params["max_new_tokens"] == 500
    await rig.check()


async def test_the_context_length_follows_the_engines_that_are_in_the_pool(rig, agent):
    async def context_length():
        return (await rig.http.get(f"{agent.url}/models")).json()["data"][0]["max_model_len"]

    async with ScriptedEngine(rig.engine.vocabulary, context_length=500).serving() as small:
        await rig.control("/engines", url=small.url)
        assert await context_length() == 500
        await rig.http.delete("/engines", params={"url": small.url})
        assert await context_length() == 200_000


@pytest.mark.parametrize("fault", ["refuses", "answers 503", "fails only real calls", "freezes"])
async def test_an_outage_that_outlasts_the_patience_aborts(start, quick_probes, fault):
    rig = await start(engine_patience=0.4)
    agent = await rig.session()
    history = await going_on(agent)
    if fault == "refuses":
        await rig.engine.stack.aclose()
    elif fault == "answers 503":
        rig.engine.failing_with = 503
    elif fault == "fails only real calls":
        rig.engine.improvise = lambda _: Step("Busy", status=429)
    else:
        rig.engine.thawed.clear()
    response = await agent.post(messages=history)
    assert (response.status_code, "--engine-patience" in response.text) == (503, True)
    assert await agent.verdict(agent_failed=True, reason="InternalServerError") == ("aborted", "engine_failed")


async def test_a_pause_uses_up_no_patience(start):
    rig = await start(engine_patience=0.3)
    agent = await rig.session()
    await rig.control("/policy/pause")
    assert "paused" in await until_not_ready(rig)
    rig.engine.failing_with = 503
    asking = asyncio.create_task(agent.chat(HELLO))
    await asyncio.sleep(0.6)
    rig.engine.failing_with = None
    await rig.control("/policy/resume")
    await asking


async def test_a_500_from_a_healthy_engine_gets_a_few_tries_and_holds_nobody(rig, agent):
    rig.engine.improvise = lambda _: Step("Bad luck", status=500)
    before = await agent.uncharged()
    assert (await agent.post(messages=HELLO)).status_code == 503
    assert (len(rig.engine.log), await statuses(rig)) == (4, [200, 200, 200])
    assert await agent.uncharged() == before


async def test_a_freeze_is_an_outage_from_when_the_silence_began_and_the_call_outlasts_it(rig, agent, quick_probes):
    await rig.control("/policy/resume")  # The watch takes up the shorter times.
    rig.engine.thawed.clear()
    asking = asyncio.create_task(agent.chat(HELLO))
    assert "health probe" in await until_not_ready(rig)
    assert await agent.uncharged() >= 0.5
    rig.engine.thawed.set()
    await asking
    assert await agent.counters() == {}
    await rig.check()


async def test_a_long_reply_from_an_engine_that_answers_its_probes_is_charged(quick_probes, rig, agent):
    history = await going_on(agent)
    rig.engine.say("Rambling.", gate=asyncio.Event())
    before = rig.engine.requests
    asking = asyncio.create_task(agent.post(messages=history))
    await until(lambda: rig.engine.requests > before + 3)
    assert await agent.uncharged() == 0
    assert await agent.verdict(hit_limit=True, reason="time_limit") == ("truncated", "time_limit")
    await asking


@pytest.mark.parametrize("ended_by", ["time limit", "hang-up"])
async def test_an_episode_that_ends_in_a_freeze_not_yet_noticed_is_aborted(rig, agent, monkeypatch, ended_by):
    monkeypatch.setattr("gateway.backends.probes.PING_SECONDS", 0.3)
    history = await going_on(agent)
    before = rig.engine.requests
    rig.engine.thawed.clear()
    asking = asyncio.create_task(agent.post(messages=history))
    await until(lambda: rig.engine.requests > before)
    if ended_by == "hang-up":
        asking.cancel()
        await until(lambda: rig.engine.requests > before + 1)
    assert await agent.verdict(hit_limit=ended_by == "time limit") == ("aborted", "hang_up_while_held")
    await asyncio.wait([asking])


async def test_a_call_on_a_frozen_engine_moves_to_another_and_the_lost_time_is_given_back(quick_probes, rig, agent):
    history = await going_on(agent)
    second = await rig.another_engine()
    rig.engine.thawed.clear()
    await agent.chat(history)
    assert await agent.engines() == [rig.engine.url, second.url]
    assert await agent.uncharged() >= 0.5
    await rig.check()


async def started_on(stack, url, store, monkeypatch):
    monkeypatch.setattr("gateway.server.loading._load_model", lambda *_: qwen3())
    settings = GatewaySettings(model="m", engines=(url,), store=store, port=0)
    policy = await load_policy(settings)
    stack.push_async_callback(policy.close)
    return await stack.enter_async_context(running_gateway(settings, policy))


async def test_a_gateway_starts_without_its_engine_and_serves_once_that_is_up(tmp_path, monkeypatch):
    async with AsyncExitStack() as stack:
        port = free_port()
        rig = Rig(stack, ScriptedEngine(qwen3().vocabulary), tmp_path)
        rig.attach(await started_on(stack, f"http://127.0.0.1:{port}", tmp_path, monkeypatch))
        agent = await rig.session()
        asking = asyncio.create_task(agent.chat(HELLO))
        assert await statuses(rig) == [200, 503, 503]
        assert f"127.0.0.1:{port}" in await until_not_ready(rig)
        assert await (await rig.session()).verdict() == ("aborted", "no_trained_tokens")
        async with rig.engine.serving(port):
            await asking
            assert await statuses(rig) == [200, 200, 200]
        assert (await agent.trajectory())["turns"][0]["provenance"]["logprobs"] == "after_temperature"


async def test_an_engine_that_is_there_and_cannot_be_used_stops_the_start(tmp_path, monkeypatch):
    async with AsyncExitStack() as stack, ScriptedEngine(qwen3().vocabulary).serving() as engine:
        engine.failing_with = 401
        with pytest.raises(TokentapeError, match="--engine-key"):
            await started_on(stack, engine.url, tmp_path, monkeypatch)


async def test_connections_to_an_engine_are_kept_alive(start, monkeypatch):
    made = []
    factory = http._kept_alive_socket
    monkeypatch.setattr(http, "_kept_alive_socket", lambda address: made.append(factory(address)) or made[-1])
    await start()
    assert made[-1].getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
    assert made[-1].getsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE) == 30


async def test_a_freeze_of_one_engine_of_two_is_given_back_to_the_sessions_on_it(quick_probes, rig, agent, monkeypatch):
    monkeypatch.setattr("gateway.backends.watch.MOVE_SECONDS", 60)
    history = await going_on(agent)
    await rig.another_engine()
    main = await frozen_under(rig, agent.chat(history))
    await asyncio.sleep(1.5)
    rig.engine.thawed.set()
    await main
    assert await agent.uncharged() > 1.5


async def test_a_call_left_on_a_frozen_engine_is_excused_although_its_session_has_moved(
    quick_probes, rig, agent, monkeypatch
):
    monkeypatch.setattr("gateway.backends.watch.MOVE_SECONDS", 60)
    history = await going_on(agent)
    await rig.another_engine()
    main = await frozen_under(rig, agent.post(messages=history))
    await agent.chat([user("Title?")], headers=SIDE)
    verdict = await agent.verdict(hit_limit=True, reason="time_limit")
    await main
    assert verdict == ("aborted", "hang_up_while_held")


async def test_a_time_limit_that_falls_while_a_failed_engine_is_probed_aborts(rig, agent):
    history = await going_on(agent)

    def dying(_):
        rig.engine.thawed.clear()
        return Step("CUDA error", status=500)

    rig.engine.improvise = dying
    n = rig.engine.requests
    main = asyncio.create_task(agent.post(messages=history))
    await until(lambda: rig.engine.requests > n + 1)
    verdict = await agent.verdict(hit_limit=True, reason="time_limit")
    await main
    assert verdict[0] == "aborted", verdict


async def test_time_spent_sampling_between_two_faults_uses_up_no_patience(start):
    rig = await start(engine_patience=1)
    agent = await rig.session()
    gate = asyncio.Event()
    rig.engine.then("busy", status=503)
    rig.engine.say("Long.", gate=gate, cut=True)
    main = asyncio.create_task(agent.post(messages=HELLO))
    await until(lambda: len(rig.engine.log) == 2)
    await asyncio.sleep(1.2)
    gate.set()
    response = await main
    assert response.status_code == 200, response.text


async def test_a_hang_up_in_a_freeze_stays_excused_if_the_gateway_stops_during_the_probe(tmp_path):
    async with quick_rig(tmp_path / "tape", drain_timeout=0.05) as rig:
        agent = await rig.session(id="cut")
        history = await going_on(agent)
        n = rig.engine.requests
        rig.engine.thawed.clear()
        main = asyncio.create_task(agent.post(messages=history))
        await until(lambda: rig.engine.requests > n)
        main.cancel()
        await until(lambda: rig.engine.requests > n + 1)
    async with quick_rig(tmp_path / "tape") as agent.rig:
        assert (await agent.verdict())[0] == "aborted"


async def test_a_call_on_a_frozen_engine_that_was_removed_moves_to_another(quick_probes, rig, agent):
    history = await going_on(agent)
    second = await rig.another_engine()
    before = rig.engine.requests
    rig.engine.thawed.clear()
    asking = asyncio.create_task(agent.chat(history))
    await until(lambda: rig.engine.requests > before)
    await rig.http.delete("/engines", params={"url": rig.engine.url})
    await asking
    assert await agent.engines() == [rig.engine.url, second.url]


async def test_a_freeze_is_dated_from_the_last_probe_that_passed(quick_probes, rig, agent):
    bystander, gate, now = await rig.session(), asyncio.Event(), asyncio.get_running_loop().time
    rig.engine.say("Long.", gate=gate)
    asking = asyncio.create_task(agent.chat(HELLO))
    await asyncio.sleep(1)
    last_sign_of_life, before = now(), rig.engine.requests
    await until(lambda: rig.engine.requests > before + 1)
    rig.engine.thawed.clear()
    await until_not_ready(rig)
    assert await bystander.uncharged() <= now() - last_sign_of_life
    rig.engine.thawed.set()
    gate.set()
    await asking


async def test_an_idle_engine_that_goes_away_is_noticed_and_asked_what_it_is_when_it_returns(quick_probes, rig, agent):
    await rig.engine.stack.aclose()
    await until_not_ready(rig)
    rig.engine.context_length = 500
    async with rig.engine.serving(port_of(rig.engine)):
        await agent.chat(HELLO)
    assert rig.engine.log[0].params["max_new_tokens"] < 500


async def test_a_pause_that_waits_does_not_wait_for_a_frozen_engine(quick_probes, rig, agent):
    before = rig.engine.requests
    rig.engine.thawed.clear()
    asking = asyncio.create_task(agent.chat(HELLO))
    await until(lambda: rig.engine.requests > before)
    await until_not_ready(rig)
    assert (await rig.control("/policy/pause", wait=True))["running"] == 0
    rig.engine.thawed.set()
    await rig.control("/policy/resume")
    await asking


async def test_frequent_updates_do_not_renew_the_patience_with_a_frozen_engine(quick_probes, start):
    rig = await start(engine_patience=1)
    agent = await rig.session()
    rig.engine.thawed.clear()
    asking = asyncio.create_task(agent.post(messages=HELLO))
    for _ in range(20):
        await asyncio.wait([asking], timeout=0.7)
        await rig.control("/policy/pause")
        await rig.control("/policy/resume")
    assert asking.result().status_code == 503


async def test_the_drain_of_a_stopping_gateway_is_charged_to_nobody(tmp_path):
    async with httpx.AsyncClient(trust_env=False) as harness:
        async with quick_rig(tmp_path / "tape", drain_timeout=2) as rig:
            bystander, busy = await rig.session(), await rig.session()
            rig.engine.say("Never sent.", gate=asyncio.Event())
            asking = harness.post(
                f"{busy.url}/chat/completions", json={"messages": HELLO}, headers={"x-api-key": busy.key}
            )
            asking = asyncio.create_task(asking)
            await until(lambda: rig.engine.log)
        await asyncio.gather(asking, return_exceptions=True)
    async with quick_rig(tmp_path / "tape") as rig:
        assert (await rig.http.get(f"/sessions/{bystander.id}/clock")).json()["uncharged_seconds"] >= 2
