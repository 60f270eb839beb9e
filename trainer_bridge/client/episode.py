"""A session from the trainer's side: opened, watched for its time limit, and finished by how its agent ended.

Frameworks' own limits truncate a session, by the name of their class or a base class, unless the agent has ended or the
last reply was a helper's. Sessions that are opened one inside another are one episode: the outer one's time limit
truncates both, and a limit that ends the inner one truncates the outer too, unless that still gets a reward.
"""

import asyncio
import contextlib
import logging
import math
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeGuard

from recorder.errors import TokentapeError
from recorder.groups import LARGEST_REWARD
from recorder.lazy import resolve
from recorder.scoring import Signals
from recorder.terms import DEFAULT_POLICY, Outcome, Reason
from recorder.threads import cancel_and_wait
from recorder.trajectory import Trajectory
from trainer_bridge.client.control import Control, Json, NotFound, Unacceptable, other_settings

log = logging.getLogger("tokentape")

PolicyErrors = Iterable[type[BaseException] | str]
"""Exceptions that are the policy's own fault, as classes or as names such as `builtins:KeyError`."""

_FRAMEWORKS_ERRORS = {
    *("MaxTurnsExceeded", "ModelBehaviorError", "ModelRefusalError"),  # openai-agents
    *("GraphRecursionError", "ModelCallLimitExceededError", "ToolCallLimitExceededError"),  # LangGraph and LangChain
    "StructuredOutputError",  # LangChain
    *("UsageLimitExceeded", "ToolRetriesExceeded", "OutputRetriesExceeded"),  # pydantic-ai
    *("LimitsExceeded", "InstanceCallLimitExceededError", "InstanceCostLimitExceededError"),  # (mini-)SWE-agent
    "AgentMaxStepsError",  # smolagents
}
"""The classes with which frameworks give up on a policy. They are known by name, so that none has to be imported."""

TIME_LIMIT = "time_limit"
"""The reason with which a session that ran out of time is finished."""

_STOPPED_SECONDS = 1.0
"""The least time between two readings of a clock that is stopped."""

_LONGEST_REASON = 200
_SAYS_HOW_IT_ENDED = ("agent_failed", "timed_out", "out_of_time", "agent_ended_first")

OtherPolicies = Iterable[str] | Mapping[str, Mapping[str, Any]]
"""The names of the policies that an episode spans besides its own, or for each name its settings."""

_episodes: dict[str, "Episode"] = {}
"""Each open session's episode, by its key. A Session holds only data, so that it can go to another process."""

_innermost: ContextVar["Episode | None"] = ContextVar("tokentape_episode", default=None)
"""The episode whose `with` block is running."""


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
    rewards: dict[str, float] = field(default_factory=dict)
    turn_rewards: dict[str, float] = field(default_factory=dict)
    untrained: list[str] = field(default_factory=list)
    metadata: dict[str, Any] = field(default_factory=dict)
    context_length: int | None = None
    _trajectory: Trajectory | None = field(default=None, init=False, repr=False)
    _abort_reason: str | None = field(default=None, init=False, repr=False)
    _limit: str | None = field(default=None, init=False, repr=False)
    _by_policy: "dict[str, Session]" = field(default_factory=dict, init=False, repr=False, compare=False)

    def __setattr__(self, name: str, value: Any) -> None:
        is_finished = getattr(self, "_trajectory", None) is not None
        if is_finished and name in ("reward", "rewards", "turn_rewards", "untrained"):
            raise TokentapeError(
                f"Session {self.id} was finished when its block ended, so its {name} would be lost. "
                "Set it inside the block, or call recorder.score(session.id, reward=...)."
            )
        object.__setattr__(self, name, value)

    @property
    def trajectory(self) -> Trajectory:
        """Everything that was recorded. It can be read once the `with` block has ended."""
        if self._trajectory is None:
            raise TokentapeError(f"Session {self.id} has no trajectory yet. It arrives when the `with` block ends.")
        return self._trajectory

    def of_policy(self, name: str) -> "Session":
        """The episode's session of one of its `other_policies`. Give it to that policy's agent, and set its `reward`.

        Args:
            name: The policy's.
        """
        if name not in self._by_policy:
            raise TokentapeError(f"The episode has no session of the policy {name!r}. List it in other_policies.")
        return self._by_policy[name]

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

        What the session is asked from now on is a judge's, and isn't trained. The scoring gets a whole time limit of
        its own, and the episode counts even if the gateway restarts under it.
        """
        if episode := _episodes.get(self.api_key):
            episode.has_agent_ended = True
            # Blocking code may hold the loop up until a judge has answered, so the moment is taken here.
            noting = episode.note_agents_end(ended_at=time.monotonic())
            episode.noting_end = asyncio.run_coroutine_threadsafe(noting, episode.loop)


def episode_of(session: Session) -> "Episode":
    """Give this package's own agents the episode of their open session."""
    return _episodes[session.api_key]


