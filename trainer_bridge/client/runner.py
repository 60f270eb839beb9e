"""The one runner: `run_agent` plays an episode, and `Runner` plays groups of them.

`collect_groups`, `supply_feed`, `tokentape run` and the trainers' modules all call these.
"""

import asyncio
import contextlib
import logging
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from recorder.errors import TokentapeError
from recorder.groups import Exclusion, own_exclusion
from recorder.scoring import Scoring
from recorder.terms import GroupState, Outcome
from recorder.threads import cancel_and_wait, gather_or_cancel
from recorder.trajectory import Trajectory, record_of
from trainer_bridge.client.control import NotFound
from trainer_bridge.client.episode import Session, episode_of, is_reward, send_score
from trainer_bridge.client.recorder import Recorder, control_of

log = logging.getLogger("tokentape")

Score = float | Mapping[str, Any] | None

Agent = Callable[[Session, Any], Awaitable[Score]]
"""Plays a task in a session. It returns the reward or a mapping with its parts, or else sets them on the session."""

Scorer = Callable[[Sequence[Trajectory], Any], Awaitable[Sequence[Score]]]
"""Is given a group's sessions that weren't aborted, and their task. It returns a score for each."""

SCORING_DELAYS = (1.0, 5.0, 25.0)
"""The waits before each further try of a scorer that has failed."""

SCORE_TIME_LIMIT = 900.0

_FEWEST_FAILURES = 32
_FAILED_GROUPS = 8


class SessionLost(NotFound):
    """A session was deleted while it was played, or was lost with its replica's disk."""


async def run_agent(recorder: Recorder, agent: Agent, task: Any, /, **options: Any) -> Trajectory:
    """Play one task in a session of its own, and return the trajectory. `options` go to `Recorder.session`.

    The agent is started once a cache has room for it. What it raises is logged, and costs only that session.
    A gateway that refuses or is gone raises here.
    """
    episode = None
    try:
        async with recorder.session(**{"wait_for_room": True, **options}) as session:
            episode = episode_of(session)
            give_score(session, await agent(session, task))
    except Exception:
        if not (episode and (episode.is_lost or episode.is_downloaded)):
            raise
        if episode.is_downloaded:
            log.exception("Session %s is aborted, because its agent raised.", session.id)
    assert episode
    # A gateway without an admin key opens another session under a lost one's id, for a later request.
    if episode.is_lost or (options.get("group") and not session.trajectory.group):
        raise SessionLost(f"The gateway no longer has session {session.id}. It was deleted, or lost with its node.")
    return session.trajectory


def give_score(session: Session, score: Score) -> None:
    """Set on a session what its agent returned. What that leaves out stays as the agent has set it."""
    fields = _fields_of(score)
    for name in Scoring.model_fields:
        if fields.get(name) is not None:
            setattr(session, name, fields[name])
    if mistake := _unknown_field_in(fields):
        log.error("%s. Named rewards go under `rewards`. Session %s doesn't get it.", mistake, session.id)
        if session.reward is None:
            session.abort(mistake)


def _fields_of(score: Score) -> Mapping[str, Any]:
    return score if isinstance(score, Mapping) else {"reward": score}


def _unknown_field_in(fields: Mapping[str, Any]) -> str | None:
    unknown = [name for name in fields if name not in Scoring.model_fields]
    return f"The score has {unknown[0]!r}, and its fields are {', '.join(Scoring.model_fields)}" if unknown else None


def why_left_out(session: Trajectory, awaits_score: bool = False) -> str | None:
    """Say why a finished session doesn't count in its group. None means that it does."""
    if session.outcome is Outcome.ABORTED:
        return session.reason or "aborted"
    exclusion = own_exclusion(record_of(session))
    if awaits_score and exclusion is Exclusion.NO_REWARD:
        return None
    return exclusion and exclusion.replace("_", " ")


class FailuresInARow:
    """Stops a run once `limit` sessions in a row have failed, which `cause_of` tells.

    They are counted in the order in which they began. Failures are quick, so in the order of their ends even a few
    among thousands would all come first.
    """

    def __init__(self, limit: int, cause_of: Callable[[Trajectory], str | None]) -> None:
        self.limit = limit
        self._cause_of = cause_of
        self._begun = 0
        self._causes: dict[int, str] = {}
        self._verdict: str | None = None

    async def count(self, play: Callable[[], Awaitable[Trajectory]], numbers: list[int] | None = None) -> Trajectory:
        """Play a session and return it, unless the run is over. Its number goes to `numbers`, for a later failure."""
        if self._verdict:
            raise TokentapeError(self._verdict)
        self._begun += 1
        number = self._begun
        if numbers is not None:
            numbers.append(number)
        try:
            session = await play()
        except SessionLost as loss:
            self.add(number, str(loss))
            raise
        if cause := self._cause_of(session):
            self.add(number, cause)
        return session

    def add(self, number: int, cause: str) -> None:
        """Count the session of this number as failed, and raise if that ends the run."""
        self._causes[number] = cause
        first = number
        while first - 1 in self._causes:
            first -= 1
        causes: list[str] = []
        while first + len(causes) in self._causes:
            causes.append(self._causes[first + len(causes)])
        if len(causes) >= self.limit and not self._verdict:
            self._verdict = (
                f"{self.limit} sessions in a row were left out, so the run is stopped. {commonest_cause(causes)} "
                "To let more fail, set max_failures_in_a_row."
            )
        if self._verdict:
            raise TokentapeError(self._verdict)


