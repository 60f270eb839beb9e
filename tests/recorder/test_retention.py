"""Pruning to a size and with a sample, of a store and of an archive. The run's curves stay."""

import os
import re
import time
from collections import Counter

import httpx
import pytest

from recorder import read_trajectories
from recorder.archive import files, reader
from recorder.errors import StoreError
from recorder.store import outbox
from recorder.store.prune import _Shard
from recorder.store.reader import open_store
from recorder.store.writer import ShardWriter
from tests.support import planted
from tests.support.archives import add, everything_in, files_of, ship
from tests.support.processes import tokentape, tokentape_in_process
from tests.support.records import turn, with_image
from tests.support.rig import quick_rig, until, user
from tokentape.viewer import running_viewer
from trainer_bridge import Selection, grpo_groups, prune, report, save_tag, search, tag_shares, task_scores

KINDS = ["tape", "archive"]


def size_of(folder):
    return sum(path.lstat().st_size for path in folder.rglob("*") if not path.is_dir())


def lasting(figures):
    """What a layout forwards is no curve: it is measured on the ids of a few groups that are still there."""
    return {name: round(value, 9) for name, value in figures.items() if not name.startswith("forwarded_")}


def ids_in(source):
    return sorted(each.id for each in read_trajectories(source))


@pytest.mark.slow
async def test_every_figure_and_tag_stays_whatever_is_pruned(planted_run, monkeypatch):
    monkeypatch.setattr(reader, "FRESH_SECONDS", 0)
    run, source = planted_run
    save_tag(source, "peeks", planted.HACK)

    async with running_viewer(source, "127.0.0.1", 0, None) as url, httpx.AsyncClient(trust_env=False) as http:

        async def curves():
            reports = [report(source, by=by, pass_at=[1]) for by in ("version", "task", "metadata.difficulty")]
            reports.append(report(source, only=Selection(groups=["v1*"])))
            overview, tasks = [(await http.get(f"{url}/ui{path}")).text for path in ("", "/tasks")]
            overview = re.sub(r"<tr><td[^>]*>forwarded_.*?</tr>", "", overview)
            pages = overview[overview.index("<h2>By environment") :], tasks  # Before that is what limits the run now.
            shares = [
                (each.sessions, each.tagged, round(each.advantage or 0, 9)) for each in tag_shares(source)["peeks"]
            ]
            figures = list(map(lasting, reports))
            return figures, pages, shares, task_scores(source)

        before = await curves()
        keeping = ("prune", source, "--older-than", "1h", "--keep-evaluations", "--keep-per-version", "1")
        assert "Removed 432 sessions" in tokentape(*keeping).stdout
        kept = list(read_trajectories(source))
        sample = Counter((each.environment, each.id.partition("-")[0]) for each in kept if each.split == "train")
        assert (list(sample.values()), sum(each.split == "eval" for each in kept)) == ([planted.SIZE] * 36, 48)
        assert {hit.session_id for hit in search(source, planted.HACK)} == run.hacks.keys() & {each.id for each in kept}
        assert (await http.get(f"{url}/ui/sessions/{kept[-1].id}")).status_code == 200
        assert "Removed 0 sessions" in tokentape_in_process(*keeping).stdout
        assert await curves() == before

        assert prune(source, time.time()).sessions == len(kept)
        (source / "search.db").unlink(missing_ok=True)
        assert (ids_in(source), await curves()) == ([], before)
    save_tag(source, "too late", "ls")
    assert tag_shares(source)["too late"] == []


async def twenty_sessions(folder):
    writer = ShardWriter(folder / "tape")
    for number in range(20):  # Names sort the other way round.
        turns = [turn("t", None, [each * 257 for each in os.urandom(20_000)], [1])]
        await add(writer, f"s{number:02}", turns, group=f"g{9 - number // 2}", finished_at=1.0 + number)
        if number % 6 == 5:
            await ship(writer, folder / "archive")
    await ship(writer, folder / "archive")
    await writer.close()


@pytest.mark.parametrize("kind", KINDS)
async def test_the_oldest_groups_go_until_it_fits_and_no_more(tmp_path, kind):
    await twenty_sessions(tmp_path)
    source = tmp_path / kind
    each = 80_000 if kind == "tape" else size_of(source) // 20
    limit = size_of(source) - 7 * each

    assert 6 <= prune(source, max_size=limit, dry_run=True).sessions <= 10
    assert len(ids_in(source)) == 20
    pruned = prune(source, max_size=limit)
    assert (pruned.sessions in (8, 10), pruned.bytes_over, size_of(source) <= limit) == (True, 0, True)
    assert ids_in(source) == [f"s{number:02}" for number in range(pruned.sessions, 20)]
    assert prune(source, max_size=limit).sessions == 0
    assert prune(source, max_size=0, keep_per_version=1).bytes_over == size_of(source)
    assert (len(ids_in(source)), report(source)["sessions_completed"]) == (2, 20)


