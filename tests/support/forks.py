"""Python as a fork of a process that has already done the imports, which take most of a start.

A fork is a real process, with its own files, environment, signals and exit status. It won't do for a test of what is
imported, of memory, or of the time that a start takes. All forks also share one seed for `hash()`, and the marks that
the gateway draws as it is imported, which a real restart would change.
"""

import atexit
import os
import signal
import socket
import subprocess
import sys
import threading
from functools import cache
from multiprocessing import Pipe
from pathlib import Path

TOKENTAPE = (sys.executable, "-m", "tokentape")

_READ_AT_IMPORT = ("PYTHON", "HF_")
_starting_the_server = threading.Lock()


class Fork:
    """Stands in for `subprocess.Popen`, for `python -m MODULE` or `python FILE`. Its streams are open files."""

    # The package `tokentape` isn't among them, since it looks at the terminal as it is imported.
    imported = (
        *("aiohttp", "gateway.launch", "httpx", "huggingface_hub.file_download", "pyarrow.dataset", "pyarrow.parquet"),
        *("PIL.Image", "pydantic.v1", "rich.progress", "trainer_bridge", "typer", "uvloop"),
    )

    def __init__(self, command, *, stdin, stdout, stderr, cwd=".", env=os.environ, start_new_session=False):
        assert command[0] == sys.executable
        with _starting_the_server:
            orders, variables = _server(self.imported)
        assert _read_at_import(env) == variables, "A fork would ignore this environment. Pass start=subprocess.Popen."
        self.args = command
        self.returncode = None
        self._reading = threading.Lock()
        self._reports, far_end = Pipe()
        with far_end:
            socket.send_fds(orders, [b"!"], [file.fileno() for file in (far_end, stdin, stdout, stderr)])
        self._reports.send((list(map(str, command[1:])), Path(cwd).resolve(), dict(env), start_new_session))
        self.pid = self._reports.recv()

    def poll(self):
        with self._reading:
            if self.returncode is None and self._reports.poll():
                self.returncode = self._reports.recv()
        return self.returncode

    def wait(self, timeout=None):
        if not self._reports.poll(timeout):
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


class TorchFork(Fork):
    """For a test that runs several programs on real weights."""

    imported = (*Fork.imported, "openai", "transformers.models.llama.modeling_llama")


def _read_at_import(environment):
    return {name: value for name, value in environment.items() if name.startswith(_READ_AT_IMPORT)}


@cache
def _server(imported):
    """Start the process that is forked. Gives the socket for its orders, and the variables that it has read."""
    orders, far_end = socket.socketpair()
    with far_end:
        program = Path(__file__).with_name("fork_server.py")
        command = [sys.executable, "-P", program, str(far_end.fileno()), *imported]
        server = subprocess.Popen(command, pass_fds=[far_end.fileno()])
    atexit.register(server.wait)
    atexit.register(orders.close)
    return orders, _read_at_import(os.environ)
