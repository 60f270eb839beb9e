"""A session from the trainer's side: opened, watched for its time limit, and finished by how its agent ended."""

import asyncio
import logging
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from recorder.errors import TokentapeError
from recorder.terms import Outcome
from recorder.trajectory import Trajectory
from trainer_bridge.client.control import Control, Json, NotFound, Unacceptable
from trainer_bridge.client.names import resolve
from trainer_bridge.client.time_limit import TIME_LIMIT, wait_for_time_limit

log = logging.getLogger("tokentape")

PolicyErrors = Iterable[type[BaseException] | str]
"""Exceptions that are the policy's own fault, as classes or as names such as `builtins:KeyError`."""

_LONGEST_REASON = 200

_controls: dict[str, tuple[Control, asyncio.AbstractEventLoop]] = {}
"""Each open session's client and its loop, by key. A Session holds only data, so that it can go to another process."""


@dataclass(slots=True)
class Session:
    """An agent's access to the policy for one episode. Give the agent `base_url` and `api_key`, and set `reward`.

    Attributes:
        id: The session's name in the store, in exports and in the viewer.
        base_url: The address for an OpenAI client. An Anthropic client takes it without the final `/v1`.
        api_key: The key for that address. It opens no other session.
        reward: The episode's score, to be set before the `with` block ends. A session without one trains nothing.
        rewards: The parts of that score, by name. They are reported, and not trained.
        turn_rewards: Rewards for single turns, each under the `id` of the reply that the SDK showed, or the turn's own.
        untrained: The ids of the replies that are to get mask 0.
        metadata: What to add to the session's metadata.
        context_length: The most tokens that a conversation may have, for an agent that has to be told. It is None if
            the gateway doesn't know yet.
    """

    id: str
    base_url: str
    api_key: str = field(repr=False)
    reward: float | None = None
    _trajectory: Trajectory | None = field(default=None, repr=False)
    rewards: dict[str, float] = field(default_factory=dict)
    turn_rewards: dict[str, float] = field(default_factory=dict)
    untrained: list[str] = field(default_factory=list)
    metadata: dict[str, Any] = field(default_factory=dict)
    context_length: int | None = None
    _is_lost: bool = field(default=False, init=False, repr=False)
    _abort_reason: str | None = field(default=None, init=False, repr=False)
    _limit: str | None = field(default=None, init=False, repr=False)
    _failure: str | None = field(default=None, init=False, repr=False)
    _ended_first: bool = field(default=False, init=False, repr=False)

    @property
    def trajectory(self) -> Trajectory:
        """Everything that was recorded. It can be read once the `with` block has ended."""
        if self._trajectory is None:
            raise TokentapeError(f"Session {self.id} has no trajectory yet. It arrives when the `with` block ends.")
        return self._trajectory

    def abort(self, reason: str) -> None:
        """Say that something failed which isn't the policy's doing, such as a sandbox or a verifier. Then return.

        The session is aborted when its block ends. An exception wouldn't make sure of that, since one that follows a
        cut or malformed reply is taken for the policy's doing.
        """
        self._abort_reason = _as_reason(reason)

    def truncate(self, reason: str) -> None:
        """Say that the policy ran into a limit of the agent's own, such as a number of steps. Then return the reward.

        The session is truncated when its block ends, unless the gateway saw a fault that isn't the policy's.
        """
        self._limit = _as_reason(reason)

    def agent_ended(self) -> None:
        """Say that the agent's own work is over, and only its scoring is left. This returns at once.

        If the gateway restarts from now on, the episode still counts. Otherwise a restart after the last request
        aborts it, since the agent may have swallowed a failed request.
        """
        if self.api_key in _controls:
            _, loop = _controls[self.api_key]
            asyncio.run_coroutine_threadsafe(note_agents_end(self), loop)


async def note_agents_end(session: Session) -> None:
    """Do what `Session.agent_ended` does, and return once the gateway has answered."""
    if session.api_key in _controls:
        control, _ = _controls[session.api_key]
        session._ended_first |= await control.is_uninterrupted(session.id)


async def wait_until_charged(session: Session, seconds: float) -> None:
    """Return when an open session's clock has run for so many more seconds. It stands still in pauses and outages."""
    control, _ = _controls[session.api_key]
    await wait_for_time_limit(control, session.id, seconds)


