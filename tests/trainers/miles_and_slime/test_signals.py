"""Named rewards, cleared masks, helpers and a teacher, through each trainer's own driver and conversion."""

import socket

import pytest
import torch
from aiohttp import web

from recorder import TokentapeError
from tests.support.models import chat_model, tiny_folder
from tests.trainers import signals
from tests.trainers.miles_and_slime.rollout_managers import PACKED
from tests.trainers.miles_and_slime.routers import teachers_scores
from tests.trainers.miles_and_slime.steps import ASYNC, MIXED, SPREAD, advantages, only_miles, only_slime
from tests.trainers.signals import WITH_HELPERS, assert_only_last_replies_are_trained
from trainer_bridge.miles import RunStopped

NAMING = "tests.trainers.signals:naming_agent"
LOGS = """--custom-rollout-log-function-path trainer_bridge.miles.log_rewards
    --custom-eval-rollout-log-function-path trainer_bridge.miles.log_rewards"""
EVALUATION = {"set": ["1", "x", "0", "1"]}


def test_each_named_reward_is_logged_over_the_sessions_that_count_and_have_it(trainer):
    trainer.start([MIXED, SPREAD], f"{PACKED} {LOGS}", agent=NAMING, evaluation=EVALUATION).step()
    logged = trainer.evaluate()
    assert (logged["rollout/rewards/lost"], logged["rollout/rewards/won"]) == pytest.approx((2 / 7, 1))
    assert (logged["eval/set/rewards/lost"], logged["eval/set"]) == pytest.approx((1 / 3, 2 / 3))
    assert "rollout/truncated_ratio" in logged


@only_slime
def test_reward_to_go_gives_each_turn_its_own_advantage_in_slimes_own_step(trainer):
    flags = f"""{PACKED} --custom-advantage-function-path trainer_bridge.miles.reward_to_go
        --disable-grpo-std-normalization --dynamic-sampling-filter-path trainer_bridge.miles.check_reward_spread"""
    step = trainer.start([signals.CREDITED] * 2, flags, agent="tests.trainers.signals:three_turn_agent").step()
    loss = trainer.module("backends.megatron_utils.loss")
    trainer.patch.setattr(loss.mpu, "is_pipeline_last_stage", lambda: True)
    trainer.patch.setattr(loss.mpu, "get_context_parallel_world_size", lambda: 1)
    rows = []
    for shard in step.shards:
        shard["total_lengths"] = list(map(len, shard["tokens"]))
        loss.compute_advantages_and_returns(trainer.args, shard)
        rows += zip(shard["loss_masks"], shard["advantages"], strict=True)
        assert torch.tensor(shard["rewards"]).ndim == 1
    assert signals.by_turn(rows) == sorted(signals.CREDITS * 2)


@only_miles
def test_miles_refuses_reward_to_go_by_name(trainer):
    with pytest.raises(
        (TokentapeError, RunStopped), match="Miles has one advantage for each row, and can't take reward_to_go"
    ):
        trainer.start([MIXED, SPREAD], PACKED, estimator="reward_to_go").step()


def keep_groups_that_lost(args, group, **_):
    return max(samples[0].reward["lost"] for samples in group) > 0


def test_with_a_reward_key_filters_and_evaluation_read_named_rewards_and_the_reward_is_trained(trainer, warnings):
    flags = f"""{PACKED} --reward-key reward --eval-reward-key lost --over-sampling-batch-size 3
        --dynamic-sampling-filter-path {__name__}.keep_groups_that_lost --disable-rewards-normalization"""
    step = trainer.start(["1 x 1 1", MIXED, SPREAD], flags, agent=NAMING, evaluation=EVALUATION).step()
    assert advantages(step) == [0, 0, 1, 1, 1, 1, 1]
    assert trainer.evaluate()["eval/set"] == pytest.approx(1 / 3)
    assert ["What is trained is the agent's `reward`" in warning for warning in warnings] == [True]


@pytest.mark.parametrize("flags", [PACKED, "--micro-batch-size 2"], ids=["every stream", "largest stream"])
def test_a_cleared_mask_stays_cleared_and_a_helper_is_in_no_row(trainer, sessions, flags, warnings):
    config = {"agent": "tests.trainers.signals:masking_agent", "session": WITH_HELPERS}
    step = trainer.start(["last", "nothing"], flags, **config).step()
    assert list(step.shards[0]["raw_reward"]) == [1] * 4 + [0] * 4
    masks = [[0] * (len(row.tokens) - row.response_lengths) + list(map(int, row.loss_masks)) for row in step.rows]
    assert_only_last_replies_are_trained(masks, sessions())
    assert not warnings


