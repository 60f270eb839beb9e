"""Reads requests' bodies, as far as the limits allow and as fast as the memory that they share does.

A body is counted as it arrives, so one that stalls holds only what it has sent. It is given more only if all the rest
of it would fit too. So some body can always be read to its end, and waiting bodies never deadlock.

| A request is counted | In its session's share | In the shared budget |
|---|---|---|
| While its body arrives | What has arrived | The same, unless the body is tiny |
| During its turn | What is kept of it | Only what no prompt could account for |
"""

import asyncio
import contextlib
import io
import sys
import time
import zlib
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, suppress
from dataclasses import dataclass

from starlette.requests import ClientDisconnect, Request

from gateway import limits
from gateway.errors import InvalidRequest, SlowBody, TooLarge
from recorder.requests import Cause, Wait, waiting

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    import backports.zstd as zstd

_ZSTD_WINDOW_BITS = 23  # The 8 MiB that HTTP allows. A frame could otherwise ask for 128 MiB, outside the budget.
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS
_HANG_UP_SECONDS = 0.01


@dataclass(slots=True)
class Share:
    """The bytes that one session's requests hold: in all, and of those, in the shared budget."""

    held: int = 0
    shared: int = 0

    def add(self, held: int, shared: int) -> None:
        """Count so many more bytes, or fewer where a number is negative."""
        self.held += held
        self.shared += shared


class BodyBudget:
    """The bytes that all requests hold, and the queue of those that wait for more.

    If the `largest_body` is above the usual limit, a session's share and the whole budget grow with it.
    """

    def __init__(self, largest_body: int = limits.BODY_BYTES) -> None:
        self.largest_body = largest_body
        more = max(0, largest_body - limits.BODY_BYTES)
        self.session_limit = limits.SESSION_BODIES_BYTES + more
        self.limit = limits.BODIES_BYTES + 2 * more
        self.held = 0
        self._waiting: dict[Claim, asyncio.Event] = {}

    @contextlib.contextmanager
    def claim(self, share: Share, waits: list[Wait]) -> Iterator["Claim"]:
        """An empty claim for the request with these `waits`. What it comes to hold is given back after the block."""
        claim = Claim(self, share, waits)
        try:
            yield claim
        finally:
            claim.keep(0, 0)

    async def wait_until_it_fits(self, claim: "Claim") -> None:
        """Queue a claim. Each one that is woken wakes the next, so that one release doesn't wake thousands."""
        woken = asyncio.Event()
        self._waiting[claim] = woken
        try:
            while not claim.fits():
                woken.clear()
                self.wake_next()
                await woken.wait()
        finally:
            del self._waiting[claim]
            self.wake_next()

    def wake_next(self) -> None:
        """Wake the claim that has waited longest, of those that fit now."""
        for claim, woken in self._waiting.items():
            if claim.fits():
                woken.set()
                return


class Claim:
    """One request's part of its session's share, and of the shared budget."""

    def __init__(self, budget: BodyBudget, share: Share, waits: list[Wait]) -> None:
        self._waits = waits
        self._budget = budget
        self._share = share
        self._size = 0
        self._held = 0
        self._shared = 0
        self.is_oversized = False
        """Whether more is kept of its body than a prompt could account for."""

    @property
    def session_bytes(self) -> int:
        """All that the requests of its session hold."""
        return self._share.held

    def fits(self) -> bool:
        """Whether there is room for all of the body that is still to come."""
        rest = self._size - self._held
        if self._share.held + rest > self._budget.session_limit:
            return False
        return self._fits_beside(self._budget.held)

    async def grow(self, held: int, size: int) -> None:
        """Wait for room, and then hold `held` bytes of a body that will come to `size` at most."""
        self._size = size
        await self.wait_for_room()
        self._hold(held, shared=held if size > limits.TINY_BODY_BYTES else 0)

    async def wait_for_room(self) -> None:
        """Wait until the rest of the body fits. If it has all arrived, that is until nothing is overdrawn."""
        if not self.fits():
            with waiting(self._waits, Cause.QUEUE if self._is_crowded_out() else Cause.OWN_QUEUE):
                await self._budget.wait_until_it_fits(self)

    def keep(self, held: int, shared: int) -> None:
        """Hold what is kept of a decoded body, of which `shared` bytes count in the shared budget too.

        That may be more than arrived. The session's later bodies then wait for it, but other sessions' don't.
        """
        self.is_oversized = shared > 0
        room_in_share = self._budget.session_limit - self._share.shared + self._shared
        self._hold(held, max(0, min(shared, room_in_share)))
        self._budget.wake_next()

    def _is_crowded_out(self) -> bool:
        """Whether it wouldn't fit even if it were its session's only request."""
        own_others = self._share.shared - self._shared
        return not self._fits_beside(self._budget.held - own_others)

    def _fits_beside(self, held: int) -> bool:
        return self._size <= limits.TINY_BODY_BYTES or held + self._size - self._shared <= self._budget.limit

    def _hold(self, held: int, shared: int) -> None:
        self._budget.held += shared - self._shared
        self._share.add(held - self._held, shared - self._shared)
        self._held = held
        self._shared = shared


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
