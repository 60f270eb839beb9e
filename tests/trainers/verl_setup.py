"""verl's own configuration, and a rollout server that passes each call on to the scripted engine."""

import aiohttp
import numpy as np
from hydra import compose, initialize_config_module
from verl.workers.rollout.replica import TokenOutput

from tests.support.models import smol_folder

LOOPS = """
- name: tokentape
  _target_: trainer_bridge.verl.AgentLoop
  agent: tests.support.agents:agent
  session: {time_limit: 120, metadata: {from: yaml}}
"""


def verl_config(folder, *overrides):
    (folder / "loops.yaml").write_text(LOOPS)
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
    with initialize_config_module("verl.trainer.config", version_base=None):
        return compose("ppo_trainer", [f"actor_rollout_ref.model.path={smol_folder()}", *own, *overrides])


class Server:
    def __init__(self, engine_url):
        self.url, self.steps, self.routes = engine_url, {"min_global_steps": 3, "max_global_steps": 3}, False

    async def generate(self, request_id, prompt_ids, sampling_params, **_):
        body = {"input_ids": prompt_ids, "sampling_params": sampling_params | {"stop": []}, "stream": False}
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


def dataset_row(label):
    return {"raw_prompt": [{"role": "user", "content": "Hello."}], "reward_model": {"ground_truth": label}}
