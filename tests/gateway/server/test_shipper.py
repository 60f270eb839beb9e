"""A gateway with an archive."""

import asyncio
import os
import shutil
import subprocess
import sys
import threading
from contextlib import AsyncExitStack
from importlib.metadata import version

import httpx
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from packaging.version import Version
from prometheus_client.parser import text_string_to_metric_families

from gateway.errors import SetupError
from recorder import read_trajectories
from recorder.archive.files import ArchiveFiles
from tests.stores.write import tiny_model
from tests.support.agents import ask
from tests.support.archives import assert_equal_to_its_store, everything_in, files_of, ids_by_file
from tests.support.engine import ScriptedEngine
from tests.support.models import ROOT
from tests.support.processes import gateway_process, tokentape
from tests.support.rig import Rig, running_rig, until, user
from tests.support.stores import record_a_group
from tokentape.viewer import running_viewer
from trainer_bridge import Recorder, collect_groups, report


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def archive(tmp_path):
    return tmp_path / "archive"


@pytest.fixture
def gateway(tmp_path, model, archive, monkeypatch):
    monkeypatch.setattr("gateway.server.shipper.ROUND_SECONDS", 0.02)
    return lambda archive=str(archive): running_rig(tmp_path / "tape", model, archive=archive)


async def metric(rig, name):
    families = text_string_to_metric_families((await rig.http.get("/metrics")).text)
    return next(family for family in families if family.name == f"tokentape_archive_{name}").samples[0].value


async def until_metric(rig, name, holds):
    async def check():
        return holds(await metric(rig, name))

    await until(check)


async def play(rig, name):
    agent = await rig.session(id=name)
    await agent.chat([user("Hello.")])
    await agent.finish(reward=1)


@pytest.mark.slow
async def test_finished_sessions_ship_by_themselves_and_the_rest_at_the_stop(gateway, archive, tmp_path):
    async with gateway() as rig:
        unfinished = await rig.session(id="open", group="late")
        await unfinished.chat([user("Hello.")])
        await (await rig.session(id="waiting", group="late")).finish()
        await record_a_group(rig)
        await until(lambda: {each for ids in ids_by_file(archive) for each in ids} >= {"forked", "plain", "lost"})
    assert ids_by_file(archive)[-1] == ["open"]
    assert_equal_to_its_store(archive, rig.store, tmp_path)
    (tmp_path / "rewards.csv").write_text("session_id,reward\nopen,3\n")
    assert_equal_to_its_store(archive, rig.store, tmp_path, rewards=tmp_path / "rewards.csv")
    assert report(archive) == report(rig.store)

    async with gateway() as rig:
        await rig.control("/sessions/open/finish", reward=2, outcome="completed")
        await rig.control("/sessions/waiting/finish", reward=0.25)
    assert_equal_to_its_store(archive, rig.store, tmp_path)


@pytest.mark.slow
async def test_the_viewer_shows_an_archive_as_it_does_the_store(gateway, archive):
    async def pages(source):
        async with running_viewer(source, "127.0.0.1", 0, None) as url, httpx.AsyncClient(trust_env=False) as http:
            paths = ("", "/groups", "/groups?outcome=aborted", "/group?name=g", "/sessions/forked?turn=3")
            return [(await http.get(f"{url}/ui{path}")).raise_for_status().text for path in paths]

    async with gateway() as rig:
        await record_a_group(rig)
    expected = await pages(rig.store)
    shutil.rmtree(rig.store)
    assert await pages(archive.as_uri()) == expected


async def test_while_the_archive_is_down_turns_go_on_and_the_backlog_shows(gateway, archive, caplog):
    archive.write_text("A file, where no folder can be made.")
    async with gateway() as rig:
        await play(rig, "a")
        await until_metric(rig, "backlog_sessions", lambda sessions: sessions == 1)
        await until_metric(rig, "failures", lambda failures: failures > 1)
        assert await metric(rig, "backlog_seconds") > 0
        assert (await rig.http.get("/ready")).status_code == 200
        assert caplog.text.count("Sessions stay in the store") == 1
        archive.unlink()
        await until_metric(rig, "backlog_sessions", lambda sessions: sessions == 0)
        assert everything_in(archive) == everything_in(rig.store)


@pytest.mark.slow
async def test_an_upload_that_hangs_holds_up_no_turn_and_the_next_gateway_ships_what_was_left(
    gateway, archive, monkeypatch, caplog
):
    released = threading.Event()
    with monkeypatch.context() as patch:
        patch.setattr("gateway.server.shipper.STOP_PATIENCE_SECONDS", 0.05)
        patch.setattr(ArchiveFiles, "put", lambda *_: released.wait())
        async with gateway() as rig:
            await play(rig, "a")
            await until_metric(rig, "backlog_sessions", lambda sessions: sessions == 1)
    released.set()
    assert f"not in the archive {archive}: 1." in caplog.text
    async with gateway(archive=None) as rig:
        await play(rig, "b")
    async with gateway():
        await until(lambda: ids_by_file(archive) == [["a", "b"]])


