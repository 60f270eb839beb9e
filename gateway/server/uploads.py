"""Reads a request's body, only as far as the limits allow and only as fast as the memory budget does."""

import asyncio
import io
import sys
import time
import zlib
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress

from starlette.requests import ClientDisconnect, Request

from gateway import limits
from gateway.errors import InvalidRequest, SlowBody, TooLarge
from gateway.server.budget import BodyBudget, Claim, Share

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    import backports.zstd as zstd

_ZSTD_WINDOW_BITS = 23  # The 8 MiB that HTTP allows. A frame could otherwise ask for 128 MiB, outside the budget.
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS
_HANG_UP_SECONDS = 0.01


async def read_bytes(budget: BodyBudget, http: Request, limit: int) -> bytes:
    """Read the body of a request that belongs to no session. It counts in `budget` while it arrives."""
    with budget.claim(Share(), []) as claim:
        return await read_within(claim, http, limit)


async def read_within(claim: Claim, http: Request, limit: int) -> bytes:
    """Read a body of at most `limit` bytes, before and after decompression, and count it in `claim`."""
    encoding = http.headers.get("content-encoding", "identity").lower()
    if encoding not in ("identity", "gzip", "deflate", "zstd"):
        raise InvalidRequest(f"A body can't be compressed with {encoding!r}. Send it plain, or with gzip or zstd.")
    size = int(http.headers.get("content-length", 0))
    _check_size(size, limit)
    pieces = _arriving(http, limit)
    if encoding != "identity":
        pieces = _from_zstd(pieces) if encoding == "zstd" else _inflated(pieces)
        size = 0

    with io.BytesIO() as body:
        async with aclosing(pieces):
            async for piece in pieces:
                arrived = body.tell() + len(piece)
                _check_size(arrived, limit)
                # A body of unknown length may come to the limit. It isn't counted while it may still be tiny.
                if size or arrived > limits.TINY_BODY_BYTES:
                    await claim.grow(arrived, size or limit)
                if size and len(piece) == size:  # Most bodies come in one piece, which then needn't be copied.
                    return piece
                body.write(piece)
        await claim.grow(body.tell(), body.tell())
        return body.getvalue()


async def require_caller(http: Request) -> None:
    """Raise if the caller of a body that has been read has gone. A hang-up arrives just after the last of the body."""
    with suppress(TimeoutError):
        async with asyncio.timeout(_HANG_UP_SECONDS):
            await http.receive()
        raise ClientDisconnect


async def _arriving(http: Request, limit: int) -> AsyncGenerator[bytes, None]:
    """The body as it was sent. Only the time spent waiting for the caller counts toward the limit on its arrival."""
    seconds_left = float(limits.BODY_SECONDS)
    size = 0
    has_more = True
    while has_more:
        began = time.monotonic()
        try:
            async with asyncio.timeout(seconds_left):
                message = await http.receive()
        except TimeoutError:
            raise SlowBody(f"The body didn't arrive within {limits.BODY_SECONDS} seconds.") from None
        seconds_left -= time.monotonic() - began
        if message["type"] == "http.disconnect":
            raise ClientDisconnect
        piece = message.get("body", b"")
        has_more = message.get("more_body", False)
        size += len(piece)
        _check_size(size, limit)
        yield piece


async def _inflated(pieces: AsyncGenerator[bytes, None]) -> AsyncGenerator[bytes, None]:
    """Decompress a little at a time, since a few kilobytes can stand for the whole limit."""
    inflater = zlib.decompressobj(_GZIP_OR_ZLIB)
    async with aclosing(pieces):
        async for piece in pieces:
            packed = piece
            while not inflater.eof:
                try:
                    plain = inflater.decompress(packed, limits.TINY_BODY_BYTES)
                except zlib.error as error:
                    raise InvalidRequest(f"The body can't be decompressed: {error}.") from None
                if not plain:
                    break
                yield plain
                packed = inflater.unconsumed_tail
                await asyncio.sleep(0)
    if not inflater.eof:
        raise InvalidRequest("The compressed body is cut short.")


async def _from_zstd(pieces: AsyncGenerator[bytes, None]) -> AsyncGenerator[bytes, None]:
    """Decompress a little at a time. The body may be several frames in a row."""
    options: dict[int, int] = {zstd.DecompressionParameter.window_log_max: _ZSTD_WINDOW_BITS}
    frame = zstd.ZstdDecompressor(options=options)
    async with aclosing(pieces):
        async for piece in pieces:
            packed = piece
            while packed or not (frame.eof or frame.needs_input):
                if frame.eof:
                    frame = zstd.ZstdDecompressor(options=options)
                try:
                    yield frame.decompress(packed, limits.TINY_BODY_BYTES)
                except zstd.ZstdError as error:
                    raise InvalidRequest(f"The body can't be decompressed: {error}.") from None
                packed = frame.unused_data
                await asyncio.sleep(0)
    if not frame.eof:
        raise InvalidRequest("The compressed body is cut short.")


def _check_size(size: int, limit: int) -> None:
    if size <= limit:
        return
    if limit < 1 << 20:
        raise TooLarge.of(f"a body of {limit >> 10} KiB")
    raise TooLarge.of(f"a body of {limit >> 20} MiB")
