"""The rollout side of a run: `collect_groups` for one batch, and `supply_feed` for all that a trainer takes."""

import asyncio
import contextlib
import copy
import itertools
import secrets
from collections import Counter, defaultdict
from collections.abc import AsyncGenerator, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Never
from urllib.parse import quote

from rich.console import Console
from rich.progress import Progress

from recorder.errors import TokentapeError
from recorder.groups import GroupRules
from recorder.terms import DEFAULT_POLICY, Split
from recorder.threads import each_of, gather_or_cancel
from recorder.trajectory import Trajectory
from trainer_bridge.client.control import LONG_POLL_SECONDS, Control, Json, other_settings
from trainer_bridge.client.environments import Cursor, Dealer, Environment, Tasks, name_of
from trainer_bridge.client.episode import is_reward
from trainer_bridge.client.recorder import Recorder, control_of
from trainer_bridge.client.runner import (
    SCORE_TIME_LIMIT,
    Agent,
    FailuresInARow,
    Plan,
    Runner,
    Scorer,
    failure_limit,
    why_left_out,
)
from trainer_bridge.groups import Group, group_of

Environments = Environment | Iterable[Environment]

_PER_TASK = ("task", "metadata")
_TASKS_IN_A_CALL = 500


async def collect_groups(
    recorder: Recorder,
    agent: Agent | Environments,
    tasks: Tasks | None = None,
    *,
    group_size: int | None = None,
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
        agent: An async function of a session and a task, which returns the reward. In place of it and `tasks`, give
            one or several `Environment`s. The arguments below are then the defaults for their settings.
        tasks: Anything that the agent understands. Each is passed to it as it is.
        group_size: How many sessions each task gets.
        concurrency: How many agents may run at once.
        retries: How many more times a member is sampled while its sessions are aborted.
        progress: Whether to show a progress bar on standard error.
        score: An async function of a group's trajectories and its task, which returns a reward for each. It runs once
            the episodes have ended, and is tried again if it fails. The agent's own reward is then `rewards["agent"]`.
        **session: Arguments for `Recorder.session`, such as `time_limit` and `sampling`. `task` and `metadata` may be
            functions, which are called with each task. `score_time_limit` has the seconds for each try of `score`: 900
            by default, and None for no limit.
    """
    if callable(agent):
        plans = [plan async for plan in _agents_plans(agent, tasks, group_size, score, session)]
    else:
        plans = []
        for environment in _completed(agent, tasks, group_size, score, session):
            if environment.curriculum or environment.every or environment.epochs not in (1, "auto"):
                raise TokentapeError(f"{environment.name!r} has epochs, a curriculum or `every`. Use supply_feed.")
            plans += [
                _environments_plan(secrets.token_hex(8), environment, task) async for task in each_of(environment.tasks)
            ]
    groups: dict[str, Group] = {}

    async def keep(plan: Plan, sessions: list[Trajectory]) -> None:
        groups[plan.name] = group_of(sessions, GroupRules(awaits_rewards=False))

    with Progress(console=Console(stderr=True), disable=not progress, transient=True) as bar:
        counter = bar.add_task("Sessions", total=sum(len(plan.agents) for plan in plans))
        runner = Runner(recorder, concurrency, retries, on_session=lambda end: bar.advance(counter, not end.retried))
        await runner.run(each_of(await _longest_first(control_of(recorder), plans)), keep)
    return [groups[plan.name] for plan in plans]


async def supply_feed(
    recorder: Recorder,
    agent: Agent | Environments,
    tasks: Tasks | None = None,
    *,
    feed: str,
    group_size: int | None = None,
    concurrency: int = 64,
    retries: int = 0,
    max_failures_in_a_row: int | None = None,
    score: Scorer | None = None,
    **session: Any,
) -> None:
    """Sample a group for each task, no faster than a feed allows, and return when the training tasks run out.

    Given `Environment`s, it draws from them by weight, goes on from their saved place, and plays again a task whose
    group the feed has lost. With a scheduled evaluation among them, it runs until it is cancelled. A bare agent's
    tasks are all played by each call, since a second call with the same ones can't be told from a restart.

    No group is kept, so the tasks may be endless. It raises if many sessions of one environment in a row are lost or
    don't count, since the trainer would otherwise wait for ever, or go on without that environment.

    Args:
        recorder: Where the sessions are opened.
        agent: One or several `Environment`s, or an agent, as for `collect_groups`.
        tasks: That agent's tasks.
        feed: The name of the feed to wait for. Every feed gets the groups.
        group_size: How many sessions each task gets.
        concurrency: How many agents may run at once. An evaluation under a `policy` of its own gets as many more.
        retries: How many more times a member is sampled while its sessions are aborted.
        max_failures_in_a_row: How many that takes. By default, twice `concurrency` more than under a trainer.
        score: Scores each group, as for `collect_groups`.
        **session: Arguments for `Recorder.session`, as for `collect_groups`.
    """

    def failures_for(size: int | None, scorer: Scorer | None) -> FailuresInARow:
        limit = failure_limit(max_failures_in_a_row, size or 1, concurrency)
        return FailuresInARow(limit, partial(why_left_out, awaits_score=bool(scorer)))

    runner = Runner(recorder, concurrency, retries)
    if callable(agent):
        in_a_row = failures_for(group_size, score)
        plans = _agents_plans(agent, tasks, group_size, score, session)
        await runner.run(replace(plan, failures=in_a_row, feed=feed) async for plan in plans)
        return
    environments = _completed(agent, tasks, group_size, score, session)
    failures = {each.name: failures_for(each.group_size, each.score) for each in environments}
    await _Producer(runner, feed, failures).run(environments)


class _Producer:
    """Plays environments for a feed: those for training by their weights, and each evaluation when it is due."""

    def __init__(self, runner: Runner, feed: str, failures: Mapping[str, FailuresInARow]) -> None:
        self._runners: defaultdict[str, Runner] = defaultdict(lambda: replace(runner))
        """By policy, since the agents of one that is paused keep their slots."""
        self._control = control_of(runner.recorder)
        self._feed = feed
        self._failures = failures

    async def run(self, environments: list[Environment]) -> None:
        evaluations = [each for each in environments if each.session.get("split") == Split.EVAL]
        training = [Cursor(each) for each in environments if each not in evaluations]
        if unscheduled := [each.name for each in evaluations if not each.every]:
            raise TokentapeError(f"The evaluation {unscheduled[0]!r} needs `every`, or else collect_groups.")
        try:
            for evaluation in evaluations:  # Before the trainer gets a group, and so before its next update.
                await self._schedule(evaluation)
            await gather_or_cancel([*map(self._evaluate, evaluations), self._play(training, {})])
        finally:  # If the gateway can't be told, it stops waiting by itself.
            endings = [self._schedule(evaluation, is_brief=True, every=None) for evaluation in evaluations]
            await asyncio.gather(*endings, return_exceptions=True)

    async def _schedule(self, evaluation: Environment, is_brief: bool = False, **news: Any) -> Json:
        """Have updates wait for an evaluation. The answer has the `version` that is due, if any is."""
        settings: Json = {
            name: evaluation.session[name] for name in ("policy", "adapter") if name in evaluation.session
        }
        settings["other_policies"] = list(other_settings(evaluation.session))
        asked = {"environment": evaluation.name, "every": evaluation.every, **settings, **news}
        return await self._control.json(f"/feeds/{quote(self._feed, safe='')}/evaluations", asked, is_brief=is_brief)

    async def _evaluate(self, evaluation: Environment) -> Never:
        finished = None
        while True:
            due = await self._schedule(evaluation, finished=finished)
            while due["version"] is None:
                due = await self._schedule(evaluation, wait=LONG_POLL_SECONDS)
            is_whole = await self._play([Cursor(evaluation, due["version"])], {"pinned_by": due["pinned_by"]})
            finished = due["version"] if is_whole else None

    async def _play(self, cursors: list[Cursor], metadata: Mapping[str, Any]) -> bool:
        """Gives whether it has come to the end of the tasks. `metadata` is added to each session's."""
        dealer = Dealer(self._control, self._feed, cursors)
        policy = next((cursor.environment.session.get("policy", DEFAULT_POLICY) for cursor in cursors), DEFAULT_POLICY)
        async with contextlib.aclosing(self._dealt_plans(dealer, metadata)) as plans:
            await self._runners[policy].run(plans)
        return not dealer.is_outdated

    async def _dealt_plans(self, dealer: Dealer, metadata: Mapping[str, Any]) -> AsyncGenerator[Plan, None]:
        async with contextlib.aclosing(dealer.groups()) as groups:
            async for name, environment, task, is_last_try in groups:
                try:
                    plan = _environments_plan(name, environment, task)
                    failures = None if is_last_try else self._failures[environment.name]
                    noted = {"metadata": {**plan.options.get("metadata", {}), **metadata}} if metadata else {}
                    yield replace(plan, options={**plan.options, **noted}, failures=failures)
                except BaseException:  # The runner may not have got to it.
                    await self._control.give_up_group(name)
                    raise


async def _longest_first(control: Control, plans: list[Plan]) -> list[Plan]:
    """Order plans by what the store has of their tasks, so that no long episode begins last and ends alone."""
    tasks = [task for plan in plans if isinstance(task := plan.options.get("task"), str)]
    seconds: dict[str, float] = {}
    for start in range(0, len(tasks), _TASKS_IN_A_CALL):
        lengths = await control.json("/tasks/lengths", {"tasks": tasks[start : start + _TASKS_IN_A_CALL]})
        seconds |= lengths["seconds"]
    return sorted(plans, key=lambda plan: -seconds.get(str(plan.options.get("task")), 0))


def _completed(
    given: Environments, tasks: Tasks | None, group_size: int | None, score: Scorer | None, session: Mapping[str, Any]
) -> list[Environment]:
    """Copies of some environments, with a runner's arguments for what they leave out."""
    listed = list(given) if isinstance(given, Iterable) else [given]
    if tasks is not None or not listed or not all(isinstance(each, Environment) for each in listed):
        raise TokentapeError("Give either an agent function and its tasks, or one or several Environments.")
    name, times = Counter(each.name for each in listed).most_common(1)[0]
    if times > 1:
        raise TokentapeError(f"{times} environments have the name {name!r}. Give each its own.")
    environments = list(map(copy.copy, listed))
    usual = session.get("policy")
    trained = {each.session.get("policy", usual or DEFAULT_POLICY) for each in listed if not each.every}
    for environment in environments:
        environment.group_size = _checked(environment.group_size or group_size)
        environment.score = environment.score or score
        defaults = dict(session)
        if (trained or usual) and environment.session.get("policy") not in (None, usual, *trained):
            defaults.pop("adapter", None)  # It holds the weights that are being trained.
        environment.session = {**defaults, **environment.session, "environment": environment.name}
    return environments


def _environments_plan(name: str, environment: Environment, task: Any) -> Plan:
    session = environment.session | {"task": name_of(task, environment.session)}
    return _plan(name, [environment.agent] * _checked(environment.group_size), task, environment.score, session)


async def _agents_plans(
    agent: Agent, tasks: Tasks | None, group_size: int | None, score: Scorer | None, session: Json
) -> AsyncGenerator[Plan, None]:
    if tasks is None:
        raise TokentapeError("An agent needs its tasks, as the next argument.")
    agents = [agent] * _checked(group_size)
    run_id, numbers = secrets.token_hex(6), itertools.count()
    async for task in each_of(tasks):
        yield _plan(f"{run_id}-{next(numbers)}", agents, task, score, session)


def _plan(name: str, agents: list[Agent], task: Any, score: Scorer | None, session: Json) -> Plan:
    options = {key: value(task) if key in _PER_TASK and callable(value) else value for key, value in session.items()}
    seconds = options.pop("score_time_limit", SCORE_TIME_LIMIT)
    if seconds is not None and not (is_reward(seconds) and seconds > 0):
        raise TokentapeError(f"score_time_limit has to be a number above 0, or None, and is {seconds!r}.")
    return Plan(name, agents, task, options, score, seconds)


def _checked(group_size: int | None) -> int:
    if not group_size or group_size < 1:
        raise TokentapeError("group_size has to be at least 1.")
    return group_size
