"""Whether the sentence on what limits a run is right: python -m benchmarks.scheduling.limits

Each run trains through a real gateway on simulated engines, on a clock that needn't wait. It is then repeated with
twice as much of each of the five in turn, and the one that shortens a step the most is the true limit.
"""

import asyncio
import itertools
import tempfile
import time
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from unittest import mock

import aiohttp
from aiohttp.test_utils import TestServer

from benchmarks.scheduling import wire
from benchmarks.scheduling.engine import QWEN3_4B, SimulatedEngine
from benchmarks.scheduling.served import agent_for, text
from benchmarks.scheduling.workloads import Workload, between, exactly, exponential
from gateway.backends.connect import connect
from gateway.control.coordinator import Owners
from gateway.scheduler.policy import Policy
from gateway.server.app import running_gateway
from gateway.settings import GatewaySettings
from recorder.threads import cancel_and_wait
from tests.support import virtual_time
from tests.support.models import link_tokenizer, qwen3
from trainer_bridge import Recorder, bottleneck, collect_groups, supply_feed

SCALE = 8
"""Each token stands for so many, which spares the real gateway's CPU and changes no time."""
RATES = replace(
    QWEN3_4B,
    **{name: getattr(QWEN3_4B, name) * SCALE for name in ("step", "sequence", "prefilled_token")},
    **{name: getattr(QWEN3_4B, name) * SCALE**2 for name in ("context_token", "attended_pair")},
)


@dataclass(frozen=True)
class Run:
    """Without a `max_lag`, the trainer samples each step's groups itself, and uses no feed."""

    cache: int = 2_000_000
    engines: int = 1
    tool_seconds: float = 0.3
    scorer_seconds: float = 0.3
    step_seconds: float = 1
    max_lag: int | None = 1
    scheduler: str = "on"
    steps: int = 4
    groups: int = 2
    turns: int = 4


RUNS = [
    ("cache", Run(cache=40_000, groups=3)),
    ("cache", Run(cache=200_000, scheduler="off", max_lag=None, groups=3, turns=10, steps=1)),
    ("engines", Run(groups=6)),
    ("tools", Run(tool_seconds=5)),
    ("scorer", Run(scorer_seconds=20)),
    ("trainer", Run(step_seconds=15)),
    ("trainer", Run(step_seconds=20, max_lag=None)),
]


def doubled(run):
    """Twice the engines share the same cache, so that the two can be told apart."""
    return {
        "cache": replace(run, cache=2 * run.cache),
        "engines": replace(run, engines=2 * run.engines),
        "tools": replace(run, tool_seconds=run.tool_seconds / 2),
        "scorer": replace(run, scorer_seconds=run.scorer_seconds / 2),
        "trainer": replace(run, step_seconds=run.step_seconds / 2),
    }


def tasks_of(run):
    workload = Workload(
        groups=1,
        group_size=4,
        turns=exactly(run.turns),
        added=between(1000 / SCALE, 5000 / SCALE),
        sampled=between(100 / SCALE, 300 / SCALE),
        tool_seconds=exponential(run.tool_seconds),
    )
    return ((text(workload.task_prompt // SCALE), workload.episodes(seed)) for seed in itertools.count())


async def train(store, run):
    """Gives the seconds of a step."""

    async def score(sessions, _):
        await asyncio.sleep(run.scorer_seconds)
        return [1] * len(sessions)

    async with AsyncExitStack() as stack:
        link_tokenizer(store, qwen3())
        settings = GatewaySettings(model=qwen3().files.name, store=store, port=0, scheduler=run.scheduler, fsync=False)
        policy = Policy(qwen3(), settings)
        stack.push_async_callback(policy.close)
        for _ in range(run.engines):
            engine = SimulatedEngine(run.cache // SCALE // run.engines, RATES)
            url = str((await stack.enter_async_context(TestServer(wire.app(engine)))).make_url("")).rstrip("/")
            await policy.add_engine(url, await connect(url, None, settings.engine_timeout))
        url = await stack.enter_async_context(running_gateway(settings, policy))
        recorder = await stack.enter_async_context(Recorder.connect(url))
        http = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0, force_close=True))
        agent, tasks = agent_for(await stack.enter_async_context(http)), tasks_of(run)
        options = {"group_size": 4, "concurrency": 1000, "score": score}
        await recorder.resume(0)
        if run.max_lag:
            feed = recorder.feed("trainer")
            await feed.set_ahead((run.max_lag + 1) * run.groups)
            supply = asyncio.create_task(supply_feed(recorder, agent, tasks, feed="trainer", **options))
            stack.push_async_callback(cancel_and_wait, [supply])
        began = time.monotonic()
        for version in range(1, run.steps + 1):
            if run.max_lag:
                batch = await feed.take(run.groups, max_lag=run.max_lag)
            else:
                await collect_groups(recorder, agent, itertools.islice(tasks, run.groups), progress=False, **options)
            await asyncio.sleep(run.step_seconds)
            await recorder.resume(version)
            if run.max_lag:
                await batch.commit()
        return (time.monotonic() - began) / run.steps


def measure(run):
    # Heartbeats come from a thread, which can't keep up with this clock.
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(Owners, "lost", lambda _: []):
        return virtual_time.run(train(Path(folder), run)), bottleneck(folder)


if __name__ == "__main__":
    for _, run in RUNS:
        seconds, said = measure(run)
        gains = {name: seconds / measure(other)[0] for name, other in doubled(run).items()}
        print(f"{run}\n  A step takes {seconds:.1f} s. {said.sentence}")
        print("  Speed-up from twice the", ", ".join(f"{name}: {gain:.2f}" for name, gain in gains.items()), flush=True)
