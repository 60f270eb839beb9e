"""In whatever order gateways restart on one store, each finds its open sessions, or its log says why it can't."""

import asyncio
import shutil
import socket
from contextlib import AsyncExitStack

import pytest

from gateway.server.shard_choice import open_writer, warn_of_other_shards
from gateway.settings import GatewaySettings
from recorder import StoreError
from tests.support.engine import ScriptedEngine
from tests.support.models import chat_model, tiny_folder
from tests.support.processes import gateway_process
from tests.support.records import record
from tests.support.rig import Rig, until, user


@pytest.fixture
def take(tmp_path):
    def take(port, is_new_run=False, store=tmp_path / "tape", **settings):
        return open_writer(GatewaySettings(model="m", store=store, port=port, **settings), is_new_run)

    return take


async def with_a_session(writer):
    await writer.create(record(f"in-{writer.number}"))
    return writer


async def test_each_gateway_gets_its_own_shard_back_whichever_restarts_first(take, caplog):
    writers = [await with_a_session(await take(port)) for port in (8400, 8500)]
    assert "doesn't know the sessions in shard-000.sqlite" in caplog.text
    for writer in writers:
        await writer.close()
    caplog.clear()
    writers = [await take(port) for port in (8500, 8400)]
    assert ([writer.number for writer in writers], caplog.text) == ([1, 0], "")
    for writer in writers:
        await writer.close()


async def test_both_logs_say_so_when_a_gateway_on_another_port_has_taken_the_shard(take, caplog):
    await (await with_a_session(await take(8400))).close()
    newcomer = await take(8600)
    assert "were served at 127.0.0.1:8400" in caplog.text
    back = await take(8400)
    assert (newcomer.number, back.number) == (0, 1)
    assert "doesn't know the sessions in shard-000.sqlite" in caplog.text
    for writer in (newcomer, back):
        await writer.close()


@pytest.mark.parametrize("settings", [{"port": 8400}, {"port": 8500}, {"port": 0}, {"port": 0, "shard": 0}])
async def test_a_gateway_waits_for_the_one_that_is_stopping(take, settings, caplog):
    old = await take(8400)
    old.announce_stop()
    starting = asyncio.create_task(take(**settings))
    await until(lambda: "Waiting for the gateway that is stopping" in caplog.text)
    assert not starting.done()
    await old.close()
    assert (await starting).number == 0
    await starting.result().close()


async def test_a_gateway_refuses_to_start_if_its_shard_is_never_let_go(take, monkeypatch):
    monkeypatch.setattr("gateway.server.shard_choice.GRACE_SECONDS", 0.05)
    monkeypatch.setattr("gateway.server.shard_choice.STOP_SECONDS", 0.1)
    old = await take(8400)
    for before in (lambda: None, old.announce_stop):
        before()
        with pytest.raises(StoreError, match=r"Another gateway is writing to .*shard-000"):
            await take(8400)
    await old.close()


async def test_on_another_host_a_gateway_is_refused_and_a_new_run_passes_the_shard_over(
    take, tmp_path, monkeypatch, caplog
):
    first = await with_a_session(await take(8400))
    named = f"on the host {socket.gethostname()}"
    store = shutil.copytree(first.store, tmp_path / "as seen from elsewhere")
    await first.close()
    monkeypatch.setattr(socket, "gethostname", lambda: "second")
    for port in (8400, 8500, 0):
        with pytest.raises(StoreError, match=f"{named} .*--take-over"):
            await take(port, store=store)
    embedded = await take(0, is_new_run=True, store=store)
    warn_of_other_shards(store, served=[embedded.number])
    assert named in caplog.text
    moved = await take(8400, store=store, take_over=True)
    assert (embedded.number, moved.number) == (1, 0)
    for writer in (embedded, moved):
        await writer.close()


@pytest.mark.slow
async def test_a_restart_while_the_old_gateway_drains_goes_on_with_its_sessions(tmp_path):
    async with AsyncExitStack() as stack:
        engine = await stack.enter_async_context(ScriptedEngine(chat_model(tiny_folder()).vocabulary).serving())
        rig = Rig(stack, engine, tmp_path / "tape")
        flags = ("--model", tiny_folder(), "--engine", engine.url, "--admin-key", "k", "--drain-timeout", 200)
        url, old = await stack.enter_async_context(gateway_process(tmp_path, *flags))
        rig.attach(url, "k")
        agent = await rig.session()
        may_answer = asyncio.Event()
        engine.say("Late.", gate=may_answer)
        asking = asyncio.create_task(agent.chat([user("Hello.")]))
        await until(lambda: engine.log)
        old.terminate()
        log = tmp_path / "gateway.log"
        await until(lambda: "Stopping" in log.read_text())
        await asyncio.sleep(0.5)  # It closes its port at its next tick.
        new = gateway_process(tmp_path, *flags, port=int(url.rpartition(":")[2]))
        starting = asyncio.create_task(stack.enter_async_context(new))
        await until(lambda: "Waiting for the gateway that is stopping" in log.read_text(), seconds=60)
        may_answer.set()
        reply = await asking
        await starting
        await agent.chat([user("Hello."), reply, user("More.")])
        assert await agent.origins() == ["first"]
        assert [path.name for path in rig.store.glob("*.sqlite")] == ["shard-000.sqlite"]
