import asyncio
import pickle
import sqlite3
from contextlib import closing

import msgspec
import pytest

from recorder import StoreError, read_trajectories
from recorder.store.reader import open_store
from recorder.store.writer import ShardWriter
from tests.support import virtual_time
from tests.support.records import record, turn


async def test_a_turn_is_read_from_the_store_as_it_was_written(tmp_path):
    session = record("s", group="a\x00b", metadata={"big": 10**30})
    written = turn("t", None, [1, 2], [2**31 - 1, 4], logprobs=[-0.1234567890123456, -1e-300])
    store = ShardWriter(tmp_path)
    await store.create(session)
    await store.save(session, [written], {"t": False})
    found, tree = await store.read(lambda shard: (shard.session("s"), shard.tree(session)))
    await store.close()

    def plain(value):
        return msgspec.to_builtins(value, enc_hook=lambda array: array.tolist())

    assert (found, plain(list(tree)), tree.delivered) == (session, plain([written]), {"t": False})


@pytest.mark.parametrize(
    ("sessions", "seconds_apart", "commits"), [("abcd", 0.002, 2), ("abcd", 0.05, 4), ("aaaa", 0.002, 4)]
)
def test_turns_of_several_sessions_that_end_close_together_share_a_synced_commit(
    tmp_path, sessions, seconds_apart, commits
):
    def committed(query):
        with closing(sqlite3.connect(tmp_path / "shard-000.sqlite")) as db:
            return db.execute(query).fetchone()[0]

    async def run():
        store = ShardWriter(tmp_path, fsync=True)
        await asyncio.gather(*(store.create(record(name)) for name in set(sessions)))
        before = committed("SELECT commits FROM writer")
        saves = []
        for number, name in enumerate(sessions):
            saves.append(store.save(record(name), [turn(f"t{number}", None, [1], [2])]))
            await asyncio.sleep(seconds_apart)
        await saves[-1]
        assert all(save.done() for save in saves)
        assert committed("SELECT count(*) FROM turns") == len(sessions)
        assert committed("SELECT commits FROM writer") - before == commits
        await store.close()

    virtual_time.run(run())


async def test_a_prompt_that_several_turns_answer_is_stored_once(rig, agent):
    messages = [{"role": "user", "content": "word " * 5000}]
    await agent.chat(messages, n=4)
    await agent.chat(messages)
    with closing(sqlite3.connect(rig.store / "shard-000.sqlite")) as db:
        sizes = [db.execute(f"SELECT sum(length(token_ids)) FROM {t}").fetchone()[0] for t in ("contexts", "turns")]
    assert sizes == [4 * len(rig.engine.log[0].prompt), 4 * sum(len(call.ids) for call in rig.engine.log)]
    await rig.check()


async def test_writers_take_a_shard_each_and_readers_merge_their_groups_meanwhile(tmp_path):
    writers = [ShardWriter(tmp_path), ShardWriter(tmp_path)]
    for number, group in enumerate(["é", "é", None, None, "b", "z", "z", "b"]):
        await writers[number % 2].create(record(f"s{number}", group=group))
    with open_store(tmp_path) as store:
        await writers[0].create(record("late", group="z"))
        groups = [sorted(member.record.id for member in members) for members in store.groups()]
    assert groups == [["s2"], ["s3"], ["s4", "s7"], ["s5", "s6"], ["s0", "s1"]]

    await writers[0].close()
    writers[0] = ShardWriter(tmp_path)
    assert [writer.path.name for writer in writers] == ["shard-000.sqlite", "shard-001.sqlite"]
    for writer in writers:
        await writer.close()


async def test_a_newer_format_is_refused_and_left_alone(tmp_path):
    await ShardWriter(tmp_path).close()
    with closing(sqlite3.connect(tmp_path / "shard-000.sqlite")) as db:
        db.execute("PRAGMA user_version = 99")
    before = (tmp_path / "shard-000.sqlite").read_bytes()
    for opening in (ShardWriter, lambda store: list(read_trajectories(store))):
        with pytest.raises(StoreError, match=r"format 99.*Upgrade Tokentape"):
            opening(tmp_path)
    assert (tmp_path / "shard-000.sqlite").read_bytes() == before


def test_a_path_that_is_no_store_is_named_in_the_error(tmp_path):
    with pytest.raises(StoreError, match="There is no store"):
        list(read_trajectories(tmp_path))
    (tmp_path / "shard-000.sqlite").write_bytes(b"not a database" * 100)
    with pytest.raises(StoreError, match=r"shard-000.sqlite is damaged") as raised:
        list(read_trajectories(tmp_path))
    assert str(pickle.loads(pickle.dumps(raised.value))) == str(raised.value)
