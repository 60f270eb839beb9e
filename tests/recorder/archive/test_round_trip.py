"""What is shipped reads back as its store does."""

import os
import shutil
import sqlite3
from contextlib import AsyncExitStack, closing

import pyarrow.parquet as pq
import pytest

from recorder import StoreError, read_trajectories
from recorder.archive import schema
from recorder.archive.writer import ArchiveWriter
from recorder.messages import digest_of
from recorder.sources import open_source, source_at
from recorder.store import locks, outbox
from recorder.store.writer import ShardWriter
from recorder.terms import Outcome
from tests.support.archives import add, assert_equal_to_its_store, delete, everything_in, files_of, ids_by_file, ship
from tests.support.models import ROOT
from tests.support.records import record, turn, with_image
from trainer_bridge import export, prune, search

PNG = b"\x89PNG one"


@pytest.fixture
async def open_writer():
    async with AsyncExitStack() as stack:

        def opened(store):
            writer = ShardWriter(store)
            stack.push_async_callback(writer.close)
            return writer

        yield opened


@pytest.fixture
async def writer(open_writer, tmp_path):
    return open_writer(tmp_path / "tape")


@pytest.fixture
def archive(tmp_path):
    return tmp_path / "an archive #1"


def rewards_in(source):
    return [(each.id, each.reward) for each in read_trajectories(source)]


