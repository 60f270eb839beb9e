import json
import sqlite3
from contextlib import closing

import pytest
import safetensors.numpy

from recorder import StoreError, read_trajectories
from recorder.encoding import safetensors_pieces, trajectory_json
from recorder.messages import Image, Message, PlacedImage, digest_of
from recorder.store.writer import ShardWriter
from recorder.terms import Origin
from tests.support.records import record, turn, with_image
from tests.support.rig import running_rig

PNG, JPEG = b"\x89PNG one", b"\xff\xd8 two"
FILES = {digest_of(PNG): PNG, digest_of(JPEG): JPEG}
ROOT = with_image(turn("root", None, [9, 9], [2]), PNG)
LEFT = turn("left", ROOT, [4], [5])
RIGHT = with_image(turn("right", ROOT, [9, 9, 9], [7], origin=Origin.CHANGED_MESSAGE), JPEG, 6, 5)
BOTH = (PlacedImage(digest_of(PNG), 0, 2, 4, 3), PlacedImage(digest_of(JPEG), 3, 6, 6, 5))


@pytest.fixture
async def shard(tmp_path):
    """The session `a` has both images, and `b` shares the first."""
    writer = ShardWriter(tmp_path)
    for name, turns in {"a": [ROOT, LEFT, RIGHT], "b": [ROOT]}.items():
        await writer.create(record(name))
        await writer.save(record(name), turns, images=FILES)
    await writer.close()
    return writer.path


def run(shard, statement):
    with closing(sqlite3.connect(shard)) as db, db:
        return db.execute(statement).fetchall()


def test_a_messages_parts_come_in_reading_order():
    first, second, third = (Image("d", 1, 1, offset) for offset in (0, 2, 2))
    assert Message("user", "abc", images=(first, second, third)).parts() == [first, "ab", second, third, "c"]


def test_images_and_their_files_survive_the_store_the_wire_and_a_selection(shard):
    stored, other = read_trajectories(shard.parent)
    assert other.image_bytes == {digest_of(PNG): PNG}
    assert [stream.images for stream in stored.streams] == [BOTH[:1], BOTH]
    selected = stored.select(lambda stream: stream.origin == "changed_message")
    assert (selected.streams[0].images, selected.image_bytes) == (BOTH, FILES)
    sent = safetensors.numpy.load(b"".join(safetensors_pieces(stored)))
    assert {digest: sent[f"images.{digest}"].tobytes() for digest in FILES} == FILES
    shown = json.loads(trajectory_json(stored))
    assert shown["streams"][0]["images"] == [{"digest": digest_of(PNG), "start": 0, "end": 2, "width": 4, "height": 3}]
    assert "image_bytes" not in shown


async def test_a_file_is_stored_once_and_goes_with_the_last_session_that_has_it(shard):
    assert len(run(shard, "SELECT * FROM images")) == 2
    writer = ShardWriter(shard.parent)
    await writer.delete("a")
    assert run(shard, "SELECT bytes FROM images") == [(PNG,)]
    await writer.delete("b")
    assert run(shard, "SELECT bytes FROM images") == []
    await writer.close()


async def test_a_turn_is_not_stored_without_its_image(tmp_path):
    writer = ShardWriter(tmp_path)
    await writer.create(record("a"))
    with pytest.raises(StoreError):
        await writer.save(record("a"), [ROOT])
    await writer.close()
    assert [trajectory.turns for trajectory in read_trajectories(tmp_path)] == [()]


@pytest.mark.parametrize(
    "damage", ["UPDATE images SET bytes = x'00'", "DELETE FROM images", "UPDATE contexts SET images = NULL"]
)
def test_a_changed_or_lost_image_is_damage(shard, damage):
    run(shard, damage)
    with pytest.raises(StoreError, match="is damaged"):
        list(read_trajectories(shard.parent))


async def test_the_route_serves_a_sessions_own_images_only(shard):
    async with running_rig(shard.parent) as rig:
        for data, kind in (PNG, "image/png"), (JPEG, "image/jpeg"):
            answer = await rig.http.get(f"/sessions/a/images/{digest_of(data)}")
            assert (answer.content, answer.headers["content-type"]) == (data, kind)
        assert (await rig.http.get(f"/sessions/b/images/{digest_of(JPEG)}")).status_code == 404
