"""Waking the tasks that wait for some state to change."""

import asyncio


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
