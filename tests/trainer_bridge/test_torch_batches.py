"""Batches in each layout, and what a model computes from them."""

import random
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from recorder import TokentapeError, read_trajectories
from recorder.messages import data_url
from recorder.terms import Outcome
from recorder.trajectory import build_trajectory
from recorder.tree import Tree
from tests.support.agents import ask
from tests.support.models import SMOL
from tests.support.records import record, turn
from tests.support.rig import user
from tests.support.vision import encoded, picture, random_qwen_folder, showing
from trainer_bridge import Recorder, collect_groups, grpo_groups, report

pytestmark = pytest.mark.slow
LAYOUTS = ("padded", "packed", "tree")


def tangled_groups(seed, rewards=((0, 1, 5), (2, 3))):
    """Random trees of turns over three ids, so that streams agree by chance, also in what they train."""
    chance = random.Random(seed)

    def ids():
        return chance.choices((1, 2, 3), (6, 1, 1), k=chance.randint(1, 4))

    sessions = []
    for group, of_members in enumerate(rewards):
        for reward in of_members:
            turns = []
            for number in range(chance.randint(1, 5)):
                made = turn(str(number), chance.choice([None, *turns]), ids(), ids())
                turns.append(replace(made, logprobs=made.logprobs - 2))
            finished = record(str(len(sessions)), group=str(group), reward=reward, outcome=Outcome.COMPLETED)
            sessions.append(build_trajectory(finished, Tree(turns)))
    return grpo_groups(sessions)


def tiny(kind, attention="sdpa", **settings):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = AutoConfig.for_model(kind, vocab_size=10, pad_token_id=0, num_hidden_layers=2, **sizes, **settings)
    return AutoModelForCausalLM.from_config(config, attn_implementation=attention)


async def test_each_layout_gives_a_real_model_the_gradient_of_separate_rows(tmp_path, request):
    import torch
    from transformers import AutoModelForCausalLM

    from tests.support.gradients import branching_groups, differences

    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(1)  # On two, even padded rows differ by 2e-5.
    async with Recorder.embedded(SMOL, store=tmp_path / "tape", seed=0) as recorder:
        groups = await branching_groups(recorder, lambda number: {"role": "user", "content": f"Say {number}."})
    model = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    assert max(differences(model, groups, max_tokens=200).values()) < 1e-5


async def test_each_layout_gives_the_gradient_of_separate_rows_with_images_of_one_size(tmp_path):
    from transformers import AutoImageProcessor, AutoModelForImageTextToText

    from tests.support.gradients import branching_groups, differences

    folder = random_qwen_folder("qwen3_vl")
    async with Recorder.embedded(folder, store=tmp_path / "tape", seed=0) as recorder:
        groups = await branching_groups(recorder, lambda number: showing("Look.", picture(number)))
    model = AutoModelForImageTextToText.from_pretrained(folder)
    assert max(differences(model, groups, AutoImageProcessor.from_pretrained(folder)).values()) < 1e-5


@pytest.mark.parametrize(
    ("kind", "attention", "settings"),
    [
        ("mistral", "sdpa", {"sliding_window": 3}),
        ("gemma2", "eager", {"sliding_window": 3, "head_dim": 16, "final_logit_softcapping": 0.1}),
        ("qwen3_moe", "sdpa", {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}),
    ],
)
def test_windows_capped_logits_and_experts_keep_their_gradient_under_checkpointing(kind, attention, settings):
    from tests.support.gradients import differences

    model = tiny(kind, attention, **settings).train()
    model.gradient_checkpointing_enable()
    assert max(differences(model, tangled_groups(1), max_tokens=40).values()) < 1e-5


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("qwen3_next", {"layer_types": ["linear_attention", "full_attention"], "num_experts": 0}),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}),
        ("mamba", {}),
        ("bloom", {}),
        ("bert", {}),
        ("roberta", {"is_decoder": True}),  # It counts its positions from 2.
        ("moshi", {"ffn_dim": 32}),  # It names a window, and applies none.
    ],
)
def test_a_model_whose_layers_ignore_masks_takes_only_padded_batches(kind, settings):
    from trainer_bridge.torch_batches import batches, logprobs_of

    model = tiny(kind, "eager", **settings).train()
    config = model.config.to_dict()
    padded, *others = (next(batches(tangled_groups(0), layout=layout)) for layout in LAYOUTS)
    assert (logprobs_of(model, padded)[padded.loss_mask] < 0).all()
    for batch in others:
        with pytest.raises(TokentapeError, match=f'{kind} has layers that ignore a mask.*layout="padded"'):
            logprobs_of(model, batch)
    assert (model.training, model.config.to_dict()) == (True, config)


