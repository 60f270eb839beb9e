"""An app on a socket: how many connections are taken, and what each may hold on to outside an admitted request.

This extends uvicorn's httptools protocol, which isn't a public interface. `tests/gateway/server/test_connections.py`
tries each thing that it relies on.
"""

import asyncio
import contextlib
import logging
import socket
import time
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import cast

import uvicorn
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol
from uvicorn.server import ServerState

from gateway import limits
from gateway.errors import SetupError

_IDLE_CONNECTION_SECONDS = 120  # Longer than clients keep theirs, so none is closed under a request.
_SILENT_CONNECTION_SECONDS = 30
_BACKLOG = 65_535  # The system lowers this to its own maximum.

log = logging.getLogger("tokentape")

IDLE_SECONDS = 2.0
"""How long a connection must have been unused before it is closed to make room. A busy caller may be this slow."""

_BATCH = 64
_RETRY_SECONDS = 0.05
_WARNING_INTERVAL_SECONDS = 60
_ADMITTED = "tokentape.admitted"
_LARGE_WRITE_BYTES = 64 << 10  # A transport buffers this much before it makes its writer wait.
_LINGER_SECONDS = 2
_TOO_MANY_HEADERS = f"The request is over the limit of {limits.HEADERS:,} headers."


def mark_admitted(scope: Scope) -> None:
    """Tell a request's connection that a session answers for it, so that it is never closed to make room."""
    scope[_ADMITTED] = True


def head_bytes(headers: Iterable[tuple[bytes, bytes]]) -> int:
    """The size of a request's headers."""
    return sum(map(len, chain.from_iterable(headers)))


class Connection(HttpToolsProtocol):
    """An HTTP connection that bounds what uvicorn would buffer without limit, and knows whether it is in use.

    `large_heads` is shared by a server's connections. It has those in the middle of a large head, oldest first.
    """

    def __init__(self, config: uvicorn.Config, state: ServerState, large_heads: dict["Connection", None]) -> None:
        super().__init__(config, state, app_state={})
        self._routes = self.app
        self.app = self._serve
        self._large_heads = large_heads
        self._unfinished_bytes = 0
        """The size so far of the head, or of the trailers after a chunked body, which the parser keeps."""
        self._is_body_arriving = False
        self._answering: Scope | None = None
        self.last_used = time.monotonic()
        """When it was opened, or a request on it last began or ended."""

    @property
    def is_expendable(self) -> bool:
        """Whether it only waits for its caller, and has no request that a session answers for."""
        if self._answering is None:
            return True
        if _ADMITTED in self._answering:
            return False
        return self._is_body_arriving or self.flow.write_paused

    def drop(self) -> None:
        """Close the socket now, without waiting for the caller to read what is left."""
        self.transport.abort()

    # What uvicorn and its parser call

    def data_received(self, data: bytes) -> None:
        """Parse more of a request, and end a connection that makes the parser keep too much."""
        self._unfinished_bytes += len(data)
        super().data_received(data)
        if self.transport.is_closing():
            return
        if len(self.pipeline) > limits.PIPELINED_REQUESTS:
            self.drop()
        elif self._unfinished_bytes > limits.HEAD_BYTES:
            self.send_400_response(f"The request's headers are over the limit of {limits.HEAD_BYTES >> 20} MiB.")
        elif self._has_too_many_headers():
            self.send_400_response(_TOO_MANY_HEADERS)
        elif self._unfinished_bytes > limits.LARGE_HEAD_BYTES:
            self._count_as_large_head()

    def on_headers_complete(self) -> None:
        """Start on a request whose head has arrived."""
        if self._has_too_many_headers():
            raise ValueError(_TOO_MANY_HEADERS)  # This stops the parser, and uvicorn answers 400.
        may_be_large = self._unfinished_bytes > limits.LARGE_HEAD_BYTES
        self._end_head()
        self._is_body_arriving = True
        super().on_headers_complete()
        if may_be_large and head_bytes(self.headers) > limits.LARGE_HEAD_BYTES:
            self.shutdown()  # An idle connection keeps its last head, so this one ends with its answer.

    def on_body(self, body: bytes) -> None:
        """Pass on more of a body."""
        self._end_head()
        super().on_body(body)

    def on_message_complete(self) -> None:
        """Pass on the end of a body."""
        self._end_head()
        self._is_body_arriving = False
        super().on_message_complete()

    def send_400_response(self, msg: str) -> None:
        """Refuse a request that can't be parsed, and close. uvicorn's own message never names the cause."""
        super().send_400_response(_TOO_MANY_HEADERS if self._has_too_many_headers() else msg)

    def connection_lost(self, exc: Exception | None) -> None:
        """Break the connection's circles of references, so that its buffers don't wait for the garbage collector."""
        super().connection_lost(exc)
        self._end_head()
        self.pipeline.clear()
        self.app = self._routes

    # Heads

    def _has_too_many_headers(self) -> bool:
        return len(self.headers or ()) > limits.HEADERS

    def _count_as_large_head(self) -> None:
        self._large_heads[self] = None
        if len(self._large_heads) > limits.LARGE_HEADS_AT_ONCE:
            oldest = next(iter(self._large_heads))
            oldest._end_head()
            oldest.drop()

    def _end_head(self) -> None:
        self._unfinished_bytes = 0
        self._large_heads.pop(self, None)

    # Answers

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer = _Answer(self, scope, send)
        self._answering = scope
        self.last_used = time.monotonic()
        try:
            await self._routes(scope, receive, answer.send)
        finally:
            if self._answering is scope:
                self._answering = None
            self.last_used = time.monotonic()
        if answer.is_refusal:
            await self._discard_rest_of_body(receive)
            await send({"type": "http.response.body"})

    async def _discard_rest_of_body(self, receive: Receive) -> None:
        """Closing a socket with unread data resets it, and a caller that is still sending would lose its answer."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(limits.BODY_SECONDS):
                while self._is_body_arriving and not self.transport.is_closing():
                    async with asyncio.timeout(_LINGER_SECONDS):
                        await receive()


@dataclass(slots=True)
class _Answer:
    """Sends one response. That of a refusal says that the connection will close, and is left for its caller to end."""

    connection: Connection
    scope: Scope
    send_on: Send
    is_refusal: bool = False

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self.is_refusal = message["status"] >= 400
            if self.is_refusal:
                message = {**message, "headers": [*message.get("headers", ()), (b"connection", b"close")]}
            await self.send_on(message)
            return

        if self.is_refusal:
            message = {**message, "more_body": True}
        if _ADMITTED in self.scope and len(message.get("body", b"")) > _LARGE_WRITE_BYTES:
            await self._send_until_read(message)
        else:
            await self.send_on(message)

    async def _send_until_read(self, message: Message) -> None:
        """A reply that nobody reads is still in flight, and so still counts against its session's limits."""
        try:
            async with asyncio.timeout(limits.BODY_SECONDS):
                await self.send_on({**message, "more_body": True})
                await self.send_on({**message, "body": b""})  # uvicorn lets its buffer drain before each write.
        except TimeoutError:
            self.connection.drop()
            await self.send_on({**message, "body": b""})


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
