"""Exports, read by the projects that they are for."""

import json

import datasets
import duckdb
import pyarrow.parquet as pq
import pytest
import tinker
from harbor.models.trajectories import Trajectory
from moto.server import ThreadedMotoServer
from pyarrow import fs

from recorder import read_trajectories
from tests.support.stored_images import BLUE, GREEN, RED, store_with_images
from tests.support.stores import record_a_group
from trainer_bridge import export, grpo_groups
from trainer_bridge.adapters.images import decoded
from trainer_bridge.groups import trained_streams
from trainer_bridge.tinker import datums


@pytest.fixture
async def store(rig):
    await record_a_group(rig)
    return rig.store


def lines(store, path, format):
    export(store, path, format=format)
    return [json.loads(line) for line in path.read_text().splitlines()]


async def test_parquet_loads_in_datasets_and_duckdb(store, tmp_path):
    path, expected = str(tmp_path / "rows.parquet"), lines(store, tmp_path / "rows.jsonl", "streams")
    summary = export(store, path)
    loaded = datasets.load_dataset("parquet", data_files=path, split="train", cache_dir=tmp_path)
    assert [(row["token_ids"], row["logprobs"]) for row in loaded] == [
        (r["token_ids"], r["logprobs"]) for r in expected
    ]
    counts = duckdb.read_parquet(path).aggregate("count(*), sum(list_sum(loss_mask)), min(versions[1].version)")
    assert counts.fetchall() == [(3, summary.trained_tokens, "1")]


async def test_the_tinker_export_makes_the_same_datums_as_the_module(store, tmp_path):
    made = datums(grpo_groups(read_trajectories(store)))
    for line, datum in zip(lines(store, tmp_path / "rows.jsonl", "tinker"), made, strict=True):
        inputs = {name: tinker.TensorData(**each) for name, each in line["loss_fn_inputs"].items()}
        read = tinker.Datum(model_input=tinker.ModelInput.model_validate(line["model_input"]), loss_fn_inputs=inputs)
        assert read.model_input.to_ints() == datum.model_input.to_ints()
        for name in ("target_tokens", "logprobs", "advantages"):
            assert read.loss_fn_inputs[name].tolist() == datum.loss_fn_inputs[name].tolist()
            assert len(read.loss_fn_inputs[name].tolist()) == read.model_input.length


async def test_a_datums_mask_marks_the_trained_targets_even_where_the_advantage_is_zero(store):
    groups = grpo_groups(read_trajectories(store), reward_function=lambda _: 1)
    for (stream, _), datum in zip(trained_streams(groups), datums(groups, mask=True), strict=True):
        inputs = {name: tensor.to_numpy() for name, tensor in datum.loss_fn_inputs.items()}
        assert inputs["target_tokens"][inputs["mask"] == 1].tolist() == stream.token_ids[stream.loss_mask == 1].tolist()
        assert not inputs["advantages"].any()
    assert "mask" not in datums(groups)[0].loss_fn_inputs


async def test_the_atif_export_passes_harbors_types(store, tmp_path):
    read = [Trajectory.model_validate(line) for line in lines(store, tmp_path / "rows.jsonl", "atif")]
    assert [[step.source for step in each.steps] for each in read][1] == ["system", "user", "agent", "agent"]
    assert read[0].steps[2].tool_calls[0].arguments == {"cmd": "ls"}


async def test_datasets_decodes_the_images_of_a_parquet_export(tmp_path):
    path = str(tmp_path / "rows.parquet")
    export(await store_with_images(tmp_path / "tape"), path)
    loaded = datasets.load_dataset("parquet", data_files=path, split="train", cache_dir=tmp_path)
    assert [[image.tobytes() for image in row["image_files"]] for row in loaded] == [
        [image.tobytes() for image in decoded(files)] for files in ([RED, BLUE], [RED, GREEN], [])
    ]


async def test_tinker_and_harbor_take_the_images(tmp_path):
    store = await store_with_images(tmp_path / "tape")
    made = datums(grpo_groups(read_trajectories(store)))
    for line, datum in zip(lines(store, tmp_path / "rows.jsonl", "tinker"), made, strict=True):
        assert tinker.ModelInput.model_validate(line["model_input"]) == datum.model_input
        assert len(datum.loss_fn_inputs["target_tokens"].tolist()) == datum.model_input.length
    assert [(chunk.data, chunk.format) for chunk in made[0].model_input.chunks[1::2]] == [(RED, "png"), (BLUE, "jpeg")]

    question, call, _ = Trajectory.model_validate(lines(store, tmp_path / "rows.jsonl", "atif")[0]).steps
    assert [part.type for part in question.message] == ["text", "image", "text"]
    assert call.observation.results[0].content[1].source.media_type == "image/jpeg"


async def test_an_export_goes_to_an_s3_uri(store, monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    server = ThreadedMotoServer("127.0.0.1", 0)
    server.start()
    try:
        options = f"endpoint_override=127.0.0.1:{server.get_host_and_port()[1]}&scheme=http&region=us-east-1"
        uri = f"s3://key:secret@bucket/rows.parquet?{options}&allow_bucket_creation=true"
        system, path = fs.FileSystem.from_uri(uri)
        system.create_dir("bucket")
        export(store, uri)
        assert pq.read_table(path, filesystem=system)["session_id"].to_pylist() == ["forked", "forked", "plain"]
    finally:
        server.stop()