def distilling(engine):
    return f"{PACKED} --use-opd --opd-type sglang --rm-url {engine.url}/generate"


@pytest.mark.parametrize("is_async", [False, True])
def test_every_row_has_its_teachers_logprobs(trainer, name, engine, is_async):
    flags = f"{distilling(engine)} {ASYNC[name] if is_async else ''}"
    step = trainer.start([MIXED, SPREAD], flags).step()
    assert not all(any(row.loss_masks) for row in step.rows) or is_async  # Those drivers may drop the abort's group.
    for row in step.rows:
        scores = teachers_scores(list(map(int, row.tokens)))[-row.response_lengths :]
        assert list(map(float, row.teacher_log_probs)) == (scores if any(row.loss_masks) else [0])


@only_miles
def test_each_sample_goes_to_the_teacher_that_miles_picks(trainer, engine):
    flags = f"{PACKED} --use-opd --opd-type sglang --opd-teacher-urls default={engine.url}/generate"
    step = trainer.start([SPREAD, SPREAD], flags).step()
    assert [len(row.teacher_log_probs) for row in step.rows] == [row.response_lengths for row in step.rows]


@pytest.mark.parametrize(
    ("name", "flags", "remedy"),
    [
        ("slime", "--custom-rm-path slime.rollout.on_policy_distillation.reward_func", "Leave out --custom-rm-path"),
        (
            "miles",
            "--custom-reward-post-process-path miles.rollout.on_policy_distillation.post_process_rewards",
            "Set --custom-reward-post-process-path trainer_bridge",
        ),
        ("miles", "--opd-log-prob-top-k 4 --opd-top-k-strategy only-teacher", "Leave out --opd-log-prob-top-k"),
        ("slime", '--multimodal-keys {"image":"images"}', "Use --opd-type megatron"),
    ],
)
def test_distillation_that_cant_be_served_is_refused_before_anything_is_sampled(trainer, engine, flags, remedy):
    trainer.start([SPREAD, SPREAD], f"{distilling(engine)} {flags}")
    with pytest.raises((TokentapeError, RunStopped), match=remedy):
        trainer.step()
    assert engine.log == []


def test_a_teacher_with_another_vocabulary_is_refused_before_anything_is_sampled(trainer, engine):
    engine.tokenize = chat_model(tiny_folder()).vocabulary.encode
    with pytest.raises((TokentapeError, RunStopped), match="another vocabulary"):
        trainer.start([SPREAD, SPREAD], distilling(engine)).step()
    assert engine.log == []


def test_a_teacher_that_isnt_running_stops_the_run_before_anything_is_sampled(trainer, engine, monkeypatch):
    monkeypatch.setattr("trainer_bridge.adapters.miles_samples._SECONDS_BEFORE_RETRIES", [0.01])
    with socket.socket() as shut:
        shut.bind(("127.0.0.1", 0))
        flags = f"--use-opd --opd-type sglang --rm-url http://127.0.0.1:{shut.getsockname()[1]}/generate"
        with pytest.raises((TokentapeError, RunStopped), match="The teacher doesn't answer"):
            trainer.start([SPREAD, SPREAD], flags).step()
    assert engine.log == []


@only_slime
def test_a_teacher_without_a_tokenizer_draws_a_warning_and_one_that_fails_once_is_asked_again(
    trainer, engine, warnings, monkeypatch
):
    engine.tokenize = None
    faults = [web.HTTPServiceUnavailable()]
    score = engine._scores

    def failing_once(call):
        if call.params.get("max_new_tokens") == 0 and faults:
            raise faults.pop()
        return score(call)

    monkeypatch.setattr(engine, "_scores", failing_once)
    step = trainer.start([SPREAD, SPREAD], distilling(engine)).step()
    assert not faults
    assert [len(row.teacher_log_probs) for row in step.rows] == [row.response_lengths for row in step.rows]
    assert ["vocabulary can't be checked" in warning for warning in warnings] == [True]
