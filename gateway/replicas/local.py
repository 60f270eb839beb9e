"""Replicas as child processes.

The front holds their listening sockets open, so a request that arrives during a restart only has to wait.
"""

import asyncio
import contextlib
import logging
import pickle
import socket
import sys
from asyncio.subprocess import PIPE, Process
from pathlib import Path

from gateway.errors import SetupError
from gateway.replicas.supervisor import replica_settings
from gateway.server.listening import address, bind
from gateway.settings import GatewaySettings

log = logging.getLogger("tokentape")

READY = "ready"
"""The line that a worker prints once it serves. Any other line says why it can't."""

_RESTART_SECONDS = 2.0
_WORKER = """
import gc, sys
gc.set_threshold(20_000)  # This makes the imports faster.
sys.path[:] = sys.argv[1:]
from gateway.replicas.worker import main
main()
"""


class LocalSupervisor:
    """Runs each replica as a process on this machine, and restarts one that ends."""

    def __init__(self, settings: GatewaySettings) -> None:
        self._settings = [replica_settings(settings, number) for number in range(settings.workers)]
        self._listeners: list[socket.socket] = []
        self._processes: dict[int, Process] = {}
        self._keepers: list[asyncio.Task[None]] = []

    async def start(self) -> None:
        """Start all the processes at once, and wait until they serve. Raises SetupError if one can't."""
        for settings in self._settings:
            self._listeners.append(bind(settings.host, settings.port))
        numbers = range(len(self._settings))
        for problem in await asyncio.gather(*map(self._launch, numbers)):
            if problem:
                raise SetupError(problem)
        self._keepers = [asyncio.create_task(self._keep_running(number)) for number in numbers]

    async def address(self, number: int) -> str:
        """The URL of a replica's socket, which stays the same over restarts."""
        return address(self._listeners[number], self._settings[number].host)

    async def stop(self) -> None:
        """Send each process SIGTERM, and wait while it finishes its running turns."""
        for keeper in self._keepers:
            keeper.cancel()
        for process in self._processes.values():
            with contextlib.suppress(ProcessLookupError):
                process.terminate()
        for listener in self._listeners:
            listener.close()
        await asyncio.gather(*(process.wait() for process in self._processes.values()))

    async def _launch(self, number: int) -> str | None:
        """Start one replica's process. Returns None once it serves, or else why it didn't start."""
        descriptor = self._listeners[number].fileno()
        process = await asyncio.create_subprocess_exec(
            sys.executable, "-c", _WORKER, *_module_path(), stdin=PIPE, stdout=PIPE, pass_fds=[descriptor]
        )
        self._processes[number] = process
        assert process.stdin and process.stdout
        # The settings hold keys, so they don't go on the command line.
        process.stdin.write(pickle.dumps((self._settings[number], number, descriptor)))
        answer = (await process.stdout.readline()).decode().strip()
        if answer == READY:
            return None
        return answer or f"Replica {number} ended while it was starting."

    async def _keep_running(self, number: int) -> None:
        while True:
            status = await self._processes[number].wait()
            log.error("Replica %d ended with status %d. It is restarted.", number, status)
            while problem := await self._launch(number):
                log.error("Replica %d can't start. %s", number, problem)
                await asyncio.sleep(_RESTART_SECONDS)


def _module_path() -> list[str]:
    """Where a worker looks for modules: where this process does, and last in the working folder, as for `--family`.

    A user's `recorder.py` there would otherwise hide our package, unless that folder is where our packages lie.
    """
    here = Path.cwd()
    if here == Path(__file__).parents[2]:
        return [str(here), *map(str, sys.path)]
    return [*(str(entry) for entry in sys.path if Path(entry).absolute() != here), str(here)]
