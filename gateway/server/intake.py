"""A request's way from its socket to its translation: its body is read, decompressed and decoded within the limits."""

import asyncio
import io
import sys
import time
import zlib
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, closing, contextmanager, suppress
from weakref import WeakKeyDictionary

import msgspec
from starlette.requests import ClientDisconnect, Request

from gateway import limits
from gateway.apis.reader import BodyReader
from gateway.apis.wire import Translation
from gateway.errors import InvalidRequest, SlowBody, TooLarge
from gateway.process import Pacer
from gateway.scheduler.policy import Policy
from gateway.server.admission import BodyBudget, Claim, Share
from gateway.server.headers import with_hints
from gateway.sessions.open_session import OpenSession
from gateway.templates.images.reading import ImageReader, has_attachments
from gateway.templates.images.sent import task_length
from gateway.turn.helpers import Helpers
from gateway.turn.images import roles_with_images
from gateway.turn.job import PassedOver
from recorder.requests import Kind, RequestRecord

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    import backports.zstd as zstd

_ZSTD_WINDOW_BITS = 23  # The 8 MiB that HTTP allows. A frame could otherwise ask for 128 MiB, outside the budget.
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS
_HANG_UP_SECONDS = 0.01
_BYTES_A_VALUE = 64  # About what Python needs for an object, besides its content.


class Intake:
    """Reads and decodes the bodies of model routes."""

    def __init__(self, policy: Policy, helpers: Helpers, largest_body: int) -> None:
        self._helpers = helpers
        self._policy = policy
        self._largest_body = largest_body
        self._readers: WeakKeyDictionary[OpenSession, BodyReader] = WeakKeyDictionary()
        self._passed_over = PassedOver(policy.model)
        self._images = ImageReader(policy.model.images, roles_with_images(policy.model))
        self._pacer = Pacer()

    async def read(
        self, api: type[Translation], session: OpenSession, http: Request, claim: Claim, record: RequestRecord
    ) -> Translation:
        """Translate a request. Its body is let go, and from then on `claim` holds only what the translation keeps."""
        body = await _read_within(claim, http, self._largest_body)
        try:
            if record.waits:
                await _require_caller(http)
            translation = await self._translate(api, session, http, claim, body)
        except Exception:
            if session.model_names.is_helpers(body, self._helpers.urls):
                record.kind = Kind.HELPER
            raise
        if translation.request.is_helpers:
            record.kind = Kind.HELPER
        if has_attachments(translation.request):
            await self._read_images(translation, session, claim, len(body))
            return translation
        excess = claim.session_bytes - limits.SMALL_BODY_BYTES
        if excess <= 0 or excess <= _recorded_bytes(session):
            claim.keep(len(body), shared=0)
            return translation
        if len(body) > limits.SMALL_BODY_BYTES:
            del self._readers[session]  # It may hold on to the body, of which most may be padding.
        del body
        kept = _weight(translation)
        claim.keep(kept, shared=kept - self._ordinary_bytes(session))
        return translation

    async def _translate(
        self, api: type[Translation], session: OpenSession, http: Request, claim: Claim, body: bytes
    ) -> Translation:
        if limits.may_have_too_many_values(body):
            await asyncio.to_thread(limits.check_shape, body, limits.BODY_NESTING)
        await self._pacer.make_way()

        # Decoding can multiply a body. Nothing is awaited between this wait and `keep`, so one at most overdraws.
        await claim.wait_for_room()
        if session not in self._readers:
            self._readers[session] = BodyReader(session.tree)
        translation = api(body, self._readers[session])
        request = session.model_names.label(self._helpers.label(with_hints(translation.request, http.headers)))
        if not request.helper:
            request = self._passed_over.settle(request, session.options.template_args)
        translation.request = request
        return translation

    async def _read_images(self, translation: Translation, session: OpenSession, claim: Claim, body_bytes: int) -> None:
        """The body is held while its images are read. Afterwards only the files of the new ones are."""
        del self._readers[session]  # It would keep the body, images and all, until the session's next request.
        weight = _weight(translation)
        claim.keep(weight + body_bytes, shared=weight + body_bytes)
        request = translation.request
        in_the_task = 0 if request.continues else task_length(session.tree, request.messages)
        translation.request = await self._images.read(request, session.images, in_the_task, self._policy.context_length)
        kept = weight + sum(len(file.data) for file in translation.request.new_images)
        claim.keep(kept, shared=kept - self._ordinary_bytes(session))

    @contextmanager
    def tidying_up(self, session: OpenSession, claim: Claim) -> Iterator[None]:
        """Answer a request in this block. It is remembered, to speed up the next, only if it was an ordinary turn."""
        turns_before = len(session.tree)
        try:
            yield
        finally:
            if claim.is_oversized:
                session.forget_last_match()
            if claim.is_oversized or len(session.tree) == turns_before:
                self._readers.pop(session, None)

    def _ordinary_bytes(self, session: OpenSession) -> int:
        """The most that a prompt which fits could account for. After a compaction, a harness replays more than fits."""
        fitting = limits.BYTES_A_TOKEN * self._policy.context_length
        return max(limits.SMALL_BODY_BYTES, fitting + _recorded_bytes(session))


def _recorded_bytes(session: OpenSession) -> int:
    """The most that a replay of all of a session's turns could account for."""
    return limits.BYTES_A_TOKEN * sum(len(turn.context.token_ids) + len(turn.token_ids) for turn in session.tree)


def _weight(translation: Translation) -> int:
    """About how much memory a translation holds. Whatever it has that isn't data is small, and is left out."""
    kept = msgspec.json.encode(vars(translation), enc_hook=lambda _: None)
    return len(kept) + _BYTES_A_VALUE * limits.count_values(kept)


async def read_bytes(budget: BodyBudget, http: Request, limit: int) -> bytes:
    """Read the body of a request that belongs to no session. It counts in `budget` while it arrives."""
    with closing(Claim(budget, Share(), [])) as claim:
        return await _read_within(claim, http, limit)


async def _read_within(claim: Claim, http: Request, limit: int) -> bytes:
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


async def _require_caller(http: Request) -> None:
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
