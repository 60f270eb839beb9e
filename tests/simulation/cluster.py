"""A gateway in front of the engine, the faults that strike them, and a ledger of when each did."""

import asyncio
import contextlib
import itertools
import math
import os
import signal
import time
from dataclasses import dataclass, field
from unittest import mock

import aiohttp

from gateway.server import shard_choice
from gateway.server.app import running_gateway
from gateway.server.connections import Acceptor
from gateway.settings import GatewaySettings
from tests.support.models import chat_model, tiny_folder
from tests.support.processes import TOKENTAPE, free_port, started
from tests.support.replicas import kill_the_writer_of
from tests.support.rig import user
from trainer_bridge import Recorder

ADMIN_KEY = "admin"
PATIENCE = 14
SETTINGS = {"admin_key": ADMIN_KEY, "engine_patience": PATIENCE, "drain_timeout": 3, "max_running_turns": 200}
SETTINGS |= {"kv_tokens": 100_000, "longest_hold": 5}
CROWD = "a cache that others have filled"
CROWD_SIZE = 40
START_SECONDS = 2


@dataclass
class Span:
    began: float = field(default_factory=lambda: time.monotonic())
    ended: float = math.inf

    def end(self):
        self.ended = time.monotonic()

    @property
    def seconds(self):
        return self.ended - self.began

    def touches(self, other):
        return self.began <= other.ended and other.began <= self.ended

    def overlap(self, other):
        return max(0, min(self.ended, other.ended) - max(self.began, other.began))


@dataclass(kw_only=True)
class Fault(Span):
    """It lasts until turns can be served again."""

    name: str
    certain: Span = field(default_factory=lambda: Span(math.inf))
    """The part of it in which no turn can have been served. On a busy machine its edges are seen late."""
    is_restart: bool = False
    is_of_processes: bool = False
    """It takes them a moment to die, and workers may be back before their coordinator."""
    moves_ports: bool = False
    """The sessions that were open can't go on, since their address now leads nowhere."""
    port: int | None = None
    """The one process that it struck, if it spared the others."""


class GatewayProcess:
    """`tokentape serve`, with or without workers."""

    def __init__(self, cluster):
        flags = [word for name, value in SETTINGS.items() for word in (f"--{name.replace('_', '-')}", value)]
        command = [*TOKENTAPE, "serve", "--model", tiny_folder(), "--engine", cluster.engine.url, *flags]
        command += ["--store", cluster.folder / "tape", "--port", cluster.port, "--workers", cluster.workers]
        self._log = cluster.folder / "gateway.log"
        self._process = cluster.stack.enter_context(started(command, self._log))
        self.groups = [self._process.pid]
        """Its process group, and those of the workers that it has adopted."""

    def send(self, number):
        """Workers outlive a coordinator that is killed alone, so a kill goes to them all."""
        if number != signal.SIGKILL:
            self._process.send_signal(number)
            return
        for group in self.groups:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(group, number)

    def kill_the_coordinator(self):
        self._process.kill()

    async def wait(self):
        await asyncio.to_thread(self._process.wait)

    def check(self):
        assert self._process.poll() is None, self._log.read_text()[-4000:]


class GatewayTask:
    """The same gateway on this event loop, and so on its clock. A kill drops its connections and its further writes."""

    def __init__(self, cluster):
        self._is_stopped = asyncio.Event()
        self._task = asyncio.create_task(self._serve(cluster))
        cluster.stack.push_async_callback(self.wait)
        cluster.stack.callback(self._is_stopped.set)

    async def _serve(self, cluster):
        async def open_writer(*arguments):
            self._store = await shard_choice.open_writer(*arguments)
            return self._store

        def acceptor(listener, connect, connections):
            self._connections = connections
            return Acceptor(listener, connect, connections)

        await asyncio.sleep(START_SECONDS)
        place = {"store": cluster.folder / "tape", "port": cluster.port, "engines": [cluster.engine.url]}
        async with contextlib.AsyncExitStack() as life:
            with (
                mock.patch("gateway.server.loading._load_model", lambda *_: chat_model(tiny_folder())),
                mock.patch("gateway.server.app.open_writer", open_writer),
                mock.patch("gateway.server.connections.Acceptor", acceptor),
            ):
                await life.enter_async_context(running_gateway(GatewaySettings(model="tiny", **place, **SETTINGS)))
            await self._is_stopped.wait()

    def send(self, number):
        self._is_stopped.set()
        if number == signal.SIGKILL:
            self._store._transact = lambda *_: None
            for connection in list(self._connections):
                connection.drop()

    async def wait(self):
        await self._task

    def check(self):
        assert not self._task.done(), self._task.exception()


