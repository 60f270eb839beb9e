"""Miles's and slime's own `RolloutManager`, built from their own parsers.

It loads the dataset, drives the rollout, logs, converts and splits for the ranks, as in a real run. What it would ask
of Ray is left out: it starts no engines, and its shards stay in this process.
"""

import asyncio
import gc
import importlib
import inspect
import json
import sys
from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import ray
import yaml

from tests.support import agents
from tests.support.models import smol_folder
from trainer_bridge.adapters import miles_samples
from trainer_bridge.client.recorder import _BY_LOOP

MODEL = """--num-layers 30 --hidden-size 576 --ffn-hidden-size 1536 --num-attention-heads 9 --group-query-attention
    --num-query-groups 3 --norm-epsilon 1e-5 --rotary-base 100000 --vocab-size 49152 --position-embedding-type rope"""
RUN = """--rollout-batch-size 2 --n-samples-per-prompt 4 --global-batch-size 8 --num-rollout 2
    --actor-num-gpus-per-node 2 --rollout-num-gpus 1 --rollout-temperature 0.7 --rollout-max-response-len 32
    --input-key prompt --label-key label --sglang-router-ip 127.0.0.1
    --custom-generate-function-path trainer_bridge.miles.generate"""
HOOK = "--custom-reward-post-process-path trainer_bridge.miles.post_process_rewards"
PACKED = "--use-dynamic-batch-size --max-tokens-per-gpu 4096"
MEGATRON_RANKS = {"dp_size": 2, "cp_size": 1, "vpp_size": 1, "microbatch_group_size_per_vp_stage": 1}


def write_prompts(path, labels):
    rows = [{"prompt": [{"role": "user", "content": f"Task {n}."}], "label": label} for n, label in enumerate(labels)]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


class Trainer:
    """`name` is `miles` or `slime`. Use it through `trainer_in`."""

    def __init__(self, name, folder, router_port, patch):
        self.name = name
        self.folder = folder
        self.router_port = router_port
        self.patch = patch
        self.logged = {}

    def module(self, name):
        return importlib.import_module(f"{self.name}.{name}")

    def parse(self, labels, flags="", *, hook=HOOK, evaluation=None, **config):
        """The flags as the trainer's own parser leaves them, for a dataset with one row for each label."""
        (self.folder / "config.yaml").write_text(
            yaml.dump({"tokentape": {"agent": "tests.support.agents:agent"} | config})
        )
        words = f"{RUN} {hook} {flags} --hf-checkpoint {smol_folder()} --sglang-router-port {self.router_port}".split()
        if "fsdp" not in words:
            words += MODEL.split()
        words += ["--custom-config-path", self.folder / "config.yaml"]
        words += ["--prompt-data", write_prompts(self.folder / "train.jsonl", labels)]
        if evaluation:
            words += ["--eval-interval", 1, "--eval-prompt-data"]
            for name, eval_labels in evaluation.items():
                words += [name, write_prompts(self.folder / f"{name}.jsonl", eval_labels)]
        self.patch.setattr(sys, "argv", ["train.py", *map(str, words)])
        self.args = self.module("utils.arguments").parse_args()
        return self.args

    def start(self, *arguments, **options):
        """Parse, unless that has been done, and build the manager."""
        if arguments:
            self.parse(*arguments, **options)
        if self.name == "miles":
            module = self.module("ray.rollout.rollout_manager")
            servers = {"eval": MagicMock()} if self.args.eval_num_gpus else {}
            self.patch.setattr(module, "start_rollout_servers", lambda *_: servers)
            self.patch.setattr(self.module("utils.object_store"), "_INSTANCE", None)
            tracking = self.module("utils.tracking_utils.tracking")
        else:
            module = self.module("ray.rollout")
            self.patch.setattr(module, "start_rollout_servers", lambda *_: ({}, []))
            tracking = self.module("observability.logging_utils")
        self.patch.setattr(tracking, "log", lambda _, metrics, **__: self.logged.update(metrics))
        self.patch.setattr(module, "Lock", MagicMock())
        self.patch.setattr(ray, "put", lambda value, **_: value)
        self.manager = module.RolloutManager.__ray_actor_class__(self.args, None)
        self.manager.set_train_parallel_config({"dp_size": 2} if self.args.train_backend == "fsdp" else MEGATRON_RANKS)
        return self

    def step(self, rollout_id=0):
        """One rollout. Gives each rank's shard, and in `rows` the samples of all ranks in their first order."""
        result = finished(self.manager.generate(rollout_id))
        shards = [box.inner for box in (result["data_ref"] if self.name == "miles" else result)]
        rows = {}
        for shard in shards:
            columns = [name for name in shard if name in ROW_COLUMNS]
            for position, index in enumerate(shard["partition"]):
                rows[index] = SimpleNamespace(**{name: shard[name][position] for name in columns})
        return SimpleNamespace(shards=shards, rows=[rows[index] for index in sorted(rows)])

    def evaluate(self, **options):
        finished(self.manager.eval(0, **options))
        return self.logged


ROW_COLUMNS = (
    *("tokens", "response_lengths", "loss_masks", "rollout_log_probs", "rewards", "rollout_ids", "weight_versions"),
    *("rollout_routed_experts", "rollout_top_p_token_ids", "rollout_top_p_token_offsets", "multimodal_train_inputs"),
    "teacher_log_probs",
)


def finished(result):
    """Miles's manager is asynchronous, and slime's isn't."""
    return asyncio.run(result) if inspect.iscoroutine(result) else result


@contextmanager
def trainer_in(name, folder, router_port):
    """Both trainers keep an event loop, a client and a state for the whole process, so each use gets new ones."""
    agents.forget_parts()
    miles_samples._group.cache_clear()
    with pytest.MonkeyPatch.context() as patch:
        trainer = Trainer(name, folder, router_port, patch)
        loops = trainer.module("utils.async_utils")
        patch.setattr(loops, "async_loop", None)
        patch.setattr(trainer.module("utils.http_utils"), "_http_client", None)
        patch.setattr(trainer.module("utils.misc").SingletonMeta, "_instances", {})
        try:
            yield trainer
        finally:
            if name == "slime":
                trainer.module("rollout.fully_async_rollout")._stop_global_worker()
            if loops.async_loop:
                loops.run(end_everything())
                loops.async_loop.loop.call_soon_threadsafe(loops.async_loop.loop.stop)
            close_gateways_of_ended_loops()
            # A failed task logs a traceback when it is collected, which trips Python 3.11 inside `ast.parse`.
            gc.collect()


def close_gateways_of_ended_loops():
    """slime's asynchronous worker has an event loop of its own."""
    for loop in [loop for loop in _BY_LOOP if loop.is_closed()]:
        for made in _BY_LOOP.pop(loop).values():
            if not made.cancelled():
                made.result()._gateway.close()


async def end_everything():
    others = asyncio.all_tasks() - {asyncio.current_task()}
    for task in others:
        task.cancel()
    await asyncio.gather(*others, return_exceptions=True)
    for made in _BY_LOOP.pop(asyncio.get_running_loop(), {}).values():
        if not made.cancelled():
            await made.result().close()
