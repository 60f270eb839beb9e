"""The archive on a real S3 server, under a real Ray cluster."""

import asyncio
import contextlib
import json
import random
import signal
from pathlib import Path

import httpx
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from recorder import StoreError, read_trajectories
from recorder.messages import digest_of
from recorder.retention import prune
from recorder.store.writer import ShardWriter
from tests.stores.write import tiny_model
from tests.support.agents import ask
from tests.support.archives import add, assert_equal_to_its_store, documented, everything_in, exports_of, ship
from tests.support.engine import ScriptedEngine
from tests.support.local_ray import confine_ray
from tests.support.models import ROOT
from tests.support.processes import gateway_process, require_loopback_only, tokentape
from tests.support.promises import assert_exact_and_once
from tests.support.records import turn, with_image
from tests.support.rig import Rig, until, user
from tests.support.seaweed import SECRET, confine_s3, running_s3, s3_uri
from tests.support.stores import record_a_group
from tokentape.viewer import running_viewer
from trainer_bridge import Filter, Recorder, collect_groups, report, save_tag, search, tag_shares

pytestmark = [pytest.mark.ray, pytest.mark.timeout(600)]

ARCHIVE = s3_uri("tapes/run")


@pytest.fixture(autouse=True)
def _confined(monkeypatch, tmp_path):
    require_loopback_only()
    confine_s3(monkeypatch)
    confine_ray(monkeypatch, tmp_path)


@pytest.fixture
async def s3(tmp_path):
    async with running_s3(tmp_path / "s3", "tapes") as process:
        yield process


@pytest.fixture
def model(tmp_path):
    (tmp_path / "model").mkdir()
    return tiny_model(tmp_path / "model")


@pytest.fixture
async def engine(model):
    async with ScriptedEngine(model.vocabulary).serving() as engine:
        yield engine


@contextlib.contextmanager
def cluster_of(nodes):
    import ray
    from ray.cluster_utils import Cluster

    cluster = Cluster()
    try:
        for _ in range(nodes):
            cluster.add_node(
                num_cpus=2, include_dashboard=False, object_store_memory=100 << 20, node_ip_address="127.0.0.1"
            )
        ray.init(cluster.address, _node_ip_address="127.0.0.1")
        yield cluster
    finally:
        ray.shutdown()
        cluster.shutdown()


def remove_with_its_disk(cluster, node, store):
    """The nodes share this machine's disk, so the files of the replica on that node are what is removed."""
    import ray

    (actor,) = [each for each in ray._private.state.actors().values() if each["Address"]["NodeID"] == node.node_id]
    held = [Path(file.path) for file in psutil.Process(actor["Pid"]).open_files()]
    (number,) = [path.stem.removeprefix("shard-") for path in held if path.match("shard-*.lock")]
    for path in [*store.glob(f"*-{number}*"), store / "shards" / number]:
        path.unlink()
    cluster.remove_node(node, allow_graceful=False)


async def agent(session, task):
    reply = await ask(session, user(task))
    await ask(session, user(task), reply, user("Go on."))
    return random.Random(session.id).random()


async def test_a_node_is_lost_with_its_disk_and_the_archive_and_the_feed_go_on_without_it(s3, model, engine, tmp_path):
    store = tmp_path / "tape"
    flags = {"engine": engine.url, "store": store, "archive": ARCHIVE, "workers": 2, "ray": True}
    with cluster_of(nodes=2) as cluster:
        async with await asyncio.to_thread(Recorder.embedded, model.files.name, **flags) as recorder:
            early = await collect_groups(recorder, agent, list("abcdefghijklmnop"), group_size=4, progress=False)
            recorded = everything_in(store)

            async def is_all_shipped():
                with contextlib.suppress(StoreError):  # There is no archive until the first upload has ended.
                    return await asyncio.to_thread(everything_in, ARCHIVE) == recorded

            await until(is_all_shipped, seconds=60)
            before = exports_of(store, tmp_path)
            assert {summary.sessions for _, summary in before.values()} == {64}

            (node,) = cluster.worker_nodes
            remove_with_its_disk(cluster, node, store)
            taking = asyncio.create_task(recorder.feed("trainer").take(16))
            assert exports_of(ARCHIVE, tmp_path) == before

            async def is_ready():
                async with httpx.AsyncClient(trust_env=False, timeout=120) as http:
                    is_back = len(list(store.glob("shard-*.sqlite"))) == 2
                    return is_back and (await http.get(f"{recorder.url}/ready")).is_success

            await until(is_ready, seconds=240)
            kept = {session.group for session in read_trajectories(store)}
            assert 0 < len(kept) < 16
            late = await collect_groups(recorder, agent, list("ABCDEFGHIJKLMNOP"), group_size=4, progress=False)

            batch = await taking
            rest = await recorder.feed("trainer", after=batch.position).take(16, wait=0)
            fed = batch.groups + rest.groups
            assert sorted(group.name for group in fed) == sorted([*kept, *(group.name for group in late)])
            assert {len(group.members) for group in fed} == {4}
            assert batch.skipped == {"incomplete": 16 - len(kept)}

    again = exports_of(ARCHIVE, tmp_path, only=Filter(groups=[group.name for group in early]))
    assert [rows for rows, _ in again.values()] == [rows for rows, _ in before.values()]
    done = tokentape("export", ARCHIVE, "-o", tmp_path / "all.jsonl")
    assert done.returncode == 0, done.stderr
    rows = [json.loads(line) for line in (tmp_path / "all.jsonl").read_text().splitlines()]
    assert len(rows) == 128
    assert_exact_and_once(engine.log, [{"streams": rows}])


