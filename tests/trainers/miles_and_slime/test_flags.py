"""Each of the trainers' flags that a run can have, through a whole step."""

import json
import socket
from collections import namedtuple
from statistics import fmean
from types import SimpleNamespace

import pytest

from recorder import read_trajectories
from tests.support import agents
from tests.support.engine import Step
from tests.support.models import smol_folder
from tests.trainers.miles_and_slime.rollout_managers import PACKED
from tests.trainers.miles_and_slime.routers import routed_engine
from tests.trainers.miles_and_slime.steps import (
    ASYNC,
    EQUAL,
    FILTER,
    MIXED,
    SPREAD,
    advantages,
    assert_exact,
    only_miles,
    only_slime,
)
from trainer_bridge import export
from trainer_bridge.miles import generate


@pytest.mark.parametrize(("label", "expected"), [agents.EQUAL, agents.MIXED, agents.LONE])
def test_survivors_are_kept_and_a_session_counts_once(trainer, engine, label, expected):
    step = trainer.start([label, "0 0 0 0"], PACKED).step()
    assert advantages(step) == sorted([*expected, 0, 0, 0, 0])
    assert len(step.rows) == (10 if label == MIXED else 8)
    assert_exact(engine, step)
    assert {(call.params["temperature"], call.params["max_new_tokens"]) for call in engine.log} == {(0.7, 32)}
    if trainer.name == "miles":  # slime's shards have no versions.
        assert {version for row in step.rows for version in row.weight_versions} == {"1"}


def test_neither_an_abort_nor_a_further_stream_moves_a_logged_reward(trainer):
    step = trainer.start([MIXED, EQUAL], PACKED).step()
    assert fmean(step.shards[0]["raw_reward"]) == pytest.approx((2 / 3 + 1) / 2)
    assert trainer.logged["rollout/zero_std/count_1.0"] == 1


@pytest.mark.parametrize(
    ("name", "flags", "expected"),
    [
        ("slime", "--advantage-estimator cispo", [-1.5, 0.5, 0.5, 0.5]),
        ("slime", "--advantage-estimator gspo --disable-grpo-std-normalization", [-0.75, 0.25, 0.25, 0.25]),
        (
            "miles",
            "--advantage-estimator reinforce_plus_plus_baseline --normalize-advantages",
            [-0.75, 0.25, 0.25, 0.25],
        ),
        ("miles", "--advantage-estimator reinforce_plus_plus --normalize-advantages", [0, 1, 1, 1]),
        ("slime", "--disable-rewards-normalization --reward-key score", [0, 1, 1, 1]),
    ],
)
def test_rewards_are_normalised_as_the_trainer_would_for_its_estimator(trainer, flags, expected):
    assert advantages(trainer.start([SPREAD, SPREAD], flags).step()) == sorted(expected * 2)


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("slime", "--micro-batch-size 2"),
        ("slime", f"{PACKED} --log-passrate"),
        ("slime", f"{PACKED} {FILTER} slime.rollout.filter_hub.dynamic_sampling_filters.check_reward_nonzero_std"),
        ("miles", "--micro-batch-size 2"),
        ("miles", f"{PACKED} --use-dynamic-global-batch-size"),
        ("miles", f"{PACKED} --train-backend fsdp --balance-data"),
    ],
)
def test_a_trainer_that_takes_no_more_rows_gets_each_sessions_largest_stream(trainer, engine, flags, warnings):
    step = trainer.start(["1*2 0 1 x", SPREAD], flags).step()
    assert len(step.rows) == len(step.shards[0]["raw_reward"]) == 8
    assert [warning.startswith("Only the largest stream") for warning in warnings] == [True]
    assert advantages(step) == sorted([*agents.MIXED[1], -1.5, 0.5, 0.5, 0.5])
    assert_exact(engine, step)


