"""Runs a server as the whole of a process."""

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


def serve_until_signalled(server: AbstractAsyncContextManager[str], on_ready: Callable[[str], object]) -> None:
    """Run a server until SIGINT or SIGTERM, in a process that is tuned for it.

    Args:
        server: Serves while it is entered, and gives its address.
        on_ready: Is called with that address, on the event loop, once the server is up.
    """
    raise_the_file_limit()
    gc.set_threshold(20_000)
    gc.enable()

    async def serve() -> None:
        async with server as url:
            gc.freeze()  # What is loaded by now stays, and needn't be walked by each collection.
            _keep_large_blocks_off_the_heap()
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


def _keep_large_blocks_off_the_heap() -> None:
    """Have glibc return a large body's memory as soon as it is freed.

    By itself it adapts to large blocks, and then keeps up to 64 MiB for each thread, which trimming doesn't reach.
    """
    set_option = getattr(ctypes.CDLL(None), "mallopt", None)
    if set_option:
        set_option(_M_MMAP_THRESHOLD, 4 << 20)
        set_option(_M_TRIM_THRESHOLD, 8 << 20)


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
