"""Time and memory of an export, at 10 and at 100 million tokens."""

import asyncio
import re
import subprocess
import time
from pathlib import Path

from msgspec.structs import replace

from benchmarks.stage import stage
from benchmarks.turns import TURNS, texts, through_gateway
from recorder.store.reader import open_store
from recorder.store.writer import ShardWriter
from recorder.terms import Outcome
from tests.support.processes import TOKENTAPE


async def fill(store, recorded, tokens):
    """With copies of recorded sessions, in groups of 8."""
    writer, number = ShardWriter(store), 0
    while tokens > 0:
        record, tree = recorded[number % len(recorded)]
        record = replace(
            record,
            id=f"s{number}",
            group=f"g{number // 8}",
            key_hash=None,
            outcome=Outcome.COMPLETED,
            reward=number % 2,
        )
        await asyncio.gather(writer.create(record), writer.save(record, list(tree), tree.delivered))
        tokens, number = tokens - tree.leaves()[0].end, number + 1
    await writer.close()


def export(store):
    """Seconds, and the most memory."""
    started = time.monotonic()
    with subprocess.Popen(
        [*TOKENTAPE, "export", store, "-o", store / "rows.parquet"],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    ) as process:
        peak = 0
        while process.poll() is None:
            status = Path(f"/proc/{process.pid}/status").read_text()
            peak = max([peak, *map(int, re.findall(r"VmHWM:\s*(\d+)", status))])
            time.sleep(0.02)
    assert process.returncode == 0
    return time.monotonic() - started, peak * 1024


async def main():
    async with stage() as on:
        async with on.gateway() as gateway:
            await through_gateway(on, gateway, texts(TURNS))
            with open_store(gateway.store) as store:
                recorded = [(each.record, each.shard.tree(each.record)) for (each,) in store.groups()]
        for millions in (10, 100):
            await fill(on.folder / str(millions), recorded, millions * 10**6)
            seconds, memory = export(on.folder / str(millions))
            print(f"Export of {millions} million tokens: {seconds:.1f} s, at most {memory / 1e6:.0f} MB")
