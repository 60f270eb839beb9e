"""Runs a server as the whole of a process."""

import asyncio
import contextlib
import gc
import logging
import resource
import signal
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager

import uvloop

log = logging.getLogger("tokentape")


def serve_until_signalled(server: AbstractAsyncContextManager[str], on_ready: Callable[[str], object]) -> None:
    """`on_ready` is called on the event loop, with the server's address."""
    raise_the_file_limit()

    async def serve() -> None:
        async with server as url:
            gc.freeze()  # What is loaded by now stays, and needn't be walked by each collection.
            gc.set_threshold(20_000)
            stop = asyncio.Event()
            for number in (signal.SIGINT, signal.SIGTERM):
                asyncio.get_running_loop().add_signal_handler(number, stop.set)
            on_ready(url)
            await stop.wait()
            log.info("Stopping, once running requests are done.")

    uvloop.run(serve())


def raise_the_file_limit() -> None:
    """Each waiting turn holds two sockets, and the usual soft limit is 1,024."""
    with contextlib.suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