async def test_a_frozen_server_holds_up_no_turn_and_no_stop_and_loses_nothing(s3, model, engine, tmp_path):
    flags = ("--model", model.files.name, "--engine", engine.url, "--archive", ARCHIVE)

    async def figure(name):
        families = text_string_to_metric_families((await rig.http.get("/metrics")).text)
        return next(each for each in families if each.name == f"tokentape_archive_{name}").samples[0].value

    async def is_failing():
        return await figure("failures") > 0 and await figure("backlog_sessions") == 3

    async def has_caught_up():
        return await figure("backlog_sessions") == 0

    async with contextlib.AsyncExitStack() as stack:
        rig = Rig(stack, engine, tmp_path / "tape")
        async with gateway_process(tmp_path, *flags) as (url, gateway):
            rig.attach(url)
            s3.send_signal(signal.SIGSTOP)
            await record_a_group(rig)
            await until(is_failing, seconds=60)
            assert prune(rig.store, finished_before=1e18).kept_unshipped == 3
            s3.send_signal(signal.SIGCONT)
            await until(has_caught_up, seconds=120)
            assert_equal_to_its_store(ARCHIVE, rig.store, tmp_path)

            s3.send_signal(signal.SIGSTOP)
            await (await rig.session(id="left")).finish()
            gateway.terminate()
            assert await asyncio.to_thread(gateway.wait, 60) == 0
            s3.send_signal(signal.SIGCONT)
        async with gateway_process(tmp_path, *flags) as (_, gateway):
            gateway.terminate()
            assert await asyncio.to_thread(gateway.wait, 60) == 0
    assert_equal_to_its_store(ARCHIVE, rig.store, tmp_path)
    log = (tmp_path / "gateway.log").read_text()
    assert "Sessions that are not in the archive s3://tapes/run: 1." in log
    assert SECRET not in log

    assert tokentape("report", ARCHIVE, "--json").stdout == tokentape("report", rig.store, "--json").stdout != ""
    async with running_viewer(ARCHIVE, "127.0.0.1", 0, None) as url, httpx.AsyncClient(trust_env=False) as http:
        assert "a.txt" in (await http.get(f"{url}/ui/sessions/forked", timeout=60)).text
    for wrong, cause in {s3_uri("tapes/run", "wrong"): "Can't read", s3_uri("tapes/none"): "no archive"}.items():
        with pytest.raises(StoreError, match=cause):
            everything_in(wrong)


async def test_a_file_of_several_upload_parts_comes_back_whole(s3, tmp_path):
    image = b"\x89PNG" + random.Random(0).randbytes(25 << 20)
    writer = ShardWriter(tmp_path / "tape")
    await add(writer, "a", [with_image(turn("t", None, [9], [2]), image)], {digest_of(image): image})
    await ship(writer, ARCHIVE)
    await writer.close()
    assert [list(each.image_bytes) for each in read_trajectories(ARCHIVE)] == [[digest_of(image)]]


def test_ray_data_reads_the_files_as_they_are():
    archive, names = ROOT / "tests/stores/archive-1/archive", {}
    with cluster_of(nodes=1):
        exec(documented("py").replace("s3://bucket/run-7", str(archive)), names)
        rows = {row["id"]: row for row in names["sessions"].take_all()}
    assert rows["revised"]["reward"] == 0.75
    logprobs = {name: [list(one["logprobs"]) for one in row["turns"]] for name, row in rows.items()}
    assert logprobs == {each.id: [list(one.logprobs) for one in each.turns] for each in read_trajectories(archive)}


async def test_an_archive_on_s3_is_searched_tagged_and_pruned(s3, tmp_path):
    writer = ShardWriter(tmp_path / "tape")
    for names in ("a", "bc"):
        for name in names:
            await add(writer, name, finished_at=float(ord(name)), task=f"needle {name}")
        await ship(writer, ARCHIVE)
    await writer.close()
    save_tag(ARCHIVE, "tag", "needle b")
    before = report(ARCHIVE), tag_shares(ARCHIVE)
    pruned = prune(ARCHIVE, ord("c"), max_size=10**9)
    assert (pruned.sessions, pruned.bytes_freed > 0) == (2, True)
    assert [hit.session_id for hit in search(ARCHIVE, "needle")] == ["c"]
    assert (report(ARCHIVE), tag_shares(ARCHIVE)) == before
