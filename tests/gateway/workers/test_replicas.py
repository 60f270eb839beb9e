import asyncio
import json
from contextlib import AsyncExitStack

import httpx
import pytest
from filelock import FileLock
from prometheus_client.parser import text_string_to_metric_families

from recorder import TokentapeError
from tests.support.agents import ask
from tests.support.engine import ScriptedEngine
from tests.support.local_ray import confine_ray
from tests.support.models import chat_model, tiny_folder
from tests.support.processes import gateway_process, require_loopback_only
from tests.support.replicas import assert_a_group_survives_a_killed_replica, kill_the_writer_of
from tests.support.rig import Rig, user
from trainer_bridge import Recorder

pytestmark = pytest.mark.slow

HELLO = [user("Hello.")]


@pytest.fixture
async def engine():
    """It reports no version, so a turn's version is the one that its replica was told."""
    async with ScriptedEngine(chat_model(tiny_folder()).vocabulary, "vllm-completions").serving() as engine:
        yield engine


async def embedded(engine, tmp_path, /, **flags):
    flags = {"engine": engine.url, "store": tmp_path / "tape", "workers": 2} | flags
    return await asyncio.to_thread(Recorder.embedded, tiny_folder(), **flags)


async def test_a_worker_that_is_killed_comes_back_and_its_sessions_go_on(engine, tmp_path):
    async with await embedded(engine, tmp_path) as recorder:
        await assert_a_group_survives_a_killed_replica(recorder, engine, tmp_path / "tape")


async def test_a_branch_starts_from_a_session_on_another_replica(engine, tmp_path):
    async with AsyncExitStack() as stack:
        recorder = await stack.enter_async_context(await embedded(engine, tmp_path, admin_key="k"))
        rig = Rig(stack, engine, tmp_path / "tape")
        rig.attach(recorder.url, "k")

        async def turn(messages, **options):
            created = await rig.control("/sessions", **options)
            headers = {"Authorization": f"Bearer {created['api_key']}"}
            reply = await rig.http.post(
                f"{created['base_url']}/chat/completions", json={"messages": messages}, headers=headers
            )
            return httpx.URL(created["base_url"]).port, reply.raise_for_status().json()

        _, reply = await turn(HELLO, id="source")
        start = {"session": "source", "turn": reply["id"]}
        history = [*HELLO, reply["choices"][0]["message"], user("More.")]
        assert len({(await turn(history, id=name, start_from=start))[0] for name in "abcdef"}) == 2
        await rig.check()
        for wrong in ({"session": "nobody"}, {"turn": "nobody"}):
            refused = await rig.http.post("/sessions", json={"start_from": start | wrong})
            assert (refused.status_code, "nobody" in refused.text) == (400, True)


@pytest.mark.ray
@pytest.mark.timeout(600)
async def test_a_ray_actor_that_is_killed_comes_back_and_its_sessions_go_on(engine, tmp_path, monkeypatch):
    require_loopback_only()
    confine_ray(monkeypatch, tmp_path)
    import ray
    from ray.cluster_utils import Cluster

    cluster = Cluster()
    try:
        for _ in range(2):
            cluster.add_node(
                num_cpus=1, include_dashboard=False, object_store_memory=100 << 20, node_ip_address="127.0.0.1"
            )
        ray.init(cluster.address, _node_ip_address="127.0.0.1")
        async with await embedded(engine, tmp_path, ray=True) as recorder:
            await assert_a_group_survives_a_killed_replica(recorder, engine, tmp_path / "tape")
            actors = ray._private.state.actors().values()
            assert len({actor["Address"]["NodeID"] for actor in actors}) == 2
            assert sorted(actor["NumRestarts"] for actor in actors) == [0, 1]
    finally:
        ray.shutdown()
        cluster.shutdown()


