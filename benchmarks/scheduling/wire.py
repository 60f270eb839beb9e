"""A simulated engine behind vLLM's routes, in real time. Each reply is as long as its `max_tokens`."""

import argparse
import random

import msgspec
import numpy as np
import uvloop
from aiohttp import web

from benchmarks.scheduling.engine import QWEN3_4B, SimulatedEngine
from tests.support.models import qwen3

WORDS = " red green blue black white small large old new long short high low near far north south east west"


class _Params(msgspec.Struct):
    max_tokens: int
    temperature: float = 1


class _Call(msgspec.Struct):
    token_ids: list[int]
    sampling_params: _Params
    cache_salt: str | None = None


def app(engine, states_its_size=True):
    words, chance = qwen3().vocabulary.encode(WORDS).tolist(), random.Random(0)
    totals = {"prompt_tokens": 0, "prompt_tokens_cached": 0, "generation_tokens": 0}

    async def generate(request):
        try:
            call = msgspec.json.decode(await request.read(), type=_Call)
        except msgspec.ValidationError as error:
            return web.json_response({"error": {"message": str(error)}}, status=400)
        ids = chance.choices(words, k=call.sampling_params.max_tokens)
        cached = await engine.sample(np.array(call.token_ids), np.array(ids), call.cache_salt or "")
        for name, count in zip(totals, (len(call.token_ids), cached, len(ids)), strict=True):
            totals[name] += count
        content = [{"token_id": each, "logprob": -1 - call.sampling_params.temperature} for each in ids]
        choice = {"token_ids": ids, "finish_reason": "length", "logprobs": {"content": content}}
        usage = {"prompt_tokens": len(call.token_ids), "completion_tokens": len(ids)}
        usage |= {"total_tokens": sum(usage.values()), "prompt_tokens_details": {"cached_tokens": cached}}
        return web.Response(
            body=msgspec.json.encode({"choices": [choice], "usage": usage}), content_type="application/json"
        )

    async def metrics(_):
        lines = [f'vllm:{name}_total{{engine="0"}} {count}' for name, count in totals.items()]
        lines.append(f'vllm:kv_cache_usage_perc{{engine="0"}} {engine.usage}')
        lines.append(f'vllm:num_requests_running{{engine="0"}} {len(engine.running)}')
        lines.append(f'vllm:num_requests_waiting{{engine="0"}} {len(engine.waiting)}')
        if states_its_size:
            lines.append(f'vllm:cache_config_info{{engine="0",kv_cache_size_tokens="{engine.tokens}"}} 1.0')
        return web.Response(text="\n".join(lines) + "\n")

    async def models(_):
        return web.json_response({"data": [{"id": "simulated", "owned_by": "vllm", "max_model_len": engine.tokens}]})

    made = web.Application(client_max_size=1 << 28)
    made.add_routes([web.post("/inference/v1/generate", generate), web.get("/metrics", metrics)])
    made.add_routes([web.get("/v1/models", models), web.get("/health", models)])
    return made


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("port", type=int)
    parser.add_argument("tokens", type=int)
    given = parser.parse_args()
    served = app(SimulatedEngine(given.tokens, QWEN3_4B))
    web.run_app(served, host="127.0.0.1", port=given.port, backlog=4096, loop=uvloop.new_event_loop())
