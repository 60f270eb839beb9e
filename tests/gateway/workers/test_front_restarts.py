"""A front and its workers start, stop and come back as one gateway does."""

import asyncio
import os
import re
import signal
import time
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest

from recorder.retention import prune
from recorder.store.locks import has_writer
from tests.support.agents import ask
from tests.support.archives import ids_by_file
from tests.support.engine import ScriptedEngine
from tests.support.groups import names, take
from tests.support.models import chat_model, tiny, tiny_folder
from tests.support.processes import TOKENTAPE, free_port, gateway_process, started
from tests.support.replicas import writer_of
from tests.support.rig import Rig, running_rig, until, user
from trainer_bridge import Recorder, export
from trainer_bridge.client.recorder import control_of

pytestmark = pytest.mark.slow


@pytest.fixture
async def rig(tmp_path):
    """Its engine reports no version, so a turn's version is the one that its replica was told."""
    async with AsyncExitStack() as stack:
        engine = ScriptedEngine(chat_model(tiny_folder()).vocabulary, "vllm-completions")
        rig = Rig(stack, await stack.enter_async_context(engine.serving()), tmp_path / "tape")
        rig.port = free_port()
        rig.flags = ("--model", tiny_folder(), "--engine", engine.url, "--admin-key", "k", "--drain-timeout", 600)
        rig.attach(f"http://127.0.0.1:{rig.port}", "k")
        yield rig


def serving(rig, workers, **options):
    return gateway_process(rig.store.parent, *rig.flags, "--workers", workers, port=rig.port, **options)


def start_turn(rig, session):
    path = f"{session['base_url']}/chat/completions"
    key = {"x-api-key": session["api_key"]}
    return asyncio.create_task(rig.http.post(path, json={"messages": [user("Hello.")]}, headers=key))


async def status(rig, path):
    try:
        return (await rig.http.get(path, headers={"Authorization": ""})).status_code
    except httpx.TransportError:
        return None


async def until_status(rig, path, wanted):
    async def has_it():
        return await status(rig, path) == wanted

    await until(has_it, seconds=90)


async def test_turns_go_on_without_the_coordinator_and_the_next_adopts_the_workers_with_their_pause_and_version(rig):
    async def has_been_held(session):
        clock = (await rig.http.get(f"/sessions/{session['id']}/clock")).json()
        assert clock["is_stopped"]
        return clock["uncharged_seconds"] > 0.5

    async with AsyncExitStack() as lives:
        _, front = await lives.enter_async_context(serving(rig, workers=2))
        sessions = [await rig.control("/sessions", group=name, group_size=1) for name in "ad"]
        workers = [writer_of(shard) for shard in sorted(rig.store.glob("*.sqlite"))]
        await rig.control("/policy/resume", version=8)
        for number in (signal.SIGSTOP, signal.SIGKILL):
            front.send_signal(number)
            assert [(await start_turn(rig, session)).status_code for session in sessions] == [200, 200]

        _, front = await lives.enter_async_context(serving(rig, workers=2))
        await rig.control("/policy/pause")
        held = [start_turn(rig, session) for session in sessions]
        front.kill()

        await lives.enter_async_context(serving(rig, workers=2))
        state = (await rig.http.get("/policy")).json()
        assert (state["paused"], state["version"]) == (True, "8")
        assert "paused" in (await rig.http.get("/ready")).json()["cause"]
        for session in sessions:
            await until(partial(has_been_held, session))
        assert len(rig.engine.log) == 4
        await rig.control("/policy/resume")
        assert [response.status_code for response in await asyncio.gather(*held)] == [200, 200]
        assert [each["streams"][-1]["versions"][0]["version"] for each in await rig.trajectories()] == ["8", "8"]
        for session in sessions:
            assert (await rig.control(f"/sessions/{session['id']}/finish", reward=1))["outcome"] == "completed"
        assert names(await take(rig)) == ["a", "d"]
        assert all(worker.status() != "zombie" for worker in workers)


async def test_after_a_crash_and_a_restart_with_fewer_workers_sessions_end_and_a_lost_create_is_repeated(
    rig, monkeypatch
):
    async with Recorder.connect(rig.url, "k") as recorder:
        ids = iter(["lost", "anew"])
        async with serving(rig, workers=2):
            for name in "ad":
                await rig.control("/sessions", id=name)
            await control_of(recorder).json("/sessions", {"id": "lost", "group": "a", "group_size": 1})
        monkeypatch.setattr("trainer_bridge.client.control.secrets", SimpleNamespace(token_hex=lambda _: next(ids)))
        async with serving(rig, workers=1):
            assert [(await rig.control(f"/sessions/{name}/finish"))["outcome"] for name in "ad"] == ["aborted"] * 2
            async with recorder.session("a", group_size=1) as session:
                await ask(session, user("Hello."))
                session.reward = 1
            (group,) = (await recorder.feed("trainer").take(1, wait=0)).groups
    assert [member.trajectory.id for member in group.members] == ["anew"]


