"""The one runner: `run_agent` plays an episode, and `Runner` plays groups of them.

`collect_groups`, `supply_feed`, `tokentape run` and the trainers' modules all call these.
"""

import asyncio
import contextlib
import logging
import secrets
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from rich.console import Console
from rich.progress import Progress

from gateway.options import Scoring
from recorder.errors import TokentapeError
from recorder.groups import Exclusion, GroupRules, own_exclusion
from recorder.terms import GroupState, Outcome
from recorder.trajectory import Trajectory, record_of
from trainer_bridge.client.control import NotFound
from trainer_bridge.client.episode import Session, episode_of, is_reward, send_score
from trainer_bridge.client.recorder import Recorder, control_of
from trainer_bridge.client.tasks import cancel_and_wait, gather_or_cancel
from trainer_bridge.groups import Group, group_of

log = logging.getLogger("tokentape")

Score = float | Mapping[str, Any] | None

Agent = Callable[[Session, Any], Awaitable[Score]]
"""Plays a task in a session. It returns the reward or a mapping with its parts, or else sets them on the session."""

Scorer = Callable[[Sequence[Trajectory], Any], Awaitable[Sequence[Score]]]
"""Is given a group's sessions that weren't aborted, and their task. It returns a score for each."""

SCORING_DELAYS = (1.0, 5.0, 25.0)
"""The waits before each further try of a scorer that has failed."""

_PER_TASK = ("task", "metadata")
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
    fields = score if isinstance(score, Mapping) else {"reward": score}
    for name in Scoring.model_fields:
        if fields.get(name) is not None:
            setattr(session, name, fields[name])
    if unknown := [name for name in fields if name not in Scoring.model_fields]:
        mistake = f"The score has {unknown[0]!r}, and its fields are {', '.join(Scoring.model_fields)}"
        log.error("%s. Named rewards go under `rewards`. Session %s doesn't get it.", mistake, session.id)
        if session.reward is None:
            session.abort(mistake)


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

    async def count(self, play: Callable[[], Awaitable[Trajectory]]) -> Trajectory:
        """Play a session and return it, unless the run is over."""
        if self._verdict:
            raise TokentapeError(self._verdict)
        self._begun += 1
        number = self._begun
        try:
            session = await play()
        except SessionLost as loss:
            self._add(number, str(loss))
            raise
        if cause := self._cause_of(session):
            self._add(number, cause)
        return session

    def _add(self, number: int, cause: str) -> None:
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
    """One group to play: its `name`, an agent for each member, their `task`, and arguments of `Recorder.session`."""

    name: str
    agents: Sequence[Agent]
    task: Any
    options: Mapping[str, Any]


