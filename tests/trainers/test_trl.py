"""Real steps of TRL's GRPO trainer on SmolLM2, sampled by the embedded engine."""

import asyncio
import signal
import subprocess
import sys
import threading
from collections import Counter

import pytest
import torch
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from recorder import TokentapeError, read_trajectories
from tests.support import agents
from tests.support.models import smol_folder
from tests.support.processes import free_port
from tests.support.rig import user
from tests.trainers.signals import (
    WITH_HELPERS,
    assert_only_last_replies_are_trained,
    masking_agent,
    naming_agent,
    turn_rewarding_agent,
)
from tests.trainers.tiny_model import write_tiny_model
from tests.trainers.trl_gradient import first_gradient, gradient_of_every_stream
from trainer_bridge.trl import reward_func, rollout_func

# An agent that raised after one of these replies, which are cut short, would be scored. So the sandbox never comes.
LABELS = [label.replace("x", "-") for label, _ in (agents.MIXED, agents.EQUAL)]


class Watched(GRPOTrainer):
    def _generate_and_score_completions(self, inputs):
        batch = super()._generate_and_score_completions(inputs)
        ids = torch.cat([batch["prompt_ids"], batch["completion_ids"]], 1)
        attended = torch.cat([batch["prompt_mask"], batch["completion_mask"]], 1)
        with torch.no_grad():
            logits = self.model(ids, attended).logits[:, -batch["completion_ids"].shape[1] - 1 : -1]
        own = (logits / self.temperature).log_softmax(-1).gather(-1, batch["completion_ids"][..., None])[..., 0]
        trained = (batch["completion_mask"] * batch["tool_mask"]).bool()
        advantages = sorted(round(each, 3) for each in batch["advantages"][trained.any(-1)].tolist())
        self.masks = [
            [0] * int(prompt.sum()) + row[completion.bool()].int().tolist()
            for prompt, completion, row in zip(batch["prompt_mask"], batch["completion_mask"], trained, strict=True)
        ]
        self.seen.append((advantages, float((own - batch["sampling_per_token_logps"])[trained].abs().max())))
        return batch


def trainer(folder, rewards, labels=LABELS, model=None, agent=agents.agent, **rollout_options):
    rows = [{"prompt": [{"role": "user", "content": f"Task {n}."}], "label": label} for n, label in enumerate(labels)]
    config = GRPOConfig(
        folder,
        use_cpu=True,
        bf16=False,
        max_steps=2,
        num_generations=4,
        per_device_train_batch_size=4,
        per_device_eval_batch_size=4,
        shuffle_dataset=False,
        temperature=0.8,
        learning_rate=1e-4,
        max_completion_length=128,
        report_to="none",
        save_strategy="no",
    )
    model = model or write_tiny_model(folder / "model")
    rollouts = rollout_func(agent, sampling={"max_tokens": 6}, **rollout_options)
    return Watched(
        str(model), rewards, config, Dataset.from_list(rows), Dataset.from_list(rows[:1]), rollout_func=rollouts
    )


@pytest.mark.slow
def test_two_steps_isolate_the_aborted_and_sample_the_new_weights(tmp_path):
    run = trainer(tmp_path, reward_func, model=smol_folder())
    run.seen, before = [], run.model.model.norm.weight.clone()
    run.train()
    assert [advantages for advantages, _ in run.seen] == [[0.577], [0.577], sorted(agents.MIXED[1]), agents.EQUAL[1]]
    assert max(gap for _, gap in run.seen) < 1e-3
    assert not torch.equal(before, run.model.model.norm.weight)
    sessions = [session for session in read_trajectories(tmp_path / "tape") if session.outcome != "aborted"]
    assert len(sessions) == 6
    assert len({(session.group, session.streams[0].versions[0].version) for session in sessions}) == 2
    assert {session.streams[0].versions[0].version for session in sessions} == {"0", "1"}


@pytest.mark.parametrize("settings", [{}, {"beta": 0.1, "num_iterations": 2}])
def test_the_gradient_is_that_of_every_stream(tmp_path, settings):
    write_tiny_model(tmp_path / "model")
    gradient, logged = first_gradient(tmp_path, gradient_accumulation_steps=4, **settings)
    assert sorted(len(session.streams) for session in read_trajectories(tmp_path / "tape")) == [0, 1, 1, 1, 1, 2, 3, 4]
    torch.testing.assert_close(gradient, gradient_of_every_stream(tmp_path), rtol=1e-3, atol=1e-5)
    assert logged["reward"] == pytest.approx(3 / 7)
    assert logged["completions/mean_length"] > 10  # Those of the further batches' placeholders would be 0.


def test_an_estimator_gives_each_turn_its_own_advantage(tmp_path):
    write_tiny_model(tmp_path / "model")
    gradient, _ = first_gradient(tmp_path, turn_rewarding_agent, "reward_to_go", gradient_accumulation_steps=4)
    assert gradient.norm() > 0.1  # All the rewards are equal, so TRL's own advantages are 0.
    torch.testing.assert_close(gradient, gradient_of_every_stream(tmp_path, "reward_to_go"), rtol=1e-3, atol=1e-5)