def failure_limit(chosen: Any, group_size: int, in_flight: int = 0) -> int:
    """The `max_failures_in_a_row` that the user has `chosen`, or else one that a few broken tasks don't reach.

    One fault can spoil all the sessions that are `in_flight`, and the next ones, and that is no reason to stop.
    """
    if chosen is None:
        return max(_FEWEST_FAILURES, _FAILED_GROUPS * group_size) + 2 * in_flight
    if not isinstance(chosen, int) or chosen < 1:
        raise TokentapeError(f"max_failures_in_a_row has to be a whole number of at least 1, and is {chosen!r}.")
    return chosen


def commonest_cause(causes: list[str]) -> str:
    """A sentence for an error, about why sessions were left out."""
    cause, times = Counter(causes).most_common(1)[0]
    return f"The commonest cause, {times} times, is: {cause}. The log has the details."


@dataclass(frozen=True, slots=True)
class Plan:
    """One group to play.

    Attributes:
        name: The group's.
        agents: One for each member.
        task: What they are given.
        options: Arguments of `Recorder.session`.
        score: Gives the group its rewards, once its episodes have ended.
        score_time_limit: The seconds that each try of that may take.
        failures: What stops the run when members keep failing. Without it, every group is played.
        feed: The feed for whose room it waits.
    """

    name: str
    agents: Sequence[Agent]
    task: Any
    options: Mapping[str, Any]
    score: Scorer | None = None
    score_time_limit: float | None = SCORE_TIME_LIMIT
    failures: FailuresInARow | None = None
    feed: str | None = None


