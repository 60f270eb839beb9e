"""A run without a dataset: one group of sessions, whose output goes to the terminal."""

import asyncio
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from tokentape.runs.ending import Ending
from tokentape.runs.harness import Harness, HarnessRun
from tokentape.terminal import console
from trainer_bridge.client.control import Control, Json


async def run_group(control: Control, harness: Harness, name: str, size: int, jobs: int, options: Json) -> bool:
    """Create a group's sessions with these `options`, run and score the harness in each, and tell whether any survived.

    The group has `size` sessions, of which `jobs` run at once. Its name is `name` with a random ending.
    Cancelling it aborts the sessions that have not ended.
    """
    group = f"{name}-{secrets.token_hex(4)}"
    slots = asyncio.Semaphore(jobs)

    @asynccontextmanager
    async def slot(session: Json, index: int) -> AsyncIterator[None]:
        async with slots:
            if index >= jobs:
                # It has waited for its slot. If the gateway is restarting by now, the harness would find the port shut.
                await control.clock(session["id"])
            yield

    async def play(session: Json, index: int) -> Ending:
        ending = await HarnessRun(harness, control, session, index).play_and_finish(slot(session, index))
        console.print(str(ending))
        return ending

    sessions = [await control.create_session(options | {"group": group, "group_size": size}) for _ in range(size)]
    console.print(f"Group {group}")
    plays = [play(session, index) for index, session in enumerate(sessions)]
    has_survivors = False
    for ending in await asyncio.gather(*plays, return_exceptions=True):
        if isinstance(ending, BaseException):
            raise ending
        if not ending.is_lost:
            has_survivors = True
    return has_survivors
