"""Runs verl's own command line, on a tiny random model, and reads what the run left behind."""

import json
import os
import sys

import pandas as pd
import torch

from recorder import read_trajectories
from tests.support.local_ray import ray_environment
from tests.support.processes import started
from tests.trainers.tiny_model import write_tiny_model

TIME_LIMIT = 15
RAY_STARTS = 3
"""Ray gives its own agent a fixed 15 seconds to start, which a busy machine misses."""
LOOPS = f"""
- name: tokentape
  _target_: trainer_bridge.verl.AgentLoop
  agent: tests.trainers.signals:naming_agent
  session: {{time_limit: {TIME_LIMIT}, sampling: {{max_tokens: 6}}}}
"""
REWARD = """
def compute_score(solution_str, **_):
    return float(len(solution_str) % 2)
"""
SETTINGS = """
    algorithm.adv_estimator=grpo
    data.train_batch_size=2 data.max_prompt_length=96 data.max_response_length=96
    data.shuffle=false data.dataloader_num_workers=0
    actor_rollout_ref.model.use_remove_padding=false actor_rollout_ref.model.enable_gradient_checkpointing=false
    +actor_rollout_ref.model.override_config.attn_implementation=eager
    actor_rollout_ref.actor.strategy=fsdp2 actor_rollout_ref.actor.use_torch_compile=false
    +actor_rollout_ref.actor.fsdp_config.mixed_precision={param_dtype:fp32}
    actor_rollout_ref.actor.ppo_mini_batch_size=1 actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=4
    actor_rollout_ref.actor.optim.lr=1e-2
    actor_rollout_ref.rollout.name=cpu actor_rollout_ref.rollout.n=4 actor_rollout_ref.rollout.temperature=0.8
    actor_rollout_ref.rollout.tensor_model_parallel_size=1 actor_rollout_ref.rollout.calculate_log_probs=true
    actor_rollout_ref.rollout.log_prob_micro_batch_size_per_gpu=4 actor_rollout_ref.rollout.agent.num_workers=1
    transfer_queue.backend.SimpleStorage.num_data_storage_units=1
    trainer.device=cpu trainer.n_gpus_per_node=1 trainer.nnodes=1 trainer.logger=[file]
    trainer.total_training_steps=3 trainer.save_freq=-1 trainer.test_freq=3
    ray_kwargs.ray_init.num_cpus=7 +ray_kwargs.ray_init.num_gpus=1 +ray_kwargs.ray_init.include_dashboard=false
    +ray_kwargs.ray_init._node_ip_address=127.0.0.1 +ray_kwargs.ray_init.object_store_memory=200000000
    +ray_kwargs.ray_init.address=local
"""


def write_dataset(path, labels_by_prompt):
    rows = []
    for index, (prompt, label) in enumerate(labels_by_prompt.items()):
        row = {"data_source": "tiny", "prompt": [{"role": "user", "content": prompt}], "extra_info": {"index": index}}
        rows.append(row | {"reward_model": {"ground_truth": label}})
    pd.DataFrame(rows).to_parquet(path)


class Run:
    """One run of verl's command line in `folder`, with Tokentape's loop or with verl's own."""

    program = "verl.trainer.main_ppo"
    loops = LOOPS
    write_model = staticmethod(write_tiny_model)
    write_dataset = staticmethod(write_dataset)

    def __init__(self, folder, training, validation, *overrides, own_loop=False, first_update_seconds=0):
        self.folder = folder
        folder.mkdir()
        self.write_model(folder / "model")
        self.write_dataset(folder / "train.parquet", training)
        self.write_dataset(folder / "val.parquet", validation)
        paths = [
            f"data.train_files={folder}/train.parquet",
            f"data.val_files={folder}/val.parquet",
            f"actor_rollout_ref.model.path={folder}/model",
            f"trainer.rollout_data_dir={folder}/rows",
        ]
        loop = self._own_loop() if own_loop else self._tokentapes_loop()
        command = [sys.executable, "-m", self.program, *SETTINGS.split(), *paths, *loop, *overrides]
        environment = os.environ | ray_environment(folder) | self._environment(first_update_seconds)
        for attempt in range(RAY_STARTS):
            log = folder / f"log-{attempt}"
            with started(command, log, cwd=folder, env=environment) as process:
                self.exit_status = process.wait()
            self.log = log.read_text()
            if "The current node timed out during startup" not in self.log:
                break

    def _own_loop(self):
        (self.folder / "reward.py").write_text(REWARD)
        return ["reward.num_workers=1", f"reward.custom_reward_function.path={self.folder}/reward.py"]

    def _tokentapes_loop(self):
        (self.folder / "loops.yaml").write_text(self.loops)
        return [
            "reward.num_workers=0",
            f"actor_rollout_ref.rollout.agent.agent_loop_config_path={self.folder}/loops.yaml",
            "actor_rollout_ref.rollout.agent.default_agent_loop=tokentape",
        ]

    def _environment(self, first_update_seconds):
        return {
            "VERL_PLATFORM": "cpu",
            "VERL_ENGINE_DEVICE": "cuda",  # verl's FSDP engine is registered under that name.
            "VERL_USE_EXTERNAL_MODULES": "tests.trainers.verl_on_cpu.plugin",
            "VERL_FILE_LOGGER_PATH": str(self.folder / "metrics.jsonl"),
            "GLOO_SOCKET_IFNAME": "lo",
            "TORCHDYNAMO_DISABLE": "1",
            "OMP_NUM_THREADS": "1",
            "TOKENTAPE_STORE": str(self.folder / "tape"),
            "RUN_FOLDER": str(self.folder),
            "FIRST_UPDATE_SECONDS": str(first_update_seconds),
        }

    def metrics(self):
        """What verl logged, by step. Step 0 is the validation before training."""
        lines = map(json.loads, (self.folder / "metrics.jsonl").read_text().splitlines())
        return {line["step"]: line["data"] for line in lines}

    def version(self, step):
        return torch.load(self.folder / f"version-{step}.pt")

    def counted_rewards(self, step):
        """The rewards in the store of the groups that a step trained."""
        rows = map(json.loads, (self.folder / "rows" / f"{step}.jsonl").read_bytes().splitlines())
        groups = {row["uid"].partition("_")[0] for row in rows}
        sessions = read_trajectories(self.folder / "tape")
        return [session.reward for session in sessions if session.group in groups and session.reward is not None]

    def rows_and_optimizer_steps(self):
        """For each step, the rows that the actor was given, padding included, and its optimizer steps so far."""
        found = []
        for step in (1, 2, 3):
            rows = (self.folder / "rows" / f"{step}.jsonl").read_bytes().splitlines()
            found.append((len(rows), self.version(step)["optimizer_steps"]))
        return found
