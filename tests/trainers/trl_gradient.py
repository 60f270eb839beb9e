"""One step of TRL's GRPO trainer on sessions with several streams, and the gradient that it should take.

Run as a program, this is one process of two: `python -m tests.trainers.trl_gradient FOLDER`.
"""

import os
import sys
from pathlib import Path

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from recorder import read_trajectories
from tests.support import agents
from tests.trainers.signals import turn_rewarding_agent
from trainer_bridge import grpo_groups
from trainer_bridge.trl import reward_func, rollout_func

LABELS = ["1*4 0*2 1 -", "0*3 1 0 0"]


class Gradients(TrainerCallback):
    def on_pre_optimizer_step(self, *_, model, **__):
        self.last = torch.cat([weights.grad.flatten() for weights in model.parameters()])


def first_gradient(folder, agent=agents.agent, estimator=None, **settings):
    """Also gives what TRL logged of that step."""
    config = GRPOConfig(
        folder / "output",
        use_cpu=True,
        bf16=False,
        max_steps=1,
        logging_steps=1,
        num_generations=4,
        per_device_train_batch_size=2,
        max_grad_norm=0,
        report_to="none",
        save_strategy="no",
        **settings,
    )
    rows = [{"prompt": [{"role": "user", "content": f"Task {n}."}], "label": label} for n, label in enumerate(LABELS)]
    rank = int(os.environ.get("RANK", 0))  # A second process goes on with the parts that the first doesn't play.
    rows = [row | {"label": " ".join(row["label"].split()[2 * rank :])} for row in rows]
    rollouts = rollout_func(agent, estimator=estimator, sampling={"max_tokens": 8})
    gradients = Gradients()
    model, dataset = str(folder / "model"), Dataset.from_list(rows)
    run = GRPOTrainer(model, reward_func, config, dataset, callbacks=[gradients], rollout_func=rollouts)
    run.train()
    return gradients.last, run.state.log_history[0]


def gradient_of_every_stream(folder, estimator="grpo"):
    """Of the mean, over all trained tokens in the store, of advantage times logprob."""
    model = AutoModelForCausalLM.from_pretrained(folder / "model")
    total = tokens = 0
    for group in grpo_groups(read_trajectories(folder / "tape"), estimator=estimator):
        for member in group.members:
            for stream in member.trajectory.streams:
                ids, mask = torch.tensor(stream.token_ids).long(), torch.tensor(stream.loss_mask[1:])
                logprobs = model(ids[None]).logits[0, :-1].log_softmax(-1).gather(-1, ids[1:, None])[:, 0]
                total -= (torch.tensor(member.advantages(stream)[1:]) * logprobs).sum()
                tokens += int(mask.sum())
    (total / tokens).backward()
    return torch.cat([weights.grad.flatten() for weights in model.parameters()])


if __name__ == "__main__":
    folder = Path(sys.argv[1])  # Each process plays half of the one group.
    torch.save(
        first_gradient(folder, turn_rewarding_agent, "reward_to_go", shuffle_dataset=False)[0], folder / "gradient"
    )