def test_an_estimator_that_cant_be_served_is_refused_by_name(tmp_path):
    write_tiny_model(tmp_path / "model")
    with pytest.raises(TokentapeError, match="can't take the estimator gae"):
        rollout_func(agents.agent, estimator="gae")
    with pytest.raises(TokentapeError, match="can't take the estimator reward_to_go"):
        first_gradient(tmp_path, estimator="reward_to_go", gradient_accumulation_steps=4, scale_rewards="batch")


@pytest.mark.slow
def test_two_processes_that_share_a_group_with_different_numbers_of_streams_agree_on_the_gradient(tmp_path):
    write_tiny_model(tmp_path / "model")
    launch = ["torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    subprocess.run([sys.executable, "-m", *launch, "-m", "tests.trainers.trl_gradient", tmp_path], check=True)
    gradient = torch.load(tmp_path / "gradient")
    assert gradient.norm() > 0.1
    torch.testing.assert_close(gradient, gradient_of_every_stream(tmp_path, "reward_to_go"), rtol=1e-3, atol=1e-5)


def test_an_interrupt_cancels_the_agents_that_are_playing(tmp_path):
    playing, was_cancelled = [], threading.Event()

    async def endless_agent(session, task):
        playing.append(session)
        if len(playing) == 4:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
        try:
            await asyncio.Event().wait()
        finally:
            was_cancelled.set()

    before = signal.signal(signal.SIGUSR1, signal.default_int_handler)  # A job in the background ignores SIGINT.
    try:
        with pytest.raises(KeyboardInterrupt):
            trainer(tmp_path, reward_func, agent=endless_agent).train()
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert was_cancelled.wait(60)


def test_a_second_reward_function_is_refused(tmp_path):
    with pytest.raises(TokentapeError, match="Another reward function"):
        trainer(tmp_path, [reward_func, lambda prompts, **_: [0.0] * len(prompts)]).train()


def test_an_evaluation_is_labelled_logs_named_rewards_and_shares_its_task_with_training(tmp_path):
    run = trainer(tmp_path, reward_func, ["1 0 1 -"], agent=naming_agent)
    run.seen, run.args.max_steps = [], 1
    run.train()
    logged = run.evaluate()
    assert logged["eval_reward"] == pytest.approx(2 / 3)
    assert (logged["eval_rewards/lost/mean"], logged["eval_rewards/won/mean"]) == pytest.approx((1 / 3, 1))
    sessions = list(read_trajectories(tmp_path / "tape"))
    assert sorted(session.split for session in sessions) == ["eval"] * 4 + ["train"] * 4
    assert {(session.group_size, session.group_state) for session in sessions} == {(4, "complete")}
    (task,) = {session.task for session in sessions}
    assert task.startswith("Task 0. #")


def test_a_cleared_mask_stays_cleared_and_a_helper_is_in_no_row(tmp_path):
    run = trainer(tmp_path, reward_func, ["last"], agent=masking_agent, **WITH_HELPERS)
    run.seen, run.args.max_steps = [], 1
    run.train()
    assert_only_last_replies_are_trained(run.masks, read_trajectories(tmp_path / "tape"))


@pytest.mark.parametrize("is_iterable", [False, True])
def test_rows_with_one_prompt_keep_their_own_columns(tmp_path, is_iterable):
    tasks = []

    async def agent(session, task):
        tasks.append((task["label"], task["metadata"]))
        await agents.ask(session, *task["prompt"])
        return 1.0

    run = trainer(tmp_path, reward_func, agent=agent)
    rows = Dataset.from_list([{"prompt": [user("Fix the bug.")], "label": n, "repository": str(n)} for n in range(2)])
    dataset = rows.to_iterable_dataset() if is_iterable else rows
    GRPOTrainer(run.model.name_or_path, reward_func, run.args, dataset, rollout_func=run.rollout_func).train()
    assert tasks == [(0, {"repository": "0"})] * 4 + [(1, {"repository": "1"})] * 4


def test_a_share_that_begins_inside_a_group_mixes_no_two_tasks_and_declares_no_size(tmp_path, monkeypatch):
    run = trainer(tmp_path, reward_func, ["1 0", "0 1"])
    monkeypatch.setattr(type(run.accelerator), "process_index", 1)
    first, second = run.train_dataset["prompt"]
    run.rollout_func([first] * 2 + [second] * 4, run)
    members = Counter((each.group, each.task, each.group_size) for each in read_trajectories(tmp_path / "tape"))
    assert sorted(members.values()) == [2, 4]
    assert len({group for group, _, size in members if size is None}) == 2


def test_a_colocated_vllm_is_refused_before_anything_is_sampled(tmp_path):
    run = trainer(tmp_path, reward_func)
    assert run.args.vllm_mode == "colocate"  # TRL's default.
    run.use_vllm, run._last_loaded_step = True, 0  # As after its first sync. vLLM itself isn't installed.
    with pytest.raises(TokentapeError, match='Set vllm_mode="server"'):
        run.train()
    assert not (tmp_path / "tape").exists()


@pytest.mark.parametrize(
    ("labels", "limit", "error"),
    [(["-", "1"], None, "No session of the first batch counts"), (["1 0 1 0", "-"], 4, "4 sessions in a row")],
)
def test_failures_stop_the_run_with_their_cause(tmp_path, labels, limit, error):
    run = trainer(tmp_path, reward_func, labels, max_failures_in_a_row=limit)
    run.seen = []
    with pytest.raises(TokentapeError, match=f"{error}.*ConnectionError: no sandbox"):
        run.train()