def test_a_model_in_bfloat16_with_dropout_is_not_taken_for_one_that_mixes():
    from trainer_bridge.torch_batches import batches, logprobs_of

    model = tiny("mistral", attention_dropout=0.5).bfloat16().train()
    batch = next(batches(tangled_groups(0), layout="tree"))
    assert (logprobs_of(model, batch)[batch.loss_mask] < 0).all()
    assert (all(module.training for module in model.modules()), model.config.sliding_window) == (True, 4096)


def sampled_by(model, convention, temperature, top_k, records_sets=True):
    """A group with two turns a session, whose logprobs are those that an engine of some convention gives."""
    import torch

    sessions = []
    for reward in (0, 1):
        ids, turns = [], []
        for number in range(2):
            ids += [1 + reward, 3]
            sampled, logprobs, kept = [], [], []
            for rank in range(3):
                logits = model(torch.tensor([ids + sampled])).logits[0, -1].detach()
                top = (logits / (1 if convention == "raw" else temperature)).topk(10)
                logprobs.append(float(top.values[: top_k if convention == "after_top_p" else 10].log_softmax(0)[rank]))
                sampled.append(int(top.indices[rank]))
                kept += top.indices[:top_k].tolist()
            ids += sampled
            extras = {"kept_counts": np.full(3, top_k), "kept_ids": np.array(kept)} if records_sets else {}
            made = turn(str(number), turns[-1] if turns else None, [1 + reward, 3], sampled, logprobs)
            turns.append(replace(made, provenance={"logprobs": convention}, extras=extras))
        fields = {"sampling": {"temperature": temperature, "top_k": top_k}, "untrained": ("0",) * reward}
        finished = record(str(reward), group="g", reward=reward, outcome=Outcome.COMPLETED, **fields)
        sessions.append(build_trajectory(finished, Tree(turns)))
    return grpo_groups(sessions)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_weights_that_sampled_give_a_ratio_of_1_at_any_temperature_and_cut(layout):
    from trainer_bridge.torch_batches import batches, logprobs_of

    model = tiny("llama", initializer_range=0.2)
    groups = sampled_by(model, "raw", 0.5, 3) + sampled_by(model, "after_temperature", 0.7, 3)
    groups += sampled_by(model, "after_top_p", 0.6, 3) + sampled_by(model, "after_top_p", 1.5, 5)
    (batch,) = batches(groups, layout=layout)
    logprobs = logprobs_of(model, batch)
    assert (logprobs - batch.logprobs).abs().max() < 1e-4
    logprobs.sum().backward()
    assert model.lm_head.weight.grad.isfinite().all()

    (batch,) = batches(sampled_by(model, "after_top_p", 1, 3, records_sets=False), layout=layout)
    with pytest.raises(TokentapeError, match="kept_tokens=True"):
        logprobs_of(model, batch)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_trained_token_comes_once_after_its_own_prefix_and_within_the_budget(layout):
    import torch

    from trainer_bridge.torch_batches import batches

    for seed in range(30):
        groups = tangled_groups(seed)
        streams = [stream for group in groups for each in group.members for stream in each.trajectory.streams]
        expected = [tuple(each.token_ids[: at + 1]) for each in streams for at in each.loss_mask.nonzero()[0]]
        found = []
        for batch in batches(groups, rows=4, max_tokens=8 + seed, layout=layout):
            assert batch.input_ids.numel() <= 8 + seed or len(batch.loss_mask) == 1
            assert len(batch.loss_mask) <= 4
            ids = batch.input_ids.flatten()
            for parent, target in zip(batch.parents[batch.loss_mask], batch.targets[batch.loss_mask], strict=True):
                keys = torch.arange(parent - batch.position_ids.flatten()[parent], parent + 1)
                if layout != "padded":
                    keys = batch.mask_function()(0, 0, parent, torch.arange(len(ids)))
                found.append((*ids[keys].tolist(), int(target)))
        assert sorted(found) == sorted(expected)
        if layout == "tree":
            prefixes = {tuple(each.token_ids[: at + 1]) for each in streams for at in range(len(each.token_ids))}
            assert next(batches(groups, layout="tree")).input_ids.numel() == len(prefixes)


