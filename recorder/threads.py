"""Running coroutines: together, so that none outlives a failure, or on an event loop with a thread of its own."""

import asyncio
import contextlib
import threading
from collections.abc import AsyncIterable, AsyncIterator, Collection, Coroutine, Iterable
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager
from typing import Any, TypeVar

T = TypeVar("T")


class LoopThread:
    """An event loop that runs on a daemon thread until it is stopped."""

    def __init__(self, name: str) -> None:
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name=name, daemon=True)
        self._thread.start()

    def submit(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        """Run a coroutine on the loop. Any thread may call this."""
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        """Run a coroutine on the loop, and wait for its result. If the wait is interrupted, it is cancelled."""
        running = self.submit(work)
        try:
            return running.result()
        finally:
            running.cancel()

    def stop(self) -> None:
        """End the loop and its thread."""
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()


class ServerThread(LoopThread):
    """Keeps a server running on its own loop until `close`, or until the interpreter exits."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._stack = contextlib.AsyncExitStack()
        self._is_closed = False

    def enter(self, server: AbstractAsyncContextManager[T]) -> T:
        """Start the server, and give what it yields. If it can't start, the thread is ended."""
        try:
            started = self.submit(self._stack.enter_async_context(server)).result()
        except BaseException:
            self.close()
            raise
        # A gateway that is left open would look crashed, and its open sessions would be aborted. Closing it takes
        # thread pools, which are shut down before the hooks of `atexit` run. Only this private hook comes earlier.
        threading._register_atexit(self.close)  # type: ignore[attr-defined]
        return started

    def close(self) -> None:
        """Stop the server and the thread. Later calls do nothing."""
        if self._is_closed:
            return
        self._is_closed = True
        try:
            self.submit(self._stack.aclose()).result()
        finally:
            self.stop()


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
