"""The coordinator's contact with its workers: it reads their outboxes, and sends them its marks and its orders."""

import asyncio
import contextlib
import logging
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from gateway.control import groups
from gateway.control.tables import Tables, Transaction
from gateway.control.worker import Orders, Worker
from gateway.errors import WorkerUnavailable
from gateway.process import Changes
from recorder.errors import TokentapeError
from recorder.store.outbox import Report

log = logging.getLogger("tokentape")

T = TypeVar("T")
HasLeft = Callable[[], Awaitable[bool]]
"""Tells whether the caller has hung up."""

ROUND_SECONDS = 0.25
ANSWER_SECONDS = 2.0
"""How long a worker may take before the run goes on without it."""

_MARKS_AT_ONCE = 2000
_LONGEST_WAIT_SECONDS = 1.0
_REST_PER_LOOK = 9


@dataclass(eq=False)
class Link:
    """One worker, in this process or another.

    Attributes:
        shard: The number of its shard.
        worker: What to call.
        serves_turns: Whether it has a policy. One that hasn't keeps the shard of a worker that is no longer run.
        url: Gives the address at which it serves turns, unless that is the coordinator's own.
        path: Its shard, if the coordinator can read that while the worker is away.
    """

    shard: int
    worker: Worker
    serves_turns: bool = True
    url: Callable[[], str] | None = None
    path: Path | None = None
    shard_id: str = ""
    is_up: bool = True
    followed: float = 0.0
    """When the last orders were saved that it has followed."""
    after_next_report: list[Callable[[], object]] = field(default_factory=list)
    reading: asyncio.Lock = field(default_factory=asyncio.Lock)
    readings_begun: int = 0
    readings_done: int = 0


class Links:
    """Keeps the `tables` in step with the workers' shards, and the workers in step with the run's orders.

    Attributes:
        changes: Announced after each write that may concern a feed.
        engine_keys: Those of the engines that have their own. They aren't saved.
    """

    def __init__(self, links: list[Link], tables: Tables) -> None:
        self.all = links
        self.serving = [link for link in links if link.serves_turns]
        self.tables = tables
        self.changes = Changes()
        self.is_stopping = False
        self.engine_keys: dict[str, str] = {}
        self._salt = secrets.token_hex(12)
        """It is random, since labels come round again: after a rollback, and in the next run on the same engines."""
        self._seen: dict[str, int] = dict(map(tuple, tables.read("SELECT id, seen FROM shards")))
        self._errands: set[asyncio.Future[Any]] = set()

    def of_shard(self, shard_id: str) -> Link | None:
        """The worker that has a shard. None if the shard is lost."""
        return next((link for link in self.all if link.shard_id == shard_id), None)

    async def meet(self) -> None:
        """Read all the outboxes in one go, at the start, so that groups which others have logged keep their order."""
        reports = await asyncio.gather(*(link.worker.report(self._seen, True) for link in self.all))
        await self._take_in(dict(zip(self.all, reports, strict=True)))

    async def catch_up(self, link: Link) -> None:
        """Take in all that a worker's shard has by now, and send it the marks that follow. Callers share readings."""
        begun_before = link.readings_begun
        async with link.reading:
            if link.readings_done > begun_before:
                return
            link.readings_begun += 1
            waiting = len(link.after_next_report)
            report = await link.worker.report(self._seen, False)
            if report.run:
                link.followed = 0.0
            if report.changes or report.shard_id != link.shard_id:
                await self._take_in({link: report})
            for callback in link.after_next_report[:waiting]:
                callback()
            del link.after_next_report[:waiting]
            unmarked = f"{groups.MARKS} WHERE needs_mark AND shard = ? LIMIT {_MARKS_AT_ONCE}"
            if rows := self.tables.read(unmarked, link.shard_id):
                await link.worker.mark(list(map(groups.mark_in, rows)))
            link.readings_done = link.readings_begun

    async def follow(self, link: Link) -> None:
        """Return once a worker has followed the orders as they are now."""
        orders = Orders(self.tables.run, self._salt, self.engine_keys)
        if link.followed < orders.run.saved_at:
            await link.worker.follow(orders)
            link.followed = max(link.followed, orders.run.saved_at)

    async def ask_those_up(self, call: Callable[[Link], Awaitable[T]], links: Iterable[Link]) -> dict[Link, T]:
        """The answers of those workers that give one in time. What the others were asked goes on in the background."""
        tasks = {link: self.in_the_background(call(link)) for link in links if link.is_up}
        if tasks:
            await asyncio.wait(tasks.values(), timeout=ANSWER_SECONDS)
        return {link: task.result() for link, task in tasks.items() if task.done() and not task.exception()}

    async def catch_up_with_all(self) -> None:
        """Take in what the workers that answer have by now."""
        await self.ask_those_up(self.catch_up, self.all)

    async def each_change(self, deadline: float, has_left: HasLeft) -> AsyncIterator[None]:
        """Yield now and after each change, until the wait is over. An engine's new version is none, so every second.

        Changes are gathered while the caller rests, so that a take of many groups doesn't look at all for each finish.
        """
        while True:
            change, began = self.changes.next(), time.monotonic()
            yield
            if time.monotonic() >= deadline or self.is_stopping or await has_left():
                return
            await asyncio.sleep(min(_REST_PER_LOOK * (time.monotonic() - began), ROUND_SECONDS))
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(change.wait(), min(deadline - time.monotonic(), _LONGEST_WAIT_SECONDS))

    async def keep_in_step(self, link: Link) -> NoReturn:
        """Keep reading one worker's outbox and sending it its orders, until cancelled. Each new problem is logged."""
        last_problem = None
        while True:
            await asyncio.sleep(ROUND_SECONDS)
            late = asyncio.get_running_loop().call_later(ANSWER_SECONDS, partial(setattr, link, "is_up", not link.url))
            try:
                try:
                    await self.catch_up(link)
                finally:
                    late.cancel()
                    await self.follow(link)
                link.is_up = True
                last_problem = None
            except Exception as error:  # Whatever it is, the next round has to try again.
                link.is_up = not isinstance(error, WorkerUnavailable)
                if str(error) != last_problem:
                    last_problem = str(error)
                    log.warning("%s", error, exc_info=not isinstance(error, TokentapeError))

    def close(self) -> None:
        """Give up what is still being asked."""
        for errand in self._errands:
            errand.cancel()

    async def _take_in(self, reports: dict[Link, Report]) -> None:
        served = {reports[link].shard_id if link in reports else link.shard_id for link in self.all}
        has_other_shards = served != {link.shard_id for link in self.all}

        def write(db: Transaction) -> None:
            groups.take_in(db, {link.shard: report for link, report in reports.items()})
            if has_other_shards:
                groups.give_up_unserved(db, served)

        await self.tables.write(write)
        for link, report in reports.items():
            link.shard_id = report.shard_id
            self._seen[report.shard_id] = report.last_change
        self.changes.announce()

    def in_the_background(self, work: Awaitable[T]) -> asyncio.Future[T]:
        """Run a call to a worker that nobody may wait for to its end."""
        task = asyncio.ensure_future(work)
        self._errands.add(task)
        task.add_done_callback(self._errands.discard)
        task.add_done_callback(lambda _: task.cancelled() or task.exception())  # `keep_in_step` logs what is wrong.
        return task
