"""Runs the members of many groups, a bounded number at once, and finishes early groups before it begins late ones."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from trainer_bridge.client.recorder import Recorder
from trainer_bridge.client.rollouts import SessionLost
from trainer_bridge.client.tasks import cancel_and_wait, gather_or_cancel

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class GroupPlan(Generic[T]):
    """One group to sample.

    Attributes:
        name: The group's name.
        options: What its sessions are opened with.
        play_member: Plays the member of this number, with all its tries.
    """

    name: str
    options: Mapping[str, Any]
    play_member: Callable[[int], Awaitable[T]]


class Scheduler:
    """Takes plans in order. The next is drawn only when every member of the one before has started."""

    def __init__(self, recorder: Recorder, group_size: int, concurrency: int, feed: str | None = None) -> None:
        self._recorder = recorder
        self._group_size = group_size
        self._feed = feed
        self._slots = asyncio.Semaphore(concurrency)

    async def run(
        self,
        plans: Iterable[GroupPlan[T]],
        on_group: Callable[[int, list[T]], None],
        on_loss: Callable[[SessionLost], None] | None = None,
    ) -> None:
        """Sample every group. `on_group` gets each plan's number, and what its members gave.

        A session that is lost ends the run, unless there is an `on_loss` to tell. It then ends only its own group.
        """
        running: set[asyncio.Task[None]] = set()

        async def sample(number: int, plan: GroupPlan[T], started: asyncio.Future[None]) -> None:
            try:
                on_group(number, await self._group(plan, started))
            except SessionLost as loss:
                if not on_loss:
                    raise
                on_loss(loss)
                if not started.done():
                    started.set_result(None)

        try:
            for number, plan in enumerate(plans):
                started = asyncio.get_running_loop().create_future()
                running.add(asyncio.create_task(sample(number, plan, started)))
                while not started.done():
                    await _reap(running, started)
            while running:
                await _reap(running)
        finally:
            await cancel_and_wait(running)

    async def _group(self, plan: GroupPlan[T], started: asyncio.Future[None]) -> list[T]:
        waiting = self._group_size

        async def member(index: int) -> T:
            nonlocal waiting
            async with self._slots:
                waiting -= 1
                if not waiting:
                    started.set_result(None)
                return await plan.play_member(index)

        async with self._recorder.group(self._group_size, name=plan.name, feed=self._feed, **plan.options):
            return await gather_or_cancel(member(index) for index in range(self._group_size))


async def _reap(running: set[asyncio.Task[None]], *others: asyncio.Future[None]) -> None:
    """Wait until a task or one of `others` is done. Drop the tasks that are, and raise if one failed."""
    await asyncio.wait([*running, *others], return_when=asyncio.FIRST_COMPLETED)
    for task in [task for task in running if task.done()]:
        running.remove(task)
        task.result()
