"""Child programs. Each runs under `keeper.py`, so that nothing it starts outlives its block, or this process."""

import asyncio
import contextlib
import os
import signal
import socket
import sys
import tempfile
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from subprocess import DEVNULL, PIPE

_KEEPER = (sys.executable, "-I", "-S", str(Path(__file__).with_name("keeper.py")))
_ECHO_SECONDS = 0.2
_REMOVER = 'read _ || sleep 1; rm -rf "$0" || { chmod -R u+rwX "$0"; rm -rf "$0"; }'
"""If the run has died, the keepers get a second to end what still writes into the folder."""


@dataclass(slots=True)
class Child:
    """A running program, together with whatever it has started. `status` is its exit status, once `wait` returns."""

    _keeper: asyncio.subprocess.Process
    _news: asyncio.StreamReader
    _line: asyncio.StreamWriter
    _id: int | None = None
    status: int | None = None

    async def wait(self) -> None:
        """Return when the program has ended. Its descendants may run on."""
        self.status = int(await self._news.readline() or -signal.SIGKILL)

    async def kill(self) -> None:
        """End the program and its descendants at once. It does no harm if they have ended already."""
        self._line.close()
        if await self._keeper.wait() and self._id:  # The program has killed its keeper.
            with contextlib.suppress(OSError):
                os.killpg(self._id, signal.SIGKILL)


@contextlib.asynccontextmanager
async def running_child(
    command: Sequence[str], folder: Path, environment: Mapping[str, str], output: Path, errors: Path | None
) -> AsyncIterator[Child]:
    """Start a program, and kill it and its descendants when the block ends.

    Args:
        command: The program and its arguments. No shell reads them.
        folder: Where it runs.
        environment: All of its variables.
        output: The file for its standard output. A pipe would stay open for as long as any descendant lives.
        errors: The file for its standard error, unless that is to go where this program's does.
    """
    near_end, far_end = socket.socketpair()
    news, line = await asyncio.open_connection(sock=near_end)
    with contextlib.closing(line):
        with far_end, output.open("wb") as out, errors.open("wb") if errors else contextlib.nullcontext() as err:
            keeper = await asyncio.create_subprocess_exec(
                *_KEEPER,
                *map(as_bytes, command),
                cwd=folder,
                env={name: as_bytes(value) for name, value in environment.items()},
                stdin=far_end.fileno(),
                stdout=out,
                stderr=err,
                start_new_session=True,
            )
        child = Child(keeper, news, line)
        try:
            answer = (await news.readline()).decode().strip()
            if answer and not answer.isdigit():
                raise OSError(answer)
            child._id = int(answer or 0)
            yield child
        finally:
            await child.kill()


@contextlib.asynccontextmanager
async def scratch_folder(prefix: str) -> AsyncIterator[Path]:
    """Give a new folder, which a process of its own removes when the block ends or this process dies."""
    folder = tempfile.mkdtemp(prefix=prefix)
    remover = await asyncio.create_subprocess_exec(
        "sh", "-c", _REMOVER, folder, stdin=PIPE, stdout=DEVNULL, stderr=DEVNULL, start_new_session=True
    )
    try:
        yield Path(folder)
    finally:
        await remover.communicate(b"\n")


@contextlib.contextmanager
def unlisted_file(text: str) -> Iterator[str]:
    """Give the path of a file with this text. On Linux it is in no folder, where another episode could come upon it."""
    is_linux = sys.platform == "linux"
    with (tempfile.TemporaryFile if is_linux else tempfile.NamedTemporaryFile)() as file:
        file.write(as_bytes(text))
        file.flush()
        yield f"/proc/{os.getpid()}/fd/{file.fileno()}" if is_linux else file.name


def as_bytes(text: str) -> bytes:
    """What a program is given for a text: UTF-8, whatever the locale."""
    return text.encode(errors="surrogateescape")


async def echo(output: Path) -> None:
    """Copy a growing file to the terminal until cancelled."""
    with output.open("rb") as file:
        while True:
            try:
                await asyncio.sleep(_ECHO_SECONDS)
            finally:
                sys.stdout.buffer.write(file.read())
                sys.stdout.flush()
