"""Replicas as child processes. Their sockets are ours, so a request that comes during a restart only has to wait."""

import asyncio
import contextlib
import logging
import pickle
import socket
import sys
from asyncio.subprocess import PIPE, Process

from gateway.errors import SetupError
from gateway.replicas.supervisor import replica_settings
from gateway.server.listening import address, bind
from gateway.settings import GatewaySettings

log = logging.getLogger("tokentape")

READY = "ready"
_RESTART_SECONDS = 2.0


class LocalSupervisor:
    def __init__(self, settings: GatewaySettings) -> None:
        self._settings = [replica_settings(settings, number) for number in range(settings.workers)]
        self._listeners: list[socket.socket] = []
        self._processes: dict[int, Process] = {}
        self._keepers: list[asyncio.Task[None]] = []

    async def start(self) -> None:
        self._listeners += (bind(each.host, each.port) for each in self._settings)
        numbers = range(len(self._settings))
        for problem in await asyncio.gather(*map(self._launch, numbers)):
            if problem:
                raise SetupError(problem)
        self._keepers = [asyncio.create_task(self._keep(number)) for number in numbers]

    async def address(self, number: int) -> str:
        return address(self._listeners[number], self._settings[number].host)

    async def stop(self) -> None:
        for keeper in self._keepers:
            keeper.cancel()
        for process in self._processes.values():
            with contextlib.suppress(ProcessLookupError):
                process.terminate()
        for listener in self._listeners:
            listener.close()
        await asyncio.gather(*(process.wait() for process in self._processes.values()))

    async def _launch(self, number: int) -> str | None:
        """Why it didn't start, if it didn't. The settings hold keys, so they don't go on the command line."""
        descriptor = self._listeners[number].fileno()
        self._processes[number] = process = await asyncio.create_subprocess_exec(
            sys.executable, "-m", "gateway.replicas.worker", stdin=PIPE, stdout=PIPE, pass_fds=[descriptor]
        )
        assert process.stdin and process.stdout
        process.stdin.write(pickle.dumps((self._settings[number], number, descriptor)))
        answer = (await process.stdout.readline()).decode().strip()
        return None if answer == READY else answer or f"Replica {number} ended while it was starting."

    async def _keep(self, number: int) -> None:
        while True:
            log.error("Replica %d ended with status %d. It is restarted.", number, await self._processes[number].wait())
            while problem := await self._launch(number):
                log.error("Replica %d can't start. %s", number, problem)
                await asyncio.sleep(_RESTART_SECONDS)
