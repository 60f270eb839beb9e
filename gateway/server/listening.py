"""An app on a socket, served by uvicorn on the running event loop."""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator, Iterator

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from gateway import limits
from gateway.errors import SetupError

_IDLE_CONNECTION_SECONDS = 120  # Longer than clients keep theirs, so none is closed under a request.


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


class _Connection(HttpToolsProtocol):
    """Bounds a request's head, which uvicorn's fast protocol would keep whatever its size, before any key is seen."""

    _head_bytes: int | None = 0
    """None while a body is arriving."""

    def data_received(self, data: bytes) -> None:
        if self._head_bytes is not None:
            self._head_bytes += len(data)
        super().data_received(data)
        if (self._head_bytes or 0) > limits.HEAD_BYTES:
            self.send_400_response(f"The request's headers are over the limit of {limits.HEAD_BYTES >> 20} MiB.")

    def on_headers_complete(self) -> None:
        self._head_bytes = None
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._head_bytes = 0
        super().on_message_complete()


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
        http=_Connection,
    )
    listener.listen(config.backlog)
    server = _Server(config)
    running = asyncio.create_task(server.serve([listener]))
    try:
        yield
    finally:
        server.should_exit = True
        await running
        await asyncio.gather(*server.server_state.tasks, return_exceptions=True)