async def test_control_routes_cover_every_replica_and_a_pause_outlasts_a_restart(engine, tmp_path):
    async with AsyncExitStack() as stack:
        rig, flags = Rig(stack, engine, tmp_path / "tape"), ("--workers", 2, "--admin-key", "k", "--log-format", "json")
        url, front = await stack.enter_async_context(
            gateway_process(tmp_path, "--model", tiny_folder(), "--engine", engine.url, *flags)
        )
        rig.attach(url, "k")
        sessions = [await rig.control("/sessions", id=name) for name in "abcde"]

        def start_turn(session):
            path, key = f"{session['base_url']}/chat/completions", {"x-api-key": session["api_key"]}
            return asyncio.create_task(rig.http.post(path, json={"messages": HELLO}, headers=key))

        async def pool():
            return [each["url"] for each in (await rig.http.get("/policy")).json()["engines"]]

        second = await rig.another_engine("vllm-completions")
        assert (await rig.http.delete("/engines", params={"url": engine.url})).status_code == 204
        assert (await rig.control("/policy/pause", wait=True))["paused"]
        kill_the_writer_of(rig.store / "shard-000.sqlite")
        await asyncio.sleep(0.2)
        asking = list(map(start_turn, sessions))
        assert await pool() == [second.url]
        await asyncio.sleep(1)
        assert not engine.log
        await rig.control("/policy/resume", version=8)
        assert [response.status_code for response in await asyncio.gather(*asking)] == [200] * 5
        turns = [
            (t["streams"][0]["versions"][0]["version"], t["turns"][0]["provenance"]["replica"])
            for t in await rig.trajectories()
        ]
        assert turns == [("8", second.url)] * 5
        await rig.check()

        page = (await rig.http.get("/sessions", params={"limit": 2, "after": "a"})).json()
        assert ([session["id"] for session in page["sessions"]], page["next"]) == (["b", "c"], "c")
        assert (await rig.control("/sessions/e/finish", reward=1))["outcome"] == "completed"
        assert [(await rig.http.delete("/sessions/d")).status_code for _ in range(2)] == [204, 404]
        assert "call its base_url" in (await rig.http.post("/v1/chat/completions")).text
        assert (await rig.http.get("/policy", headers={"Authorization": "Bearer wrong"})).status_code == 401
        families = {
            family.name: family for family in text_string_to_metric_families((await rig.http.get("/metrics")).text)
        }
        by_replica = {s.labels["replica"]: s.value for s in families["tokentape_turns"].samples if s.value}
        assert (by_replica.keys(), sum(by_replica.values())) == ({"0", "1"}, 5)
        lines = [json.loads(line) for line in (tmp_path / "gateway.log").read_text().splitlines()]
        assert [line["message"] for line in lines if line.get("session") == "e" and "replica" in line] == [
            "Finished as completed (reason: none)."
        ]

        front.kill()
        assert (await start_turn(sessions[0])).status_code == 200
        for card in rig.store.glob("*.worker"):
            card.unlink()
        for lock in (FileLock(path, thread_local=False) for path in rig.store.glob("*.lock")):
            await asyncio.to_thread(lock.acquire, 30)
            lock.release()


async def test_a_replica_that_comes_back_to_no_engine_aborts_and_does_not_hang(tmp_path):
    async with ScriptedEngine(chat_model(tiny_folder()).vocabulary).serving() as engine:
        recorder = await embedded(engine, tmp_path, engine_patience=0.5)
    async with recorder, recorder.session(id="d") as session:
        for shard in (tmp_path / "tape").glob("*.sqlite"):
            kill_the_writer_of(shard)
        await asyncio.sleep(0.2)
        with pytest.raises(RuntimeError, match="No engine can be used"):
            await ask(session, *HELLO)
    assert session.trajectory.counters == {"engine_failed": 1}


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"engine": None}, "needs an --engine"),
        ({"advertise": "https://tape.invalid"}, "{replica}"),
        ({"family": "none-such"}, "none-such"),
        ({"backend": "none-such"}, "Give --backend"),
    ],
)
async def test_what_keeps_replicas_from_starting_is_named(engine, tmp_path, flags, cause):
    with pytest.raises(TokentapeError, match=cause):
        await embedded(engine, tmp_path, **flags)