class Episode:
    """Takes a session from its creation to its trajectory. `Recorder.session` describes the arguments.

    They may come from a trainer's YAML, so they are checked here, before an episode is spent on a mistake.

    A session that is opened inside another's block is part of the same episode, so a limit that ends one ends both.
    Those of its `other_policies` are opened and finished with it, and share its clock and its aborts too.

    Attributes:
        options: The fields of `POST /sessions` that it was given, and its `other_policies`.
        is_lost: The gateway no longer had the session when it was to be finished or downloaded.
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
        for name, value in ("time_limit", time_limit), ("limit_reward", limit_reward):
            if value is not None and not is_reward(value):
                raise TokentapeError(f"{name} has to be a finite number, and is {value!r}.")
        self.options = options
        self.loop = asyncio.get_running_loop()
        self.is_lost = False
        self._control = control
        self._other_settings = other_settings(options)
        self._others: dict[str, Session] = {}
        self._are_others_open = True
        self._time_limit = time_limit
        self._limit_reward = limit_reward
        self._policy_errors = _exception_classes(policy_errors)
        self._retry = retry
        self._outer = _innermost.get()
        self._is_in_block = False
        self._inner_limit: str | None = None
        self._watching: asyncio.Task[None] | None = None
        self._deadline = asyncio.timeout(None)
        self._is_out_of_time = False
        self._aborted_in_time = False
        self._clock_failure: TokentapeError | None = None
        self._failure: str | None = None
        self.has_agent_ended = False
        self.noting_end: Future[None] | None = None
        self._agent_ended_first: bool | str = "unknown"
        self.agents_turns: dict[str, int | None] = {}
        """How many turns each session had when the agent ended."""

    @contextlib.asynccontextmanager
    async def playing(self) -> AsyncIterator[Session]:
        """Give the session for a block, which is cancelled at the time limit."""
        await self._open()
        try:
            async with self._deadline:
                with self.block():
                    yield self._session
        except BaseException as error:
            if not await self._close(error):
                raise
        else:
            await self._close(None)

    async def _open(self) -> None:
        shared = {"episode": secrets.token_hex(12)} if self._other_settings else {}
        self._session = await self._create(self.options, shared)
        try:
            for name, settings in self._other_settings.items():
                self._others[name] = await self._create(_without(settings, "feed", "limit_reward"), shared)
        except BaseException:
            with contextlib.suppress(TokentapeError):
                await self._finish({"interrupted": True}, is_brief=True)
            raise
        for session in self._sessions:
            _episodes[session.api_key] = self
            if self._others:
                session._by_policy = {self.options.get("policy", DEFAULT_POLICY): self._session, **self._others}
        if self._time_limit is not None:
            self._watching = asyncio.create_task(self._watch())

    @property
    def is_downloaded(self) -> bool:
        """Whether the episode was finished, and has its trajectories."""
        return all(session._trajectory is not None for session in self._sessions)

    @property
    def _sessions(self) -> list[Session]:
        return [self._session, *self._others.values()]

    @property
    def _abort_reason(self) -> str | None:
        return next((each._abort_reason for each in self._sessions if each._abort_reason is not None), None)

    async def _create(self, settings: Mapping[str, Any], metadata: Json) -> Session:
        options = _without(settings, "other_policies")
        if metadata:
            options["metadata"] = {**options.get("metadata", {}), **metadata}
        created = await self._control.create_session(options)
        return Session(
            created["id"], created["base_url"], created["api_key"], context_length=created.get("context_length")
        )

    @contextlib.contextmanager
    def block(self) -> Iterator[None]:
        """Mark the caller's own code, in which it may open further sessions."""
        _innermost.set(self)
        self._is_in_block = True
        try:
            yield
        finally:
            self._is_in_block = False  # A task that was started in it may live on, and play other episodes.
            _innermost.set(self._outer)

    def hand_over_time_limit(self) -> float | None:
        """Stop watching the time limit and give it, for an agent that charges only some of its work to it."""
        if self._watching:
            self._watching.cancel()
        seconds, self._time_limit, self._watching = self._time_limit, None, None
        return seconds

    async def ends_in_time(self, work: Coroutine[Any, Any, object], seconds: float | None) -> bool:
        """Run a part of the agent's work for so many seconds of the session's clock. If they run out, cancel it."""
        if seconds is None:
            await work
            return True
        working = asyncio.create_task(work)
        running_out = asyncio.create_task(self._wait_for(seconds))
        try:
            await asyncio.wait([working, running_out], return_when=asyncio.FIRST_COMPLETED)
            if working.done():
                working.result()
                return True
            running_out.result()
            return False
        finally:
            await cancel_and_wait([working, running_out])

    async def run_out_of_time(self) -> None:
        """Settle the outcome before the agent is stopped, after which the gateway would see only hang-ups.

        The agent's requests fail from now on, which is all that can stop a blocking agent. Its reward comes later.
        """
        self._is_out_of_time = True
        out_of_time = {"hit_limit": True, "out_of_time": True, "reason": TIME_LIMIT}
        self._aborted_in_time = self._abort_reason is not None
        await self._finish(self._verdict(TIME_LIMIT) if self._aborted_in_time else out_of_time)

    async def note_agents_end(self, ended_at: float | None = None) -> None:
        """Do what `Session.agent_ended` does, and return once the gateway has answered."""
        self.has_agent_ended = True
        if self._watching and not self._is_out_of_time and self._session.api_key in _episodes:
            self._watching.cancel()
            self._watching = asyncio.create_task(self._watch())
        ends = {
            each.id: await self._control.agents_end(each.id, time.monotonic() - ended_at if ended_at else 0)
            for each in self._sessions
        }
        self._agent_ended_first = all(end["agent_ended_first"] for end in ends.values())
        self.agents_turns = {session_id: end.get("agents_turns") for session_id, end in ends.items()}

    def leave_to_gateway(self, failure: str) -> None:
        """Say that the agent failed, without raising. It counts only if the gateway saw the policy bring that about."""
        self._failure = _as_reason(failure)

    async def clock(self) -> Json:
        """Read the first session's clock, as `GET /sessions/{id}/clock` gives it."""
        return await self._control.json(f"/sessions/{self._session.id}/clock")

    async def _close(self, error: BaseException | None) -> bool:
        """Finish the session and fetch its trajectory. `error` is what the agent raised, if anything.

        Returns True if the error only meant that the policy ran into a limit, so that it is to go no further.
        """
        for session in self._sessions:
            _episodes.pop(session.api_key, None)
        if self._watching:
            self._watching.cancel()
        if self._clock_failure and not _is_interruption(error):
            self.is_lost = isinstance(self._clock_failure, NotFound)
            raise self._clock_failure
        if self.noting_end and not (self.noting_end.done() or _is_interruption(error)):
            try:
                await asyncio.wait([asyncio.wrap_future(self.noting_end)])
            except asyncio.CancelledError:
                await self._end(error)  # The episode was over, so its verdict is still sent.
                raise
        if not self._outer:
            return await self._end(error)
        ending = asyncio.create_task(self._end(error))
        try:
            return await asyncio.shield(ending)
        except asyncio.CancelledError:
            if not self._has_outer_run_out():  # That may happen just now, and is no reason to stop halfway.
                ending.cancel()
            await asyncio.gather(ending, return_exceptions=True)
            raise

    async def _end(self, error: BaseException | None) -> bool:
        limit = self._limit_behind(error)
        try:
            if limit in _FRAMEWORKS_ERRORS and await self._has_ended_on_a_helper():
                limit = None
            if error and not limit:
                limit = await self._report_failure(error)
            if limit or not error:
                verdict = self._verdict(limit)
                signals = _signals_of(self._session)
                await send_score(self._control, self._session.id, lambda some: self._finish(verdict | some), signals)
                for name, other in self._others.items():
                    await self._score_other(name, other, is_limited=bool(limit or other._limit or self._session._limit))
            for session in self._sessions:
                session._trajectory = await self._control.trajectory(session.id)
        except Exception as failure:
            self.is_lost = isinstance(failure, NotFound)
            if error is None or _is_absorbed(error, limit):
                raise
            # The agent's own error is on its way to the caller, and this one must not hide it.
            log.error("Session %s couldn't be finished. %s", self._session.id, failure)
        if self._outer and _is_absorbed(error, limit):
            self._outer._inner_limit = limit
        return _is_absorbed(error, limit)

    def _limit_behind(self, error: BaseException | None) -> str | None:
        """The limit of the policy's that ended the block, if one did."""
        if self._is_out_of_time:
            # An agent that keeps its own time limit goes on to score what the policy has done by then.
            is_scoring_cut_short = self.has_agent_ended and _is_interruption(error) and not self._time_limit
            return None if is_scoring_cut_short else TIME_LIMIT
        if error and self._has_outer_run_out():
            return TIME_LIMIT
        if error:
            return self._policy_error_behind(error)
        if self._session.reward is None and self._abort_reason is None:
            return self._inner_limit  # It skipped the code that would have set the reward.
        return None

    async def _has_ended_on_a_helper(self) -> bool:
        turns = (await self._control.trajectory(self._session.id)).tree
        return next((turn.is_helpers for turn in reversed(turns)), False)

    def _has_outer_run_out(self) -> bool:
        outer = self._outer
        return bool(outer and outer._is_in_block and (outer._is_out_of_time or outer._has_outer_run_out()))

    def _policy_error_behind(self, error: BaseException | None) -> str | None:
        """The name of the listed exception that `error` is, or was raised from. A group has to hold nothing else."""
        if error is None:
            return None
        is_frameworks = any(kind.__name__ in _FRAMEWORKS_ERRORS for kind in type(error).__mro__)
        # Once the agent has ended, the framework that gives up is a judge's.
        if isinstance(error, self._policy_errors) or (is_frameworks and not self.has_agent_ended):
            return type(error).__name__
        if isinstance(error, BaseExceptionGroup):
            names = [self._policy_error_behind(each) for each in error.exceptions]
            return names[0] if all(names) else None
        return self._policy_error_behind(error.__cause__)

    async def _report_failure(self, error: BaseException) -> str | None:
        """Finish the session of an agent that raised, and return the limit that it ran into, if any.

        Each SDK and harness fails at a limit in its own way, so only the gateway can tell.
        """
        reason = _as_reason(f"{type(error).__name__}: {error}")
        if _is_interruption(error):
            has_reason = str(error) and not self._is_out_of_time
            await self._finish({"interrupted": True, "reason": reason if has_reason else None}, is_brief=True)
            return None
        failure = {"agent_failed": True, "timed_out": isinstance(error, TimeoutError), "reason": reason}
        finished = await self._finish(failure)
        if finished["outcome"] != Outcome.TRUNCATED:
            return None
        limit = str(finished["reason"])
        log.warning(
            "Session %s is truncated (%s) and scored. Its agent raised:", self._session.id, limit, exc_info=error
        )
        return limit

    def _verdict(self, limit: str | None) -> Json:
        session = self._session
        if self._abort_reason is not None and (self._aborted_in_time or not limit):
            return {"outcome": "aborted", "reason": self._abort_reason}
        verdict: Json = {"agent_failed": True, "reason": self._failure}
        if limit or self._failure is None:
            limit = limit or session._limit
            verdict = {"hit_limit": bool(limit), "reason": limit}
        for each in self._sessions:
            if each.reward is not None and not is_reward(each.reward):
                log.error("Session %s has the reward %r, which can't be trained.", each.id, each.reward)
                if not limit:
                    return {"outcome": "aborted", "reason": "the reward is not a finite number"}
        if is_reward(session.reward):
            return verdict | {"reward": float(session.reward)}
        return verdict | {"reward": self._limit_reward if limit else None}

    async def _watch(self) -> None:
        try:
            await self._wait_for(self._time_limit or 0)
            await self.run_out_of_time()
        except TokentapeError as failure:
            self._clock_failure = failure  # The agent is stopped all the same, since nothing else would bound it.
        self._deadline.reschedule(0)

    async def _wait_for(self, seconds: float) -> None:
        """Return when the episode has been charged `seconds` from now on. The gateway says which time isn't charged."""
        uncharged, is_stopped = await self._read_clocks()
        while seconds > 0:
            earlier, began = uncharged, time.monotonic()
            await asyncio.sleep(max(seconds, _STOPPED_SECONDS) if is_stopped else seconds)
            slept = time.monotonic() - began
            uncharged, is_stopped = await self._read_clocks()
            # The wait for the gateway's answer is never charged, even if the gateway doesn't know that it was away.
            seconds -= min(slept, max(0.0, time.monotonic() - began - (uncharged - earlier)))

    async def _read_clocks(self) -> tuple[float, bool]:
        """The seconds that the sessions are spared, which add up, and whether those are growing right now."""
        try:
            clocks = [await self._control.json(f"/sessions/{each.id}/clock") for each in self._sessions]
        except TokentapeError as failure:
            self._clock_failure = failure  # That is no time limit, so it isn't scored, whatever the agent makes of it.
            raise
        return sum(clock["uncharged_seconds"] for clock in clocks), any(clock["is_stopped"] for clock in clocks)

    async def _finish(self, verdict: Json, *, is_brief: bool = False) -> Json:
        verdict = verdict | {"retry": self._retry, "agent_ended_first": self._agent_ended_first}
        verdict["agents_turns"] = self.agents_turns.get(self._session.id)
        for_others = None
        if self._others and self._are_others_open and not (verdict.get("outcome") or verdict.get("interrupted")):
            verdict, for_others = await self._judged_together(verdict)
        finished = await self._control.finish_session(self._session.id, verdict, is_brief=is_brief)
        finished = for_others or finished
        if self._are_others_open or verdict.get("interrupted"):
            self._are_others_open = False
            for other in self._others.values():
                following = _following(verdict, finished, other) | {"agents_turns": self.agents_turns.get(other.id)}
                await self._control.finish_session(other.id, following, is_brief=is_brief)
        return finished

    async def _judged_together(self, verdict: Json) -> tuple[Json, Json | None]:
        """The verdict for the first session, and how the episode ended if that session's outcome won't show it.

        A fault that any session met aborts them all. Any policy's flaw may explain why the agent failed. A policy that
        was never asked aborts only its own session, or the others would escape their scores.
        """
        asked = {name: verdict[name] for name in _SAYS_HOW_IT_ENDED if name in verdict} | {"dry_run": True}
        others = [await self._control.json(f"/sessions/{each.id}/finish", asked) for each in self._others.values()]
        aborts = [each["reason"] for each in others if each["outcome"] == Outcome.ABORTED]
        if faults := [reason for reason in aborts if reason not in (Reason.NO_TRAINED_TOKENS, Reason.AGENT_FAILED)]:
            return verdict | {"outcome": "aborted", "reason": faults[0]}, None
        flaws = [each["reason"] for each in others if each["outcome"] == Outcome.TRUNCATED]
        if flaws and verdict.get("agent_failed"):
            verdict = verdict | {"agent_failed": False, "hit_limit": True, "reason": flaws[0]}
        first = await self._control.json(f"/sessions/{self._session.id}/finish", verdict | {"dry_run": True})
        if first["reason"] != Reason.NO_TRAINED_TOKENS or len(aborts) == len(others):
            return verdict, None
        outcome = Outcome.TRUNCATED if verdict.get("hit_limit") else Outcome.COMPLETED
        return verdict | {"retry": False}, {"outcome": outcome, "reason": verdict.get("reason")}

    async def _score_other(self, name: str, session: Session, is_limited: bool) -> None:
        limit_reward = self._other_settings[name].get("limit_reward", self._limit_reward or 0.0)
        reward = session.reward if is_reward(session.reward) else limit_reward if is_limited else None
        await send_score(
            self._control, session.id, partial(self._control.score, session.id, reward), _signals_of(session)
        )


