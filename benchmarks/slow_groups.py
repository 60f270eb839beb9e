"""What is trained, and how busy agents are, when one task in four is slow. The gateway is real, the clock not."""

import asyncio
import itertools
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from tests.support import virtual_time
from tests.support.agents import ask
from tests.support.models import chat_model, tiny_folder
from tests.support.rig import running_rig, user
from trainer_bridge import Recorder, supply_feed
from trainer_bridge.client.tasks import cancel_and_wait

SECONDS = {"quick": 0.2, "slow": 5.0}
BATCH = 8


@dataclass
class Run:
    trained: list = field(default_factory=list)
    """The name and the task of each group."""
    lags: Counter = field(default_factory=Counter)
    skipped: list = field(default_factory=list)
    agent_seconds: float = 0
    seconds: float = 0

    @property
    def slow_share(self):
        return sum(task == "slow" for _, task in self.trained) / len(self.trained)


async def train(store, steps, step_seconds, max_lag, commits_first=False, stride=1, **taking):
    run = Run()

    async def agent(session, task):
        await ask(session, user("Hello."))
        await asyncio.sleep(SECONDS[task])
        run.agent_seconds += SECONDS[task]
        return 1

    async with running_rig(store, chat_model(tiny_folder())) as rig, Recorder.connect(rig.url) as recorder:
        rig.engine.version = "0"
        await recorder.resume(0)
        feed, began = recorder.feed("trainer"), time.monotonic()
        await feed.set_ahead((max_lag + 1) * BATCH)
        tasks = itertools.cycle(["slow", "quick", "quick", "quick"])
        supply = asyncio.create_task(supply_feed(recorder, agent, tasks, feed="trainer", group_size=1, task=str))
        for version in range(0, steps * stride, stride):
            groups = []
            while missing := BATCH - len(groups):
                batch = await feed.take(missing, max_lag=max_lag * stride, **taking)
                groups += batch.groups
                run.skipped += batch.skipped_groups
                await asyncio.sleep(0.05 * (len(groups) < BATCH))
            for session in (group.members[0].trajectory for group in groups):
                run.trained.append((session.group, session.task))
                run.lags[(version - int(session.streams[0].versions[0].version)) // stride] += 1
            if commits_first:
                await batch.commit()
            await asyncio.sleep(step_seconds)
            rig.engine.version = str(version + stride)
            await recorder.resume(version + stride)
            await batch.commit()
        run.seconds = time.monotonic() - began
        await cancel_and_wait([supply])
    return run


def show():
    for step_seconds, max_lag, on_stale in itertools.product((0.5, 2.5), (1, 2), ("skip", "wait")):
        with tempfile.TemporaryDirectory() as folder:
            run = virtual_time.run(train(Path(folder), 40, step_seconds, max_lag, on_stale=on_stale))
        print(
            f"Steps of {step_seconds} s, a lag of {max_lag}, {on_stale}: {run.slow_share:.1%} trained is slow,",
            f"{len(run.skipped)} groups are skipped, the largest lag is {max(run.lags)},",
            f"{run.agent_seconds / run.seconds:.1f} agents run at once, and a step takes {run.seconds / 40:.2f} s",
            flush=True,
        )


async def main():
    with ProcessPoolExecutor(1) as apart:  # The virtual clock needs an event loop of its own.
        await asyncio.wrap_future(apart.submit(show))
