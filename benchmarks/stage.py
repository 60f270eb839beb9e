"""The processes of a measurement, and what is read from them. Linux only."""

import asyncio
import math
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import aiohttp
import msgspec
import psutil
from prometheus_client.parser import text_string_to_metric_families

from gateway.process import TRIM_SECONDS, raise_the_file_limit
from recorder.encoding import TURNS_FORM, unpack_turns
from tests.support.models import qwen3_folder
from tests.support.processes import free_port, gateway_process, started, wait_until_healthy

JSON = {"Content-Type": "application/json"}


@dataclass
class Server:
    url: str
    pid: int
    store: Path | None = None

    def cpu_ms(self):
        """Of all its threads, in user and system mode. The clock's id is what clock_getcpuclockid gives."""
        return time.clock_gettime(~self.pid << 3 | 2) * 1000

    async def settled_memory(self):
        """Resident bytes, once the gateway has had time to give back what it freed."""
        await asyncio.sleep(TRIM_SECONDS + 1)
        return psutil.Process(self.pid).memory_info().rss

    @contextmanager
    def peak_growth(self):
        """Gives a list, which afterwards holds by how many bytes its resident memory grew at the most."""
        Path(f"/proc/{self.pid}/clear_refs").write_text("5")  # This starts the peak anew.
        before, growth = psutil.Process(self.pid).memory_info().rss, []
        yield growth
        peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{self.pid}/status").read_text())
        growth.append(int(peak[1]) * 1024 - before)

    def seconds_without_a_core(self):
        """Of its main thread."""
        return int(Path(f"/proc/{self.pid}/schedstat").read_text().split()[1]) / 1e9

    def open_files(self):
        return psutil.Process(self.pid).num_fds()


class Stage:
    def __init__(self, folder, http):
        self.folder, self.http = folder, http

    @asynccontextmanager
    async def script(self, name, argument):
        port, log = free_port(), self.folder / f"{name}.log"
        with started([sys.executable, "-m", f"benchmarks.{name}", port, argument], log) as process:
            await wait_until_healthy(f"http://127.0.0.1:{port}", process, log)
            yield Server(f"http://127.0.0.1:{port}", process.pid)

    @asynccontextmanager
    async def gateway(self, *flags, model=None, engine=None):
        engine_url = (engine or self.engine).url
        flags = ("--model", model or qwen3_folder(), "--engine", engine_url, "--context-length", 1_000_000, *flags)
        with tempfile.TemporaryDirectory(dir=self.folder) as folder:
            async with gateway_process(Path(folder), *flags, start=subprocess.Popen) as (url, process):
                yield Server(url, process.pid, Path(folder) / "tape")

    async def call(self, url, body=None, **headers):
        data = body if body is None or isinstance(body, bytes) else msgspec.json.encode(body)
        async with self.http.request(
            "GET" if body is None else "POST", url, data=data, headers=JSON | headers
        ) as answer:
            assert answer.ok, await answer.text()
            return await answer.read()

    async def json(self, url, body=None):
        return msgspec.json.decode(await self.call(url, body))

    async def trajectory(self, gateway, session):
        return unpack_turns(await self.call(f"{gateway.url}/sessions/{session['id']}", Accept=TURNS_FORM))

    @asynccontextmanager
    async def polling(self, gateway):
        """Gives the list of the seconds that each call of /health took."""

        async def poll():
            while True:
                started = time.monotonic()
                await self.call(f"{gateway.url}/health")
                waits.append(time.monotonic() - started)
                await asyncio.sleep(0.005)

        waits, poller = [], asyncio.create_task(poll())
        try:
            yield waits
        finally:
            poller.cancel()

    async def lag(self, gateway):
        """How often the gateway's own timer was late by no more than each number of seconds."""
        families = text_string_to_metric_families((await self.call(f"{gateway.url}/metrics")).decode())
        samples = (
            s for family in families for s in family.samples if s.name == "tokentape_event_loop_lag_seconds_bucket"
        )
        return Counter({float(sample.labels["le"]): int(sample.value) for sample in samples})

    async def stalls(self, gateway, waits, before=None):
        lag = await self.lag(gateway) - (before or Counter())
        bound = min(seconds for seconds in lag if lag[seconds] == lag[math.inf])
        return (
            f"/health took {median(waits) * 1000:.0f} ms, and {max(waits) * 1000:.0f} at most. The loop's timer was "
            f"over 50 ms late {lag[math.inf] - lag[0.05]} times in {lag[math.inf]}, and never over {bound * 1000:g} ms"
        )

    async def engine_log(self, engine=None):
        """The checksum and length of each prompt since it was last asked for."""
        return await self.json(f"{(engine or self.engine).url}/log")


@asynccontextmanager
async def stage(engine_delay=0):
    raise_the_file_limit()
    async with AsyncExitStack() as stack:
        http = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout())
        made = Stage(Path(stack.enter_context(tempfile.TemporaryDirectory())), await stack.enter_async_context(http))
        made.engine = await stack.enter_async_context(made.script("engine", engine_delay))
        yield made
