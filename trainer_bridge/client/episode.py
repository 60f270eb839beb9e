"""A session from the trainer's side: opened, watched for its time limit, and finished by how its agent ended."""

import asyncio
import logging
import math
import secrets
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from recorder.encoding import SAFETENSORS, read_trajectory
from recorder.errors import TokentapeError
from recorder.terms import Outcome
from recorder.trajectory import Trajectory
from trainer_bridge.client.control import Control
from trainer_bridge.client.names import resolve

log = logging.getLogger("tokentape")

TIME_LIMIT = "time_limit"

PolicyErrors = Iterable[type[BaseException] | str]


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
    policy_errors: PolicyErrors
    session: Session = field(init=False)
    _listed: tuple[type[BaseException], ...] = ()
    _watchdog: asyncio.Task[None] | None = None
    _out_of_time: bool = False

    def __post_init__(self) -> None:
        """These may come from a trainer's YAML, and a mistake should show before an episode is spent on it."""
        for name, value in {"time_limit": self.time_limit, "limit_reward": self.limit_reward}.items():
            if value is not None and not _is_finite(value):
                raise TokentapeError(f"{name} has to be a finite number, and is {value!r}.")
        given = [self.policy_errors] if isinstance(self.policy_errors, str | type) else self.policy_errors
        self._listed = tuple(resolve(each, "policy_errors") if isinstance(each, str) else each for each in given)
        if not all(isinstance(each, type) and issubclass(each, BaseException) for each in self._listed):
            raise TokentapeError("policy_errors takes exception classes, or names such as builtins:KeyError.")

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
        limit = TIME_LIMIT if self._out_of_time else self._listed_behind(error)
        try:
            if error and not limit:
                limit = await self._finish_after(error)
            if limit or not error:
                await self._finish(self._verdict(limit))
            packed = await self.control.fetch(f"/sessions/{self.session.id}", accept=SAFETENSORS)
            self.session._trajectory = read_trajectory(packed)
        except Exception as failure:
            if error is None or (limit and isinstance(error, Exception)):
                raise
            log.error("Session %s couldn't be finished. %s", self.session.id, failure)
        return bool(limit) and isinstance(error, Exception)

    async def _finish_after(self, error: BaseException) -> str | None:
        """The limit that the agent ran into, if any. Each SDK and harness fails in its own way, so the gateway says."""
        reason = f"{type(error).__name__}: {error}".encode(errors="backslashreplace").decode()[:200]
        verdict = {"agent_failed": True} if isinstance(error, Exception) else {"outcome": "aborted"}
        finished = await self._finish({**verdict, "reason": reason})
        return str(finished["reason"]) if finished["outcome"] == Outcome.TRUNCATED else None

    def _verdict(self, limit: str | None) -> dict[str, Any]:
        reward = self.limit_reward if limit and self.session.reward is None else self.session.reward
        if reward is not None and not _is_finite(reward):
            log.error("Session %s isn't trained: its reward is %r.", self.session.id, reward)
            return {} if limit else {"outcome": "aborted", "reason": "the reward is not a finite number"}
        return {"reward": None if reward is None else float(reward), "hit_limit": bool(limit), "reason": limit}

    def _listed_behind(self, error: BaseException | None) -> str | None:
        if isinstance(error, self._listed):
            return type(error).__name__
        if isinstance(error, BaseExceptionGroup):
            limits = [self._listed_behind(each) for each in error.exceptions]
            return limits[0] if all(limits) else None
        return self._listed_behind(error.__cause__) if error and error.__cause__ else None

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

    async def _finish(self, verdict: dict[str, Any]) -> dict[str, Any]:
        return await self.control.json(f"/sessions/{self.session.id}/finish", verdict)


def _is_finite(reward: Any) -> bool:
    try:
        return math.isfinite(reward)
    except TypeError:
        return False
