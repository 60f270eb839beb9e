"""What a take of 32 groups costs, in a small store and in a large one."""

import asyncio
import random
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from msgspec.structs import replace

from benchmarks.stage import Server, stage
from recorder.session import Tally, VersionRange
from recorder.store.writer import ShardWriter
from recorder.terms import Outcome
from tests.support.models import qwen3_folder
from tests.support.processes import gateway_process
from tests.support.records import record

GROUP_SIZE, COUNT, TAKES = 8, 32, 200


async def fill(store, sessions):
    """Sessions are opened and finished through the store's writer, as a gateway does it. They have no turns."""
    writer, chance = ShardWriter(store), random.Random(0)
    tally = Tally(20, 1, 4000, 20_000, {"stop": 20}, ("7",), VersionRange(7, 7))
    for start in range(0, sessions, 1000):
        writes = []
        for number in range(start, start + 1000):
            new = record(f"s{number}", group=f"g{number // GROUP_SIZE}", group_size=GROUP_SIZE)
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


async def main():
    async with stage() as on:
        for sessions in (1000, 100_000):
            with tempfile.TemporaryDirectory() as folder:
                await fill(Path(folder, "tape"), sessions)
                flags = ("--model", qwen3_folder(), "--engine", on.engine.url)
                async with gateway_process(Path(folder), *flags, start=subprocess.Popen) as (url, process):
                    passed = await on.json(f"{url}/feeds/trainer/take", {"count": sessions // GROUP_SIZE - COUNT})
                    await asyncio.sleep(sessions / 4000)  # A new coordinator writes each group's place to its shard.
                    for place, after in {"start": None, "end": passed["position"]}.items():
                        cost = await measure(on, Server(url, process.pid), after)
                        print(f"A take of {COUNT} groups at the {place} of a store of {sessions:,} sessions: {cost}")