def _following(verdict: Json, finished: Json, other: Session) -> Json:
    """The finish of another policy's session, once the episode's own has been `finished` with `verdict`."""
    if verdict.get("interrupted"):
        return {"interrupted": True}
    if finished["outcome"] == Outcome.ABORTED:
        return {"outcome": "aborted", "reason": finished["reason"], "retry": verdict["retry"]}
    is_ended_early = verdict.get("hit_limit") or verdict.get("agent_failed")
    limit = finished["reason"] if is_ended_early else other._limit
    return {"hit_limit": bool(limit), "reason": limit, "agent_ended_first": verdict["agent_ended_first"]}


def _signals_of(session: Session) -> Json:
    return {name: getattr(session, name) for name in Signals.model_fields}


def _as_reason(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()[:_LONGEST_REASON]


async def send_score(
    control: Control, session_id: str, send: Callable[[Json], Awaitable[object]], given: Mapping[str, Any]
) -> None:
    """Call `send`, which gives a session its reward, with as many of the `given` signals as the gateway takes.

    They depend on what the policy did, and often quote it. It mustn't escape its reward by spoiling one.
    """
    signals = plain_signals(given)
    with contextlib.suppress(Unacceptable):
        await send(signals)
        return
    trajectory = await control.trajectory(session_id)
    known = {name for turn in trajectory.turns for name in (turn.id, turn.reply_id)}
    if unknown := {*signals["untrained"], *signals["turn_rewards"]} - known:
        log.error("Session %s has no turn %s, and is scored without that signal.", session_id, min(unknown))
    signals["untrained"] = [turn for turn in signals["untrained"] if turn in known]
    signals["turn_rewards"] = {turn: reward for turn, reward in signals["turn_rewards"].items() if turn in known}
    for name in ("metadata", "rewards", "turn_rewards", "untrained"):
        try:
            await send(signals)
            return
        except Unacceptable as refusal:
            if signals.pop(name):
                log.error("Session %s is scored without its %s. %s", session_id, name, refusal)
    await send({})


def plain_signals(given: Mapping[str, Any]) -> Json:
    """The four signals, as the gateway takes them."""
    untrained = given.get("untrained")
    if isinstance(untrained, str) or not isinstance(untrained, Iterable):
        untrained = [untrained]
    return {
        "rewards": _numbers(given.get("rewards")),
        "turn_rewards": _numbers(given.get("turn_rewards")),
        "untrained": [turn for turn in untrained if isinstance(turn, str)],
        "metadata": given.get("metadata"),
    }


def _numbers(rewards: object) -> dict[str, float]:
    """Those that are rewards, with plain numbers in place of booleans and of numpy's or torch's scalars."""
    if not isinstance(rewards, Mapping):
        return {}
    return {str(name): float(reward) for name, reward in rewards.items() if is_reward(reward)}


def _is_interruption(error: BaseException | None) -> bool:
    return error is not None and not isinstance(error, Exception)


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


def _without(settings: Mapping[str, Any], *names: str) -> Json:
    return {name: value for name, value in settings.items() if name not in names}


def is_reward(value: Any) -> TypeGuard[float]:
    """Whether a value is a number that can be trained."""
    try:
        return math.fabs(value) <= LARGEST_REWARD
    except (TypeError, ValueError, OverflowError):
        return False
