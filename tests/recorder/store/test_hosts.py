"""Two hosts that mount one store, each with locks of its own."""

import asyncio
import shutil
import socket
import subprocess
import time

import pytest

from recorder import StoreError, read_trajectories
from recorder.store.reader import open_shard
from recorder.store.writer import ShardWriter
from tests.support.namespaces import on_host
from tests.support.processes import TOKENTAPE
from tests.support.records import record
from trainer_bridge import prune


@pytest.fixture
async def first(tmp_path):
    """A writer whose lock no other host can see."""
    writer = ShardWriter(tmp_path / "tape")
    await writer.create(record("s"))
    writer.path.with_suffix(".lock").unlink()
    return writer


def become(host, monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: host)


def contents(store):
    return {path.name: path.read_bytes() for path in store.glob("shard-000.sqlite*")}


@pytest.mark.slow
async def test_another_host_may_read_but_not_prune_and_is_told_the_first_ones_name(first, tmp_path):
    def run(*arguments):
        command = [*on_host("second"), *TOKENTAPE, *arguments]
        return asyncio.to_thread(subprocess.run, command, capture_output=True, text=True, check=False)

    refused = await run("prune", first.store, "--older-than", "0s")
    assert refused.returncode == 1
    assert f"on the host {socket.gethostname()} " in refused.stderr
    assert "--take-over" in refused.stderr
    assert (await run("export", first.store, "-o", tmp_path / "rows.jsonl")).returncode == 0
    await first.create(record("later"))
    await first.close()
    assert (await run("prune", first.store, "--older-than", "0s")).returncode == 0
    assert [each.id for each in read_trajectories(first.store)] == ["s", "later"]


async def test_what_another_host_tries_changes_no_byte_of_the_shard(first, tmp_path, monkeypatch):
    store = shutil.copytree(first.store, tmp_path / "as seen from elsewhere")
    await first.close()
    before = contents(store)
    named = f"on the host {socket.gethostname()} "
    become("a/b@c", monkeypatch)
    for use in (lambda: ShardWriter(store), lambda: ShardWriter(store, 0), lambda: prune(store, 0)):
        with pytest.raises(StoreError, match=named):
            use()
    await ShardWriter(store, 1).close()
    assert [each.id for each in read_trajectories(store)] == ["s"]
    assert contents(store) == before


async def test_a_writer_on_another_host_counts_as_crashed_once_its_beat_is_old(first, monkeypatch):
    def interruption():
        with open_shard(first.path) as shard:
            return shard.session("s").evidence.interruption

    with monkeypatch.context() as patch:
        become("second", patch)
        assert interruption() is None
        later = time.time() + 100
        patch.setattr(time, "time", lambda: later)
        assert interruption() == "gateway_crashed"
    await first.close()


@pytest.mark.parametrize("by_pruning", [False, True])
async def test_taking_over_frees_a_shard_that_a_lost_host_left_open(first, tmp_path, monkeypatch, by_pruning):
    store = shutil.copytree(first.store, tmp_path / "moved")
    await first.close()
    become("second", monkeypatch)
    if by_pruning:
        prune(store, 0, take_over=True)
    second = ShardWriter(store, take_over=not by_pruning)
    assert (await second.read(lambda shard: shard.session("s"))).evidence.interruption == "gateway_crashed"
    with monkeypatch.context() as patch:
        become("third", patch)
        with pytest.raises(StoreError, match="on the host second "):
            prune(store, 0)
    await second.close()


async def test_a_writer_that_was_taken_over_while_alive_stops_at_its_next_beat(first, monkeypatch):
    with monkeypatch.context() as patch:
        become("second", patch)
        second = ShardWriter(first.store, take_over=True)
    await first.beat(0)
    assert "the host second has taken it over" in first.problem
    for write in (lambda: first.create(record("late")), first.close):
        with pytest.raises(StoreError, match="taken it over"):
            await write()
    await second.close()
