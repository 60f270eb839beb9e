"""A server's process and its event loop: signals, memory, and how tasks take turns and wake one another."""

import asyncio
import contextlib
import ctypes
import gc
import logging
import resource
import signal
import sys
import time
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager

import uvloop

log = logging.getLogger("tokentape")

TRIM_SECONDS = 3.0
"""How often a quiet gateway returns its freed memory to the system."""

_BUSY_TRIM_SECONDS = 30.0
_BUSY_CPU_SHARE = 0.1

_M_TRIM_THRESHOLD = -1  # The numbers of glibc's options for mallopt.
_M_MMAP_THRESHOLD = -3
_M_ARENA_MAX = -8


def serve_until_signalled(server: AbstractAsyncContextManager[str], on_ready: Callable[[str], object]) -> None:
    """Run a server until SIGINT or SIGTERM, in a process that is tuned for it.

    Args:
        server: Serves while it is entered, and gives its address.
        on_ready: Is called with that address, on the event loop, once the server is up.
    """
    raise_the_file_limit()
    _tune_malloc()
    gc.set_threshold(20_000)
    gc.enable()

    async def serve() -> None:
        async with server as url:
            gc.freeze()  # What is loaded by now stays, and needn't be walked by each collection.
            sys.setswitchinterval(0.001)  # The loop waits this long for the GIL, whenever a thread has it.
            stop = asyncio.Event()
            for number in (signal.SIGINT, signal.SIGTERM):
                asyncio.get_running_loop().add_signal_handler(number, stop.set)
            trimming = asyncio.create_task(_give_freed_memory_back())
            on_ready(url)
            await stop.wait()
            trimming.cancel()
            log.info("Stopping, once running requests are done.")

    uvloop.run(serve())


def raise_the_file_limit() -> None:
    """Allow as many open files as the system does. A waiting turn holds two sockets, and the usual limit is 1,024."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))


def _tune_malloc() -> None:
    """Have glibc return a large body's memory as soon as it is freed, and keep that of small ones for the next.

    All threads share one heap, since trimming doesn't reach the top of any other.
    """
    set_option = getattr(ctypes.CDLL(None), "mallopt", None)
    if set_option:
        set_option(_M_ARENA_MAX, 1)
        set_option(_M_MMAP_THRESHOLD, 4 << 20)
        set_option(_M_TRIM_THRESHOLD, 32 << 20)


async def _give_freed_memory_back() -> None:
    """Return the heap's holes to the system, where the C library is glibc.

    Each request's body is a little larger than the last, which leaves holes that glibc would keep for ever.
    """
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
    if trim is None:
        return
    while True:
        await asyncio.to_thread(trim, 0)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_BUSY_TRIM_SECONDS):
                await asyncio.sleep(TRIM_SECONDS / 2)
                await _wait_until_quiet_for(TRIM_SECONDS / 2)


async def _wait_until_quiet_for(seconds: float) -> None:
    """Wait for a stretch with little work. A busy gateway would take its memory straight back, page by page."""
    while True:
        before = time.process_time()
        await asyncio.sleep(seconds)
        if time.process_time() - before < seconds * _BUSY_CPU_SHARE:
            return


_SLICE_SECONDS = 0.008


async def let_others_catch_up() -> None:
    """Call this between two steps of a turn, so that the turns of one round take each step one after another.

    A whole turn's code and data don't fit in a core's cache, and those of one step do.
    """
    await asyncio.sleep(0)


class Pacer:
    """Spreads work that arrives together over several rounds of the event loop, in order of arrival."""

    def __init__(self) -> None:
        self._queue = asyncio.Lock()
        self._queued = 0
        self._slice_began: float | None = None

    async def make_way(self) -> None:
        """Call this before a stretch of CPU work. It waits for the next round if this one has already run long."""
        if not self._queued and self._has_time_left():
            return
        self._queued += 1
        try:
            async with self._queue:
                if not self._has_time_left():
                    await asyncio.sleep(0)
        finally:
            self._queued -= 1

    def _has_time_left(self) -> bool:
        """Whether this round's slice has time left. The first call in a round begins the slice."""
        if self._slice_began is None:
            self._slice_began = time.monotonic()
            asyncio.get_running_loop().call_soon(self._end_slice)
            return True
        return time.monotonic() - self._slice_began <= _SLICE_SECONDS

    def _end_slice(self) -> None:
        self._slice_began = None


class Changes:
    """Ask for the `next` change before you read the state, so that none can fall between the reading and the wait."""

    def __init__(self) -> None:
        self._next = asyncio.Event()

    def next(self) -> asyncio.Event:
        """An event that the first change from now on sets."""
        return self._next

    def announce(self) -> None:
        """Tell the waiters that the state may have changed."""
        self._next.set()
        self._next = asyncio.Event()