@pytest.mark.parametrize("flags", [f"{PACKED} --balance-data", "--actor-num-gpus-per-node 1 --micro-batch-size 2"])
def test_every_stream_is_trained_in_one_optimizer_step_where_the_trainer_can(trainer, flags):
    trainer.start(["1*2 0 1 x", SPREAD], flags)
    trainer.manager.train_parallel_config = trainer.manager.train_parallel_config | {"dp_size": trainer.args.world_size}
    step = trainer.step()
    assert len(step.rows) == 9
    assert [len(shard["num_microbatches"]) for shard in step.shards] == [1] * trainer.args.world_size


@pytest.mark.parametrize(
    "whose",
    [
        "trainer_bridge.miles.check_reward_spread",
        "{}.rollout.filter_hub.dynamic_sampling_filters.check_reward_nonzero_std",
    ],
)
def test_a_zero_variance_filter_knows_an_abort_from_a_0(trainer, name, whose):
    labels = [EQUAL, agents.LONE[0], "x x x x", "0.9 0.9 0.9 x", MIXED, "1 1 1 0"]
    step = trainer.start(labels, f"{PACKED} --over-sampling-batch-size 6 {FILTER} {whose.format(name)}").step()
    assert advantages(step) == sorted([*agents.MIXED[1], -1.5, 0.5, 0.5, 0.5])


def test_an_evaluation_is_labelled_and_its_mean_is_that_of_the_sessions_that_count(trainer, sessions, tmp_path):
    datasets = {"easy": ["1", "x", "1*3", "1"], "hard": ["x", "0", "1", "0"]}
    trainer.start([SPREAD, SPREAD], PACKED, evaluation=datasets).step()
    logged = trainer.evaluate()
    assert (logged["eval/easy"], logged["eval/hard"]) == pytest.approx((1, 1 / 3))
    trainer.step(1)

    training = [session for session in sessions() if session.split == "train"]
    assert len({session.group for session in training}) == 4
    assert sorted({session.task.partition(" #")[0] for session in training}) == ["Task 0.", "Task 1."]
    assert len({session.task for session in training}) == 2
    summary = export(tmp_path / "tape", tmp_path / "rows.jsonl")
    assert (summary.sessions, summary.left_out) == (16, {"other_split": 8})


def test_the_pass_rate_is_logged_although_a_session_was_aborted(trainer):
    flags = f"{PACKED} --log-passrate --n-samples-per-eval-prompt 2"
    step = trainer.start(["1*3 1 1 x", SPREAD], flags, evaluation={"set": ["1 x", "1 1"]}).step()
    if trainer.name == "slime":  # Its actor makes this call.
        rates = trainer.module("observability.metric_utils").compute_pass_rate(step.shards[0]["raw_reward"], 4, 2)
        assert rates["pass@1"] == 0.875
    assert trainer.evaluate()["eval/set-pass@1"] == 1


@only_miles
def test_an_evaluation_fleet_that_is_met_first_gets_only_its_own_calls(trainer, engine, tmp_path):
    with routed_engine(tmp_path) as fleet:
        flags = f"{PACKED} --eval-num-gpus 1 --eval-hf-dir {tmp_path} --eval-sglang-context-length 60"
        args = trainer.parse([SPREAD, SPREAD], flags, evaluation={"set": ["1", "0"]})
        args.sglang_model_routers = {"eval": ("127.0.0.1", fleet.router_port)}
        manager = trainer.start().manager

        async def already_loaded(*_):
            return manager._eval_fleet._state

        manager._eval_fleet.pin = already_loaded
        assert trainer.evaluate(hf_dir=str(tmp_path), require_marker=False)["eval/set"] == 0.5
        trainer.step()
        assert (len(fleet.log), len(engine.log)) == (4, 16)
        assert max(len(call.prompt) + call.params["max_new_tokens"] for call in fleet.log) <= 60


