"""GRPO on Tinker, for a harness that knows nothing of it. This machine needs no GPU, only TINKER_API_KEY.

What follows the example's own flags goes to `tokentape run`, which plays every task once a step:

    python examples/train_on_tinker.py --model Qwen/Qwen3-8B --steps 10 \\
        --tasks tasks.jsonl -n 8 --jobs 32 --workspace ./repo --reward-command ./score.sh \\
        -- mini -y --exit-immediately -m openai/policy -t '{prompt}'
"""

import argparse
import os
import secrets
import subprocess
import sys
from statistics import fmean

import tinker

from trainer_bridge import BlockingRecorder
from trainer_bridge.tinker import datums

MOST_GROUPS = 1000


def train(given, run_flags):
    name, key = secrets.token_hex(4), secrets.token_urlsafe()
    with (
        tinker.ServiceClient() as service,
        BlockingRecorder.embedded(
            given.model, engine=f"tinker:{given.model}", store=f"{given.store}/{name}", admin_key=key
        ) as recorder,
    ):
        learner = service.create_lora_training_client(given.model).result()
        feed = recorder.feed("tinker")
        for step in range(given.steps):
            weights = learner.save_weights_for_sampler(f"step-{step}", ttl_seconds=24 * 3600).result()
            recorder.resume(step, adapter=weights.path)

            run = [sys.executable, "-m", "tokentape", "run", "--url", recorder.url, "--name", f"step-{step}"]
            subprocess.run([*run, *run_flags], env=os.environ | {"TOKENTAPE_ADMIN_KEY": key}, check=False)
            groups = feed.take(MOST_GROUPS, wait=0, max_lag=0).groups
            rewards = [member.trajectory.reward for group in groups for member in group.members]
            if not rewards:
                sys.exit("No session of this step counts. The output above says why.")

            gradient = learner.forward_backward(datums(groups), "importance_sampling")
            learner.optim_step(tinker.AdamParams(learning_rate=given.learning_rate)).result()
            gradient.result()
            print(f"step {step + 1}: mean reward {fmean(rewards):.3f} in {len(rewards)} sessions", flush=True)
        print("trained weights:", learner.save_weights_for_sampler("final").result().path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--model", required=True)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--learning-rate", type=float, default=4e-5)
    parser.add_argument("--store", default="tape", help="Each run records into a folder of its own in this one.")
    train(*parser.parse_known_args())
