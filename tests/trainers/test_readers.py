"""Exports, read by the projects that they are for."""

import json
from functools import cache

import datasets
import duckdb
import pyarrow.parquet as pq
import pytest
import tinker
import torch
from harbor.models.trajectories import Trajectory
from harbor.utils.trajectory_validator import validate_trajectory
from moto.server import ThreadedMotoServer
from openai.types.chat import ChatCompletionMessageParam, ChatCompletionToolParam
from pyarrow import fs
from pydantic import TypeAdapter
from tinker.proto.request_conv import forward_backward_request_to_proto
from transformers import AutoImageProcessor, AutoModelForCausalLM, AutoProcessor, AutoTokenizer
from trl import SFTConfig, SFTTrainer

from recorder import read_trajectories
from tests.support.models import qwen3_folder, template_path
from tests.support.rig import TOOLS, call, results, think, user
from tests.support.stored_images import BLUE, GREEN, RED, store_with_images
from tests.support.stores import record_a_group
from tests.support.vision import random_qwen_folder
from tests.trainers.signals import talk
from tests.trainers.tiny_model import write_tiny_model
from trainer_bridge import Recorder, collect_groups, export, grpo_groups
from trainer_bridge.adapters.rows import decoded
from trainer_bridge.groups import trained_streams
from trainer_bridge.tinker import datums


@pytest.fixture
async def store(rig):
    await record_a_group(rig)
    return rig.store


@cache
def qwen3_tokenizer():
    return AutoTokenizer.from_pretrained(qwen3_folder())


def lines(store, path, format, **options):
    export(store, path, format=format, **options)
    return [json.loads(line) for line in path.read_text().splitlines()]


def in_datasets(store, path, format, **options):
    export(store, path, format=format, **options)
    builder = "parquet" if path.suffix == ".parquet" else "json"
    return datasets.load_dataset(builder, data_files=str(path), split="train", cache_dir=path.parent)


def datum_of(line):
    inputs = {name: tinker.TensorData(**each) for name, each in line["loss_fn_inputs"].items()}
    return tinker.Datum(model_input=tinker.ModelInput.model_validate(line["model_input"]), loss_fn_inputs=inputs)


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
        read = datum_of(line)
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

    document = lines(store, tmp_path / "rows.jsonl", "atif")[0]
    assert validate_trajectory(document)
    question, looking, _ = Trajectory.model_validate(document).steps
    assert [part.type for part in question.message] == ["text", "image", "text"]
    assert looking.observation.results[0].content[1].source.media_type == "image/jpeg"


async def test_sessions_load_in_datasets_with_those_that_are_left_out(store, tmp_path):
    loaded = in_datasets(store, tmp_path / "rows.parquet", "sessions")
    assert [(row["session_id"], row["reward"], row["left_out"]) for row in loaded] == [
        ("forked", 1, None), ("plain", 0, None), ("lost", None, "aborted"),
    ]  # fmt: skip


async def test_a_trainer_finds_the_sampled_logprobs_in_streams_and_in_tinkers_request(tmp_path):
    async def agent(session, task):
        return len(str(await talk(session, [user(task)], 2))) % 7

    folder, store = write_tiny_model(tmp_path / "model"), tmp_path / "tape"
    async with Recorder.embedded(folder, store=store) as recorder:
        await collect_groups(recorder, agent, ["Hi."], group_size=4, sampling={"max_tokens": 6}, progress=False)
    model = AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)

    def logprobs(inputs, targets):
        return model(inputs[None]).logits[0].log_softmax(-1).gather(-1, targets[:, None])[:, 0]

    rows = in_datasets(store, tmp_path / "rows.parquet", "streams").with_format("torch")
    read = list(map(datum_of, lines(store, tmp_path / "rows.jsonl", "tinker")))
    assert len(read) >= 4
    for row, datum in zip(rows, read, strict=True):
        is_trained = row["loss_mask"][1:] == 1
        own = logprobs(row["token_ids"][:-1], row["token_ids"][1:])
        assert torch.allclose(own[is_trained], row["logprobs"][1:][is_trained], atol=1e-4)
        inputs = {name: tensor.to_torch() for name, tensor in datum.loss_fn_inputs.items()}
        ratios = (
            logprobs(torch.tensor(datum.model_input.to_ints()), inputs["target_tokens"]) - inputs["logprobs"]
        ).exp()
        assert torch.allclose(ratios * inputs["advantages"], row["advantage"] * is_trained, atol=1e-3)

    batch = tinker.types.ForwardBackwardInput(data=read, loss_fn="importance_sampling")
    request = tinker.types.ForwardBackwardRequest(forward_backward_input=batch, model_id="policy", seq_id=1)
    assert len(forward_backward_request_to_proto(request).data) == len(read)


