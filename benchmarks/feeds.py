"""What a take of 32 groups and a draw cost, in a small store and in a large one."""

import asyncio
import random
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from msgspec.structs import replace

from benchmarks.stage import Server, stage
from recorder.session import Draw, Tally, VersionRange
from recorder.store.writer import ShardWriter
from recorder.terms import Outcome
from tests.support.models import qwen3_folder
from tests.support.processes import gateway_process
from tests.support.records import record
from trainer_bridge import Environment, Recorder, learnable
from trainer_bridge.client.environments import Cursor, Dealer
from trainer_bridge.client.recorder import control_of

GROUP_SIZE, COUNT, TAKES = 8, 32, 200


async def fill(store, sessions, environments):
    """Sessions are opened and finished through the store's writer, as a gateway does it. They have no turns."""
    writer, chance = ShardWriter(store), random.Random(0)
    tally = Tally(20, 1, 4000, 20_000, {"stop": 20}, ("7",), VersionRange(7, 7))
    for start in range(0, sessions, 1000):
        writes = []
        for number in range(start, start + 1000):
            group = number // GROUP_SIZE
            task, environment = divmod(group, environments)
            new = record(f"s{number}", group=f"g{group}", group_size=GROUP_SIZE)
            new = replace(new, environment=str(environment), task=str(task), draw=Draw("producers", 0))
            ended = replace(new, outcome=Outcome.COMPLETED, reward=chance.random(), tally=tally)
            writes += [writer.create(new), writer.save(ended)]
        await asyncio.gather(*writes)
    await writer.close()


async def measure(on, gateway, after):
    asked = {"count": COUNT, "after": after, "max_lag": 1, "current_version": 8, "needs_spread": True}
    cpu_before, seconds = gateway.cpu_ms(), []
    for _ in range(TAKES):
        started = time.monotonic()
        taken = await on.json(f"{gateway.url}/feeds/trainer/take", asked)
        seconds.append(time.monotonic() - started)
        assert [len(group["members"]) for group in taken["groups"]] == [GROUP_SIZE] * COUNT
    return f"{(gateway.cpu_ms() - cpu_before) / TAKES:.1f} ms of CPU, median {statistics.median(seconds) * 1000:.1f} ms"


async def measure_draws(gateway, groups, environments):
    """A producer that starts again passes over the first epoch, and draws the second by a curriculum."""
    tasks = range(groups // environments)
    sources = [
        Environment(str(name), print, tasks, group_size=1, epochs=None, curriculum=learnable())
        for name in range(environments)
    ]
    async with Recorder.connect(gateway.url) as recorder:
        draws, costs = Dealer(control_of(recorder), "producers", list(map(Cursor, sources))).groups(), []
        for count in (environments, TAKES):
            before = gateway.cpu_ms() + 1000 * time.process_time()
            for _ in range(count):
                await anext(draws)
            costs.append(gateway.cpu_ms() + 1000 * time.process_time() - before)
        await draws.aclose()
    return f"{costs[0]:.0f} ms of CPU to find the place, and then {costs[1] / TAKES:.1f} ms a draw"


async def main():
    async with stage() as on:
        for sessions, environments in ((1000, 5), (100_000, 50)):
            with tempfile.TemporaryDirectory() as folder:
                await fill(Path(folder, "tape"), sessions, environments)
                flags = ("--model", qwen3_folder(), "--engine", on.engine.url)
                async with gateway_process(Path(folder), *flags, start=subprocess.Popen) as (url, process):
                    passed = await on.json(f"{url}/feeds/trainer/take", {"count": sessions // GROUP_SIZE - COUNT})
                    await asyncio.sleep(sessions / 4000)  # A new coordinator writes each group's place to its shard.
                    for place, after in {"start": None, "end": passed["position"]}.items():
                        cost = await measure(on, Server(url, process.pid), after)
                        print(f"A take of {COUNT} groups at the {place} of a store of {sessions:,} sessions: {cost}")
                    cost = await measure_draws(Server(url, process.pid), sessions // GROUP_SIZE, environments)
                    print(f"Draws from {environments} environments, with {sessions // GROUP_SIZE:,} tasks: {cost}")
