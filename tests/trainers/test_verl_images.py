"""verl's real dataset, workers and trainer build pixels and positions from our rows. Only the server is ours."""

import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from transformers import AutoModelForImageTextToText
from verl import DataProto
from verl.experimental.agent_loop.agent_loop import AgentLoopWorker
from verl.utils.dataset.rl_dataset import RLHFDataset
from verl.utils.model import extract_multi_modal_inputs

from recorder import TokentapeError, read_trajectories
from tests.support.vision import encoded, random_qwen_folder
from tests.trainers.seeing import logprobs_of, noise
from tests.trainers.verl_on_cpu.runs import Run
from tests.trainers.verl_on_cpu.seeing_server import SeeingServer
from tests.trainers.verl_setup import verl_config

LOOPS = """
- name: tokentape
  _target_: trainer_bridge.verl.AgentLoop
  agent: tests.trainers.seeing:looking_agent
  session: {sampling: {max_tokens: 6, logit_bias: {'7': -100}}, allow: [logit_bias]}
"""
SETTINGS = """
    trainer.use_v1=false algorithm.adv_estimator=tokentape_grpo data.filter_overlong_prompts=false
    actor_rollout_ref.rollout.prompt_length=96 actor_rollout_ref.rollout.response_length=160
"""
SPELLED = "<|image_pad|>" * 3
ROWS = [
    ("<image>What is this?", [encoded(noise(1))], "And this?"),
    ("Is <image> like <image>?", [encoded(noise(2, 200, 150)), encoded(noise(3, channels=4))], "Or this?"),
    ("No image yet.", [], SPELLED),
    ("<image>Lost.", [encoded(noise(4))], "-"),
]


@pytest.fixture(scope="module")
def folder():
    return random_qwen_folder("qwen3_vl")


def write_dataset(path, questions):
    rows = []
    for question, files, label in questions:
        row = {"prompt": [{"role": "user", "content": question}], "images": [{"bytes": file} for file in files]}
        rows.append(row | {"data_source": "tiny", "reward_model": {"ground_truth": label}})
    pd.DataFrame(rows).to_parquet(path)


class SeeingRun(Run):
    loops = LOOPS
    write_dataset = staticmethod(write_dataset)

    def write_model(self, folder):
        shutil.copytree(random_qwen_folder("qwen3_vl"), folder)


def worker_and_prompts(folder, tmp_path, *overrides):
    config = verl_config(tmp_path, f"actor_rollout_ref.model.path={folder}", *SETTINGS.split(), *overrides)
    (tmp_path / "loops.yaml").write_text(LOOPS)
    worker = AgentLoopWorker(config, SeeingServer(folder))
    write_dataset(tmp_path / "train.parquet", ROWS)
    dataset = RLHFDataset(str(tmp_path / "train.parquet"), worker.tokenizer, config.data, worker.processor)
    loaded = [dataset[index] for index in range(len(dataset))]
    columns = {name: np.fromiter((row[name] for row in loaded), object) for name in ("raw_prompt", "reward_model")}
    return worker, DataProto(non_tensor_batch=columns)


async def test_a_forward_pass_on_the_workers_pixels_and_positions_gives_the_recorded_logprobs(folder, tmp_path):
    worker, prompts = worker_and_prompts(folder, tmp_path)
    batch = await worker.generate_sequences(prompts)
    tensors = batch.batch
    pixels = batch.non_tensor_batch["multi_modal_inputs"]
    assert [len(each.get("image_grid_thw", ())) for each in pixels] == [2, 3, 1, 0]
    assert tensors["response_mask"].any(-1).tolist() == [True, True, True, False]

    model = AutoModelForImageTextToText.from_pretrained(folder).eval()
    inputs = extract_multi_modal_inputs(pixels)

    def largest_error(pixel_values=inputs["pixel_values"], positions=tensors["position_ids"]):
        with torch.no_grad():
            logits = model(
                input_ids=tensors["input_ids"],
                attention_mask=tensors["attention_mask"],
                position_ids=positions.transpose(0, 1),
                pixel_values=pixel_values,
                image_grid_thw=inputs["image_grid_thw"],
            ).logits
        own = logprobs_of(logits, tensors["input_ids"], 0.7)[:, -tensors["responses"].shape[1] :]
        return float((own - tensors["rollout_log_probs"])[tensors["response_mask"].bool()].abs().max())

    flat_positions = tensors["position_ids"][:, :1].expand(-1, 4, -1)
    errors = largest_error(), largest_error(inputs["pixel_values"].flip(0)), largest_error(positions=flat_positions)
    print("As built, with the patches reversed, and with the positions of text:", errors)
    assert errors[0] < 1e-3
    assert min(errors[1:]) > 0.05

    sessions = [session for session in read_trajectories(tmp_path / "tape") if session.streams]
    assert sorted(len(session.streams[0].images) for session in sessions) == [1, 2, 3]


@pytest.mark.parametrize(
    ("engine", "key_type", "banned"),
    [("vllm", int, []), ("sglang", str, ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>"])],
)
async def test_each_engine_gets_a_bias_in_its_own_form(folder, tmp_path, engine, key_type, banned):
    worker, prompts = worker_and_prompts(folder, tmp_path, f"actor_rollout_ref.rollout.name={engine}")
    await worker.generate_sequences(prompts[:1])
    keys = map(key_type, [7, *worker.tokenizer.convert_tokens_to_ids(banned)])
    assert worker.llm_client.last_params["logit_bias"] == dict.fromkeys(keys, -100)


async def test_images_stop_the_run_if_the_worker_would_build_no_pixels_or_other_ones(folder, tmp_path):
    worker, prompts = worker_and_prompts(folder, tmp_path, "+data.mm_processor_kwargs={max_pixels:2048}")
    with pytest.raises(TokentapeError, match=r"data\.mm_processor_kwargs would size them otherwise"):
        await worker.generate_sequences(prompts[:1])
    worker.processor = None  # As verl leaves it for SmolVLM, with no more than a warning.
    with pytest.raises(TokentapeError, match="verl has no processor for this model"):
        await worker.generate_sequences(prompts[:1])


@pytest.mark.slow
@pytest.mark.timeout(2400)
def test_under_fit_the_trainers_logprobs_match_the_recorded_ones(tmp_path):
    settings = "data.max_response_length=160 data.filter_overlong_prompts=false trainer.total_training_steps=2"
    # Each step needs two groups that count: verl mistakes the ragged axis of positions in a batch of equal lengths.
    run = SeeingRun(tmp_path / "run", [*ROWS[:3], ROWS[0]], ROWS[:1], *settings.split())
    assert run.exit_status == 0, run.log[-6000:]
    for step in (1, 2):
        assert run.metrics()[step]["training/rollout_probs_diff_max"] < 1e-3
        assert run.metrics()[step]["rollout_corr/log_ppl_abs_diff"] < 1e-3
    trained = [session for session in read_trajectories(run.folder / "tape") if session.streams]
    assert {len(session.streams[0].images) for session in trained} == {1, 2, 3}