@dataclass(slots=True)
class Runner:
    """Plays groups, and finishes early ones before it begins late ones.

    Attributes:
        recorder: Where the sessions are opened.
        concurrency: How many agents may run at once.
        retries: How many more times a member is played while its sessions are aborted.
        failures: What stops the run when members keep failing. Without it, every group is played.
        feed: The feed for whose room each group waits. A lost session then ends only its group, and not the run.
        on_session: Is told of each session that has ended.
        score: Gives each group its rewards, once its episodes have ended.
    """

    recorder: Recorder
    concurrency: int
    retries: int
    failures: FailuresInARow | None = None
    feed: str | None = None
    on_session: Callable[[Trajectory], object] = lambda _: None
    score: Scorer | None = None
    _slots: asyncio.Semaphore = field(init=False)
    _unscored_in_a_row: int = field(default=0, init=False)

    def __post_init__(self) -> None:
        if self.concurrency < 1 or self.retries < 0:
            raise TokentapeError("concurrency has to be at least 1, and retries at least 0.")
        self._slots = asyncio.Semaphore(self.concurrency)

    async def longest_first(self, plans: Sequence[Plan]) -> list[Plan]:
        """Order plans by what the store has of their tasks, so that no long episode begins last and ends alone."""
        tasks = [task for plan in plans if isinstance(task := plan.options.get("task"), str)]
        seconds = await control_of(self.recorder).task_lengths(tasks) if len(tasks) > 1 else {}
        return sorted(plans, key=lambda plan: -seconds.get(str(plan.options.get("task")), 0))

    async def run(
        self, plans: Iterable[Plan], on_group: Callable[[Plan, list[Trajectory]], Awaitable[None]] | None = None
    ) -> None:
        """Play each plan, and give `on_group` its sessions. The next is drawn when all members of one have started."""
        running: set[asyncio.Task[None]] = set()

        async def play(plan: Plan, started: asyncio.Future[None]) -> None:
            try:
                sessions = await self._play_group(plan, started)
            except SessionLost as loss:
                if not self.feed:
                    raise
                log.warning("%s Its group is given up.", loss)
                started.cancel()  # Its other members never will.
            else:
                if on_group:
                    await on_group(plan, sessions)

        try:
            for plan in plans:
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
        if self.score:  # A reward of their own would let the group reach the feeds unscored.
            options["limit_reward"] = None
            agents = [partial(_leaving_reward_to_scorer, agent) for agent in agents]
        tries: list[list[Trajectory]] = [[] for _ in plan.agents]

        async def play_member(agent: Agent, own_tries: list[Trajectory]) -> None:
            nonlocal waiting
            async with self._slots:
                waiting -= 1
                if not waiting:
                    started.set_result(None)
                play = partial(self._play_with_retries, agent, plan.task, options, own_tries)
                await (self.failures.count(play) if self.failures else play())

        async with self.recorder.group(size, name=plan.name, feed=self.feed, **plan.options):
            await gather_or_cancel(map(play_member, agents, tries))
            sessions = [session for own_tries in tries for session in own_tries]
            if self.score:
                try:
                    sessions = await self._scored(self.score, plan, sessions)
                except NotFound as loss:
                    raise SessionLost(f"A session was deleted, or lost with its node. {loss}") from loss
        # The early ones were downloaded while the group was still filling.
        is_incomplete = any(session.group_state is GroupState.INCOMPLETE for session in sessions)
        state = GroupState.INCOMPLETE if is_incomplete else GroupState.COMPLETE
        return [replace(session, group_state=state) for session in sessions]

    async def _scored(self, score: Scorer, plan: Plan, sessions: list[Trajectory]) -> list[Trajectory]:
        """Store a group's scores, and give its sessions anew. A group whose scoring fails for good is given up."""
        control = control_of(self.recorder)
        survivors = [session for session in sessions if session.outcome is not Outcome.ABORTED]
        try:
            for session, fields in zip(survivors, await _scores_of(score, survivors, plan.task), strict=True):
                await send_score(control, session.id, partial(control.score, session.id, fields["reward"]), fields)
            self._unscored_in_a_row = 0
        except BaseException as failure:
            for session in survivors:
                with contextlib.suppress(TokentapeError):  # That mustn't hide the failure, or a cancellation.
                    await control.finish_session(session.id, {"interrupted": True}, is_brief=True)
            if not isinstance(failure, Exception):
                raise
            log.exception("The group %s is given up, because it couldn't be scored.", plan.name)
            self._unscored_in_a_row += 1
            if self.failures and self._unscored_in_a_row >= _FAILED_GROUPS:
                raise TokentapeError(f"{_FAILED_GROUPS} groups in a row couldn't be scored: {failure!r}") from failure
        return await gather_or_cancel(control.trajectory(session.id) for session in sessions)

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


async def _scores_of(score: Scorer, sessions: list[Trajectory], task: Any) -> list[dict[str, Any]]:
    """All are checked before any is stored, since a reward that stands can't be changed by another try."""

    async def try_once() -> list[dict[str, Any]]:
        scores = await score(tuple(sessions), task) if sessions else []  # The scores go by this order, so it is fixed.
        fields: list[dict[str, Any]] = [
            dict(each) if isinstance(each, Mapping) else {"reward": each} for each in scores
        ]
        if len(fields) != len(sessions) or not all(is_reward(each.get("reward")) for each in fields):
            raise TokentapeError(f"score has to give a reward for each of {len(sessions)} sessions: {scores!r}.")
        if unknown := [name for each in fields for name in each if name not in Scoring.model_fields]:
            raise TokentapeError(f"The score has {unknown[0]!r}, and its fields are {', '.join(Scoring.model_fields)}.")
        return fields

    for delay in SCORING_DELAYS:
        try:
            return await try_once()
        except Exception as failure:
            log.warning("Scoring failed, and is tried again in %g seconds: %r", delay, failure)
            await asyncio.sleep(delay)
    return await try_once()


