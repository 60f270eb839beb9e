"""How long the viewer's pages take, on a store of 100,000 sessions and on a stream of 200,000 tokens."""

import asyncio
import random
import time

from benchmarks.stage import stage
from benchmarks.turns import texts, through_gateway
from recorder.session import Tally
from recorder.store.writer import ShardWriter
from recorder.terms import Outcome, Split
from tests.support.records import record

SESSIONS = 100_000


async def fill(store):
    writer, chance = ShardWriter(store), random.Random(0)
    for start in range(0, SESSIONS, 1000):
        version, writes = start // 1000, []
        for number in range(start, start + 1000):
            outcome = chance.choices(list(Outcome)[1:], [80 + version, 20, 3])[0]
            tally = Tally(20, 1, 4000 + 20 * version, 20_000, {"stop": 20}, (str(version),))
            fields = {
                "group": f"g{number // 8}",
                "reward": float(chance.random() < 0.2 + version / 200),
                "tally": tally,
                "task": f"task {number // 8 % 5000}",
                "environment": f"environment {number // 8 % 5}",
                "split": Split.EVAL if number % 1000 < 80 else Split.TRAIN,
                "rewards": {"tests": chance.random(), "style": chance.random()},
                "reason": f"TimeoutError: sandbox sb-{number}" if outcome is Outcome.ABORTED else None,
            }
            writes.append(writer.create(record(f"s{number}", created_at=number, outcome=outcome, **fields)))
        await asyncio.gather(*writes)
    await writer.close()


async def main():
    async with stage() as on, on.gateway() as gateway:
        await fill(gateway.store)
        (long,) = (await through_gateway(on, gateway, texts(160, 1))).sessions
        pages = {
            "the overview, with all sessions still to add up": "",
            "the overview": "",
            "the figures by environment": "/figures",
            "the tasks, for the first time": "/tasks",
            "the newest groups": "/groups",
            "the oldest groups": "/groups?before=400",
            "a filter that few groups pass": "/groups?version=0&outcome=aborted",
            "the tasks": "/tasks?order=train",
            "a group": "/group?name=g5000",
            "a stream of 200,000 tokens": f"/sessions/{long['id']}?turn=last",
        }
        for name, path in pages.items():
            started = time.monotonic()
            await on.call(f"{gateway.url}/ui{path}")
            print(f"Viewer, {name}: {(time.monotonic() - started) * 1000:.0f} ms")