async def test_sft_lines_fit_openais_types(store, tmp_path):
    with_call = lines(store, tmp_path / "rows.jsonl", "sft")[0]
    with_images = lines(await store_with_images(tmp_path / "seeing"), tmp_path / "rows.jsonl", "sft")[0]
    messages = TypeAdapter(list[ChatCompletionMessageParam])  # It validates a list within a message when that is read.
    (made,) = messages.validate_python(with_call["messages"])[2]["tool_calls"]
    assert json.loads(made["function"]["arguments"]) == {"cmd": "ls"}
    parts = messages.validate_python(with_images["messages"])[0]["content"]
    assert [part["type"] for part in parts] == ["text", "image_url", "text"]
    assert TypeAdapter(list[ChatCompletionToolParam]).validate_python(with_call["tools"]) == TOOLS


@pytest.mark.parametrize(
    ("template", "written"),
    [
        ("qwen2_5", '"arguments": {"cmd": "ls"}'),
        ("qwen3_6", "<parameter=cmd>\nls\n</parameter>"),
        ("glm4moe", "<arg_key>cmd</arg_key>\n<arg_value>ls</arg_value>"),
        ("gptoss", 'to=functions.bash<|channel|>commentary json<|message|>{"cmd": "ls"}'),
        ("gptoss", "<|channel|>analysis<|message|>Look first."),
    ],
)
async def test_a_chat_template_writes_the_call_of_a_prompt_completion_row(store, tmp_path, template, written):
    row = in_datasets(store, tmp_path / "rows.jsonl", "prompt_completion", reasoning=True)[0]
    settings = {"tools": row["tools"], "chat_template": template_path(template).read_text(), "tokenize": False}
    assert written in qwen3_tokenizer().apply_chat_template(row["prompt"] + row["completion"], **settings)


async def test_trls_sft_trainer_learns_just_the_replies_that_are_taught(rig, tmp_path):
    await record_a_group(rig)
    rig.engine.say(call(name="unknown"), "Sorry.")
    mistaken = await rig.session(template_args={"enable_thinking": False})
    reply = await mistaken.chat([user("Try.")], tools=TOOLS)
    await mistaken.chat([user("Try."), reply, *results(reply)], tools=TOOLS)
    await mistaken.finish(reward=0)
    rows = in_datasets(rig.store, tmp_path / "rows.jsonl", "prompt_completion", reasoning=True)

    tokenizer = qwen3_tokenizer()
    model = AutoModelForCausalLM.from_pretrained(write_tiny_model(tmp_path / "model"))
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    settings = {"use_cpu": True, "bf16": False, "report_to": "none", "save_strategy": "no"}
    config = SFTConfig(tmp_path, max_steps=1, per_device_train_batch_size=1, **settings)
    run = SFTTrainer(model, config, train_dataset=rows, processing_class=tokenizer)
    learned = [tokenizer.decode([each for each in labels if each >= 0]) for labels in run.train_dataset["labels"]]
    replies = [
        think("Look first.") + call("ls"),
        *(think("") + text for text in ("Found it.", "Found nothing.", "Done.")),
    ]
    assert learned == [f"{reply}<|im_end|>\n" for reply in ("Sorry.", *replies)]
    assert run.train().training_loss > 0


async def test_a_processor_finds_the_images_of_a_prompt_completion_row(tmp_path):
    rows = in_datasets(await store_with_images(tmp_path / "tape"), tmp_path / "rows.jsonl", "prompt_completion")
    processor = AutoProcessor.from_pretrained(random_qwen_folder("qwen3_vl"))
    processor.image_processor = AutoImageProcessor.from_pretrained(random_qwen_folder("qwen3_vl"), backend="pil")
    inputs = processor.apply_chat_template(rows[1]["prompt"] + rows[1]["completion"], tokenize=True, return_dict=True)
    assert len(inputs["image_grid_thw"]) == 2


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
