"""Miles's own group driver and reward conversion, from the checkout that MILES_CHECKOUT names."""

import asyncio
import os
import sys
from argparse import Namespace
from dataclasses import dataclass
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import SimpleNamespace
from unittest.mock import MagicMock
from urllib.parse import urlsplit

import pytest

from recorder import TokentapeError, read_trajectories
from tests.support import agents
from tests.support.models import smol_folder
from tests.support.promises import assert_rows_exact
from tests.support.rig import until
from trainer_bridge.miles import generate, post_process_rewards

if not os.environ.get("MILES_CHECKOUT"):
    pytest.skip("Set MILES_CHECKOUT to a checkout of github.com/radixark/miles.", allow_module_level=True)


class NoSGLang(MetaPathFinder, Loader):
    """Miles imports SGLang, and its group driver doesn't use it."""

    def find_spec(self, name, *_):
        return ModuleSpec(name, self, is_package=True) if name.startswith("sglang") else None

    def create_module(self, spec):
        return MagicMock(__path__=[], __spec__=spec)

    def exec_module(self, module):
        pass


sys.path.append(os.environ["MILES_CHECKOUT"])
sys.meta_path.append(NoSGLang())

from miles.ray.rollout.rollout_data_conversion import postprocess_rollout_data
from miles.ray.rollout.train_data_conversion import convert_samples_to_train_data
from miles.rollout.filter_hub.dynamic_sampling_filters import check_no_aborted
from miles.rollout.inference_rollout.inference_rollout_common import GenerateState, generate_and_rm_group
from miles.utils import types


class Args(Namespace):
    def __getattr__(self, name):
        return None


@pytest.fixture
def args(engine):
    return Args(
        tokentape={"agent": "tests.support.agents:agent"},
        custom_generate_function_path="trainer_bridge.miles.generate",
        custom_reward_post_process_path="trainer_bridge.miles.post_process_rewards",
        hf_checkpoint=str(smol_folder()),
        sglang_router_ip="127.0.0.1",
        sglang_router_port=urlsplit(engine.url).port,
        sglang_server_concurrency=8,
        rollout_num_gpus=1,
        rollout_num_gpus_per_engine=1,
        rollout_temperature=0.7,
        rollout_top_p=1.0,
        rollout_top_k=-1,
        rollout_max_response_len=32,
        advantage_estimator="grpo",
        rewards_normalization=True,
        grpo_std_normalization=True,
        use_dynamic_global_batch_size=False,
    )


def samples(label):
    return [types.Sample(group_index=0, index=n, prompt="Hello.", label=label) for n in range(len(label.split()))]


async def play(state, label, **options):
    return await generate_and_rm_group(state, samples(label), state.sampling_params, **options)


def train_data(args, group, hook=post_process_rewards):
    flat, metadata = postprocess_rollout_data(args, [group], None)
    for sample in flat:
        sample.validate()
    return convert_samples_to_train_data(args, flat, metadata, None, hook)


def advantages(data):
    rows = zip(data["rollout_ids"], data["rewards"], data["loss_masks"], strict=True)
    return sorted(advantage for _, advantage in {(rollout, round(a, 3)) for rollout, a, mask in rows if any(mask)})


@pytest.mark.parametrize(("label", "expected"), [agents.EQUAL, agents.MIXED, agents.LONE])
async def test_survivors_are_kept_and_a_session_counts_once(engine, args, label, expected):
    group = await play(GenerateState(args), label)
    data = train_data(args, group)
    assert advantages(data) == sorted(expected)
    assert not check_no_aborted(args, group).keep
    rows = zip(data["tokens"], data["response_lengths"], data["loss_masks"], data["rollout_log_probs"], strict=True)
    assert_rows_exact(engine.log, [(ids[:-length], ids[-length:], *rest) for ids, length, *rest in rows])
    assert {(call.params["temperature"], call.params["max_new_tokens"]) for call in engine.log} == {(0.7, 32)}
    assert {version for versions in data["weight_versions"] for version in versions} == {"1"}


async def test_without_the_hook_only_miles_own_filter_is_unbiased(args):
    args.custom_reward_post_process_path, state = None, GenerateState(args)
    with pytest.raises(TokentapeError, match="Add --custom-reward-post-process-path"):
        await play(state, "1")
    args.dynamic_sampling_filter_path = f"{check_no_aborted.__module__}.check_no_aborted"
    whole = await play(state, "1*3 0 1")
    assert check_no_aborted(args, whole).keep
    assert advantages(train_data(args, whole, hook=None)) == sorted(agents.MIXED[1])
    assert advantages(train_data(args, await play(state, agents.EQUAL[0]), hook=None)) == [0.5] * 3


async def test_the_adapter_that_miles_trains_is_the_one_sampled(engine, args):
    from miles.utils.lora import LORA_ADAPTER_NAME

    args.lora_rank = 8
    await play(GenerateState(args), "1")
    assert {call.body["lora_path"] for call in engine.log} == {LORA_ADAPTER_NAME}


async def test_when_miles_aborts_the_agent_stops(engine, args, tmp_path):
    state = GenerateState(args)
    playing = asyncio.create_task(play(state, "hang"))
    await until(lambda: engine.log)
    state.aborted = True
    ((sample,),) = await playing
    assert (sample.status, sample.remove_sample) == (types.Sample.Status.ABORTED, True)
    assert [session.outcome for session in read_trajectories(tmp_path / "tape")] == ["aborted"]


async def test_an_evaluation_has_one_sample_for_each_session_that_counts(args):
    assert sorted(map(len, await play(GenerateState(args), agents.MIXED[0], evaluation=True))) == [0, 1, 1, 1]


async def test_generate_takes_slimes_form_of_call_and_gives_the_later_shape_of_versions(engine, args, monkeypatch):
    span = dataclass(type("Span", (), {"__annotations__": {"version": str, "abs_start": int, "abs_end": int}}))
    monkeypatch.setattr(types, "WeightVersionSpan", span, raising=False)
    monkeypatch.setattr(types, "WeightVersionsPerCall", SimpleNamespace, raising=False)
    (sample,) = await generate(args, samples("1")[0], GenerateState(args).sampling_params)
    calls = [[span("1", len(call.prompt), len(call.prompt + call.ids))] for call in engine.log]
    assert [call.spans for call in sample.weight_versions] == calls
    assert sample.response_length == len(sample.loss_mask) > sum(sample.loss_mask)
