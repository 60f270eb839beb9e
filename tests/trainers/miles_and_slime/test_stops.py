"""What stops a run, also under the drivers that swallow exceptions."""

from collections import Counter

import pytest
import yaml

from recorder import TokentapeError
from tests.trainers.miles_and_slime.steps import (
    ASYNC,
    FILTER,
    SLIMES_ASYNC,
    SPREAD,
    advantages,
    only_miles,
    only_slime,
)
from trainer_bridge.miles import RunStopped

STOPS = (TokentapeError, RunStopped)


@pytest.mark.parametrize(
    ("name", "flags", "remedy"),
    [
        ("miles", "--apply-chat-template", "Leave out --apply-chat-template"),
        ("miles", "--apply-chat-template --fully-async", "Leave out --apply-chat-template"),
        ("miles", "--partial-rollout --group-rm", "Leave out --partial-rollout: .* Leave out --group-rm"),
        ("miles", "--true-on-policy-mode --recompute-logprobs-via-prefill", "Leave out --recompute-logprobs-via"),
        ("miles", "--rollout-temperature 0.001", "sampling.temperature"),
        ("miles", "--rollout-stop-token-ids 999999", "outside the vocabulary"),
        ("miles", "--log-reward-category kind", "Leave out --log-reward-category"),
        ("slime", "--apply-chat-template", "Leave out --apply-chat-template"),
        ("slime", f"--apply-chat-template {ASYNC['slime']}", "Leave out --apply-chat-template"),
        ("slime", "--use-opd --opd-type sglang", "Add --rm-url"),
        ("slime", "--eval-min-new-tokens 4", "Leave out --eval-min-new-tokens"),
        ("slime", "--eval-reward-key score", "add --reward-key"),
        ("slime", "--sglang-enable-deterministic-inference", "a session takes no seed"),
    ],
)
def test_a_flag_that_cant_be_served_stops_the_run_before_anything_is_sampled(trainer, engine, flags, remedy):
    trainer.start([SPREAD, SPREAD], flags)
    with pytest.raises(STOPS, match=remedy):
        trainer.step()
    assert engine.log == []


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize(
    ("mistake", "remedy"),
    [
        ({"hook": ""}, "Add --custom-reward-post-process-path"),
        ({"agent": "no.such:agent"}, "can't be imported"),
        ({"session": {"time_limt": 5}}, "time_limt"),
    ],
)
def test_a_mistake_in_the_set_up_stops_every_driver(trainer, name, engine, is_async, mistake, remedy):
    trainer.start([SPREAD, SPREAD], ASYNC[name] if is_async else "", **mistake)
    with pytest.raises(STOPS, match=remedy):
        trainer.step()
    assert engine.log == []


FORKING = ["1*4 0*4 1*4 0*4"] * 2


def test_losing_many_streams_stops_the_run(trainer):
    with pytest.raises(STOPS, match=r"static micro-batches.*lost 60% of their trainable tokens"):
        trainer.start(FORKING, "--micro-batch-size 2").step()


def test_the_loss_of_streams_can_be_accepted(trainer):
    assert len(trainer.start(FORKING, "--micro-batch-size 2", largest_stream_only=True).step().rows) == 8


def test_an_estimator_whose_normalisation_is_unknown_is_refused(trainer, engine):
    trainer.parse([SPREAD, SPREAD]).advantage_estimator = "newer"  # As from a later release's parser.
    with pytest.raises(STOPS, match="--advantage-estimator newer"):
        trainer.start().step()
    assert engine.log == []


@only_miles
def test_an_evaluation_fleet_is_refused_beside_a_gateway_with_engines_of_its_own(trainer, tmp_path, monkeypatch):
    monkeypatch.setenv("TOKENTAPE_ENGINE", f"http://127.0.0.1:{trainer.router_port}")
    args = trainer.parse([SPREAD], f"--eval-num-gpus 1 --eval-hf-dir {tmp_path}", evaluation={"set": ["1"]})
    args.sglang_model_routers = {"eval": ("127.0.0.1", trainer.router_port)}
    with pytest.raises(STOPS, match="Unset TOKENTAPE_ENGINE or --eval-num-gpus"):
        trainer.start().step()


def test_a_step_in_which_every_agent_raised_stops_the_run(trainer):
    with pytest.raises(TokentapeError, match=r"No session of this step counts.*ConnectionError: no sandbox"):
        trainer.start(["x", "x"]).step()


@only_slime
def test_a_step_of_placeholders_stops_slimes_asynchronous_driver(trainer):
    with pytest.raises(TokentapeError, match=r"No session of this step counts.*ConnectionError: no sandbox"):
        trainer.start(["x", "x"], ASYNC["slime"]).step()


@only_slime
def test_a_task_that_always_fails_is_not_played_again_by_slimes_asynchronous_driver(trainer, sessions):
    trainer.start(["-", "1 1 0 x"], f"{SLIMES_ASYNC} --sglang-server-concurrency 1", max_failures_in_a_row=12)
    step = trainer.step()
    assert [float(row.rewards) for row in step.rows if not any(row.loss_masks)] == [0] * 5
    assert advantages(step) == [-1.155, 0.577, 0.577]
    assert max(Counter(session.group for session in sessions()).values()) == 4


@pytest.mark.parametrize("redraws", ["filter", "async"])
def test_failures_in_a_row_stop_a_driver_that_would_draw_for_ever(trainer, name, redraws):
    flags = ASYNC[name] if redraws == "async" else f"{FILTER} trainer_bridge.miles.check_reward_spread"
    with pytest.raises(STOPS, match=r"6 sessions in a row.*ConnectionError: no sandbox"):
        trainer.start(["-", "-"], flags, max_failures_in_a_row=6).step()


@only_slime
def test_an_evaluation_with_template_arguments_of_its_own_is_refused(trainer, engine, tmp_path):
    own = {"path": str(tmp_path / "train.jsonl"), "apply_chat_template_kwargs": {"enable_thinking": False}}
    (tmp_path / "eval.yaml").write_text(yaml.dump({"eval": {"datasets": [{"name": "quick", **own}]}}))
    trainer.start([SPREAD, SPREAD], f"--eval-interval 1 --eval-config {tmp_path / 'eval.yaml'}")
    with pytest.raises(STOPS, match="Leave `apply_chat_template_kwargs` out of the evaluation dataset quick"):
        trainer.step()
    assert engine.log == []
