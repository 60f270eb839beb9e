"""An event loop on a clock that needn't wait: whenever nothing is ready, time jumps to the next timer.

Sockets are real. On loopback, what one end has sent is there for the other at once, so nothing is under way during a
jump. Work that would go to a thread is done on the spot, and like all computing takes no time.
"""

import asyncio
import selectors
import time
from concurrent.futures import Future, ThreadPoolExecutor
from unittest import mock

LEAST_STEP = 1e-6  # Seconds since the epoch have no finer digits.


class _Selector(selectors.DefaultSelector):
    def __init__(self):
        super().__init__()
        self.now = 1000.0

    def select(self, timeout=None):
        events = super().select(0)
        if not events:
            assert timeout is not None, "Everything waits, and no timer is set."
            self.now += timeout
        self.now += LEAST_STEP
        return events


def _on_the_spot(_, work, /, *args, **options):
    done = Future()
    try:
        done.set_result(work(*args, **options))
    except Exception as error:
        done.set_exception(error)
    return done


def run(main):
    """Like `asyncio.run`, with `time.time` and `time.monotonic` on the loop's clock."""
    selector, epoch = _Selector(), time.time()
    with (
        mock.patch("time.monotonic", lambda: selector.now),
        mock.patch("time.time", lambda: epoch + selector.now),
        mock.patch.object(ThreadPoolExecutor, "submit", _on_the_spot),
        asyncio.Runner(loop_factory=lambda: asyncio.SelectorEventLoop(selector)) as runner,
    ):
        return runner.run(main)