async def test_a_prune_of_an_archive_keeps_shared_images_and_can_be_cut_short(tmp_path, monkeypatch):
    store, archive = tmp_path / "tape", tmp_path / "archive"
    writer, shown = ShardWriter(store), with_image(turn("t", None, [1, 2], [3]), b"picture")
    images = {shown.context.images[0].digest: b"picture"}
    await add(writer, "first", finished_at=1.0)
    await ship(writer, archive)
    for name, finished_at in {"old": 1.0, "new": 9.0}.items():
        await add(writer, name, [shown], images, finished_at=finished_at)
    await ship(writer, archive)
    assert prune(store, 2.0).sessions == 2

    def refuse(*_):
        raise StoreError("Cut short.")

    with monkeypatch.context() as patch, pytest.raises(StoreError, match="Cut short"):
        patch.setattr(files.ArchiveFiles, "remove", refuse)
        prune(archive, 2.0)
    assert (everything_in(archive), len(files_of(archive))) == (everything_in(store), 2)
    prune(archive, 2.0)
    assert (everything_in(archive), len(files_of(archive))) == (everything_in(store), 1)
    assert report(archive) == report(store)

    await add(writer, "old", finished_at=9.0, created_at=8.0)
    await ship(writer, archive)
    assert ids_in(archive) == ["new", "old"]
    await writer.close()


@pytest.mark.slow
async def test_the_outbox_forgets_what_is_gone_and_a_coordinator_that_missed_it_still_learns(tmp_path, monkeypatch):
    monkeypatch.setattr(outbox, "_TOMBSTONE_SECONDS", -1)
    store, sessions = tmp_path / "tape", []

    def rows():
        with open_store(store) as opened:
            return len(list(opened.shards[0].select("SELECT * FROM outbox")))

    async def play(rig, name, group):
        agent = await rig.session(id=name, group=group)
        await agent.chat([user("Hello.")])
        await agent.finish(reward=1)
        sessions.extend(each for each in read_trajectories(store) if each.id == name)

    async with quick_rig(store) as rig:
        await play(rig, "pruned", "g")
        await play(rig, "deleted", "h")
    stale = {path: path.read_bytes() for path in store.glob("run-*.db")}
    async with quick_rig(store) as rig:
        assert report(store)["sessions_completed"] == 2
        await rig.http.delete("/sessions/deleted")
        prune(store, time.time())
        await until(lambda: rows() == 0)
        assert report(store)["sessions_completed"] == 1
    for path, content in stale.items():
        path.write_bytes(content)
    async with quick_rig(store) as rig:
        await play(rig, "deleted", "g")
    assert len(grpo_groups(sessions)) == 3


async def test_a_reader_that_keeps_the_space_from_being_freed_costs_no_more_groups(tmp_path):
    await twenty_sessions(tmp_path)
    store = tmp_path / "tape"
    limit = size_of(store) - 4 * 80_000
    with open_store(store) as reading:
        assert reading.count() == 20
        assert [prune(store, max_size=limit).sessions for _ in range(2)] in ([4, 0], [6, 0])
    assert (prune(store, max_size=limit).sessions, size_of(store) <= limit) == (0, True)


@pytest.mark.parametrize("kind", KINDS)
async def test_a_prune_to_a_size_that_was_cut_short_is_finished_and_not_repeated(tmp_path, kind, monkeypatch):
    await twenty_sessions(tmp_path)
    source = tmp_path / kind
    limit = size_of(source) - 5 * (80_000 if kind == "tape" else size_of(source) // 20)

    def stop(*_):
        if len(ids_in(source)) < 20:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(files.ArchiveFiles, "remove", stop)
        patch.setattr(_Shard, "give_back_space", stop)
        prune(source, max_size=limit)
    assert prune(source, max_size=limit).sessions <= 2
    assert size_of(source) <= limit


async def test_a_size_takes_no_group_that_is_filling_and_a_key_beside_a_long_one_stays(rig):
    metadata = {"problem": {"level": "hard", "text": "x" * 300}}
    for group, size in (("filling", 2), ("whole", 1)):
        agent = await rig.session(id=group, group=group, group_size=size, metadata=metadata)
        await agent.chat([user("Hello.")])
        await agent.finish(reward=1)
    await until(lambda: any(each.group_state == "complete" for each in read_trajectories(rig.store)))
    before = lasting(report(rig.store, by="metadata.problem.level"))
    prune(rig.store, max_size=0)
    assert (ids_in(rig.store), lasting(report(rig.store, by="metadata.problem.level"))) == (["filling"], before)


async def test_a_group_that_a_kill_left_half_pruned_in_two_shards_counts_once(tmp_path, monkeypatch):
    for number in (0, 1):
        writer = ShardWriter(tmp_path, number)
        await add(writer, f"s{number}", group="g", finished_at=1.0)
        await writer.close()

    def stop_at_the_second(shard, *arguments, delete=_Shard.delete):
        if len(ids_in(tmp_path)) == 1:
            raise KeyboardInterrupt
        return delete(shard, *arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(_Shard, "delete", stop_at_the_second)
        prune(tmp_path, 2.0)
    prune(tmp_path, 2.0)
    assert (ids_in(tmp_path), report(tmp_path)["sessions_completed"]) == ([], 2)