@pytest.mark.parametrize(("average", "shares"), [("sessions", [3 / 5, 2 / 5]), ("groups", [1 / 2, 1 / 2])])
def test_weights_average_over_sessions_or_groups_and_outlast_streams_without_advantage(average, shares):
    from trainer_bridge.torch_batches import batches

    groups = tangled_groups(3, rewards=((0, 1, 5), (2, 2)))
    (whole,) = batches(groups, average=average)
    (fewer,) = batches(groups, average=average, skip_zero_advantage=True)
    assert float(whole.weights[whole.advantages == 0].sum()) == pytest.approx(shares[1])
    assert float(fewer.weights.sum()) == pytest.approx(shares[0])


def test_the_report_gives_the_tokens_that_each_layout_forwards_for_a_trained_one():
    from trainer_bridge.torch_batches import batches

    groups = tangled_groups(0)
    figures = report(groups)
    for layout in LAYOUTS:
        made = [batch for group in groups for batch in batches([group], layout=layout)]
        expected = sum(batch.input_ids.numel() for batch in made) / sum(int(batch.loss_mask.sum()) for batch in made)
        assert figures[f"forwarded_per_trained_{layout}"] == pytest.approx(expected)


async def test_a_stores_layout_figures_are_of_its_newest_groups_that_count(rig):
    for number in range(10):
        agent = await rig.session(group=f"g{number}")
        await agent.chat([user("Hello. " * (1 if number else 100))])
        if number < 9:
            await agent.finish(reward=1)
    (session,) = (each for each in read_trajectories(rig.store) if each.group == "g0")
    newest = [each for each in read_trajectories(rig.store) if each.group not in ("g0", "g9")]
    found, expected, oldest = (report(each)["forwarded_per_trained_tree"] for each in (rig.store, newest, [session]))
    assert found == expected < oldest


@pytest.mark.parametrize("mistake", [{"layout": "trie"}, {"average": "rows"}, {"max_tokens": 0}])
def test_a_wrong_argument_is_named(mistake):
    from trainer_bridge.torch_batches import batches

    with pytest.raises(TokentapeError, match=next(iter(mistake))):
        next(batches([], **mistake))


async def test_a_forward_pass_on_a_batch_gives_the_recorded_logprobs(tmp_path):
    import torch
    from transformers import AutoImageProcessor, AutoModelForImageTextToText

    from tests.trainers.seeing import logprobs_of, looking_agent, noise
    from trainer_bridge.torch_batches import batches

    async def agent(session, task):
        if "label" in task:
            return await looking_agent(session, task)
        await ask(session, *task["prompt"])
        return 0.0

    folder = random_qwen_folder("qwen3_vl")
    picture = {"type": "image_url", "image_url": {"url": data_url(encoded(noise(1)))}}
    tasks = [
        {"prompt": [{"role": "user", "content": "Only words."}]},
        {"prompt": [{"role": "user", "content": [picture]}], "label": "And this?"},
    ]
    async with Recorder.embedded(folder, store=tmp_path / "tape") as recorder:
        sampling = {"max_tokens": 6, "temperature": 0}
        groups = await collect_groups(recorder, agent, tasks, group_size=2, sampling=sampling, progress=False)

    with pytest.raises(TokentapeError, match="Pass image_processor to batches"):
        next(batches(groups))
    model = AutoModelForImageTextToText.from_pretrained(folder).eval()
    made = list(batches(groups, rows=3, image_processor=AutoImageProcessor.from_pretrained(folder)))
    assert [(len(batch.input_ids), len(batch.image_inputs["image_grid_thw"])) for batch in made] == [(3, 2), (1, 2)]
    for batch in made:
        with torch.no_grad():
            logits = model(batch.input_ids, batch.attention_mask, **batch.image_inputs).logits
        assert (logprobs_of(logits, batch.input_ids, 1) - batch.logprobs)[batch.loss_mask].abs().max() < 1e-3


def test_on_a_gpu_long_batches_go_through_flex_attention_and_keep_their_gradient():
    import torch

    if not torch.cuda.is_available():
        pytest.skip("It needs a GPU.")
    from benchmarks.layouts import workload
    from tests.support.gradients import differences

    model = tiny("gemma2", sliding_window=500, head_dim=64, attn_logit_softcapping=None)
    model.resize_token_embeddings(150_000, mean_resizing=False)
    model.cuda().train().gradient_checkpointing_enable()
    assert max(differences(model, workload("eliding", groups=1, size=2), max_tokens=20_000).values()) < 1e-5
