"""verl's own configuration, and a rollout server that passes each call on to the scripted engine."""

from functools import cache
from pathlib import Path

import aiohttp
import numpy as np
import verl
import yaml
from hydra import compose, initialize_config_dir
from transformers import AutoTokenizer
from verl.workers.rollout.replica import TokenOutput

from tests.support.models import smol_folder

LOOP = {
    "name": "tokentape",
    "_target_": "trainer_bridge.verl.AgentLoop",
    "agent": "tests.support.agents:agent",
    "session": {"time_limit": 120, "metadata": {"from": "yaml"}},
}
PPO = Path(verl.__file__).parent / "trainer/config/ppo_trainer"
FULLY_ASYNC = Path(verl.__file__).parent / "experimental/fully_async_policy/config/fully_async_ppo_trainer"
LEGACY = "trainer.use_v1=false", "algorithm.adv_estimator=tokentape_grpo"
DISTILLING = (
    *("distillation.enabled=true", "distillation.nnodes=1", "distillation.n_gpus_per_node=2"),
    "distillation.teacher_models.teacher_model.model_path=teacher",
)


@cache
def tokenizer():
    return AutoTokenizer.from_pretrained(smol_folder())


def verl_config(folder, *overrides, trainer=PPO, **loop):
    (folder / "loops.yaml").write_text(yaml.dump([LOOP | loop]))
    rollout = {
        "name": "vllm",
        "n": 4,
        "temperature": 0.7,
        "prompt_length": 64,
        "response_length": 48,
        "calculate_log_probs": True,
        "agent.num_workers": 1,
        "agent.agent_loop_config_path": folder / "loops.yaml",
        "agent.default_agent_loop": "tokentape",
    }
    own = [f"actor_rollout_ref.rollout.{name}={value}" for name, value in rollout.items()]
    with initialize_config_dir(str(trainer.parent), version_base=None):
        return compose(trainer.name, [f"actor_rollout_ref.model.path={smol_folder()}", *own, *overrides])


class Server:
    def __init__(self, engine_url):
        self.url, self.steps, self.routes = engine_url, {"min_global_steps": 3, "max_global_steps": 3}, False

    async def generate(self, request_id, prompt_ids, sampling_params, **_):
        body = {
            "input_ids": prompt_ids,
            "sampling_params": {"stop_token_ids": []} | sampling_params | {"stop": []},
            "stream": False,
        }
        async with aiohttp.request("POST", f"{self.url}/generate", json=body) as response:
            answer = await response.json()
        ids, meta = answer["output_ids"], answer["meta_info"]
        return TokenOutput(
            token_ids=ids,
            log_probs=[logprob for logprob, _, _ in meta["output_token_logprobs"]],
            routed_experts=np.repeat(np.arange(len(prompt_ids + ids) - 1), 2).reshape(-1, 1, 2)
            if self.routes
            else None,
            stop_reason="aborted" if meta["finish_reason"]["type"] == "abort" else "completed",
            extra_fields=dict(self.steps),
        )


class Teacher:
    """Answers in the layout of verl's servers: row i is for token i + 1, and the last is a dummy."""

    @staticmethod
    def scores(ids):
        return [[-float(token_id)] for token_id in [*ids[1:], 0]]

    async def generate(self, prompt_ids, **_):
        following = [[token_id] for token_id in [*prompt_ids[1:], 0]]
        return TokenOutput(
            token_ids=[0], extra_fields={"prompt_ids": following, "prompt_logprobs": self.scores(prompt_ids)}
        )


def dataset_row(label, prompt="Hello."):
    return {"raw_prompt": [{"role": "user", "content": prompt}], "reward_model": {"ground_truth": label}}
