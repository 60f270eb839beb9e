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
    """A running program, together with whatever it has started."""

    def __init__(self, process: asyncio.subprocess.Process) -> None:
        self._process = process

    async def wait(self) -> int:
        """Return the program's exit status when it has one. Its descendants may run on."""
        return await self._process.wait()

    async def kill(self) -> None:
        """End the program and its descendants at once. It does no harm if they have ended already."""
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        await self._process.wait()


@contextlib.asynccontextmanager
async def running_child(
    command: Sequence[str], folder: Path | None, environment: Mapping[str, str], output: Path, errors: Path | None
) -> AsyncIterator[Child]:
    """Start a program, and kill it and its descendants when the block ends.

    Args:
        command: The program and its arguments. No shell reads them.
        folder: Where it runs, if not in the current folder.
        environment: All of its variables.
        output: The file for its standard output. A pipe would stay open for as long as any descendant lives.
        errors: The file for its standard error, unless that is to go where this program's does.
    """
    with contextlib.ExitStack() as files:
        process = await asyncio.create_subprocess_exec(
            *command,
            cwd=folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=files.enter_context(output.open("wb")),
            stderr=files.enter_context(errors.open("wb")) if errors else None,
            start_new_session=True,
        )
    child = Child(process)
    try:
        yield child
    finally:
        await child.kill()


async def echo(output: Path) -> None:
    """Copy a growing file to the terminal until cancelled."""
    with output.open("rb") as file:
        while True:
            try:
                await asyncio.sleep(_ECHO_SECONDS)
            finally:
                sys.stdout.buffer.write(file.read())
                sys.stdout.flush()