class Cluster:
    def __init__(self, folder, engine, http, gateway):
        self.folder, self.engine, self.http, self.port = folder, engine, http, free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.faults, self.workers = [], 1
        self.stack = contextlib.AsyncExitStack()
        self._versions = itertools.count(1)
        self._new_gateway = gateway

    async def __aenter__(self):
        self._trainer = await self.stack.enter_async_context(Recorder.connect(self.url, ADMIN_KEY))
        self._gateway = self._new_gateway(self)
        await self._until("/ready")
        return self

    async def __aexit__(self, *_):
        await self.stack.aclose()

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

    async def crowd(self, seconds):
        """Other sessions' endless replies take all the room. No part of it is certain, since turns are only held."""

        async def fill(number):
            async with self._trainer.session() as session:
                body = {"messages": [user(f"{number} " + "word " * 3000 + "[[endless]]")]}
                headers = {"x-api-key": session.api_key, "x-stainless-read-timeout": "0.1"}
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(seconds):
                        answer = await self.http.post(
                            f"{session.base_url}/chat/completions", json=body, headers=headers
                        )
                        raise AssertionError(await answer.text())

        async with self._fault(CROWD):
            await asyncio.gather(*map(fill, range(CROWD_SIZE)))

    async def restart(self, number, *, engine_too=False, in_a_pause=False, at_once=False, workers=None):
        """Send the signal `number` and start another gateway. With `at_once`, the old one may still be draining."""
        name = "kill -9" if number == signal.SIGKILL else "SIGTERM"
        async with self._fault(name, is_restart=True, moves_ports=bool(workers)) as fault:
            if in_a_pause:
                await self._trainer.pause()
                await asyncio.sleep(1)
            async with self.engine.away("refused") if engine_too else contextlib.nullcontext():
                self._gateway.send(number)
                fault.certain = Span()
                if at_once:
                    await asyncio.sleep(0.3)
                else:
                    await self._gateway.wait()
                self.workers = workers or self.workers
                self._gateway = self._new_gateway(self)
                fault.certain.end()
                last_refusal = await self._until("/live")
                if self.workers == 1:  # Workers may serve before their coordinator does.
                    fault.certain.ended = last_refusal
                await asyncio.sleep(1 if engine_too else 0)
            if in_a_pause:
                await self._trainer.resume(next(self._versions))

    async def kill_a_worker(self):
        async with self._fault("kill -9", is_restart=True, port=self.port + 2):
            await asyncio.to_thread(kill_the_writer_of, self.folder / "tape" / "shard-001.sqlite")
            await asyncio.sleep(0.2)

    async def kill_the_coordinator(self):
        """No harness calls its port, so this may cost no episode."""
        async with self._fault("kill -9", is_restart=True, port=self.port):
            old = self._gateway
            old.kill_the_coordinator()
            await old.wait()
            self._gateway = self._new_gateway(self)
            self._gateway.groups += old.groups

    @contextlib.asynccontextmanager
    async def _fault(self, name, **facts):
        self.faults.append(fault := Fault(name=name, is_of_processes=self._new_gateway is GatewayProcess, **facts))
        yield fault
        await self._until("/ready")
        fault.end()

    async def _until(self, route):
        """Wait until the gateway, and each of its workers, answers 200. Gives when the last failed probe was sent."""
        ports = range(self.port, self.port + 1 + (self.workers if self.workers > 1 else 0))
        failed_at = sent_at = time.monotonic()
        async with asyncio.timeout(120):
            for port in ports:
                while not await self._is_ok(f"http://127.0.0.1:{port}{route}"):
                    self._gateway.check()
                    await asyncio.sleep(0.05)
                    failed_at, sent_at = sent_at, time.monotonic()
        return failed_at

    async def _is_ok(self, url):
        try:
            async with self.http.get(url) as response:
                return response.ok
        except aiohttp.ClientError:
            return False
