"""TRL's GRPO trainer with a LoRA adapter and a vLLM server, under its default settings."""

import subprocess
import sys
from collections import Counter

import pytest
from accelerate import ParallelismConfig

from recorder import TokentapeError, read_trajectories
from tests.support.processes import free_port
from tests.trainers.tiny_model import write_tiny_model
from tests.trainers.trl_on_vllm import as_if_vllm_were_installed, lora_server, lora_trainer

EACH_STEPS_ADAPTER = ["trl-policy-v1"] * 4 + ["trl-policy-v2"] * 4
UNCORRECTED = {"vllm_importance_sampling_correction": False}


@pytest.fixture
def vllm(tmp_path, monkeypatch):
    with lora_server(write_tiny_model(tmp_path / "model")) as server, as_if_vllm_were_installed():
        monkeypatch.setenv("TOKENTAPE_ENGINE", server.url)
        yield server


@pytest.mark.parametrize("settings", [{}, {"top_k": 20, "top_p": 0.95, **UNCORRECTED}])
def test_each_step_samples_the_adapter_that_trl_has_loaded(vllm, tmp_path, settings):
    lora_trainer(tmp_path, **settings).train()
    assert [call.body["model"] for call in vllm.log] == EACH_STEPS_ADAPTER
    sessions = read_trajectories(tmp_path / "tape")
    versions = Counter((each.options["adapter"], each.streams[0].versions[0].version) for each in sessions)
    assert versions == {("trl-policy-v1", "0"): 4, ("trl-policy-v2", "1"): 4}


@pytest.mark.slow
def test_two_processes_wait_for_the_update_and_share_their_groups(vllm, tmp_path):
    vllm.seconds_to_load = 3  # Only the first process loads the adapter.
    launch = ["torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    subprocess.run([sys.executable, "-m", *launch, "-m", "tests.trainers.trl_on_vllm", tmp_path], check=True)
    assert [call.body["model"] for call in vllm.log] == EACH_STEPS_ADAPTER
    sessions = list(read_trajectories(tmp_path / "tape"))
    assert {session.outcome for session in sessions} == {"completed"}
    assert list(Counter(session.group for session in sessions).values()) == [4, 4]


@pytest.mark.parametrize(
    ("settings", "session"),
    [
        ({"top_k": 20, "top_p": 0.95}, {}),
        ({"top_k": 20}, {}),
        ({"generation_kwargs": {"top_p": 0.9}}, {}),
        ({"generation_kwargs": {"presence_penalty": 1.5}}, {}),
        ({}, {"sampling": {"min_p": 0.1}}),
        ({}, {"allow": ["grammars"]}),
    ],
)
def test_sampling_that_the_importance_correction_would_misjudge_is_refused(vllm, tmp_path, settings, session):
    with pytest.raises(TokentapeError, match="vllm_importance_sampling_correction=False"):
        lora_trainer(tmp_path, session, **settings).train()
    assert vllm.log == []


def test_logprobs_that_leave_out_the_temperature_are_refused(vllm, tmp_path):
    vllm.raw_logprobs = True  # vLLM's default.
    with pytest.raises(TokentapeError, match="--logprobs-mode processed_logprobs"):
        lora_trainer(tmp_path, temperature=0.7).train()
    assert vllm.log == []


def test_a_pattern_for_the_replies_is_refused(vllm, tmp_path):
    with pytest.raises(TokentapeError, match="Leave out vllm_structured_outputs_regex"):
        lora_trainer(tmp_path, vllm_structured_outputs_regex=r"\d+", **UNCORRECTED).train()


def test_tensor_parallel_ranks_are_refused(vllm, tmp_path, monkeypatch):
    run = lora_trainer(tmp_path)
    monkeypatch.setattr(type(run.accelerator), "parallelism_config", ParallelismConfig(tp_size=2))
    with pytest.raises(TokentapeError, match="Tensor-parallel ranks"):
        run.rollout_func(run.train_dataset["prompt"][:1] * 4, run)
    assert vllm.log == []


def test_an_adapter_on_the_embedded_engine_is_refused_with_its_remedy(tmp_path):
    write_tiny_model(tmp_path / "model")
    with pytest.raises(TokentapeError, match=r"no PEFT adapter\. Set use_vllm"):
        lora_trainer(tmp_path, use_vllm=False).train()
