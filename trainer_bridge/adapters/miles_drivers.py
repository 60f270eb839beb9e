"""How Miles's and slime's rollout drivers are stopped, and how they stop an episode.

Two of them log what a generate function raises and draw another group, without end: Miles's default driver, and slime's
fully asynchronous one.
"""

import asyncio
import copy
import threading
from typing import Any, NoReturn, TypeVar
from weakref import WeakKeyDictionary

T = TypeVar("T")

STOPPED_BY_TRAINER = "the trainer stopped it"

_ABORT_POLL_SECONDS = 0.2
_RAISED: WeakKeyDictionary[asyncio.AbstractEventLoop, set[str]] = WeakKeyDictionary()


class RunStopped(BaseException):
    """Ends a run whose driver has swallowed an error. Like an interrupt, it passes through `except Exception`."""


class _FailingIndex:
    """Raises an error where slime's fully asynchronous driver sorts a finished batch by its samples' indices."""

    def __init__(self, error: Exception) -> None:
        self._error = error

    def __int__(self) -> int:
        raise self._error


def in_slimes_async_worker() -> bool:
    """Whether this runs under slime's fully asynchronous driver, which takes one bare sample for each session."""
    return threading.current_thread().name == "fully-async-rollout"


def raise_past_the_driver(error: Exception) -> NoReturn:
    """Raise `error` as it is the first time. A driver that calls again for the same error gets `RunStopped`."""
    raised = _RAISED.setdefault(asyncio.get_running_loop(), set())
    if str(error) in raised:
        raise RunStopped(f"{type(error).__name__}: {error}") from error
    raised.add(str(error))
    raise error


def sample_that_raises(given: Any, error: Exception) -> Any:
    """Carry `error` out of slime's asynchronous worker, whose death would leave the trainer waiting for ever."""
    sample = copy.copy(given)
    sample.status = type(given).Status.FAILED
    sample.reward = 0.0  # Without one, the worker would ask a reward model.
    sample.index = _FailingIndex(error)
    return sample


async def unless_trainer_aborts(state: Any, playing: asyncio.Task[T]) -> T | None:
    """What an episode gives, or None if the trainer gave up on it first.

    Once it has enough groups, the trainer sets `state.aborted`, aborts its engines' calls and waits for the episodes.
    The gateway would resume those calls, so the agent has to be cancelled.
    """
    try:
        while not playing.done():
            if state and state.aborted:
                break
            await asyncio.wait([playing], timeout=_ABORT_POLL_SECONDS)
    finally:
        playing.cancel(STOPPED_BY_TRAINER)
        await asyncio.wait([playing])
    if playing.cancelled():
        return None
    return playing.result()
