"""A rollout server that samples from the trainer's own weights. It is paused as vLLM's is, and sleeps as SGLang's."""

import asyncio
import os
import time
from pathlib import Path

import ray
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from transformers import AutoModelForCausalLM, AutoTokenizer
from verl.checkpoint_engine.base import CheckpointEngine, CheckpointEngineRegistry
from verl.workers.rollout.base import BaseRollout
from verl.workers.rollout.replica import RolloutReplica, TokenOutput

from tests.trainers.verl_on_cpu.seeing_server import SeeingServer
from tests.trainers.verl_on_cpu.sleeping import Sleeping

SLOW = "Take your time"
"""Under the first weights, a reply to a prompt with these words runs until the asynchronous trainer aborts it."""
LONG = "Think it over"
"""In a conversation that opens with these words, a reply after the first takes `LONG_SECONDS`."""
LONG_SECONDS = 30


@ray.remote(num_cpus=0)
class Server(Sleeping):
    def __init__(self, path):
        torch.manual_seed(0)
        self.model = AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32).eval()
        self.tokenizer = AutoTokenizer.from_pretrained(path)
        self.first_update_seconds = float(os.environ["FIRST_UPDATE_SECONDS"])
        self.step = None
        self.serving = asyncio.Event()
        self.serving.set()

    async def generate(self, request_id, prompt_ids, sampling_params, **_):
        await self.serving.wait()
        with self.running_call():
            return await self._generate(prompt_ids, sampling_params)

    async def _generate(self, prompt_ids, sampling_params):
        step = self.step
        prompt = self.tokenizer.decode(prompt_ids)
        if LONG in prompt and prompt.count("<|im_start|>assistant") > 1:
            await asyncio.sleep(LONG_SECONDS)
        is_slow = self.first_update_seconds and step == 0 and SLOW in prompt
        stop_ids = sampling_params.get("stop_token_ids", [self.tokenizer.eos_token_id])
        ids = []
        logprobs = []
        while len(ids) < min(sampling_params.get("max_tokens", 8), 8) and self.serving.is_set():
            token_id, logprob = self._sample(prompt_ids + ids, sampling_params["temperature"])
            ids.append(token_id)
            logprobs.append(logprob)
            while is_slow and self.serving.is_set():  # noqa: ASYNC110
                await asyncio.sleep(0.05)
            if token_id in stop_ids:
                break
        reason = "completed" if self.serving.is_set() else "aborted"
        return TokenOutput(token_ids=ids, log_probs=logprobs, stop_reason=reason, extra_fields={"global_steps": step})

    def _sample(self, context, temperature):
        with torch.no_grad():
            logits = self.model(torch.tensor([context])).logits[0, -1]
        logprobs = (logits / (temperature or 1)).log_softmax(-1)
        token_id = int(torch.multinomial(logprobs.exp(), 1) if temperature else logprobs.argmax())
        return token_id, float(logprobs[token_id])

    async def load(self, weights, step):
        if step == 1:
            await asyncio.sleep(self.first_update_seconds)
        self.model.load_state_dict(weights)
        self.step = step
        await self.wake_up()

    async def abort_all_requests(self, reject_request=False):
        self.serving.clear()
        while self.calls:  # noqa: ASYNC110
            await asyncio.sleep(0.05)

    async def resume_generation(self):
        self.serving.set()


class Replica(RolloutReplica):
    async def launch_servers(self):
        has_vision = await asyncio.to_thread(Path(self.model_config.path, "preprocessor_config.json").exists)
        kind = ray.remote(num_cpus=0)(SeeingServer) if has_vision else Server
        server = kind.options(name="server").remote(self.model_config.path)
        self.servers = [server]
        self._server_handle = server
        self._server_address = "cpu"


class WeightSender(BaseRollout):
    """Runs in the actor's process. It also saves each version, with the number of optimizer steps that made it."""

    def __init__(self, *args, replica_rank=0, **options):
        super().__init__(*args, **options)
        self.optimizer_steps = 0
        register_optimizer_step_post_hook(self._count)

    def _count(self, *_):
        self.optimizer_steps += 1

    async def update_weights(self, weights, global_steps=None, **_):
        state = {name: weight.detach().float().clone() for name, weight in weights}
        saved = {"weights": state, "optimizer_steps": self.optimizer_steps}
        torch.save(saved, Path(os.environ["RUN_FOLDER"], f"version-{global_steps}.pt"))
        await ray.get_actor("server").load.remote(state, global_steps)

    async def resume(self, tags):
        pass

    async def release(self):
        pass


@CheckpointEngineRegistry.register("file")
class FileCheckpointEngine(CheckpointEngine):
    """Takes the weights to a server that has a device of its own, through a file in the place of NCCL."""

    def __init__(self, **_):
        pass

    @classmethod
    def build_topology(cls, *_):
        return {}, {}

    def _do_nothing(self):
        pass

    prepare = init_process_group = finalize = _do_nothing

    async def send_weights(self, weights, global_steps=None):
        path = self._path(global_steps)
        torch.save({name: weight.detach().clone() for name, weight in weights}, path.with_suffix(".part"))
        path.with_suffix(".part").rename(path)

    def receive_weights(self, global_steps=None):
        path = self._path(global_steps)
        while not path.exists():
            time.sleep(0.05)
        yield from torch.load(path).items()
        path.unlink()

    def _path(self, step):
        return Path(os.environ["RUN_FOLDER"], f"sent-{step}.pt")
