"""verl's own command line and `fit()`, with FSDP2, real optimizer steps and weight sync. Only the server is ours."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from recorder import read_trajectories
from tests.trainers.verl_on_cpu.runs import LOOPS, TIME_LIMIT, Run
from tests.trainers.verl_on_cpu.server import LONG, SLOW
from trainer_bridge import Filter, export

pytestmark = [pytest.mark.slow, pytest.mark.timeout(2400)]

TRAINING = {
    "First.": "0.9 0.9 0.9 0.9",
    "Second.": "1 0 1 0",
    f"{SLOW}, third.": "1 1 1 0",
    f"{SLOW}, fourth.": "1 0 0 0",
    "Fifth.": "1*2 - - -",  # Its further stream fits into the place of an aborted session.
    "Sixth.": "0 0 1 0",
    "Seventh.": "1 0 0 1",
    "Eighth.": "0 1 1 0",
}
VALIDATION = {"Won.": "1", "Lost.": "0", "No sandbox.": "-", "Won too.": "1"}
ROWS_AND_OPTIMIZER_STEPS = [(8, 2), (8, 4), (8, 6)]
ASYNC = "trainer.v1.trainer_mode=colocate_async"


@pytest.fixture(scope="module", params=["sync", "colocate_async"])
def mode(request):
    return request.param


@pytest.fixture(scope="module")
def run(mode, tmp_path_factory):
    """Under the asynchronous trainer, the first update holds the slow prompts' calls for longer than the time limit."""
    seconds = TIME_LIMIT + 3 if mode == "colocate_async" else 0
    folder = tmp_path_factory.mktemp(mode) / "run"
    run = Run(folder, TRAINING, VALIDATION, f"trainer.v1.trainer_mode={mode}", first_update_seconds=seconds)
    assert run.exit_status == 0, run.log[-6000:]
    return run


def sessions_of(run, split):
    sessions = read_trajectories(run.folder / "tape")
    return [session for session in sessions if session.split == split and session.reward is not None]


def test_the_trainers_logprobs_match_the_recorded_ones(run, mode):
    metrics = run.metrics()
    on_policy_steps = (1, 2, 3) if mode == "sync" else (1,)
    for step in on_policy_steps:
        assert metrics[step]["training/rollout_probs_diff_max"] < 1e-3
        assert metrics[step]["rollout_corr/log_ppl_abs_diff"] < 1e-3
    assert all(metrics[step]["actor/grad_norm"] > 0 for step in (1, 2, 3))


def test_each_token_was_sampled_by_the_step_that_its_version_names(run, mode):
    models = []
    for step in range(4):
        models.append(AutoModelForCausalLM.from_pretrained(run.folder / "model").eval())
        models[step].load_state_dict(run.version(step)["weights"])

    seen = set()
    streams = [stream for session in sessions_of(run, "train") for stream in session.streams]
    assert len(streams) <= len(sessions_of(run, "train")) + 2  # "Fifth." may be drawn in two epochs.
    for stream in streams:
        ids = torch.tensor(stream.token_ids, dtype=torch.int64)
        with torch.no_grad():
            logits = torch.stack([model(ids[None]).logits[0, :-1] for model in models])
        logprobs = (logits / 0.8).log_softmax(-1)[:, torch.arange(len(ids) - 1), ids[1:]]
        fits = (logprobs - torch.tensor(stream.logprobs[1:])).abs() < 1e-4
        for span in stream.versions:
            sampled = fits[:, span.start - 1 : span.end - 1]
            named = {int(span.oldest), int(span.newest)}
            assert sampled[sorted(named)].any(0).all()
            assert not any(sampled[other].all() for other in {0, 1, 2, 3} - named)
            seen |= named
    if mode == "sync":
        assert seen == {0, 1, 2}
    else:  # Which of the later versions get to sample is a matter of timing.
        assert seen >= {0, 1}


def test_a_weight_update_costs_no_episode(run, mode):
    slow = [session for session in sessions_of(run, "train") if session.task.startswith(SLOW)]
    assert sorted(session.reward for session in slow) == [0] * 4 + [1] * 4
    assert "time_limit" not in {session.reason for session in slow}
    if mode == "colocate_async":
        assert run.metrics()[1]["timing_s/update_weights"] > TIME_LIMIT
        assert {session.streams[0].versions[0].oldest for session in slow} == {"0"}
        assert all(int(session.streams[0].versions[0].newest) >= 1 for session in slow)


def test_validation_is_labelled_scored_without_its_abort_and_kept_out_of_exports(run, tmp_path):
    for step in (0, 3):
        assert run.metrics()[step]["val-core/tiny/acc/mean@1"] == pytest.approx(2 / 3)
        assert run.metrics()[step]["val-aux/tiny/reward/mean@1"] == pytest.approx(2 / 3)
        assert run.metrics()[step]["val-aux/tiny/lost/mean@1"] == pytest.approx(1 / 3)
        assert run.metrics()[step]["val-aux/tiny/named_reward/mean@1"] == pytest.approx(20 / 3)
    validated = sessions_of(run, "eval")
    assert sorted(session.task.partition(" #")[0] for session in validated) == sorted(["Won.", "Lost.", "Won too."] * 2)
    assert len({session.task for session in validated}) == 3
    assert {session.streams[0].versions[0].version for session in validated} == {"0", "3"}
    assert export(run.folder / "tape", tmp_path / "train.jsonl").left_out["other_split"] == 8
    assert export(run.folder / "tape", tmp_path / "eval.jsonl", only=Filter(split="eval")).sessions == 6


