"""Real gateway processes in front of the engine, the faults that strike them, and a ledger of when each did."""

import asyncio
import contextlib
import itertools
import math
import os
import signal
import time
from dataclasses import dataclass, field

import aiohttp

from tests.support.models import tiny_folder
from tests.support.processes import TOKENTAPE, free_port, started
from tests.support.replicas import kill_the_writer_of
from trainer_bridge import Recorder

ADMIN_KEY = "admin"
PATIENCE = 14
FLAGS = ("--admin-key", ADMIN_KEY, "--engine-patience", PATIENCE, "--drain-timeout", 3, "--max-running-turns", 200)


@dataclass
class Span:
    began: float = field(default_factory=time.monotonic)
    ended: float = math.inf

    def end(self):
        self.ended = time.monotonic()

    @property
    def seconds(self):
        return self.ended - self.began

    def overlap(self, other):
        return max(0, min(self.ended, other.ended) - max(self.began, other.began))


@dataclass(kw_only=True)
class Fault(Span):
    """It lasts until turns can be served again."""

    name: str
    certain: Span = field(default_factory=lambda: Span(math.inf))
    """The part of it in which no turn can have been served. On a busy machine its edges are seen late."""
    stops: bool = False
    crashes: bool = False
    """A front that is killed leaves its workers to stop or be killed, so a fault may have both."""
    moves_ports: bool = False
    """The sessions that were open can't go on, since their address now leads nowhere."""
    port: int | None = None
    """The one worker that it struck, if it spared the others."""


class Cluster:
    def __init__(self, folder, engine, http):
        self.folder, self.engine, self.http, self.port = folder, engine, http, free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.faults, self.workers = [], 1
        self._versions = itertools.count(1)
        self._processes = contextlib.ExitStack()

    async def __aenter__(self):
        self._trainer = Recorder.connect(self.url, ADMIN_KEY)
        self._start()
        await self._until("/ready")
        return self

    async def __aexit__(self, *_):
        self._processes.close()
        await self._trainer.close()

    @property
    def is_troubled(self):
        return bool(self.faults) and self.faults[-1].ended == math.inf

    async def pause(self, seconds):
        async with self._fault("a pause") as fault:
            await self._trainer.pause()
            fault.certain = Span()
            await asyncio.sleep(seconds)
            fault.certain.end()
            await self._trainer.resume(next(self._versions))

    async def outage(self, how, seconds):
        names = {"refused": "an engine that refuses connections", "frozen": "a frozen engine"}
        name = names.get(how, "an engine that answers 429 or 502 to 504")
        if seconds > PATIENCE:
            name = "an outage that outlasts the gateway's patience"
        async with self._fault(name) as fault, self.engine.away(how):
            fault.certain = Span()
            await asyncio.sleep(seconds)
            fault.certain.end()

    async def restart(self, number, *, engine_too=False, in_a_pause=False, at_once=False, workers=None):
        """Send the signal `number` and start another gateway. With `at_once`, the old one may still be draining."""
        is_kill = number == signal.SIGKILL
        name = "kill -9" if is_kill else "SIGTERM"
        stops = not is_kill or self.workers > 1
        async with self._fault(name, stops=stops, crashes=is_kill, moves_ports=bool(workers)) as fault:
            if in_a_pause:
                await self._trainer.pause()
                await asyncio.sleep(1)
            async with self.engine.away("refused") if engine_too else contextlib.nullcontext():
                os.kill(self._gateway.pid, number)
                fault.certain = Span()
                if at_once:
                    await asyncio.sleep(0.3)
                else:
                    await asyncio.to_thread(self._gateway.wait)
                self.workers = workers or self.workers
                self._start()
                fault.certain.end()
                last_refusal = await self._until("/live")
                if self.workers == 1:  # Workers may serve before their front does.
                    fault.certain.ended = last_refusal
                await asyncio.sleep(1 if engine_too else 0)
            if in_a_pause:
                await self._trainer.resume(next(self._versions))

    async def kill_a_worker(self):
        async with self._fault("kill -9", crashes=True, port=self.port + 2):
            await asyncio.to_thread(kill_the_writer_of, self.folder / "tape" / "shard-001.sqlite")
            await asyncio.sleep(0.2)

    @contextlib.asynccontextmanager
    async def _fault(self, name, **facts):
        self.faults.append(fault := Fault(name=name, **facts))
        yield fault
        await self._until("/ready")
        fault.end()

    def _start(self):
        command = [*TOKENTAPE, "serve", "--model", tiny_folder(), "--engine", self.engine.url, *FLAGS]
        command += ["--store", self.folder / "tape", "--port", self.port, "--workers", self.workers]
        self._gateway = self._processes.enter_context(started(command, self.folder / "gateway.log"))

    async def _until(self, route):
        """Wait until the gateway, and each of its workers, answers 200. Gives when the last failed probe was sent."""
        ports = range(self.port, self.port + 1 + (self.workers if self.workers > 1 else 0))
        failed_at = sent_at = time.monotonic()
        async with asyncio.timeout(120):
            for port in ports:
                while not await self._is_ok(f"http://127.0.0.1:{port}{route}"):
                    assert self._gateway.poll() is None, (self.folder / "gateway.log").read_text()[-4000:]
                    await asyncio.sleep(0.05)
                    failed_at, sent_at = sent_at, time.monotonic()
        return failed_at

    async def _is_ok(self, url):
        try:
            async with self.http.get(url) as response:
                return response.ok
        except aiohttp.ClientError:
            return False
