"""The clock of a session's time limit, for the Recorder and for `tokentape run` alike."""

import asyncio

from trainer_bridge.client.control import Control

TIME_LIMIT = "time_limit"
"""The reason with which a session that ran out of time is finished."""


class TimeLimit:
    """Counts down an agent's `seconds`. Time in which the gateway was paused is given back.

    It only keeps the time. Stopping the agent and finishing the session are left to whoever waits on it.
    """

    def __init__(self, control: Control, seconds: float) -> None:
        self._control = control
        self.seconds_left = seconds
        """What was left when the gateway was last asked."""

    async def wait(self) -> None:
        """Start the clock, and return when the time is used up. Raises `ControlError` if the gateway can't be asked."""
        paused_before = await self._paused_seconds()
        while self.seconds_left > 0:
            await asyncio.sleep(self.seconds_left)
            paused_now = await self._paused_seconds()
            self.seconds_left = paused_now - paused_before
            paused_before = paused_now

    async def _paused_seconds(self) -> float:
        policy = await self._control.policy()
        return float(policy["paused_seconds"])
