"""GRPO on the CPU: SmolLM2-135M-Instruct learns to remember a word for a turn and to answer briefly.

Every episode goes through an embedded gateway, and each step's weights are loaded into it under a new version.

    python examples/train_on_cpu.py --seed 0
"""

import argparse
import asyncio
import json
import random
import time
from itertools import pairwise
from pathlib import Path
from statistics import fmean

import torch
from password import HELD_OUT_WORDS, SAMPLING, TRAINING_WORDS, agent
from transformers import AutoModelForCausalLM

from trainer_bridge import Recorder, collect_groups, grpo_groups
from trainer_bridge.torch_batches import batches, logprobs_of

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TASKS_A_STEP, GROUP_SIZE, TRAINED_LAYERS = 4, 8, 10


def health(groups):
    sessions = [member.trajectory for group in groups for member in group.members]
    replies = [s.streams[0].token_ids[turn.start : turn.end].tolist() for s in sessions for turn in s.turns]
    pairs = [list(pairwise(reply)) for reply in replies]
    return {
        "reward": fmean(session.reward for session in sessions),
        "truncated": fmean(session.outcome == "truncated" for session in sessions),
        "repeating": fmean(len(set(each)) < len(each) for each in pairs),  # Replies with a pair of tokens twice.
    }


def optimizer_for(network):
    """Only the last layers are trained, which is quicker."""
    trained = network.requires_grad_(False).model.layers[-TRAINED_LAYERS:].requires_grad_()
    return torch.optim.Adam(trained.parameters(), lr=1e-4)


def learn(network, optimizer, groups):
    """One policy-gradient step. Gives the largest gap between the trainer's logprobs and the recorded ones."""
    gap = 0.0
    for batch in batches(groups, max_tokens=1024, layout="tree", skip_zero_advantage=True):
        log_ratio = logprobs_of(network, batch) - batch.logprobs
        (-batch.weights * batch.advantages * log_ratio.exp()).sum().backward()
        gap = max(gap, float(log_ratio.detach().abs().max()))
    torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    return gap


async def train(seed, steps, folder):
    started, words = time.monotonic(), random.Random(seed)
    network = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    optimizer = optimizer_for(network)

    async with Recorder.embedded(MODEL, store=folder / f"tape-{seed}", seed=seed, device="cpu") as recorder:

        async def evaluate():
            return health(
                await collect_groups(recorder, agent, HELD_OUT_WORDS.split(), group_size=4, sampling=SAMPLING)
            )

        report = {"seed": seed, "before": await evaluate(), "steps": []}
        print("held out, before:", report["before"])
        for version in range(steps):
            tasks = words.sample(TRAINING_WORDS.split(), TASKS_A_STEP)
            groups = await collect_groups(recorder, agent, tasks, group_size=GROUP_SIZE, sampling=SAMPLING)
            sessions = [member.trajectory for group in groups for member in group.members]
            on_policy = grpo_groups(sessions, current_version=version, max_lag=0)
            report["steps"].append(health(on_policy) | {"logprob_gap": learn(network, optimizer, on_policy)})
            await recorder.load_weights(network.state_dict(), version + 1)
            print(f"step {version + 1}:", *(f"{name} {value:.2g} " for name, value in report["steps"][-1].items()))
        report |= {"after": await evaluate(), "seconds": round(time.monotonic() - started)}
    print("held out, after: ", report["after"])
    return report


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--folder", type=Path, default=Path("tokentape-demo/training"))
    given = parser.parse_args()
    result = asyncio.run(train(given.seed, given.steps, given.folder))
    (given.folder / f"seed-{given.seed}.json").write_text(json.dumps(result, indent=1))
