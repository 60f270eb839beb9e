"""Lets a request in only if there is room for it, and reads its body only as far as the limits allow."""

import asyncio
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from starlette.requests import Request

from gateway import limits
from gateway.errors import InvalidRequest, SessionBusy, SlowBody, TooLarge

_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS


@dataclass(slots=True)
class _InFlight:
    """A session's requests, from their first byte to the last of their replies."""

    requests: int = 0
    reading: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(limits.SESSION_BODIES_AT_ONCE))
    """Held while a body arrives. The others wait in their sockets, not in memory."""


class Admission:
    """Counts the requests in flight. Each session has limits of its own, so that no agent can crowd the others out."""

    def __init__(self) -> None:
        self.running = 0
        self._by_session: dict[str, _InFlight] = {}

    @contextmanager
    def place(self, session_id: str) -> Iterator[None]:
        """Hold a place for one request of a session, or refuse it if there is none."""
        own = self._by_session.get(session_id) or _InFlight()
        if own.requests >= limits.SESSION_REQUESTS:
            raise SessionBusy(f"This session already has {limits.SESSION_REQUESTS} requests in flight.")
        self._by_session[session_id] = own
        self.running += 1
        own.requests += 1
        try:
            yield
        finally:
            self.running -= 1
            own.requests -= 1
            if not own.requests:
                del self._by_session[session_id]

    async def read_body(self, session_id: str, http: Request) -> bytes:
        """The body of a request that holds a place."""
        async with self._by_session[session_id].reading:
            body = await read_bytes(http, limits.BODY_BYTES)
            if len(body) > limits.SMALL_BODY_BYTES:
                await asyncio.to_thread(limits.check_shape, body)
            return body


async def read_bytes(http: Request, limit: int) -> bytes:
    """Read a body of at most `limit` bytes, before and after decompression."""
    encoding = http.headers.get("content-encoding", "identity").lower()
    if encoding not in ("identity", "gzip", "deflate"):
        raise InvalidRequest(f"A body can't be compressed with {encoding!r}. Send it plain, or with gzip.")
    _check_size(int(http.headers.get("content-length", 0)), limit)
    chunks = []
    size = 0
    try:
        async with asyncio.timeout(limits.BODY_SECONDS):
            async for chunk in http.stream():
                chunks.append(chunk)
                size += len(chunk)
                _check_size(size, limit)
    except TimeoutError:
        raise SlowBody(f"The body didn't arrive within {limits.BODY_SECONDS} seconds.") from None
    body = b"".join(chunks)
    if encoding == "identity":
        return body
    return await asyncio.to_thread(_inflated, body, limit)


def _inflated(body: bytes, limit: int) -> bytes:
    inflater = zlib.decompressobj(_GZIP_OR_ZLIB)
    try:
        plain = inflater.decompress(body, limit + 1)
    except zlib.error as error:
        raise InvalidRequest(f"The body can't be decompressed: {error}.") from None
    _check_size(len(plain), limit)
    if not inflater.eof:
        raise InvalidRequest("The compressed body is cut short.")
    return plain


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise TooLarge.of(f"a body of {limit >> 20} MiB")
