"""One caller's connection: what it may hold on to before a request is admitted, and after one is answered.

This extends uvicorn's httptools protocol, which isn't a public interface. `tests/gateway/server/test_connections.py`
tries each thing that it relies on.
"""

import asyncio
import contextlib
import time
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain

import uvicorn
from starlette.types import Message, Receive, Scope, Send
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol
from uvicorn.server import ServerState

from gateway import limits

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
