"""A front and its workers start, stop and come back as one gateway does."""

import asyncio
import os
import signal
import subprocess
from contextlib import AsyncExitStack
from pathlib import Path

import httpx
import pytest

from tests.support.engine import ScriptedEngine
from tests.support.models import chat_model, tiny_folder
from tests.support.processes import TOKENTAPE, free_port, gateway_process, started
from tests.support.rig import Rig, until, user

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


async def test_a_front_that_is_killed_in_a_pause_starts_again_still_paused_and_with_its_version(rig):
    async with serving(rig, workers=2) as (_, front):
        sessions = [await rig.control("/sessions", id=name) for name in "ad"]
        await rig.control("/policy/resume", version=8)
        await rig.control("/policy/pause")
        held = [start_turn(rig, session) for session in sessions]
        await asyncio.sleep(0.5)
        front.kill()
        async with serving(rig, workers=2):
            await asyncio.gather(*held, return_exceptions=True)
            state = (await rig.http.get("/policy")).json()
            assert (state["paused"], state["version"]) == (True, "8")
            assert "paused" in (await rig.http.get("/ready")).json()["cause"]
            asking = [start_turn(rig, session) for session in sessions]
            for session in sessions:
                clock = (await rig.http.get(f"/sessions/{session['id']}/clock")).json()
                assert clock["is_stopped"]
                assert clock["uncharged_seconds"] > 0.5
            await asyncio.sleep(1)
            assert not rig.engine.log
            await rig.control("/policy/resume")
            assert [response.status_code for response in await asyncio.gather(*asking)] == [200, 200]
            assert [each["streams"][0]["versions"][0]["version"] for each in await rig.trajectories()] == ["8", "8"]
            assert [path.name for path in rig.store.glob("policy-*")] == ["policy-000.json"]


async def test_after_a_crash_and_a_restart_with_fewer_workers_the_log_says_how_to_reach_the_other_sessions(rig):
    async def finish(name):
        return (await rig.http.post(f"/sessions/{name}/finish", json={})).status_code

    async with serving(rig, workers=2) as (_, front):
        for name in "ad":
            await rig.control("/sessions", id=name)
        os.killpg(front.pid, signal.SIGKILL)
    async with serving(rig, workers=1):
        assert [await finish(name) for name in "ad"] == [404, 200]
    log = (rig.store.parent / "gateway.log").read_text()
    assert "shard-001.sqlite has open sessions (1)" in log
    assert "start again with --workers 2, or start another gateway with --shard 1" in log
    async with serving(rig, workers=2, start=subprocess.Popen):  # With a new seed for hash().
        assert await finish("a") == 200


async def test_a_front_starts_while_its_engine_is_down_and_in_a_folder_with_a_recorder_py(rig, tmp_path):
    for name in ("recorder", "gateway"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('This is a script of the user.')")
    rig.engine.failing_with = 503
    command = [*TOKENTAPE, "serve", "--port", rig.port, "--workers", 2, *rig.flags]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[3])}
    with started(command, tmp_path / "gateway.log", cwd=tmp_path, env=environment):
        await until_status(rig, "/live", 200)
        assert [await status(rig, path) for path in ("/health", "/ready")] == [503, 503]
        asking = [start_turn(rig, await rig.control("/sessions", id=name)) for name in "ad"]
        await asyncio.sleep(1)
        assert not any(turn.done() for turn in asking)
        rig.engine.failing_with = None
        assert [response.status_code for response in await asyncio.gather(*asking)] == [200, 200]
        assert [await status(rig, path) for path in ("/health", "/ready")] == [200, 200]
        assert (await rig.http.delete("/engines", params={"url": rig.engine.url})).status_code == 204
        assert [await status(rig, path) for path in ("/live", "/health", "/ready")] == [200, 200, 503]
