"""Trains on the groups that `async_producer.py` supplies, at most one version behind. Run it again to resume."""

import asyncio
import shutil
from pathlib import Path

import torch
from train_on_cpu import MODEL, TASKS_A_STEP, health, learn, optimizer_for
from transformers import AutoModelForCausalLM

from trainer_bridge import recorder_from_env

STEPS = 12
FOLDER = Path("checkpoints").absolute()
CHECKPOINT = FOLDER / "latest.pt"


def weights_of(step):
    return FOLDER / str(step) if step else MODEL


def save(run, network, optimizer):
    """The feed's position is saved with the weights, in one rename, so a restart neither repeats nor skips a group."""
    network.save_pretrained(weights_of(run["step"]))
    torch.save(run | {"optimizer": optimizer.state_dict()}, FOLDER / "next.pt")
    (FOLDER / "next.pt").replace(CHECKPOINT)
    shutil.rmtree(FOLDER / str(run["step"] - 2), ignore_errors=True)


async def publish(recorder, step):
    """The embedded engine restarts with its gateway, and then has the first weights again."""
    (engine,) = (await recorder.policy())["engines"]
    if engine["version"] != str(step):
        await recorder.load_weights(weights_of(step), step)


async def train():
    run = torch.load(CHECKPOINT) if CHECKPOINT.exists() else {"step": 0, "feed": None, "groups": []}
    network = AutoModelForCausalLM.from_pretrained(weights_of(run["step"]), dtype=torch.float32)
    optimizer = optimizer_for(network)
    optimizer.load_state_dict(run.get("optimizer", optimizer.state_dict()))

    async with recorder_from_env() as recorder:
        feed = recorder.feed("trainer", after=run["feed"])
        await feed.set_ahead(2 * TASKS_A_STEP)
        while run["step"] < STEPS:
            groups = []
            while missing := TASKS_A_STEP - len(groups):
                await publish(recorder, run["step"])
                batch = await feed.take(missing, wait=5, max_lag=1, current_version=run["step"])
                groups += batch.groups
            learn(network, optimizer, groups)
            run["step"] += 1
            run["feed"] = batch.position
            run["groups"] += [(group.name, len(group.members)) for group in groups]
            save(run, network, optimizer)
            await publish(recorder, run["step"])
            await batch.commit()  # Only now, so that the groups which this lets begin get the new weights.
            print(f"step {run['step']}: reward {health(groups)['reward']:.2f}", flush=True)


asyncio.run(train())
