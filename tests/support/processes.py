"""Programs that a test starts and ends."""

import asyncio
import contextlib
import os
import random
import signal
import socket
import subprocess
import sys

import httpx

TOKENTAPE = (sys.executable, "-m", "tokentape")


def free_port():
    """With two more after it, for workers. It lies below the range from which connections take theirs."""
    while True:
        port = random.SystemRandom().randrange(20_000, 32_000)
        with contextlib.suppress(OSError):
            for offset in range(3):
                socket.create_server(("127.0.0.1", port + offset)).close()
            return port


def tokentape(*arguments, **options):
    return subprocess.run([*TOKENTAPE, *map(str, arguments)], capture_output=True, text=True, check=False, **options)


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
def started(command, log, **options):
    """Runs in a process group of its own, which is ended as a whole."""
    with log.open("ab") as output:
        process = subprocess.Popen(
            list(map(str, command)), stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True,
            **options,
        )  # fmt: skip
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
            await asyncio.sleep(0.1)


@contextlib.asynccontextmanager
async def gateway_process(folder, *flags, port=None, **options):
    """`tokentape serve` on a store in `folder`. Gives its address and its process."""
    port, log = port or free_port(), folder / "gateway.log"
    with started([*TOKENTAPE, "serve", "--store", folder / "tape", "--port", port, *flags], log, **options) as process:
        await wait_until_healthy(f"http://127.0.0.1:{port}", process, log)
        yield f"http://127.0.0.1:{port}", process
