"""Trains on what `async_producer.py` supplies. Run it again to resume. To go back, first remove later checkpoints."""

import asyncio
from pathlib import Path

import torch
from train_on_cpu import MODEL, TASKS_A_STEP, health, learn, optimizer_for
from transformers import AutoModelForCausalLM

from trainer_bridge import recorder_from_env

STEPS, FOLDER = 12, Path("checkpoints").absolute()


async def train(recorder):
    first = max((int(saved.name) for saved in FOLDER.glob("[0-9]*")), default=0)
    run = torch.load(FOLDER / f"{first}/run.pt") if first else {"feed": None, "groups": []}
    network = AutoModelForCausalLM.from_pretrained(FOLDER / str(first) if first else MODEL, dtype=torch.float32)
    optimizer = optimizer_for(network)
    optimizer.load_state_dict(run.get("optimizer", optimizer.state_dict()))
    feed = recorder.feed("trainer", after=run["feed"])
    await feed.set_ahead(2 * TASKS_A_STEP)
    await recorder.resume()  # A run that has ended leaves it paused.
    for step in range(first, STEPS):
        groups = []
        while missing := TASKS_A_STEP - len(groups):
            if (await recorder.policy())["engines"][0]["version"] != str(step):  # Also after the gateway's restart.
                await recorder.load_weights(FOLDER / str(step) if step else MODEL, step)
            batch = await feed.take(missing, wait=2, max_lag=1, current_version=step)
            groups += batch.groups
        learn(network, optimizer, groups)
        run |= {"feed": batch.position, "groups": run["groups"] + [group.name for group in groups]}
        network.save_pretrained(FOLDER / "next")
        torch.save(run | {"optimizer": optimizer.state_dict()}, FOLDER / "next/run.pt")
        saved = (FOLDER / "next").rename(FOLDER / str(step + 1))  # The weights and the position are saved as one.
        await recorder.load_weights(saved, step + 1)
        await batch.commit()  # Only now, so that the groups which this lets begin get the new weights.
        print(f"step {step + 1}: reward {health(groups)['reward']:.2f}", flush=True)
    await recorder.pause()  # This waits for the last evaluation.


asyncio.run(train(recorder_from_env()))
