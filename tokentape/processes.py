"""Child programs, each in a process group of its own so that nothing they start outlives them."""

import asyncio
import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import AsyncIterator, Mapping, Sequence
from pathlib import Path

_ECHO_SECONDS = 0.2


class Child:
    def __init__(self, process: asyncio.subprocess.Process) -> None:
        self._process = process

    async def wait(self, seconds: float | None = None) -> int | None:
        """The exit status; None if it is still running after so many seconds."""
        with contextlib.suppress(TimeoutError):
            return await asyncio.wait_for(self._process.wait(), seconds)
        return None

    async def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        await self._process.wait()


@contextlib.asynccontextmanager
async def child(
    command: Sequence[str], folder: Path | None, environment: Mapping[str, str], output: Path
) -> AsyncIterator[Child]:
    """Standard output goes to a file, since a pipe would stay open for as long as any descendant lives."""
    with output.open("wb") as file:
        process = await asyncio.create_subprocess_exec(
            *command, cwd=folder, env=environment, stdin=subprocess.DEVNULL, stdout=file, start_new_session=True
        )
    started = Child(process)
    try:
        yield started
    finally:
        await started.kill()


async def echo(output: Path) -> None:
    """Copy a growing file to the terminal until cancelled."""
    with output.open("rb") as file:
        while True:
            try:
                await asyncio.sleep(_ECHO_SECONDS)
            finally:
                sys.stdout.buffer.write(file.read())
                sys.stdout.flush()
