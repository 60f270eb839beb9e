"""Eight 128k-token first turns and a large export, while /health is polled."""

import asyncio
import subprocess
import time
from itertools import islice

from benchmarks.stage import stage
from benchmarks.turns import TURNS, check, texts, through_gateway
from benchmarks.workload import pieces
from tests.support.processes import TOKENTAPE


async def main():
    source = pieces(128_000)
    async with stage() as on, on.gateway() as gateway:
        recorded = await through_gateway(on, gateway, texts(TURNS, 32))
        urls = [f"{gateway.url}/sessions/{session['id']}" for session in recorded.sessions]
        for url in urls:
            await on.json(f"{url}/finish", {"reward": 1})
        bodies, before = (
            [{"messages": [{"role": "user", "content": text}]} for text in islice(source, 8)],
            await on.lag(gateway),
        )

        async def download():
            for url in urls:
                await on.call(url)

        queued, started = gateway.seconds_without_a_core(), time.monotonic()
        async with on.polling(gateway) as waits:
            command = [*TOKENTAPE, "export", gateway.store, "-o", on.folder / "rows.parquet"]
            await asyncio.gather(
                asyncio.to_thread(subprocess.run, command, check=True, capture_output=True),
                download(),
                *(on.call(f"{gateway.url}/sessions/s{n}/v1/chat/completions", body) for n, body in enumerate(bodies)),
            )
        print(
            "Eight 128k-token first turns, with 2 million tokens exported and fetched:",
            await on.stalls(gateway, waits, before),
        )
        queued, seconds = gateway.seconds_without_a_core() - queued, time.monotonic() - started
        print(f"  The loop's thread was ready, but had no core, for {queued:.1f} of {seconds:.1f} s")
        await check(on, gateway, recorded)
