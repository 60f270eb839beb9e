"""An app on a socket, served by uvicorn on the running event loop."""

import asyncio
import contextlib
import logging
import socket
import time
from collections.abc import AsyncIterator, Callable, Collection, Iterator
from functools import partial
from typing import cast

import uvicorn
from starlette.types import ASGIApp

from gateway import limits
from gateway.errors import SetupError
from gateway.server.connection import Connection

_IDLE_CONNECTION_SECONDS = 120  # Longer than clients keep theirs, so none is closed under a request.
_SILENT_CONNECTION_SECONDS = 30
_BACKLOG = 65_535  # The system lowers this to its own maximum.

log = logging.getLogger("tokentape")

IDLE_SECONDS = 2.0
"""How long a connection must have been unused before it is closed to make room. A busy caller may be this slow."""

_BATCH = 64
_RETRY_SECONDS = 0.05
_WARNING_INTERVAL_SECONDS = 60


def bind(host: str, port: int) -> socket.socket:
    """A socket that is bound and doesn't listen yet, so that a taken port is reported before the model loads."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.socket(family, proto=socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise SetupError(f"Can't listen on {host}:{port}: {error.strerror}. Choose another --host or --port.") from None
    return listener


def address(listener: socket.socket, host: str) -> str:
    """The URL of a bound socket, whose port the system may have chosen."""
    port = listener.getsockname()[1]
    if ":" in host:
        return f"http://[{host}]:{port}"
    return f"http://{host}:{port}"


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # Signals are the business of whoever owns the process.


@contextlib.asynccontextmanager
async def serving(app: ASGIApp, listener: socket.socket, drain_seconds: float) -> AsyncIterator[None]:
    """Serve `app` for as long as the block lasts. After it, running requests get `drain_seconds` to end."""
    config = uvicorn.Config(
        app,
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        timeout_keep_alive=_IDLE_CONNECTION_SECONDS,
        timeout_graceful_shutdown=drain_seconds,  # type: ignore[arg-type]
    )
    server = _Server(config)
    state = server.server_state
    acceptor = Acceptor(listener, partial(Connection, config, state, {}), cast(set[Connection], state.connections))
    running = asyncio.create_task(server.serve(sockets=[]))  # It keeps the Date header current, and drains at the end.
    if hasattr(socket, "TCP_DEFER_ACCEPT"):  # Linux then keeps a connection that has sent nothing, at no cost in files.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_DEFER_ACCEPT, _SILENT_CONNECTION_SECONDS)
    listener.listen(_BACKLOG)
    acceptor.start()
    try:
        yield
    finally:
        await acceptor.close()
        server.should_exit = True
        await running
        await asyncio.gather(*state.tasks, return_exceptions=True)


class Acceptor:
    """Takes connections from a listening socket. Those for which there is no room yet wait in its backlog.

    Args:
        listener: The socket, which is already listening.
        connect: Makes the protocol for a new connection.
        connections: The open connections, which keep this collection up to date themselves.
    """

    def __init__(
        self, listener: socket.socket, connect: Callable[[], Connection], connections: Collection[Connection]
    ) -> None:
        self._listener = listener
        self._connect = connect
        self._connections = connections
        self._loop = asyncio.get_running_loop()
        self._opening: set[asyncio.Task[None]] = set()
        self._retry: asyncio.TimerHandle | None = None
        self._next_warning = 0.0

    def start(self) -> None:
        """Accept connections from now on."""
        self._listener.setblocking(False)
        self._loop.add_reader(self._listener.fileno(), self._accept)

    async def close(self) -> None:
        """Close the listening socket, and wait until what it has accepted is among the open connections."""
        if self._retry:
            self._retry.cancel()
        self._loop.remove_reader(self._listener.fileno())
        self._listener.close()
        await asyncio.gather(*self._opening)

    def _accept(self) -> None:
        room = limits.most_connections() - len(self._connections) - len(self._opening)
        if room <= 0:
            self._wait_for_room()
            return
        for _ in range(min(room, _BATCH)):
            try:
                accepted, _address = self._listener.accept()
            except (BlockingIOError, ConnectionAbortedError):
                return
            except OSError:  # The rest of the process has used the files up, as a trainer that embeds us may.
                self._wait_for_room()
                return
            opening = self._loop.create_task(self._open(accepted))
            self._opening.add(opening)
            opening.add_done_callback(self._opening.discard)

    async def _open(self, accepted: socket.socket) -> None:
        try:
            await self._loop.connect_accepted_socket(self._connect, accepted)
        except OSError:  # The caller has already gone.
            accepted.close()

    def _wait_for_room(self) -> None:
        """Idleness is judged as of now, and acted on later, so whatever has already been sent is read first."""
        self._loop.remove_reader(self._listener.fileno())
        self._retry = self._loop.call_later(_RETRY_SECONDS, self._make_room, time.monotonic() - IDLE_SECONDS)

    def _make_room(self, idle_since: float) -> None:
        idle = [each for each in self._connections if each.is_expendable and each.last_used < idle_since]
        idle.sort(key=lambda connection: connection.last_used)
        for connection in idle[:_BATCH]:
            connection.drop()
        if not idle:
            self._end_keep_alive()
            self._warn()
        self.start()

    def _end_keep_alive(self) -> None:
        """Have the connections in use close after their answers, or their callers would keep them for ever."""
        for connection in self._connections:
            if not connection.is_expendable:
                connection.shutdown()

    def _warn(self) -> None:
        if time.monotonic() >= self._next_warning:
            self._next_warning = time.monotonic() + _WARNING_INTERVAL_SECONDS
            log.warning(
                "New connections are waiting, since the limit on open files has no room for more than the %d that "
                "are open. Raise the hard limit (ulimit -Hn).",
                len(self._connections),
            )
