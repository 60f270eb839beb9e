"""Real steps of TRL's GRPO trainer on SmolLM2, sampled by the embedded engine."""

import pytest
import torch
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from recorder import TokentapeError, read_trajectories
from tests.support import agents
from tests.support.models import smol_folder
from trainer_bridge.trl import reward_func, rollout_func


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
        self.seen.append((advantages, float((own - batch["sampling_per_token_logps"])[trained].abs().max())))
        return batch


def trainer(folder, rewards):
    labels = [agents.MIXED[0], agents.EQUAL[0]]
    rows = [
        {"prompt": [{"role": "user", "content": f"Count to {n}."}], "label": label} for n, label in enumerate(labels)
    ]
    config = GRPOConfig(
        folder,
        use_cpu=True,
        bf16=False,
        max_steps=2,
        num_generations=4,
        per_device_train_batch_size=4,
        shuffle_dataset=False,
        temperature=0.8,
        learning_rate=1e-4,
        max_completion_length=64,
        report_to="none",
        save_strategy="no",
    )
    rollouts = rollout_func(agents.agent, sampling={"max_tokens": 6})
    return Watched(str(smol_folder()), rewards, config, Dataset.from_list(rows), rollout_func=rollouts)


def test_two_steps_isolate_the_aborted_and_sample_the_new_weights(tmp_path):
    run = trainer(tmp_path, reward_func)
    run.seen, before = [], run.model.model.norm.weight.clone()
    run.train()
    assert [advantages for advantages, _ in run.seen] == [sorted(agents.MIXED[1]), agents.EQUAL[1]]
    assert max(gap for _, gap in run.seen) < 1e-3
    assert not torch.equal(before, run.model.model.norm.weight)
    sessions = list(read_trajectories(tmp_path / "tape"))
    assert len({(session.group, session.streams[0].versions[0].version) for session in sessions}) == 2
    assert {session.streams[0].versions[0].version for session in sessions} == {"0", "1"}


def test_a_second_reward_function_is_refused(tmp_path):
    with pytest.raises(TokentapeError, match="Another reward function"):
        trainer(tmp_path, [reward_func, lambda prompts, **_: [0.0] * len(prompts)]).train()