def test_the_trainers_stop_tokens_end_a_reply(trainer, engine):
    (full_stop,) = engine.vocabulary.encode(".").tolist()
    engine.improvise = lambda _: Step("One. Two.<|im_end|>")
    step = trainer.start([SPREAD, SPREAD], f"{PACKED} --rollout-stop-token-ids {full_stop}").step()
    assert {engine.vocabulary.decode(call.ids) for call in engine.log} == {"One."}
    assert trainer.logged["rollout/truncated_ratio"] == 0
    assert_exact(engine, step)


@only_slime
@pytest.mark.parametrize(
    ("router", "is_slimes_build", "has_sets"),
    [("smg", True, True), ("smg", False, False), ("sglang-router", True, False)],
)
def test_slime_gets_each_top_p_set_that_gets_through(trainer, engine, is_slimes_build, has_sets, warnings):
    engine.is_slimes_build = is_slimes_build
    step = trainer.start([MIXED, SPREAD], f"{PACKED} --rollout-top-p 0.95").step()
    assert {round(call.params["top_p"], 6) for call in engine.log} == {0.95}
    for row in step.rows:
        offsets = row.rollout_top_p_token_offsets.tolist()
        for at, token_id in enumerate(row.tokens[-row.response_lengths :].tolist()):
            expected = [token_id, token_id + 1] if has_sets and row.loss_masks[at] else []
            assert row.rollout_top_p_token_ids[offsets[at] : offsets[at + 1]].tolist() == expected
    assert any("No top-p sets" in warning for warning in warnings) != has_sets
    assert advantages(step) == sorted([*agents.MIXED[1], -1.5, 0.5, 0.5, 0.5])


@pytest.mark.parametrize("router", ["smg"])  # The stock router drops the request for routed experts.
def test_routing_replay_trains_on_past_an_aborted_session(trainer, engine, tmp_path):
    engine.returns_experts = True
    args = trainer.parse([MIXED, SPREAD], f"{PACKED} --use-rollout-routing-replay --moe-router-topk 2")
    args.hf_checkpoint = mixture_of_experts(tmp_path / "model")
    args.num_layers = 2
    step = trainer.start().step()
    assert all(call.body["return_routed_experts"] for call in engine.log)
    assert advantages(step) == sorted([*agents.MIXED[1], -1.5, 0.5, 0.5, 0.5])
    for row in step.rows:
        experts = [1, 1] if any(row.loss_masks) else [0, 1]
        assert row.rollout_routed_experts.tolist() == [[experts] * 2] * (len(row.tokens) - 1)


def mixture_of_experts(folder):
    """SmolLM2's tokenizer, with the configuration of the engine's stand-in: two layers, which each pick two experts."""
    folder.mkdir()
    for path in smol_folder().glob("tokenizer*"):
        (folder / path.name).symlink_to(path)
    config = json.loads((smol_folder() / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 2, "num_experts_per_tok": 2}))
    return str(folder)


def test_an_episode_that_outgrows_the_engines_context_is_truncated(trainer, engine, sessions):
    engine.improvise = lambda _: Step("word " * 20 + "<|im_end|>")
    trainer.start([SPREAD, SPREAD], f"{PACKED} --sglang-context-length 64").step()
    assert max(len(call.prompt) + call.params["max_new_tokens"] for call in engine.log) <= 64
    assert {(session.outcome, session.reason) for session in sessions()} == {("truncated", "context_overflow")}


def test_the_gateways_defaults_stand_where_the_trainer_sets_nothing(trainer, sessions, monkeypatch, tmp_path):
    template = json.loads((smol_folder() / "tokenizer_config.json").read_text())["chat_template"]
    (tmp_path / "template.jinja").write_text("{{ motto }}" + template)
    defaults = {"template_args": {"motto": "Be brief."}, "max_stream_tokens": 500, "adapter": "mine"}
    monkeypatch.setenv("TOKENTAPE_CHAT_TEMPLATE", str(tmp_path / "template.jinja"))
    monkeypatch.setenv("TOKENTAPE_SESSION_DEFAULTS", json.dumps(defaults))
    trainer.start([SPREAD, SPREAD], PACKED).step()
    assert [{name: session.options[name] for name in defaults} for session in sessions()] == [defaults] * 8
    assert {session.options["clock"] for session in sessions()} == {"agent"}


