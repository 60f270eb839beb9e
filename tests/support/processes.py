"""Programs that a test starts and ends. `start` is `subprocess.Popen`, or `Fork` for a quicker `tokentape`."""

import asyncio
import contextlib
import os
import random
import signal
import socket
import subprocess
from pathlib import Path
from tempfile import TemporaryFile

import httpx

from tests.support.forks import TOKENTAPE, Fork


def free_port():
    """With two more after it, for workers. It lies below the range from which connections take theirs."""
    while True:
        port = random.SystemRandom().randrange(20_000, 32_000)
        with contextlib.suppress(OSError):
            for offset in range(3):
                socket.create_server(("127.0.0.1", port + offset)).close()
            return port


def tokentape(*arguments, **options):
    return run_to_end([*TOKENTAPE, *map(str, arguments)], **options)


def run_to_end(command, start=Fork, input="", timeout=None, **options):
    """Gives a command's exit status and what it printed."""
    with TemporaryFile("w+") as stdin, TemporaryFile("w+") as stdout, TemporaryFile("w+") as stderr:
        stdin.write(input)
        stdin.seek(0)
        process = start(command, stdin=stdin, stdout=stdout, stderr=stderr, **options)
        try:
            status = process.wait(timeout)
        finally:
            process.kill()
            process.wait()
        stdout.seek(0)
        stderr.seek(0)
        return subprocess.CompletedProcess(command, status, stdout.read(), stderr.read())


def tokentape_in_process(*arguments):
    """For a command that loads torch, whose import alone would take a new process ten seconds."""
    from typer.testing import CliRunner

    from tokentape.cli import app

    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def require_loopback_only():
    assert [name for _, name in socket.if_nameindex() if name.startswith(("eth", "en", "wl"))] == [], (
        "This tier runs programs that reach outward. Run it through make, which gives it a network of its own."
    )


@contextlib.contextmanager
def started(command, log, start=subprocess.Popen, **options):
    """Runs in a process group of its own, which is ended as a whole."""
    with Path(os.devnull).open() as nothing, log.open("ab") as output:
        streams = {"stdin": nothing, "stdout": output, "stderr": output}
        process = start(list(map(str, command)), **streams, start_new_session=True, **options)
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


async def wait_until_healthy(url, process, log):
    async with httpx.AsyncClient(trust_env=False, timeout=60) as http:
        while True:
            assert process.poll() is None, log.read_text()[-4000:]
            with contextlib.suppress(httpx.TransportError):
                if (await http.get(f"{url}/health")).is_success:
                    return
            await asyncio.sleep(0.05)


@contextlib.asynccontextmanager
async def gateway_process(folder, *flags, port=None, start=Fork, **options):
    """`tokentape serve` on a store in `folder`. Gives its address and its process."""
    port, log = port or free_port(), folder / "gateway.log"
    command = [*TOKENTAPE, "serve", "--store", folder / "tape", "--port", port, *flags]
    with started(command, log, start, **options) as process:
        await wait_until_healthy(f"http://127.0.0.1:{port}", process, log)
        yield f"http://127.0.0.1:{port}", process
