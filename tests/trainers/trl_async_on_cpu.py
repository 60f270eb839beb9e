"""TRL's asynchronous trainer without a GPU: its attention kernel is replaced, and its vLLM is a stand-in."""

import json
from itertools import pairwise
from types import SimpleNamespace

import torch
from aiohttp import web
from datasets import Dataset
from peft import LoraConfig, PeftModel
from transformers import AutoModelForCausalLM
from trl import AsyncGRPOConfig

from gateway.backends.probes import PROBE_TEXT
from tests.support import agents
from tests.support.engine import Call
from tests.trainers.trl_on_vllm import LoraServer
from trainer_bridge.trl_async import AsyncGRPOTrainer


def attention(query, key, value, cu_seqlens_q, cu_seqlens_k, softmax_scale, **_):
    """FlashAttention's `varlen` call, whose causal mask is aligned at the bottom right."""
    outputs = []
    for (q0, q1), (k0, k1) in zip(pairwise(cu_seqlens_q.tolist()), pairwise(cu_seqlens_k.tolist()), strict=True):
        sees = torch.ones(q1 - q0, k1 - k0, dtype=torch.bool).tril(k1 - k0 - (q1 - q0))
        parts = [each.transpose(0, 1) for each in (query[q0:q1], key[k0:k1], value[k0:k1])]
        outputs.append(torch.nn.functional.scaled_dot_product_attention(*parts, sees, scale=softmax_scale))
    return torch.cat(outputs, 1).transpose(0, 1)


KERNEL = SimpleNamespace(flash_attn_varlen_func=attention)


class SamplingServer(LoraServer):
    """Samples a real model under the adapter that a call names, with processed logprobs and kept sets."""

    def __init__(self, vocabulary, folder):
        super().__init__(vocabulary)
        self.networks = {"scripted": AutoModelForCausalLM.from_pretrained(folder)}
        self._folder = folder
        self.updates = 0

    def _routes(self):
        return [*super()._routes(), web.post("/pause", self._pause), web.post("/resume", self._resume)]

    async def _info(self, request):
        config = json.loads((await super()._info(request)).text)
        config["vllm_config"]["lora_config"]["max_loras"] = 8
        return web.json_response(config)

    async def _pause(self, _):
        self.unpaused.clear()
        return web.Response()

    async def _resume(self, _):
        self.unpaused.set()
        return web.Response()

    async def _load(self, request):
        body = await request.json()
        base = AutoModelForCausalLM.from_pretrained(self._folder)
        self.networks[body["lora_name"]] = PeftModel.from_pretrained(base, body["lora_path"])
        return await super()._load(request)

    async def _generate(self, request):
        body = await request.json()
        if not body or self.vocabulary.decode(body["token_ids"]) == PROBE_TEXT:
            return await super()._generate(request)
        call = Call(body["token_ids"], body["sampling_params"], body=body)
        params, content, kept = call.params, [], []
        await self.unpaused.wait()
        while len(call.ids) < params["max_tokens"] and not set(call.ids[-1:]) & set(params["stop_token_ids"]):
            with torch.no_grad():
                logits = self.networks[body["model"]](torch.tensor([call.prompt + call.ids])).logits[0, -1]
            logits, ids = (logits / params["temperature"]).topk(params["top_k"] if params["top_k"] > 0 else len(logits))
            chances = logits.softmax(-1)
            size = int((chances.cumsum(0) - chances < params["top_p"]).sum()) if params["top_p"] < 1 else len(ids)
            logprobs = logits[:size].log_softmax(-1)
            entries = [
                {"token_id": int(each), "logprob": float(value)} for each, value in zip(ids, logprobs, strict=False)
            ]
            drawn = entries[int(torch.multinomial(logprobs.exp(), 1))]
            call.ids.append(drawn["token_id"])
            call.logprobs.append(drawn["logprob"])
            content.append(drawn | {"top_logprobs": entries[: params["logprobs"]]})
            kept.append(ids[:size].tolist())
        call.updates = self.updates
        self.log.append(call)
        ending = "stop" if call.ids[-1] in params["stop_token_ids"] else "length"
        spans = [{"version": "default", "start": 0, "end": len(call.ids)}]
        answer = self._event(call, call.ids, call.logprobs, len(call.ids), ending, spans)
        answer["choices"][0] |= {
            "logprobs": {"content": content},
            "sampling_mask": kept if params["top_k"] > 0 else None,
        }
        return web.json_response(answer)


class WeightTransfer:
    """In the place of TRL's, which needs NCCL."""

    def __init__(self, server, vllm_client, **_):
        self._server = server
        self.pause, self.resume = vllm_client.pause, vllm_client.resume
        self.init_weight_transfer = self.destroy = lambda: None

    def send_weights(self, weights):
        self._server.networks["scripted"].load_state_dict(dict(weights))
        self._server.updates += 1


class Watched(AsyncGRPOTrainer):
    """Keeps each sample that it takes from its rollout process."""

    def get_train_dataloader(self):
        self.samples, take = [], self.rollout_queue.get

        def keep(*args, **kwargs):
            self.samples.append(take(*args, **kwargs))
            return self.samples[-1]

        self.rollout_queue = SimpleNamespace(get=keep, get_nowait=lambda: keep(False), qsize=self.rollout_queue.qsize)
        return super().get_train_dataloader()


def async_trainer(folder, url, label, *, agent=agents.agent, own=None, lora=True, endless_task=None, **settings):
    defaults = {"max_steps": 3, "max_completion_length": 6, "token_budget": 256, "learning_rate": 1e-3}
    config = AsyncGRPOConfig(
        folder / "output",
        use_cpu=True,
        bf16=False,
        num_generations=4,
        vllm_server_base_url=url,
        report_to="none",
        save_strategy="no",
        **defaults | settings,
    )
    rows = [{"prompt": [{"role": "user", "content": f"Task {n}."}], "label": label} for n in range(64)]
    if endless_task:
        rows[endless_task]["label"] = "hang"
    lora = LoraConfig(target_modules=["q_proj", "v_proj"]) if lora else None
    model, dataset = str(folder / "model"), Dataset.from_list(rows)
    return Watched(model, agent=agent, args=config, train_dataset=dataset, peft_config=lora, **own or {})
