"""Running coroutines together, so that none outlives the failure of another."""

import asyncio
from collections.abc import AsyncIterable, AsyncIterator, Collection, Coroutine, Iterable
from typing import Any, TypeVar

T = TypeVar("T")


async def gather_or_cancel(work: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Run coroutines together. If one fails, cancel the others and let them finish their sessions before raising."""
    running = [asyncio.create_task(each) for each in work]
    try:
        return await asyncio.gather(*running)
    except BaseException:
        await cancel_and_wait(running)
        raise


async def cancel_and_wait(tasks: Collection[asyncio.Task[Any]]) -> None:
    """Cancel tasks, and wait until each has tidied up. One that is doing so already isn't interrupted again."""
    for task in tasks:
        if not task.cancelling():
            task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


async def each_of(items: Iterable[T] | AsyncIterable[T]) -> AsyncIterator[T]:
    """Read an iterable of either kind in one way."""
    if isinstance(items, AsyncIterable):
        async for item in items:
            yield item
    else:
        for item in items:
            yield item
