"""A session from the trainer's side: opened, watched for its time limit, and finished by how its agent ended."""

import asyncio
import logging
import math
import secrets
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from recorder.encoding import SAFETENSORS, read_trajectory
from recorder.errors import TokentapeError
from recorder.terms import Reason
from recorder.trajectory import Trajectory
from trainer_bridge.control import Control

log = logging.getLogger("tokentape")

TIME_LIMIT = "time_limit"
_GATEWAYS_LIMITS = {  # Each SDK has its own exceptions, but all pass the gateway's words on.
    "prompt is too long: ": Reason.CONTEXT_OVERFLOW,
    "session has reached its limit of ": Reason.SESSION_LIMIT,
    "request is over a limit: ": Reason.SESSION_LIMIT,
}


@dataclass(slots=True)
class Session:
    """Give the agent `base_url` and `api_key`, and set `reward`."""

    id: str
    base_url: str
    api_key: str = field(repr=False)
    reward: float | None = None
    _trajectory: Trajectory | None = field(default=None, repr=False)

    @property
    def trajectory(self) -> Trajectory:
        if self._trajectory is None:
            raise TokentapeError(f"Session {self.id} has no trajectory yet. It arrives when the `with` block ends.")
        return self._trajectory


@dataclass(slots=True)
class Episode:
    control: Control
    settings: dict[str, Any]
    time_limit: float | None
    limit_reward: float | None
    policy_errors: tuple[type[BaseException], ...]
    session: Session = field(init=False)
    _watchdog: asyncio.Task[None] | None = None
    _out_of_time: bool = False

    async def open(self, on_time_limit: Callable[[], object] = lambda: None) -> Session:
        # The id is chosen here, so that a create whose answer was lost makes no second session.
        created = await self.control.json("/sessions", {"id": secrets.token_hex(12), **self.settings})
        self.session = Session(created["id"], created["base_url"], created["api_key"])
        if self.time_limit is not None:
            self._watchdog = asyncio.create_task(self._watch(self.time_limit, on_time_limit))
        return self.session

    async def close(self, error: BaseException | None) -> bool:
        """Whether `error` was a limit of the policy's, and so has been dealt with."""
        if self._watchdog:
            self._watchdog.cancel()
        limit = TIME_LIMIT if self._out_of_time else self._limit_behind(error)
        dealt_with = limit is not None and isinstance(error, Exception)
        try:
            await self._finish(self._verdict(error, limit))
            packed = await self.control.fetch(f"/sessions/{self.session.id}", accept=SAFETENSORS)
            self.session._trajectory = read_trajectory(packed)
        except TokentapeError as failure:
            if error is None or dealt_with:
                raise
            log.error("Session %s couldn't be finished. %s", self.session.id, failure)
        return dealt_with

    def _verdict(self, error: BaseException | None, limit: str | None) -> dict[str, Any]:
        if error and not limit:
            return {"outcome": "aborted", "reason": f"{type(error).__name__}: {error}"[:200]}
        reward = self.limit_reward if limit and self.session.reward is None else self.session.reward
        if reward is not None and not _is_finite(reward):
            log.error("Session %s is aborted: its reward is %r.", self.session.id, reward)
            return {} if self._out_of_time else {"outcome": "aborted", "reason": "the reward is not a finite number"}
        return {"reward": None if reward is None else float(reward), "hit_limit": bool(limit), "reason": limit}

    def _limit_behind(self, error: BaseException | None) -> str | None:
        if isinstance(error, self.policy_errors):
            return type(error).__name__
        if isinstance(error, BaseExceptionGroup):
            limits = [self._limit_behind(each) for each in error.exceptions]
            return limits[0] if all(limits) else None
        for words, reason in _GATEWAYS_LIMITS.items():
            if isinstance(error, Exception) and words in str(error):
                return reason
        return self._limit_behind(error.__cause__) if error and error.__cause__ else None

    async def _watch(self, seconds: float, on_time_limit: Callable[[], object]) -> None:
        """Time in which the gateway was paused is given back. The finish stops the agent's requests."""
        try:
            paused = (await self.control.json("/policy"))["paused_seconds"]
            while seconds > 0:
                await asyncio.sleep(seconds)
                before, paused = paused, (await self.control.json("/policy"))["paused_seconds"]
                seconds = paused - before
            self._out_of_time = True
            await self._finish({"hit_limit": True, "reason": TIME_LIMIT})
        except TokentapeError as failure:
            log.error("Session %s: %s", self.session.id, failure)
            await asyncio.sleep(0 if self._out_of_time else seconds)
            self._out_of_time = True
        on_time_limit()

    async def _finish(self, verdict: dict[str, Any]) -> None:
        await self.control.json(f"/sessions/{self.session.id}/finish", verdict)


def _is_finite(reward: Any) -> bool:
    try:
        return math.isfinite(reward)
    except TypeError:
        return False
