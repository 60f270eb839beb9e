"""The embedded engine against plain, uncached, unbatched forward passes."""

import asyncio
import json
from contextlib import asynccontextmanager

import pytest
import torch
from transformers import AutoModelForCausalLM, LlamaConfig, MistralConfig

from gateway.backends import Job, Sampling
from gateway.backends.embedded.engine import EmbeddedEngine
from gateway.errors import EngineError
from recorder.turn import pack_ids
from tests.support.models import chat_model, smol_folder
from tests.support.real import real_rig, run_sessions
from tests.support.rig import user
from trainer_bridge.audit import audit

pytestmark = pytest.mark.slow

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TINY = {"vocab_size": 200, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
TINY |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.3}


@asynccontextmanager
async def tiny_engine(config=None):
    torch.manual_seed(0)
    network = AutoModelForCausalLM.from_config(config or LlamaConfig(**TINY)).to(DEVICE).eval()
    engine = EmbeddedEngine(network, chat_model(smol_folder()), seed=0)
    await engine.start()
    try:
        yield engine, network
    finally:
        await engine.close()


def job(prompt, max_tokens, stop_ids=(), **sampling):
    return Job("s", pack_ids(prompt), Sampling(**sampling), max_tokens, frozenset(stop_ids))


@torch.inference_mode()
def plain_logits(network, prompt, sampled):
    return network(torch.tensor([[*prompt, *sampled]], device=DEVICE)).logits[0, len(prompt) - 1 : -1].cpu()


def shapes_fed(network):
    shapes = []
    network.get_input_embeddings().register_forward_pre_hook(lambda _, ids: shapes.append(tuple(ids[0].shape)))
    return shapes


@pytest.mark.parametrize("config", [LlamaConfig(**TINY), MistralConfig(**TINY, sliding_window=8)])
async def test_jobs_that_join_and_leave_a_batch_get_their_own_logprobs(config):
    async with tiny_engine(config) as (engine, network):
        shapes = shapes_fed(network)
        jobs = [job(range(n, 5 * n), 40 - 5 * n, temperature=0.7) for n in (3, 1, 7, 2)]
        first_token = asyncio.Event()
        running = [asyncio.create_task(engine.generate(each, lambda _: first_token.set())) for each in jobs[:2]]
        await first_token.wait()
        generations = await asyncio.gather(*running, *map(engine.generate, jobs[2:]))
        assert max(rows for rows, _ in shapes) > 1
        for each, generation in zip(jobs, generations, strict=True):
            logprobs = (plain_logits(network, each.prompt.tolist(), generation.token_ids) / 0.7).log_softmax(-1)
            expected = logprobs[range(each.max_tokens), generation.token_ids].tolist()
            assert generation.logprobs == pytest.approx(expected, abs=1e-3)


async def test_the_embedded_engine_reads_only_what_the_next_turn_adds():
    async with tiny_engine() as (engine, network):
        first = await engine.generate(job(range(50), 5))
        shapes, prompt = shapes_fed(network), [*range(50), *first.token_ids, 7, 8]
        second = await engine.generate(job(prompt, 1))
        assert shapes == [(1, 3)]
        expected = plain_logits(network, prompt, second.token_ids).log_softmax(-1)[0, second.token_ids[0]]
        assert second.logprobs == pytest.approx([float(expected)], abs=1e-3)


@pytest.mark.parametrize(("cut", "most"), [({"top_k": 3}, 3), ({"top_p": 1e-6}, 1), ({"min_p": 1}, 1)])
async def test_only_tokens_inside_the_sampling_cut_are_sampled(cut, most):
    async with tiny_engine() as (engine, network):
        sampled = (await engine.generate(job([1, 2], 60, **cut))).token_ids
        logits = plain_logits(network, [1, 2], sampled)
        assert max(int((row > row[token]).sum()) for row, token in zip(logits, sampled, strict=True)) == most - 1


async def test_bias_and_penalties_shape_what_is_sampled():
    async with tiny_engine() as (engine, _):
        forced = await engine.generate(job([1], 9, stop_ids=[42], logit_bias={42: 100}))
        assert (forced.token_ids, forced.ending) == ([42], "stop")
        plain, penalised = [await engine.generate(job([1], 80, temperature=0, frequency_penalty=p)) for p in (0, 2)]
        assert len(set(penalised.token_ids)) > len(set(plain.token_ids))


async def test_the_engine_outlives_a_cancelled_job_and_a_failed_one():
    async with tiny_engine() as (engine, network):
        started = asyncio.Event()
        endless = asyncio.create_task(engine.generate(job([1], 10**9), lambda _: started.set()))
        await started.wait()
        endless.cancel()
        await engine.generate(job([2], 3))
        shapes = shapes_fed(network)
        await engine.generate(job([3], 3))
        assert shapes == [(1, 1)] * 3

        hook = network.register_forward_pre_hook(lambda *_: 1 / 0)
        with pytest.raises(EngineError, match="division by zero"):
            await engine.generate(job([4], 3))
        hook.remove()
        assert len((await engine.generate(job([4], 3))).token_ids) == 3


async def test_a_real_model_passes_the_audit_and_honours_stop_strings_and_a_forced_tool(tmp_path):
    schema = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Rome"]}}, "required": ["city"]}
    tools = [{"type": "function", "function": {"name": "fly", "parameters": schema | {"additionalProperties": False}}}]
    async with real_rig(tmp_path, seed=0, dtype="float32") as rig:
        await run_sessions(rig)
        result = await asyncio.to_thread(audit, tmp_path, str(smol_folder()))
        print(f"embedded: {result.tokens} tokens, mean {result.mean:.1e}, largest {result.largest:.1e}")
        assert result.tokens > 50
        assert result.largest < 1e-3

        agent = await rig.session(allow=["grammars"], sampling={"temperature": 0, "max_tokens": 60})
        assert (await agent.chat([user("What is the capital of France?")], stop="of Fra"))["content"] == "The capital "
        (call,) = (await agent.chat([user("Fly to Rome.")], tools=tools, tool_choice="required"))["tool_calls"]
        assert json.loads(call["function"]["arguments"])["city"] in ("Oslo", "Rome")
