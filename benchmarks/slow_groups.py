"""What is trained, and how busy the engine is, when episodes vary 25-fold. The gateway is real, and the clock isn't."""

import asyncio
import itertools
import logging
import random
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from benchmarks.scheduling.engine import QWEN3_8B, SimulatedEngine
from recorder.threads import cancel_and_wait
from tests.support import virtual_time
from tests.support.agents import ask
from tests.support.models import chat_model, tiny_folder
from tests.support.rig import running_rig, user
from trainer_bridge import Environment, Recorder, supply_feed

WEIGHTS = {"quick": 3, "slow": 1}


class Tools:
    """Episodes that only wait, for 0.2 or 5 seconds. Nothing limits how many run at once."""

    batch, group_size = 8, 1

    async def play(self, environment, task):
        seconds = {"quick": 0.2, "slow": 5.0}[environment]
        await asyncio.sleep(seconds)
        return seconds


class Sampling:
    """Episodes that sample 200 to 1,000 tokens, or 1,000 to 5,000, from a simulated H100 with an 8B model."""

    batch, group_size = 32, 4

    def __init__(self):
        self.engine = SimulatedEngine(400_000, QWEN3_8B)
        self.serial = itertools.count()

    async def play(self, environment, task):
        number = random.Random(f"{environment} {task}")
        tokens = int({"quick": 200, "slow": 1000}[environment] * 5 ** number.random())
        await self.engine.sample(np.full(2000, number.getrandbits(30)), np.full(tokens, next(self.serial)))
        return tokens


@dataclass
class Run:
    trained: list = field(default_factory=list)
    """The name and the environment of each group."""
    lags: Counter = field(default_factory=Counter)
    skipped: list = field(default_factory=list)
    work: float = 0
    """Seconds of tools, or sampled tokens, whether or not they were trained."""
    seconds: float = 0
    playing: int = 0
    is_busy: list = field(default_factory=list)
    """For each tenth of a second, whether any episode was running."""

    async def watch(self):
        while True:
            await asyncio.sleep(0.1)
            self.is_busy.append(self.playing > 0)

    @property
    def slow_share(self):
        return sum(environment == "slow" for _, environment in self.trained) / len(self.trained)


async def train(store, steps, step_seconds, max_lag, load=Tools, commits_first=False, stride=1, **taking):
    run, load = Run(), load()

    def environment(name):
        async def agent(session, task):
            await ask(session, user("Hello."))
            run.playing += 1
            work = await load.play(name, task)
            run.playing -= 1
            run.work += work
            return 1

        return Environment(name, agent, itertools.count(), weight=WEIGHTS[name], group_size=load.group_size)

    async with running_rig(store, chat_model(tiny_folder())) as rig, Recorder.connect(rig.url) as recorder:
        rig.engine.version = "0"
        await recorder.resume(0)
        feed, began = recorder.feed("trainer"), time.monotonic()
        await feed.set_ahead((max_lag + 1) * load.batch)
        supply = asyncio.create_task(supply_feed(recorder, map(environment, WEIGHTS), feed="trainer", concurrency=512))
        watching = asyncio.create_task(run.watch())
        for version in range(0, steps * stride, stride):
            groups = []
            while missing := load.batch - len(groups):
                batch = await feed.take(missing, max_lag=max_lag * stride, **taking)
                groups += batch.groups
                run.skipped += batch.skipped_groups
                await asyncio.sleep(0.05 * (len(groups) < load.batch))
            for group in groups:
                sessions = [member.trajectory for member in group.members]
                run.trained.append((group.name, sessions[0].environment))
                run.lags.update((version - int(each.streams[0].versions[0].version)) // stride for each in sessions)
            if commits_first:
                await batch.commit()
            await asyncio.sleep(step_seconds)
            rig.engine.version = str(version + stride)
            await recorder.resume(version + stride)
            await batch.commit()
        run.seconds = time.monotonic() - began
        await cancel_and_wait([supply, watching])
    return run


def show():
    logging.disable(logging.WARNING)  # Under skip, each slow task is named as it is given up.
    loads = [(Sampling, 20, 20), (Tools, 40, 2.5), (Tools, 40, 0.5)]
    for (load, steps, step_seconds), max_lag, on_stale in itertools.product(loads, (2, 1), ("wait", "skip")):
        with tempfile.TemporaryDirectory() as folder:
            run = virtual_time.run(train(Path(folder), steps, step_seconds, max_lag, load, on_stale=on_stale))
        print(
            f"{load.__name__}, training for {step_seconds} s, a lag of {max_lag}, {on_stale}:",
            f"{run.slow_share:.1%} trained is slow, {len(run.skipped)} groups are skipped,",
            f"the largest lag is {max(run.lags)}, it is busy {np.mean(run.is_busy):.1%} of the time,",
            f"{run.work / run.seconds:.1f} of work is done a second, and a step takes {run.seconds / steps:.2f} s",
            flush=True,
        )


async def main():
    with ProcessPoolExecutor(1) as apart:  # The virtual clock needs an event loop of its own.
        await asyncio.wrap_future(apart.submit(show))
