"""The clock of a session's time limit, for the Recorder and for `tokentape run` alike."""

import asyncio
import time

from trainer_bridge.client.control import Control

TIME_LIMIT = "time_limit"
"""The reason with which a session that ran out of time is finished."""

_STOPPED_SECONDS = 1.0
"""The least time between two readings of a clock that is stopped."""


async def wait_for_time_limit(control: Control, session_id: str, seconds: float) -> None:
    """Return when a session has been charged `seconds` from now on. The gateway says which time isn't charged.

    Stopping the agent and finishing the session are left to the caller. A gateway that is gone for longer than a
    restart takes raises `ControlError`.
    """
    seconds_left = seconds
    clock = await control.clock(session_id)
    while seconds_left > 0:
        earlier = clock
        began = time.monotonic()
        await asyncio.sleep(max(seconds_left, _STOPPED_SECONDS) if clock.is_stopped else seconds_left)
        slept = time.monotonic() - began
        clock = await control.clock(session_id)
        uncharged = clock.uncharged_seconds - earlier.uncharged_seconds
        # The wait for the gateway's answer is never charged, even if the gateway doesn't know that it was away.
        seconds_left -= min(slept, time.monotonic() - began - uncharged)
