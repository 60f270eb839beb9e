"""Every format carries the very bytes that were stored, in the place where the model saw them."""

import base64
import json
import sqlite3
from contextlib import closing

import pyarrow.parquet as pq
import pytest

from recorder import StoreError
from recorder.messages import data_url, digest_of
from tests.support.stored_images import BLUE, GREEN, RED, store_with_images
from trainer_bridge import export

FILES = [[RED, BLUE], [RED, GREEN], []]


@pytest.fixture
async def store(tmp_path):
    return await store_with_images(tmp_path / "tape")


def lines(store, format, **options):
    export(store, store.parent / "rows.jsonl", format=format, **options)
    return [json.loads(line) for line in (store.parent / "rows.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("side_calls", [True, False])
def test_a_stream_has_the_file_of_each_of_its_own_images(store, side_calls):
    rows = lines(store, "streams", side_calls=side_calls)
    assert [list(map(base64.b64decode, row["image_files"])) for row in rows] == FILES
    assert [image["digest"] for image in rows[0]["images"]] == [digest_of(RED), digest_of(BLUE)]

    export(store, store.parent / "rows.parquet", side_calls=side_calls)
    table = pq.read_table(store.parent / "rows.parquet").to_pylist()
    assert [[file["bytes"] for file in row["image_files"]] for row in table] == FILES
    assert [row["images"] for row in table] == [row["images"] for row in rows]


def test_tinker_gets_a_chunk_in_the_place_of_each_run(store):
    datum = lines(store, "tinker")[0]
    chunks = datum["model_input"]["chunks"]
    assert [chunk["tokens"] for chunk in chunks[::2]] == [[1], [2, 3, 4, 1], [2, 5]]
    images = [(base64.b64decode(each["data"]), each["format"], each["expected_tokens"]) for each in chunks[1::2]]
    assert images == [(RED, "png", 3), (BLUE, "jpeg", 2)]
    assert datum["loss_fn_inputs"]["target_tokens"]["data"] == [0, 0, 0, 2, 3, 4, 1, 0, 0, 2, 5, 6]


def test_sft_and_atif_have_each_image_between_the_words_around_it(store):
    question, _, result, _ = lines(store, "sft")[0]["messages"]
    before, after = {"type": "text", "text": "Is "}, {"type": "text", "text": " red?"}
    assert question["content"] == [before, {"type": "image_url", "image_url": {"url": data_url(RED)}}, after]
    assert result["content"][1]["image_url"]["url"] == data_url(BLUE)

    question, call, _ = lines(store, "atif")[0]["steps"]
    image = {"type": "image", "source": {"media_type": "image/png", "path": data_url(RED)}}
    assert question["message"] == [before, image, after]
    assert call["observation"]["results"][0]["content"][1]["source"]["path"] == data_url(BLUE)


def test_a_damaged_image_fails_the_export_or_costs_its_session(store):
    with closing(sqlite3.connect(store / "shard-000.sqlite")) as db, db:
        db.execute("UPDATE images SET bytes = ? WHERE bytes = ?", (GREEN, RED))
    with pytest.raises(StoreError, match="is damaged"):
        lines(store, "streams")
    assert [row["session_id"] for row in lines(store, "streams", skip_damaged=True)] == ["blind"]
