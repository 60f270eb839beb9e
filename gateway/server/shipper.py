"""Keeps a gateway's archive up to date with its shard.

No turn or finish waits for any of this. The shard's backlog says what to ship, a thread of its own packs and uploads
it, and only then is it taken out of the backlog. So after a crash a file is at worst shipped again, as a new revision.

Every 3 seconds it ships the sessions that have finished, a sized group's together, and those that have changed. A clean
stop ships the open ones too, and gives up at the first failure or after 60 seconds on one file. An archive that is new
to a shard gets all of it. Feeds' positions aren't shipped.
"""

import asyncio
import contextlib
import logging
import uuid
from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import NoReturn, TypeVar

from gateway.errors import SetupError
from gateway.metrics import Metrics
from recorder.archive.files import BadLocation
from recorder.archive.writer import ArchiveWriter
from recorder.errors import StoreError
from recorder.files import shown
from recorder.store import outbox
from recorder.store.writer import ShardWriter
from recorder.threads import LoopThread

log = logging.getLogger("tokentape")

T = TypeVar("T")

ROUND_SECONDS = 3.0
STOP_PATIENCE_SECONDS = 60.0
"""How long a gateway that is stopping waits for each file."""

_START_PATIENCE_SECONDS = 20.0
_ROUNDS_SKIPPED_AFTER_A_FAILURE = 2


@contextlib.asynccontextmanager
async def shipping(location: str, store: ShardWriter, metrics: Metrics) -> AsyncIterator[None]:
    """Ship finished sessions for as long as the block lasts, and everything else after it.

    Raises SetupError if `location` can't be an archive. One that is only out of reach is waited for.
    """
    shipper = _Shipper(location, store, metrics)
    try:
        await shipper.start()
        try:
            yield
        finally:
            await shipper.ship_the_rest()
    finally:
        shipper.close()


class _Shipper:
    def __init__(self, location: str, store: ShardWriter, metrics: Metrics) -> None:
        self._location = location
        self._store = store
        self._metrics = metrics
        self._writer: ArchiveWriter | None = None
        self._thread = LoopThread("tokentape-archive")  # A daemon, so that a file system that hangs can be left behind.
        self._is_blocked = False
        self._chores: list[asyncio.Task[None]] = []
        self._stopping = asyncio.Event()
        self._is_failing = False
        self._has_checked_receipt = False
        self._new_receipt: str | None = None
        """One that the shard has and the archive doesn't yet. Making another would mean a pass over every session."""
        self._file_deadline: asyncio.Timeout | None = None

    async def start(self) -> None:
        try:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._connect(), _START_PATIENCE_SECONDS)
        except BadLocation as error:
            raise SetupError(f"--archive: {error}") from None
        except StoreError as error:
            self._note_failure(error)
        if not (await self._store.read(outbox.shipping)).receipt:
            await self._begin_backlog()
        self._chores = [asyncio.create_task(self._ship_until_stopped()), asyncio.create_task(self._watch_the_backlog())]

    async def ship_the_rest(self) -> None:
        """Go on for as long as files go out. The log says what is left if they don't."""
        self._stopping.set()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(STOP_PATIENCE_SECONDS) as self._file_deadline:
                await self._chores[0]
        with contextlib.suppress(StoreError):
            sessions, _ = await self._store.read(partial(outbox.backlog, with_open=True))
            if sessions:
                log.error(
                    "Sessions that are not in the archive %s: %d. They are kept in %s, and are shipped when a gateway "
                    "with --archive takes that shard again.",
                    shown(self._location),
                    sessions,
                    self._store.path,
                )

    def close(self) -> None:
        for chore in self._chores:
            chore.cancel()
        if not self._is_blocked:
            self._thread.stop()

    async def _ship_until_stopped(self) -> None:
        while not self._stopping.is_set():
            await self._round(is_last=False)
            seconds = ROUND_SECONDS
            if self._is_failing:
                seconds += ROUND_SECONDS * _ROUNDS_SKIPPED_AFTER_A_FAILURE
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._stopping.wait(), seconds)
        await self._round(is_last=True)

    async def _round(self, is_last: bool) -> None:
        try:
            if is_last:
                await self._store.transact(outbox.ship_open_sessions_again)
            await self._ship(everything=is_last)
        except Exception as error:  # Whatever it is, the next round has to try again.
            self._note_failure(error)

    async def _ship(self, everything: bool) -> None:
        """Ship what is due now. What becomes due meanwhile waits for the next round, or files would be tiny."""
        is_any_due = await self._store.read(
            lambda shard: outbox.due(shard, everything, 1) or outbox.unshipped_takes(shard, 1)
        )
        if self._has_checked_receipt and not is_any_due:
            return
        writer = await self._connect()
        await self._check_receipt(writer)
        while shipment := await self._on_thread(partial(writer.ship, everything)):
            await self._store.transact(shipment.mark_shipped)
            if self._file_deadline:
                self._file_deadline.reschedule(asyncio.get_running_loop().time() + STOP_PATIENCE_SECONDS)
            if not shipment.was_full:
                break
        while last_take := await self._on_thread(writer.ship_takes):
            await self._store.transact(partial(outbox.mark_takes_shipped, last_change=last_take))
            if not everything:
                break
        if self._is_failing:
            self._is_failing = False
            log.info("The archive %s takes files again.", shown(self._location))

    async def _connect(self) -> ArchiveWriter:
        if not self._writer:
            self._writer = await self._on_thread(partial(ArchiveWriter, self._store.path, self._location))
        return self._writer

    async def _check_receipt(self, writer: ArchiveWriter) -> None:
        """Start again from the first session if this archive is new to the shard, or has been emptied."""
        if not self._new_receipt:
            state = await self._store.read(outbox.shipping)
            if not await self._on_thread(partial(writer.has_receipt, state.receipt or "")):
                await self._begin_backlog()
        if self._new_receipt:
            await self._on_thread(partial(writer.leave_receipt, self._new_receipt))
            self._new_receipt = None
        self._has_checked_receipt = True

    async def _begin_backlog(self) -> None:
        receipt = uuid.uuid4().hex
        await self._store.transact(partial(outbox.begin_shipping, receipt=receipt))
        self._new_receipt = receipt

    async def _on_thread(self, work: Callable[[], T]) -> T:
        async def run() -> T:
            try:
                return work()
            finally:
                self._is_blocked = False

        self._is_blocked = True
        return await asyncio.wrap_future(self._thread.submit(run()))

    def _note_failure(self, error: Exception) -> None:
        self._metrics.archive_failures.inc()
        if not self._is_failing:
            self._is_failing = True
            log.warning(
                "%s Sessions stay in the store until they can be shipped.",
                error,
                exc_info=not isinstance(error, StoreError),
            )

    async def _watch_the_backlog(self) -> NoReturn:
        """This is apart from the shipping, so that the backlog shows while an upload hangs."""
        while True:
            with contextlib.suppress(StoreError):
                sessions, seconds = await self._store.read(outbox.backlog)
                self._metrics.archive_backlog.set(sessions)
                self._metrics.archive_backlog_age.set(seconds)
            await asyncio.sleep(ROUND_SECONDS)