def test_each_group_whose_uid_never_comes_again_has_its_size_and_is_complete(run, mode):
    found = {(each.split, each.group_size, each.group_state) for each in read_trajectories(run.folder / "tape")}
    training = ("train", 4, "complete") if mode == "sync" else ("train", None, None)
    assert found == {training, ("eval", 1, "complete")}


def test_the_logged_reward_is_the_mean_of_the_sessions_that_count(run):
    for step in (1, 2, 3):
        rewards = run.counted_rewards(step)
        assert run.metrics()[step]["critic/score/mean"] == pytest.approx(sum(rewards) / len(rewards))


def test_equal_rewards_and_aborts_add_no_row_and_no_optimizer_step(run):
    assert run.rows_and_optimizer_steps() == ROWS_AND_OPTIMIZER_STEPS


def test_verls_own_loop_has_the_same_rows_and_optimizer_steps(mode, tmp_path):
    own = Run(tmp_path / "own", TRAINING, VALIDATION, f"trainer.v1.trainer_mode={mode}", own_loop=True)
    assert own.exit_status == 0, own.log[-6000:]
    assert own.rows_and_optimizer_steps() == ROWS_AND_OPTIMIZER_STEPS


def test_a_refused_setting_stops_the_trainer_that_would_refill_for_ever(tmp_path):
    refused = "actor_rollout_ref.rollout.ignore_eos=true"
    run = Run(tmp_path / "run", TRAINING, VALIDATION, ASYNC, "trainer.val_before_train=false", refused)
    assert run.exit_status == 1
    assert "rollout.ignore_eos=False" in run.log.rpartition("ray.exceptions.RayTaskError")[2]
    assert not (run.folder / "tape").exists()


def test_a_call_that_a_time_limit_cuts_ends_before_the_servers_sleep(tmp_path):
    class Hurried(Run):
        loops = LOOPS.replace("time_limit", "clock: wall, time_limit")

    training = {f"{LONG}.": "1", "Second.": "1 0 1 0"}
    settings = "trainer.total_training_steps=1", "actor_rollout_ref.rollout.val_kwargs.n=4"
    run = Hurried(tmp_path / "run", training, {"One abort.": "1 1 1 -", "No abort.": "1 0 0 0"}, *settings)
    assert run.exit_status == 0, run.log[-6000:]
    assert [each.reason for each in sessions_of(run, "train") if each.task.startswith(LONG)] == ["time_limit"] * 4
    for figure in ("val-core/tiny/acc/mean@4", "val-aux/tiny/reward/mean@4"):
        assert run.metrics()[0][figure] == pytest.approx((1 + 1 / 4) / 2)


class FullyAsync(Run):
    program = "verl.experimental.fully_async_policy.fully_async_main"


FULLY_ASYNC = """
    algorithm.adv_estimator=tokentape_grpo data.train_batch_size=0 actor_rollout_ref.hybrid_engine=false
    actor_rollout_ref.actor.ppo_mini_batch_size=2 async_training.trigger_parameter_sync_step=1
    actor_rollout_ref.rollout.checkpoint_engine.backend=file
    actor_rollout_ref.rollout.checkpoint_engine.custom_backend_module=tests.trainers.verl_on_cpu.server
    rollout.n_gpus_per_node=1 rollout.total_rollout_steps=6 trainer.val_before_train=false
    ray_kwargs.ray_init.num_cpus=32 ++ray_kwargs.ray_init.num_gpus=2
"""


def test_the_fully_asynchronous_trainer_runs_the_loop_by_default_and_takes_aborts(tmp_path):
    training = {f"Task {number}.": "1 0 1 -" for number in range(5)} | {"No sandbox.": "-"}
    run = FullyAsync(tmp_path / "run", training, VALIDATION, *FULLY_ASYNC.split())
    assert run.exit_status == 0, run.log[-6000:]

    (store,) = (run.folder / "tape").iterdir()  # The trainer and its servers have a node each.
    sessions = [session for session in read_trajectories(store) if session.split == "train"]
    assert sorted(session.outcome == "aborted" for session in sessions) == [False] * 15 + [True] * 9
    assert {(session.group_size, session.group_state) for session in sessions} == {(4, "complete")}
    assert {span.oldest for each in sessions for stream in each.streams for span in stream.versions} >= {"0", "1"}
    assert not torch.equal(*(run.version(step)["weights"]["lm_head.weight"] for step in (0, 3)))


def test_the_fully_asynchronous_trainer_fails_when_the_run_is_stopped(tmp_path):
    class Impatient(FullyAsync):
        loops = LOOPS + "  max_failures_in_a_row: 2"

    no_validation = "trainer.test_freq=-1"  # Its error would end the run in any case.
    run = Impatient(tmp_path / "run", {"No sandbox.": "-"}, VALIDATION, *FULLY_ASYNC.split(), no_validation)
    assert run.exit_status == 1, run.log[-6000:]
    assert "The run was stopped by Tokentape. TokentapeError: 2 sessions in a row were left out" in run.log