def leave_to_gateway(session: Session, failure: str) -> None:
    """Say that an agent failed, without raising. It is scored only if the gateway saw the policy bring that about."""
    session._failure = _as_reason(failure)


def has_trajectory(session: Session) -> bool:
    """Tell whether a session was finished and downloaded, which it isn't if the gateway refused or was gone."""
    return session._trajectory is not None


def is_lost(session: Session) -> bool:
    """Tell whether the gateway no longer had a session when it was to be finished or downloaded."""
    return session._is_lost


class Episode:
    """Takes one session from its creation to its trajectory. `Recorder.session` describes the arguments.

    They may come from a trainer's YAML, so they are checked here, before an episode is spent on a mistake.
    """

    def __init__(
        self,
        control: Control,
        options: Mapping[str, Any],
        time_limit: float | None,
        limit_reward: float | None,
        policy_errors: PolicyErrors,
        retry: bool,
    ) -> None:
        _require_finite("time_limit", time_limit)
        _require_finite("limit_reward", limit_reward)
        self._control = control
        self._options = options
        self._time_limit = time_limit
        self._limit_reward = limit_reward
        self._policy_errors = _exception_classes(policy_errors)
        self._retry = retry
        self._watching: asyncio.Task[None] | None = None
        self._is_out_of_time = False
        self._clock_failure: TokentapeError | None = None

    async def open(self, on_time_limit: Callable[[], object] = lambda: None) -> Session:
        """Create the session and start its clock. `on_time_limit` is called to interrupt an agent that runs out."""
        created = await self._control.create_session(self._options)
        self._session = Session(created["id"], created["base_url"], created["api_key"])
        self._session.context_length = created.get("context_length")
        _controls[self._session.api_key] = self._control, asyncio.get_running_loop()
        if self._time_limit is not None:
            self._watching = asyncio.create_task(self._watch(self._time_limit, on_time_limit))
        return self._session

    async def close(self, error: BaseException | None) -> bool:
        """Finish the session and fetch its trajectory. `error` is what the agent raised, if anything.

        Returns True if the error only meant that the policy ran into a limit, so that it is to go no further.
        """
        _controls.pop(self._session.api_key, None)
        if self._watching:
            self._watching.cancel()
        if self._clock_failure and isinstance(error, Exception):
            self._session._is_lost = isinstance(self._clock_failure, NotFound)
            raise self._clock_failure
        limit = TIME_LIMIT if self._is_out_of_time else self._policy_error_behind(error)
        try:
            if error and not limit:
                limit = await self._report_failure(error)
            if limit or not error:
                await self._score(limit)
            self._session._trajectory = await self._control.trajectory(self._session.id)
        except Exception as failure:
            self._session._is_lost = isinstance(failure, NotFound)
            if error is None or _is_absorbed(error, limit):
                raise
            # The agent's own error is on its way to the caller, and this one must not hide it.
            log.error("Session %s couldn't be finished. %s", self._session.id, failure)
        return _is_absorbed(error, limit)

    async def _report_failure(self, error: BaseException) -> str | None:
        """Finish the session of an agent that raised, and return the limit that it ran into, if any.

        Each SDK and harness fails at a limit in its own way, so only the gateway can tell.
        """
        reason = _as_reason(f"{type(error).__name__}: {error}")
        if isinstance(error, Exception):
            finished = await self._finish({"agent_failed": True, "reason": reason})
        else:
            finished = await self._finish({"interrupted": True, "reason": reason}, is_brief=True)
        if finished["outcome"] != Outcome.TRUNCATED:
            return None
        limit = str(finished["reason"])
        log.warning(
            "Session %s is truncated (%s) and scored. Its agent raised:", self._session.id, limit, exc_info=error
        )
        return limit

    async def _score(self, limit: str | None) -> None:
        """Finish the session with its reward and signals. If they are refused, it is still ended, and not trained."""
        try:
            await self._finish_with_metadata(self._verdict(limit) | _signals(self._session))
        except Unacceptable as refusal:
            reason = f"the score was refused: {refusal}"[:_LONGEST_REASON]
            await self._finish({} if limit else {"outcome": "aborted", "reason": reason})
            self._session._trajectory = await self._control.trajectory(self._session.id)
            raise

    async def _finish_with_metadata(self, score: Json) -> None:
        """Metadata often quotes the policy, which mustn't escape its reward by writing what can't be sent."""
        if not self._session.metadata:
            await self._finish(score)
            return
        try:
            await self._finish(score | {"metadata": self._session.metadata})
        except Unacceptable as refusal:
            await self._finish(score)
            log.error("Session %s is scored without its metadata. %s", self._session.id, refusal)

    def _verdict(self, limit: str | None) -> Json:
        if self._session._abort_reason is not None and not limit:
            return {"outcome": "aborted", "reason": self._session._abort_reason}
        if self._session._failure is not None and not limit:
            return {"reward": self._session.reward, "agent_failed": True, "reason": self._session._failure}
        limit = limit or self._session._limit
        reward = self._session.reward
        if limit and reward is None:
            reward = self._limit_reward
        if reward is None:
            return {"reward": None, "hit_limit": bool(limit), "reason": limit}
        if _is_finite(reward):
            return {"reward": float(reward), "hit_limit": bool(limit), "reason": limit}
        log.error("Session %s isn't trained: its reward is %r.", self._session.id, reward)
        if limit:
            return {}
        return {"outcome": "aborted", "reason": "the reward is not a finite number"}

    def _policy_error_behind(self, error: BaseException | None) -> str | None:
        """The name of the listed exception that `error` is, or was raised from. A group has to hold nothing else."""
        if error is None:
            return None
        if isinstance(error, self._policy_errors):
            return type(error).__name__
        if isinstance(error, BaseExceptionGroup):
            names = [self._policy_error_behind(each) for each in error.exceptions]
            return names[0] if all(names) else None
        return self._policy_error_behind(error.__cause__)

    async def _watch(self, seconds: float, on_time_limit: Callable[[], object]) -> None:
        try:
            await wait_for_time_limit(self._control, self._session.id, seconds)
            self._is_out_of_time = True
            # The finish makes the agent's requests fail, which is all that can stop a blocking agent.
            await self._finish({"hit_limit": True, "reason": TIME_LIMIT})
        except TokentapeError as failure:
            # The agent is stopped, since nothing else would bound it. That is no time limit, so it isn't scored.
            self._clock_failure = failure
        on_time_limit()

    async def _finish(self, verdict: Json, *, is_brief: bool = False) -> Json:
        verdict = verdict | {"retry": self._retry, "agent_ended_first": self._session._ended_first}
        return await self._control.finish_session(self._session.id, verdict, is_brief=is_brief)


