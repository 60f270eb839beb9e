"""TRL's own client and adapter sync, before a stand-in for `vllm serve --enable-lora`.

Run as a program, this is one process of a run: `python -m tests.trainers.trl_on_vllm FOLDER`.
"""

import asyncio
import os
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

from aiohttp import web
from datasets import Dataset
from peft import LoraConfig
from trl import GRPOConfig, GRPOTrainer

from recorder.threads import ServerThread
from tests.support.models import chat_model
from tests.support.releases import Release, VLLMRelease
from tests.trainers.signals import complete
from trainer_bridge.trl import reward_func, rollout_func

RELEASE = Release("vllm", "0.32.0")
WITH_VLLM = ("trl.trainer.grpo_trainer", "trl.generation.vllm_generation", "trl.generation.vllm_client")


class LoraServer(VLLMRelease):
    """As vLLM does, it serves an adapter as a model of that name, and only while it is loaded."""

    def __init__(self, vocabulary):
        super().__init__(vocabulary, RELEASE)
        self.raw_logprobs = False
        self.adapters = set()
        self.seconds_to_load = 0

    def _routes(self):
        loading = [web.post("/v1/load_lora_adapter", self._load), web.post("/v1/unload_lora_adapter", self._unload)]
        return [*super()._routes(), *loading]

    async def _info(self, _):
        mode = "raw_logprobs" if self.raw_logprobs else "processed_logprobs"
        config = {
            "model_config": {"dtype": "torch.float32", "logprobs_mode": mode, "return_sampling_mask": True},
            "lora_config": {"max_lora_rank": 16, "max_loras": 2},
            "parallel_config": {"data_parallel_size": 1},
        }
        return web.json_response({"vllm_config": config})

    async def _load(self, request):
        await asyncio.sleep(self.seconds_to_load)
        self.adapters.add((await request.json())["lora_name"])
        return web.Response()

    async def _unload(self, request):
        self.adapters.discard((await request.json())["lora_name"])
        return web.Response()

    async def _generate(self, request):
        model = (await request.json()).get("model", "scripted")
        if model not in {"scripted", *self.adapters}:
            return web.json_response({"error": {"message": f"No model {model}.", "code": 404}}, status=404)
        return await super()._generate(request)


@contextmanager
def lora_server(model):
    """On a thread of its own, since TRL blocks this one."""
    thread = ServerThread("vllm")
    try:
        yield thread.enter(LoraServer(chat_model(model).vocabulary).serving())
    finally:
        thread.close()


@contextmanager
def as_if_vllm_were_installed():
    """TRL asks for the package, though it loads an adapter over HTTP alone."""
    with ExitStack() as patches:
        for module in WITH_VLLM:
            patches.enter_context(
                mock.patch(f"{module}.is_vllm_available", lambda min_version="0": RELEASE.since(min_version))
            )
        yield


async def agent(session, task):
    await complete(session, task["prompt"])
    return 1.0


def lora_trainer(folder, session=None, **settings):
    """Two steps of one group of four, on the model in `folder` and the server that TOKENTAPE_ENGINE names."""
    defaults = {"use_vllm": True, "per_device_train_batch_size": 4}
    config = GRPOConfig(
        folder / "output",
        use_cpu=True,
        bf16=False,
        max_steps=2,
        num_generations=4,
        vllm_mode="server",
        vllm_server_base_url=os.environ.get("TOKENTAPE_ENGINE"),
        report_to="none",
        save_strategy="no",
        **defaults | settings,
    )
    rows = Dataset.from_list([{"prompt": [{"role": "user", "content": f"Task {n}."}]} for n in range(2)])
    rollouts = rollout_func(agent, **session or {})
    lora = LoraConfig(target_modules=["q_proj"])
    return GRPOTrainer(str(folder / "model"), reward_func, config, rows, peft_config=lora, rollout_func=rollouts)


if __name__ == "__main__":
    with as_if_vllm_were_installed():
        lora_trainer(Path(sys.argv[1]), per_device_train_batch_size=2).train()
