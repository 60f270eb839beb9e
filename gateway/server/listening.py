"""An app on a socket, served by uvicorn on the running event loop."""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator, Iterator
from functools import partial
from typing import cast

import uvicorn
from starlette.types import ASGIApp

from gateway.errors import SetupError
from gateway.server.acceptor import Acceptor
from gateway.server.connection import Connection

_IDLE_CONNECTION_SECONDS = 120  # Longer than clients keep theirs, so none is closed under a request.
_SILENT_CONNECTION_SECONDS = 30
_BACKLOG = 65_535  # The system lowers this to its own maximum.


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