def _as_reason(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()[:_LONGEST_REASON]


def _signals(session: Session) -> Json:
    """Those that are set, with plain numbers in place of booleans and of numpy's or torch's scalars."""
    try:
        signals = {
            "rewards": {name: float(reward) for name, reward in session.rewards.items()},
            "turn_rewards": {turn: float(reward) for turn, reward in session.turn_rewards.items()},
            "untrained": session.untrained,
        }
    except (AttributeError, TypeError, ValueError) as error:
        raise Unacceptable(f"rewards and turn_rewards have to map names to numbers: {error}.") from None
    return {name: value for name, value in signals.items() if value}


def _is_absorbed(error: BaseException | None, limit: str | None) -> bool:
    """A cancellation or an interrupt is always raised on, even at a limit."""
    return bool(limit) and isinstance(error, Exception)


def _exception_classes(policy_errors: PolicyErrors) -> tuple[type[BaseException], ...]:
    listed = [policy_errors] if isinstance(policy_errors, str | type) else policy_errors
    classes = []
    for entry in listed:
        named = resolve(entry, "policy_errors") if isinstance(entry, str) else entry
        if not (isinstance(named, type) and issubclass(named, BaseException)):
            raise TokentapeError("policy_errors takes exception classes, or names such as builtins:KeyError.")
        classes.append(named)
    return tuple(classes)


def _require_finite(name: str, value: float | None) -> None:
    if value is not None and not _is_finite(value):
        raise TokentapeError(f"{name} has to be a finite number, and is {value!r}.")


def _is_finite(value: Any) -> bool:
    try:
        return math.isfinite(value)
    except TypeError:
        return False