@pytest.mark.slow
async def test_an_archive_gets_all_that_it_lacks_and_nothing_twice(gateway, archive, tmp_path):
    for name, place in {"a": archive, "b": tmp_path / "other"}.items():
        async with gateway(str(place)) as rig:
            await play(rig, name)
        assert everything_in(place) == everything_in(rig.store)
    async with gateway():
        pass
    assert ids_by_file(archive) == [["a"], ["a", "b"]]
    async with gateway(archive.as_uri()) as rig:
        await play(rig, "c")
        await until(lambda: ids_by_file(archive)[2:] == [["c"]])
        shutil.rmtree(archive)
        await play(rig, "d")
    assert everything_in(archive) == everything_in(rig.store)
    assert list(archive.glob("models/*/tokenizer.json"))


async def test_a_location_that_can_be_no_archive_stops_the_start(gateway):
    with pytest.raises(SetupError, match=r"--archive: s4://bucket/run can't be an archive") as raised:
        async with gateway("s4://me:secret@bucket/run"):
            pass
    assert "secret" not in str(raised.value)


takes_fsspec = pytest.mark.skipif(Version(version("pyarrow")).major < 21, reason="pyarrow takes no fsspec URI")


@takes_fsspec
@pytest.mark.parametrize("lacking", ["_open", "mv", "find"])
async def test_a_file_system_that_lacks_an_operation_stops_the_start(gateway, monkeypatch, lacking):
    def not_implemented(*_, **__):
        raise NotImplementedError(lacking)

    monkeypatch.setattr(MemoryFileSystem, lacking, not_implemented)
    with pytest.raises(SetupError, match=f"can't be an archive, since its file system lacks an operation: {lacking}"):
        async with gateway(f"fsspec+memory:///{lacking}"):
            pass


@takes_fsspec
async def test_any_other_file_system_will_do(gateway):
    async with gateway("fsspec+memory:///whole") as rig:
        await play(rig, "a")
    assert everything_in("fsspec+memory:///whole") == everything_in(rig.store)


@pytest.mark.slow
async def test_an_embedded_gateway_and_its_workers_take_an_archive(model, archive, tmp_path):
    async def agent(session, task):
        return len((await ask(session, user(task)))["content"])

    async with ScriptedEngine(model.vocabulary).serving() as engine:
        flags = {"engine": engine.url, "store": tmp_path / "tape", "archive": archive, "workers": 2}
        async with await asyncio.to_thread(Recorder.embedded, model.files.name, **flags) as recorder:
            await collect_groups(recorder, agent, list("abcdefghijklmnopqrst"), group_size=2, progress=False)
    assert len({path.name.partition("-")[2] for path in files_of(archive)}) == 2
    assert_equal_to_its_store(archive, tmp_path / "tape", tmp_path)


@pytest.mark.slow
async def test_a_killed_gateways_backlog_is_kept_by_prune_and_shipped_by_the_next(model, archive, tmp_path):
    archive.write_text("A file, where no folder can be made.")
    async with AsyncExitStack() as stack:
        engine = await stack.enter_async_context(ScriptedEngine(model.vocabulary).serving())
        rig = Rig(stack, engine, tmp_path / "tape")
        flags = ("--model", model.files.name, "--engine", engine.url, "--archive", archive)
        async with gateway_process(tmp_path, *flags) as (url, _):
            rig.attach(url)
            await play(rig, "a")
    assert "Kept 1 session of groups that aren't in" in tokentape("prune", rig.store, "--older-than", "0s").stdout
    archive.unlink()
    async with running_rig(rig.store, model, archive=str(archive)):
        pass
    assert "Removed 1 session," in tokentape("prune", rig.store, "--older-than", "0s").stdout
    assert [each.id for each in read_trajectories(archive)] == ["a"]
    done = tokentape("export", archive.as_uri(), "-o", tmp_path / "rows.jsonl")
    assert '"session_id":"a"' in (tmp_path / "rows.jsonl").read_text(), done.stderr


@pytest.mark.slow
async def test_a_gateway_without_an_archive_and_its_readers_never_import_pyarrow(model, tmp_path):
    program = """
import sys
import recorder, recorder.retention, tokentape.viewer
from gateway.launch import BackgroundGateway
from gateway.settings import GatewaySettings, flags_from_environment

BackgroundGateway.start(GatewaySettings.from_flags(flags_from_environment())).close()
list(recorder.read_trajectories(flags_from_environment()["store"]))
print("pyarrow" in sys.modules)
"""
    async with ScriptedEngine(model.vocabulary).serving() as engine:
        flags = {"MODEL": model.files.name, "STORE": tmp_path, "PORT": 0, "ENGINE": engine.url}
        environment = os.environ | {f"TOKENTAPE_{name}": str(value) for name, value in flags.items()}
        command = [sys.executable, "-c", program]
        assert await asyncio.to_thread(subprocess.check_output, command, env=environment, cwd=ROOT) == b"False\n"
