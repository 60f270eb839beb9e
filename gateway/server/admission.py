"""Lets a request in only if there is room for it, and reads its body only as far as the limits allow."""

import asyncio
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

from starlette.requests import Request

from gateway import limits
from gateway.errors import InvalidRequest, Overloaded, SessionBusy, SlowBody, TooLarge
from gateway.sessions.open_session import OpenSession

_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS


class Admission:
    """A session has limits of its own, so that no agent can crowd the others out, or earn itself an abort."""

    def __init__(self, most_running: int) -> None:
        self.running = 0
        self._most_running = most_running

    @contextmanager
    def place(self, session: OpenSession) -> Iterator[None]:
        if session.admitted >= limits.SESSION_REQUESTS:
            raise SessionBusy(f"This session already has {limits.SESSION_REQUESTS} requests in flight.")
        if self.running >= self._most_running:
            raise Overloaded(f"The gateway already has {self._most_running:,} turns in flight (--max-running-turns).")
        self.running += 1
        session.admitted += 1
        try:
            yield
        finally:
            self.running -= 1
            session.admitted -= 1


async def read_turn_body(session: OpenSession, http: Request) -> bytes:
    async with session.reading:
        body = await read_bytes(http, limits.BODY_BYTES)
        if len(body) > limits.SMALL_BODY_BYTES:
            await asyncio.to_thread(limits.check_shape, body)
        return body


async def read_bytes(http: Request, limit: int) -> bytes:
    """`limit` holds before and after decompression."""
    encoding = http.headers.get("content-encoding", "identity").lower()
    if encoding not in ("identity", "gzip", "deflate"):
        raise InvalidRequest(f"A body can't be compressed with {encoding!r}. Send it plain, or with gzip.")
    _check_size(int(http.headers.get("content-length", 0)), limit)
    chunks, size = [], 0
    try:
        async with asyncio.timeout(limits.BODY_SECONDS):
            async for chunk in http.stream():
                chunks.append(chunk)
                _check_size(size := size + len(chunk), limit)
    except TimeoutError:
        raise SlowBody(f"The body didn't arrive within {limits.BODY_SECONDS} seconds.") from None
    body = b"".join(chunks)
    return body if encoding == "identity" else await asyncio.to_thread(_inflated, body, limit)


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
