"""The pause and the announced version outlast a restart."""

import asyncio

import pytest

from recorder import StoreError
from recorder.store.reader import open_store
from tests.support.models import tiny, tiny_folder
from tests.support.rig import quick_rig, user
from trainer_bridge import Recorder

HELLO = [user("Hello.")]


async def paused_at_version_8(store):
    async with quick_rig(store, kind="vllm-completions") as rig:
        await rig.control("/policy/resume", version=8)
        await rig.control("/policy/pause")
        return await rig.session()


@pytest.mark.slow
async def test_a_restarted_gateway_is_still_paused_and_still_knows_its_version(tmp_path):
    agent = await paused_at_version_8(tmp_path)
    async with quick_rig(tmp_path, kind="vllm-completions") as agent.rig:
        asking = asyncio.create_task(agent.chat(HELLO))
        await asyncio.sleep(0.2)
        state = (await agent.rig.http.get("/policy")).json()
        assert (state["paused"], state["version"], agent.rig.engine.log) == (True, "8", [])
        await agent.rig.control("/policy/resume")
        await asking
    async with quick_rig(tmp_path, kind="vllm-completions") as agent.rig:
        await agent.chat(HELLO)
        assert await agent.versions() == ["8"]


@pytest.mark.slow
@pytest.mark.parametrize(("flags", "expected"), [({}, (False, None)), ({"shard": 0}, (True, "8"))])
async def test_an_embedded_gateway_begins_a_new_run_unless_it_names_its_shard(start, tmp_path, flags, expected):
    rig = await start(model=tiny())
    await paused_at_version_8(tmp_path / "own")
    flags |= {"engine": rig.engine.url, "store": tmp_path / "own"}
    async with await asyncio.to_thread(Recorder.embedded, tiny_folder(), **flags) as recorder:
        state = await recorder.policy()
    assert (state["paused"], state["version"]) == expected


async def test_a_damaged_record_of_the_pause_is_named(tmp_path):
    await paused_at_version_8(tmp_path)
    (tmp_path / "run-000.db").write_text("nonsense" * 100)
    with pytest.raises(StoreError, match=r"run-000\.db is damaged.*Remove it"):
        async with quick_rig(tmp_path):
            pass


@pytest.mark.slow
async def test_the_same_create_again_starts_the_idle_time_anew(rig):
    async def expires_at():
        return (await asyncio.to_thread(stored, rig.store)).expires_at

    def stored(store):
        with open_store(store) as opened:
            return opened.sessions_named("s")[0].record

    await rig.session(id="s", idle_timeout=60)
    first = await expires_at()
    await asyncio.sleep(0.2)
    await rig.session(id="s", idle_timeout=60)
    assert await expires_at() >= first + 0.2