@pytest.mark.slow
async def test_several_shards_export_in_their_stores_order_with_every_bit(open_writer, archive, tmp_path):
    writers = [open_writer(tmp_path / "tape") for _ in range(3)]
    odd = turn("t", None, [0, 2**31 - 1], [5, 6, 7], logprobs=[-0.0, -5e-324, -0.1 - 0.2])
    for n in range(12):
        group = [None, "é 🦜", "a'b"][n // 4]
        await add(writers[n % 3], f"s{11 - n}", [odd], group=group, reward=n / 7, metadata={"n": [n, None]})
        await ship(writers[2 - n % 3], archive)
    for writer in writers:
        await ship(writer, archive)
    assert_equal_to_its_store(archive, tmp_path / "tape", tmp_path)
    assert everything_in(archive.as_uri()) == everything_in(archive)


async def test_a_group_without_a_size_is_shipped_with_its_open_members_which_hold_it_back(writer, archive, tmp_path):
    await add(writer, "quick", group="g")
    await add(writer, "slow", group="g", outcome=Outcome.OPEN)
    await add(writer, "alone", outcome=Outcome.OPEN)
    await ship(writer, archive)
    assert export(archive, tmp_path / "rows.jsonl").sessions == 0
    await writer.save(record("slow", group="g", outcome=Outcome.COMPLETED, reward=0.0))
    await ship(writer, archive)
    assert ids_by_file(archive) == [["quick", "slow"], ["slow"]]


async def test_a_full_file_ends_between_groups(writer, archive, tmp_path, monkeypatch):
    monkeypatch.setattr("recorder.archive.writer._FULL_FILE_SESSIONS", 2)
    monkeypatch.setattr("recorder.archive.writer._FULL_ROW_GROUP_BYTES", 1)
    monkeypatch.setattr("recorder.archive.reader._CACHE_BYTES", 1)
    for n in range(6):
        await add(writer, f"s{n}", [turn("t", None, [n], [n])], group=f"g{n % 2}")
    await ship(writer, archive)
    assert ids_by_file(archive) == [["s0", "s2", "s4"], ["s1", "s3", "s5"]]
    assert_equal_to_its_store(archive, writer.store, tmp_path)


async def test_a_later_change_ships_a_revision_and_leaves_the_old_file_alone(writer, archive):
    for name in "abc":
        await add(writer, name, group="g")
    await ship(writer, archive)
    (first,) = files_of(archive)
    before = first.read_bytes()
    await writer.save(record("a", group="g", outcome=Outcome.COMPLETED, reward=0.5))
    await delete(writer, "b")
    await ship(writer, archive)
    assert (ids_by_file(archive), first.read_bytes()) == ([["a", "b", "c"], ["a", "b"]], before)
    assert rewards_in(archive) == [("a", 0.5), ("c", 1.0)]
    shutil.copy(first, first.with_name("z.parquet"))  # This is read last.
    assert rewards_in(archive) == [("a", 0.5), ("c", 1.0)]
    first.unlink()
    with pytest.raises(StoreError, match=f"{first.name} is damaged: it is missing"):
        rewards_in(archive)


async def test_a_crash_before_the_mark_ships_again_and_a_change_during_the_upload_is_not_lost(writer, archive):
    await ship(writer, archive)
    await add(writer, "a")
    ArchiveWriter(writer.path, str(archive)).ship(everything=False)
    shipment = ArchiveWriter(writer.path, str(archive)).ship(everything=False)
    assert (ids_by_file(archive), rewards_in(archive)) == ([["a"], ["a"]], [("a", 1.0)])
    await writer.save(record("a", outcome=Outcome.COMPLETED, reward=2.0))
    await writer.transact(shipment.mark_shipped)
    assert (await ship(writer, archive), rewards_in(archive)) == (1, [("a", 2.0)])


async def test_revisions_keep_growing_when_the_clock_goes_back(writer, archive, monkeypatch):
    await add(writer, "a")
    await ship(writer, archive)
    monkeypatch.setattr("time.time_ns", lambda: 0)
    await writer.save(record("a", outcome=Outcome.COMPLETED, reward=2.0))
    await ship(writer, archive)
    assert rewards_in(archive) == [("a", 2.0)]


async def test_sessions_that_share_an_id_or_a_shards_name_are_all_kept(writer, open_writer, archive, tmp_path):
    await add(writer, "a", reward=1.0, finished_at=1.0)
    await ship(writer, archive)
    assert prune(writer.store, finished_before=2.0).sessions == 1
    await add(writer, "a", reward=2.0, created_at=3.0)
    await ship(writer, archive)
    replacement = open_writer(tmp_path / "another disk")
    await add(replacement, "a", reward=3.0)
    await ship(replacement, archive)
    assert sorted(rewards_in(archive)) == [("a", 1.0), ("a", 2.0), ("a", 3.0)]


async def test_prune_keeps_a_group_of_which_anything_is_unshipped(writer, archive):
    for name, group in {"a": "shipped", "b": "changed", "c": "changed"}.items():
        await add(writer, name, group=group, finished_at=1.0)
    await ship(writer, archive)
    await writer.save(record("b", group="changed", outcome=Outcome.COMPLETED, reward=0.0, finished_at=1.0))
    await add(writer, "d", finished_at=1.0)
    for dry_run in True, False:
        pruned = prune(writer.store, 2.0, dry_run=dry_run)
        assert (pruned.sessions, pruned.kept_unshipped) == (1, 3)
    assert prune(writer.store, 2.0, unshipped=True).sessions == 3
    assert (await ship(writer, archive), rewards_in(writer.store)) == (0, [])
    assert rewards_in(archive) == [("b", 1.0), ("c", 1.0), ("a", 1.0)]


async def test_prune_keeps_a_group_that_changes_after_it_was_listed(writer, archive, monkeypatch):
    await add(writer, "a", finished_at=1.0)
    await ship(writer, archive)
    claim = locks.claim

    def change_and_claim(*arguments):
        with closing(sqlite3.connect(writer.path)) as db, db:
            db.execute("UPDATE settings SET metadata = '{\"late\": 1}'")
            db.execute("UPDATE sessions SET counters = counters")
        return claim(*arguments)

    monkeypatch.setattr(locks, "claim", change_and_claim)
    pruned = prune(writer.store, 2.0)
    assert (pruned.sessions, pruned.kept_unshipped) == (0, 1)
    await ship(writer, archive)
    assert [each.metadata for each in read_trajectories(archive)] == [{"late": 1}]


async def test_an_image_is_in_a_file_once_and_outlasts_the_session_that_brought_it(writer, archive, tmp_path):
    for name in "abc":
        await add(writer, name, [with_image(turn("t", None, [9, 9], [2]), PNG)], {digest_of(PNG): PNG}, group="g")
    await ship(writer, archive)
    assert [len(images) for images in pq.read_table(files_of(archive)[0])["images"]] == [1, 0, 0]
    await delete(writer, "a")
    await ship(writer, archive)
    assert [each.image_bytes for each in read_trajectories(archive)] == [{digest_of(PNG): PNG}] * 2
    assert_equal_to_its_store(archive, writer.store, tmp_path)
    with open_source(archive) as store:
        assert [store.shards[0].image(name, digest_of(PNG)) for name in "ab"] == [None, PNG]


async def test_a_reader_that_stays_open_gets_new_files_and_its_snapshots_stay_as_they_were(
    writer, archive, monkeypatch
):
    monkeypatch.setattr("recorder.archive.reader.FRESH_SECONDS", 0)
    await add(writer, "a")
    await ship(writer, archive)
    with source_at(archive) as source, source.open() as before:
        await delete(writer, "a")
        await add(writer, "b")
        await ship(writer, archive)
        with source.open() as after:
            assert [each.trajectory().id for (each,) in after.groups()] == ["b"]
        assert [each.trajectory().id for (each,) in before.groups()] == ["a"]


async def test_the_cache_spares_a_later_reader_the_old_files_and_never_outlives_what_it_was_made_of(
    writer, open_writer, archive, tmp_path, monkeypatch
):
    def found():
        return [hit.session_id for hit in search(archive, "needle")]

    monkeypatch.setenv("TOKENTAPE_CACHE", str(tmp_path / "cache"))
    await add(writer, "old needle")
    await ship(writer, archive)
    assert found() == ["old needle"]
    (first,) = files_of(archive)
    content, stat = first.read_bytes(), first.stat()
    first.write_bytes(bytes(len(content)))  # Any reading of it would fail.
    os.utime(first, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    await add(writer, "new needle", created_at=9e9)
    await ship(writer, archive)
    assert found() == ["new needle", "old needle"]
    first.touch()
    with pytest.raises(StoreError, match=f"{first.name} is damaged"):
        found()
    first.write_bytes(content)

    for lost in ("catalog", "index-*.db", "search.db"):
        assert found() == ["new needle", "old needle"]
        next(tmp_path.glob(f"cache/*/{lost}")).unlink()
    shutil.rmtree(archive)
    other = open_writer(tmp_path / "another run")
    await add(other, "other needle")
    await ship(other, archive)
    assert found() == ["other needle"]

    (own,) = tmp_path.glob("cache/*")
    os.utime(own, (0, 0))
    assert rewards_in(shutil.copytree(archive, tmp_path / "copy")) and not own.exists()
    monkeypatch.setenv("TOKENTAPE_CACHE", str(files_of(archive)[0]))  # No folder can be made there.
    assert found() == ["other needle"]


def cut_short(path):
    path.write_bytes(path.read_bytes()[:-20])


def flip_a_token(path):
    row_group = pq.read_metadata(path).row_group(0)
    chunks = map(row_group.column, range(row_group.num_columns))
    tokens = next(chunk for chunk in chunks if chunk.path_in_schema.startswith("turns.list.element.token_ids"))
    content = bytearray(path.read_bytes())
    content[tokens.data_page_offset + tokens.total_compressed_size - 1] ^= 1
    path.write_bytes(content)


def strip_the_version(path):
    pq.write_table(pq.read_table(path).replace_schema_metadata(), path)


@pytest.mark.parametrize("spoil", [cut_short, flip_a_token, strip_the_version])
async def test_a_damaged_file_is_named_and_can_be_skipped(writer, archive, tmp_path, spoil):
    for name in "ab":
        await add(writer, name)
        await ship(writer, archive)
    spoil(files_of(archive)[0])
    with pytest.raises(StoreError, match=f"{files_of(archive)[0].name} is damaged"):
        everything_in(archive)
    summary = export(archive, tmp_path / "rows.jsonl", skip_damaged=True)
    assert (summary.sessions, summary.damage.total()) == (1, 1)


async def test_damage_in_the_store_holds_up_no_other_session_and_is_never_made_good(writer, archive, caplog):
    for name in "abc":
        await add(writer, name)
    await writer.transact(lambda db: db.execute("UPDATE turns SET token_ids = x'00' WHERE session = 'a'"))
    await writer.transact(lambda db: db.execute("UPDATE turns SET token_ids = x'00000000' WHERE session = 'b'"))
    await ship(writer, archive)
    assert (ids_by_file(archive), caplog.text.count("can't be archived")) == ([["b", "c"]], 1)
    assert await writer.read(lambda shard: any(shard.select(outbox.IS_UNSHIPPED, "a")))
    with pytest.raises(StoreError, match="doesn't match its checksum"):
        everything_in(archive)


async def test_added_columns_are_passed_over_and_a_newer_version_is_refused(writer, archive):
    await add(writer, "a")
    await ship(writer, archive)
    (path,) = files_of(archive)
    table = pq.read_table(path).append_column("later", [[1]])
    pq.write_table(table, path)
    assert everything_in(archive) == everything_in(writer.store)
    pq.write_table(table.replace_schema_metadata({schema.VERSION_KEY: "2"}), path)
    with pytest.raises(StoreError, match=r"archive version 2.*Upgrade Tokentape"):
        everything_in(archive)


@pytest.mark.parametrize(
    ("location", "cause"),
    [
        ("file:///no/such/place", "There is no archive at"),
        ("nonsense://me:secret@host/a?key=secret", "nonsense://host/a"),
    ],
)
def test_a_place_that_is_no_archive_is_named_without_its_secrets(location, cause):
    with pytest.raises(StoreError, match=cause) as raised:
        everything_in(location)
    assert "secret" not in str(raised.value)


async def test_every_table_of_the_store_is_archived_or_known_not_to_be(writer):
    tables = await writer.read(lambda shard: list(shard.select("SELECT name FROM sqlite_master WHERE type = 'table'")))
    shipped_otherwise = {"sessions", "settings", "takes"}
    left_behind = {"writer", "sqlite_sequence", "outbox", "shipping", "run", "held_longer", "forgotten", "pruned"}
    assert {name for (name,) in tables} - set(schema.SCHEMA.names) == shipped_otherwise | left_behind


async def test_a_shard_of_the_first_format_is_shipped_whole(open_writer, archive, tmp_path):
    store = shutil.copytree(ROOT / "tests/stores/format-1/tape", tmp_path / "old")
    writer = open_writer(store)
    await ship(writer, archive)
    await writer.transact(outbox.ship_open_sessions_again)
    await ship(writer, archive, everything=True)
    assert_equal_to_its_store(archive, store, tmp_path)