@dataclass(slots=True)
class Runner:
    """Plays groups, and finishes early ones before it begins late ones.

    Attributes:
        recorder: Where the sessions are opened.
        concurrency: How many agents may run at once.
        retries: How many more times a member is played while its sessions are aborted.
        on_session: Is told of each session that has ended.
        slots: Each agent holds one while it runs.
    """

    recorder: Recorder
    concurrency: int
    retries: int
    on_session: Callable[[Trajectory], object] = lambda _: None
    slots: asyncio.Semaphore = field(init=False)

    def __post_init__(self) -> None:
        if self.concurrency < 1 or self.retries < 0:
            raise TokentapeError("concurrency has to be at least 1, and retries at least 0.")
        self.slots = asyncio.Semaphore(self.concurrency)

    async def run(
        self, plans: AsyncIterator[Plan], on_group: Callable[[Plan, list[Trajectory]], Awaitable[None]] | None = None
    ) -> None:
        """Play each plan, and give `on_group` its sessions. The next is drawn when all members of one have started.

        If nobody waits for each group's sessions, one that is lost ends only its group, and not the run.
        """
        running: set[asyncio.Task[Any]] = set()

        async def next_plan() -> Plan | None:
            drawing = asyncio.ensure_future(anext(plans, None))
            running.add(drawing)
            while not drawing.done():
                await _reap(running)
            return drawing.result()

        async def play(plan: Plan, started: asyncio.Future[None]) -> None:
            try:
                sessions = await self._play_group(plan, started)
            except SessionLost as loss:
                if on_group:
                    raise
                log.warning("%s Its group is given up.", loss)
                started.cancel()  # Its other members never will.
            else:
                if on_group:
                    await on_group(plan, sessions)

        try:
            while plan := await next_plan():
                started = asyncio.get_running_loop().create_future()
                running.add(asyncio.create_task(play(plan, started)))
                while not started.done():
                    await _reap(running, started)
            while running:
                await _reap(running)
        finally:
            await cancel_and_wait(running)

    async def _play_group(self, plan: Plan, started: asyncio.Future[None]) -> list[Trajectory]:
        """All of a group's sessions, member by member, with the state in which the group ended."""
        size = waiting = len(plan.agents)
        options = {**plan.options, "group": plan.name, "group_size": size}
        agents = plan.agents
        if plan.score:  # A reward of their own would let the group reach the feeds unscored.
            options["limit_reward"] = None
            agents = [partial(_leaving_reward_to_scorer, agent) for agent in agents]
        tries: list[list[Trajectory]] = [[] for _ in agents]
        numbers: list[int] = []

        async def play_member(agent: Agent, own_tries: list[Trajectory]) -> None:
            nonlocal waiting
            async with self.slots:
                waiting -= 1
                if not waiting:
                    started.set_result(None)
                play = partial(self._play_with_retries, agent, plan.task, options, own_tries)
                await (plan.failures.count(play, numbers) if plan.failures else play())

        async with self.recorder.group(size, name=plan.name, feed=plan.feed, **plan.options):
            await gather_or_cancel(map(play_member, agents, tries))
            sessions = [session for own_tries in tries for session in own_tries]
            if plan.score:
                sessions = await self._scored(plan, sessions, numbers)
        # The early ones were downloaded while the group was still filling.
        is_incomplete = any(session.group_state is GroupState.INCOMPLETE for session in sessions)
        state = GroupState.INCOMPLETE if is_incomplete else GroupState.COMPLETE
        return [replace(session, group_state=state) for session in sessions]

    async def _scored(self, plan: Plan, sessions: list[Trajectory], numbers: list[int]) -> list[Trajectory]:
        """Store a group's scores, and give its sessions anew. A group whose scoring fails for good is given up."""
        control = control_of(self.recorder)
        survivors = tuple(session for session in sessions if session.outcome is not Outcome.ABORTED)
        try:
            for session, fields in zip(survivors, await _scores_of(plan, survivors), strict=True):
                await send_score(control, session.id, partial(control.score, session.id, fields["reward"]), fields)
        except BaseException as failure:
            for session in survivors:
                with contextlib.suppress(TokentapeError):  # That mustn't hide the failure, or a cancellation.
                    await control.finish_session(session.id, {"interrupted": True}, is_brief=True)
            if not isinstance(failure, Exception):
                raise
            log.exception("The group %s is given up, because it couldn't be scored.", plan.name)
            if plan.failures:
                for number in numbers:
                    plan.failures.add(number, f"its group couldn't be scored: {failure!r}")
        try:
            return await gather_or_cancel(control.trajectory(session.id) for session in sessions)
        except NotFound as loss:
            raise SessionLost(f"A session was deleted, or lost with its node. {loss}") from loss

    async def _play_with_retries(
        self, agent: Agent, task: Any, options: Mapping[str, Any], tries: list[Trajectory]
    ) -> Trajectory:
        while not tries or tries[-1].retried:
            tries.append(await run_agent(self.recorder, agent, task, retry=len(tries) < self.retries, **options))
            self.on_session(tries[-1])
        return tries[-1]


async def _leaving_reward_to_scorer(agent: Agent, session: Session, task: Any) -> None:
    """Play, and keep the agent's own reward as the named reward `agent`, for the scorer to build on."""
    try:
        give_score(session, await agent(session, task))
    finally:
        if is_reward(session.reward):  # A broken one stays, and aborts the session.
            session.rewards = {"agent": session.reward, **session.rewards}
            session.reward = None


async def _scores_of(plan: Plan, sessions: tuple[Trajectory, ...]) -> list[Mapping[str, Any]]:
    """The scores go by the order of the sessions, which a scorer can't change in a tuple.

    All are checked before any is stored, since a reward that stands can't be changed by another try.
    """

    async def try_once() -> list[Mapping[str, Any]]:
        try:
            async with asyncio.timeout(plan.score_time_limit) as deadline:
                scores = await plan.score(sessions, plan.task) if plan.score and sessions else []
        except TimeoutError:
            if not deadline.expired():
                raise
            raise TokentapeError(f"score took over {plan.score_time_limit} seconds. Raise score_time_limit.") from None
        fields = list(map(_fields_of, scores))
        if len(fields) != len(sessions) or not all(is_reward(each.get("reward")) for each in fields):
            raise TokentapeError(f"score has to give a reward for each of {len(sessions)} sessions: {scores!r}.")
        for mistake in filter(None, map(_unknown_field_in, fields)):
            raise TokentapeError(f"{mistake}.")
        return fields

    for delay in SCORING_DELAYS:
        try:
            return await try_once()
        except Exception as failure:
            log.warning("Scoring failed, and is tried again in %g seconds: %r", delay, failure)
            await asyncio.sleep(delay)
    return await try_once()


async def _reap(running: set[asyncio.Task[Any]], *others: asyncio.Future[None]) -> None:
    """Wait until a task or one of `others` is done. Drop the tasks that are, and raise if one failed."""
    await asyncio.wait([*running, *others], return_when=asyncio.FIRST_COMPLETED)
    for task in [task for task in running if task.done()]:
        running.remove(task)
        task.result()