async def test_a_front_starts_while_its_engine_is_down_and_in_a_folder_with_a_recorder_py(rig, tmp_path):
    async def both_are_held():
        text = (await rig.http.get("/metrics")).text
        return re.findall(r"^tokentape_running_turns\S* (\S+)", text, re.MULTILINE) == ["1.0", "1.0"]

    for name in ("recorder", "gateway"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('This is a script of the user.')")
    rig.engine.failing_with = 503
    command = [*TOKENTAPE, "serve", "--port", rig.port, "--workers", 2, *rig.flags]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[3])}
    with started(command, tmp_path / "gateway.log", cwd=tmp_path, env=environment):
        await until_status(rig, "/live", 200)
        assert [await status(rig, path) for path in ("/health", "/ready")] == [503, 503]
        asking = [start_turn(rig, await rig.control("/sessions", id=name)) for name in "ad"]
        await until(both_are_held)
        assert not any(turn.done() for turn in asking)
        rig.engine.failing_with = None
        assert [response.status_code for response in await asyncio.gather(*asking)] == [200, 200]
        assert [await status(rig, path) for path in ("/health", "/ready")] == [200, 200]
        assert (await rig.http.delete("/engines", params={"url": rig.engine.url})).status_code == 204
        assert [await status(rig, path) for path in ("/live", "/health", "/ready")] == [200, 200, 503]


async def play(rig, group, size, reward=1, **settings):
    session = await rig.control("/sessions", group=group, group_size=size, **settings)
    (await start_turn(rig, session)).raise_for_status()
    await rig.control(f"/sessions/{session['id']}/finish", reward=reward)
    return session


async def test_the_number_of_workers_never_changes_what_a_feed_gives_nor_the_pool_of_engines(rig):
    fed, position, used_id = [], None, "0123456789abcdef01234567"
    for life, workers in enumerate([2, 1, 2]):
        async with serving(rig, workers):
            if not life:
                second = await rig.another_engine("vllm-completions")
                await rig.http.delete("/engines", params={"url": rig.engine.url})
                await rig.control("/policy/resume", version=50)
            for number in range(4):
                await play(rig, f"{life}-{number}", 1)
                await play(rig, f"across-{number}", 3)
            if life:
                assert (await rig.http.post("/sessions", json={"id": used_id, "group": "x"})).status_code == 409
            else:
                await play(rig, None, None, id=used_id)
            taken = await take(rig, after=position)
            fed, position = fed + names(taken), taken["position"]
            assert names(await take(rig)) == fed
            assert {each["turns"][0]["provenance"]["replica"] for each in await rig.trajectories()} == {second.url}
    groups = [f"{name}-{number}" for name in ("0", "1", "2", "across") for number in range(4)]
    assert sorted(fed) == groups


async def test_one_gateway_takes_over_the_whole_run_while_its_second_worker_is_still_draining(rig):
    async with serving(rig, workers=2) as (_, front):
        for name in "ad":
            await play(rig, name, 1)
        rig.engine.say("Late.", gate=(gate := asyncio.Event()))
        turn = start_turn(rig, await rig.control("/sessions", id="a"))
        await until(lambda: not rig.engine.script)
        front.terminate()
        await until(lambda: not list(rig.store.glob("shard-000.writer@*")))
        log = rig.store.with_name("gateway.log")
        waiting = asyncio.create_task(until(lambda: "Waiting for the gateway" in log.read_text(), seconds=90))
        waiting.add_done_callback(lambda _: gate.set())
        async with serving(rig, workers=1):
            assert ((await turn).status_code, names(await take(rig))) == (200, ["a", "d"])
        assert "Traceback" not in log.read_text()


async def test_a_coordinators_database_that_has_lost_its_log_finds_the_shards_of_its_workers_again(rig):
    async with running_rig(rig.store, tiny()):
        pass
    async with serving(rig, workers=2):
        for name in "ad":
            await play(rig, name, 1)
    await until(lambda: not any(map(has_writer, rig.store.glob("*.sqlite"))))
    (rig.store / "run-000.db-wal").unlink()
    async with serving(rig, workers=1):
        assert names(await take(rig)) == ["a", "d"]


async def test_a_worker_that_gets_another_gateways_shard_leaves_the_runs_version_alone(rig):
    async with running_rig(rig.store, tiny()) as first, running_rig(rig.store, tiny()) as second:
        await first.control("/policy/resume", version=50)
        await second.control("/policy/resume", version=2)
    async with serving(rig, workers=2):
        assert (await rig.http.get("/policy")).json()["version"] == "50"


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
async def test_whatever_ails_a_worker_takes_new_groups_prunes_and_exports_go_on_without_it(rig, tmp_path, number):
    async with serving(rig, workers=2):
        await rig.control("/policy/resume", version=6)
        sessions = [await play(rig, name, 1) for name in "ad"]
        assert len({session["base_url"].partition("/sessions")[0] for session in sessions}) == 2
        writer_of(rig.store / "shard-001.sqlite").send_signal(number)
        taking = asyncio.create_task(take(rig, 3, wait=60))
        await until_status(rig, "/ready", 503)
        await asyncio.sleep(0.5)
        await play(rig, "b", 1)
        assert names(await taking) == ["a", "d", "b"]
        for session in sessions:
            assert (await rig.http.get(f"/sessions/{session['id']}")).json()["reward"] == 1
        await rig.control("/policy/resume", version=5)
        assert prune(rig.store, time.time(), dry_run=True).uncommitted == {"trainer": 3}
        assert export(rig.store, tmp_path / "rows.jsonl").groups_left_out == {"rolled_back": 3}


async def test_the_archive_holds_back_a_group_without_a_size_that_is_open_on_another_worker(rig, tmp_path):
    rig.flags += ("--archive", tmp_path / "archive")
    async with serving(rig, workers=2):
        await rig.control("/sessions", id="a", group="g")
        await play(rig, "g", None, id="d")
        await until(lambda: {"a", "d"} <= {each for ids in ids_by_file(tmp_path / "archive") for each in ids})
        for source in ("tape", "archive"):
            assert export(tmp_path / source, tmp_path / "rows.jsonl").groups_left_out == {"held_back": 1}