def test_a_run_on_several_nodes_records_into_a_store_for_its_host(trainer, tmp_path):
    trainer.start([SPREAD, SPREAD], f"{PACKED} --actor-num-nodes 2 --actor-num-gpus-per-node 1").step()
    assert [path.name for path in (tmp_path / "tape").iterdir()] == [socket.gethostname()]
    assert len(list(read_trajectories(tmp_path / "tape" / socket.gethostname()))) == 8


def test_an_agent_is_cancelled_once_the_trainer_has_enough_groups(trainer, sessions):
    step = trainer.start([SPREAD, "hang", SPREAD], f"{PACKED} --over-sampling-batch-size 3").step()
    assert len(step.rows) == 8
    assert sorted(session.outcome for session in sessions()) == ["aborted"] * 4 + ["completed"] * 8


def test_the_fully_asynchronous_driver_trains_whole_groups(trainer, name, engine):
    step = trainer.start(["1*2 0 1 1 x 1 0 1", "1 1 1 0"], f"{PACKED} {ASYNC[name]}").step()
    assert len(advantages(step)) == 8
    assert_exact(engine, step)


@only_miles
def test_miles_older_driver_trains_and_evaluates(trainer, monkeypatch):
    monkeypatch.setenv("MILES_USE_LEGACY_ROLLOUT_V1", "1")
    step = trainer.start([MIXED, EQUAL], PACKED, evaluation={"set": ["x", "1", "0"]}).step()
    assert advantages(step) == sorted([*agents.MIXED[1], 0, 0, 0])
    assert trainer.evaluate()["eval/set"] == 0.5


@only_miles
def test_without_the_hook_miles_own_filter_drops_each_group_with_an_abort(trainer):
    flags = f"{PACKED} {FILTER} miles.rollout.filter_hub.dynamic_sampling_filters.check_no_aborted"
    step = trainer.start([EQUAL, "1*3 0 1 1", SPREAD], flags, hook="").step()
    assert advantages(step) == sorted([-1.5, 0.5, 0.5, 0.5] * 2)


@only_miles
def test_the_adapter_that_miles_trains_is_the_one_sampled(trainer, engine):
    trainer.start([SPREAD, SPREAD], "--lora-rank 8 --target-modules all-linear").step()
    assert {call.body["lora_path"] for call in engine.log} == {trainer.module("utils.lora").LORA_ADAPTER_NAME}


@only_miles
async def test_a_later_release_of_miles_gets_its_versions_as_spans(trainer, engine, monkeypatch):
    types = trainer.module("utils.types")
    span = namedtuple("Span", "version abs_start abs_end")
    monkeypatch.setattr(types, "WeightVersionSpan", span, raising=False)
    monkeypatch.setattr(types, "WeightVersionsPerCall", SimpleNamespace, raising=False)
    given = types.Sample(group_index=0, index=0, prompt="Hello.", label="1")
    (sample,) = await generate(trainer.parse(["1"]), given, {"max_new_tokens": 32})
    sample.validate()
    calls = [[span("1", len(call.prompt), len(call.prompt + call.ids))] for call in engine.log]
    assert [call.spans for call in sample.weight_versions] == calls
    assert sample.response_length == len(sample.loss_mask) > sum(sample.loss_mask)


def test_a_group_declares_its_size_and_gets_a_new_name_when_it_is_played_again(trainer, sessions):
    trainer.start([MIXED, EQUAL], PACKED).step()
    trainer.manager.data_source.sample_group_index = trainer.manager.data_source.sample_index = 0
    trainer.step(1)
    groups = {session.group.partition("-")[2]: (session.group_size, session.group_state) for session in sessions()}
    assert groups == {"0": (4, "complete"), "1": (4, "complete"), "0-again-1": (None, None), "1-again-1": (None, None)}