async def _reap(running: set[asyncio.Task[None]], *others: asyncio.Future[None]) -> None:
    """Wait until a task or one of `others` is done. Drop the tasks that are, and raise if one failed."""
    await asyncio.wait([*running, *others], return_when=asyncio.FIRST_COMPLETED)
    for task in [task for task in running if task.done()]:
        running.remove(task)
        task.result()


async def collect_groups(
    recorder: Recorder,
    agent: Agent,
    tasks: Iterable[Any],
    *,
    group_size: int,
    concurrency: int = 64,
    retries: int = 0,
    progress: bool = True,
    score: Scorer | None = None,
    **session: Any,
) -> list[Group]:
    """Run an agent several times on each task, and return one group for each task, in their order.

    An agent that raises costs only its own session, which is aborted and left out of its group.

    Args:
        recorder: Where the sessions are opened.
        agent: An async function of a session and a task, which returns the reward.
        tasks: Anything that the agent understands. Each is passed to it as it is.
        group_size: How many sessions each task gets.
        concurrency: How many agents may run at once.
        retries: How many more times a member is sampled while its sessions are aborted.
        progress: Whether to show a progress bar on standard error.
        score: An async function of a group's trajectories and its task, which returns a reward for each. It runs once
            the episodes have ended, and is tried again if it fails. The agent's own reward is then `rewards["agent"]`.
        **session: Arguments for `Recorder.session`, such as `time_limit` and `sampling`. `task` and `metadata` may be
            functions, which are called with each task.
    """
    plans = list(_plans(agent, tasks, group_size, session))
    groups: dict[str, Group] = {}

    async def keep(plan: Plan, sessions: list[Trajectory]) -> None:
        groups[plan.name] = group_of(sessions, GroupRules(awaits_rewards=False))

    with Progress(console=Console(stderr=True), disable=not progress, transient=True) as bar:
        counter = bar.add_task("Sessions", total=len(plans) * group_size)
        runner = Runner(
            recorder,
            concurrency,
            retries,
            on_session=lambda ended: bar.advance(counter, not ended.retried),
            score=score,
        )
        await runner.run(await runner.longest_first(plans), keep)
    return [groups[plan.name] for plan in plans]


async def supply_feed(
    recorder: Recorder,
    agent: Agent,
    tasks: Iterable[Any],
    *,
    feed: str,
    group_size: int,
    concurrency: int = 64,
    retries: int = 0,
    max_failures_in_a_row: int | None = None,
    score: Scorer | None = None,
    **session: Any,
) -> None:
    """Sample a group for each task, no faster than a feed's `ahead` allows, and return when the tasks run out.

    At most one task is drawn before it can be started, and no group is kept, so `tasks` may be endless. A group that
    is lost with its node is passed over. It raises if many sessions in a row are lost or don't count, since the
    trainer would otherwise wait for ever.

    Args:
        recorder: Where the sessions are opened.
        agent: An async function of a session and a task, which returns the reward.
        tasks: Anything that the agent understands. Each is passed to it as it is.
        feed: The name of the feed to wait for. Every feed gets the groups.
        group_size: How many sessions each task gets.
        concurrency: How many agents may run at once.
        retries: How many more times a member is sampled while its sessions are aborted.
        max_failures_in_a_row: How many that takes. By default, twice `concurrency` more than under a trainer.
        score: Scores each group, as for `collect_groups`.
        **session: Arguments for `Recorder.session`, as for `collect_groups`.
    """
    failures = FailuresInARow(
        failure_limit(max_failures_in_a_row, group_size, concurrency), partial(why_left_out, awaits_score=bool(score))
    )
    runner = Runner(recorder, concurrency, retries, failures, feed, score=score)
    await runner.run(_plans(agent, tasks, group_size, session))


def _plans(agent: Agent, tasks: Iterable[Any], group_size: int, options: Mapping[str, Any]) -> Iterator[Plan]:
    if group_size < 1:
        raise TokentapeError("group_size has to be at least 1.")
    run_id = secrets.token_hex(6)
    for number, task in enumerate(tasks):
        own = {name: options[name](task) for name in _PER_TASK if callable(options.get(name))}
        yield Plan(f"{run_id}-{number}", [agent] * group_size, task, {**options, **own})
