"""Samples one whole group for each of many tasks: all at once for a training step, or for ever to supply a feed."""

import logging
import math
import secrets
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

from rich.console import Console
from rich.progress import Progress

from recorder.errors import TokentapeError
from recorder.terms import GroupState
from recorder.trajectory import Trajectory
from trainer_bridge.client.recorder import Recorder
from trainer_bridge.client.rollouts import Agent, SessionLost, run_agent
from trainer_bridge.client.scheduler import GroupPlan, Scheduler
from trainer_bridge.groups import Group, grpo_groups

log = logging.getLogger("tokentape")

_PER_TASK = ("task", "metadata")
_FEWEST_EMPTY_GROUPS = 16


async def collect_groups(
    recorder: Recorder,
    agent: Agent,
    tasks: Iterable[Any],
    *,
    group_size: int,
    concurrency: int = 64,
    retries: int = 0,
    progress: bool = True,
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
        **session: Arguments for `Recorder.session`, such as `time_limit` and `sampling`. `task` and `metadata` may be
            functions, which are called with each task.
    """
    tasks = list(tasks)
    groups: dict[int, Group] = {}
    with Progress(console=Console(stderr=True), disable=not progress, transient=True) as bar:
        counter = bar.add_task("Sessions", total=len(tasks) * group_size)
        sampler = _Sampler(recorder, agent, group_size, concurrency, retries, session)
        await sampler.run(tasks, on_group=groups.__setitem__, on_member=lambda: bar.advance(counter))
    return [groups[number] for number in range(len(tasks))]


async def supply_feed(
    recorder: Recorder,
    agent: Agent,
    tasks: Iterable[Any],
    *,
    feed: str,
    group_size: int,
    concurrency: int = 64,
    retries: int = 0,
    **session: Any,
) -> None:
    """Sample a group for each task, no faster than a feed's `ahead` allows, and return when the tasks run out.

    At most one task is drawn before it can be started, and no group is kept, so `tasks` may be endless. A group that
    is lost with its node is passed over. It raises if many groups in a row are lost or have no member that counts,
    since the trainer would otherwise wait for ever.

    Args:
        recorder: Where the sessions are opened.
        agent: An async function of a session and a task, which returns the reward.
        tasks: Anything that the agent understands. Each is passed to it as it is.
        feed: The name of the feed to wait for. Every feed gets the groups.
        group_size: How many sessions each task gets.
        concurrency: How many agents may run at once.
        retries: How many more times a member is sampled while its sessions are aborted.
        **session: Arguments for `Recorder.session`, as for `collect_groups`.
    """
    sampler = _Sampler(recorder, agent, group_size, concurrency, retries, session, feed)
    # One fault can spoil every group that is in flight, and that is no reason to stop.
    limit = _FEWEST_EMPTY_GROUPS + 2 * math.ceil(concurrency / group_size)
    empty_in_a_row = 0

    def count_empty(cause: str) -> None:
        nonlocal empty_in_a_row
        empty_in_a_row += 1
        if empty_in_a_row >= limit:
            raise TokentapeError(
                f"{limit} groups in a row had no session that counts, so the feed {feed!r} gets nothing. {cause}"
            )

    def check(_: int, group: Group) -> None:
        nonlocal empty_in_a_row
        if group.members:
            empty_in_a_row = 0
        else:
            last, exclusion = group.left_out[-1]
            count_empty(f"The last session, {last.id}, was left out as {exclusion} (reason: {last.reason}).")

    def pass_over(loss: SessionLost) -> None:
        log.warning("%s Its group is given up.", loss)
        count_empty(str(loss))

    await sampler.run(tasks, on_group=check, on_member=lambda: None, on_loss=pass_over)


@dataclass(slots=True)
class _Sampler:
    """Plays an agent function in a group for each task."""

    recorder: Recorder
    agent: Agent
    group_size: int
    concurrency: int
    retries: int
    options: dict[str, Any]
    feed: str | None = None

    def __post_init__(self) -> None:
        if self.group_size < 1 or self.concurrency < 1 or self.retries < 0:
            raise TokentapeError("group_size and concurrency have to be at least 1, and retries at least 0.")

    async def run(
        self,
        tasks: Iterable[Any],
        on_group: Callable[[int, Group], None],
        on_member: Callable[[], None],
        on_loss: Callable[[SessionLost], None] | None = None,
    ) -> None:
        """Sample every task. `on_group` gets each task's number and group, and `on_member` each member's end.

        A session that is lost ends the run, unless there is an `on_loss` to tell. It then ends only its own group.
        """

        def deliver(number: int, tries_by_member: list[list[Trajectory]]) -> None:
            (group,) = grpo_groups(_settled(list(chain.from_iterable(tries_by_member))))
            on_group(number, group)

        run_id = secrets.token_hex(6)
        plans = (self._plan(f"{run_id}-{number}", task, on_member) for number, task in enumerate(tasks))
        await Scheduler(self.recorder, self.group_size, self.concurrency, self.feed).run(plans, deliver, on_loss)

    def _plan(self, name: str, task: Any, on_member: Callable[[], None]) -> GroupPlan[list[Trajectory]]:
        options = self._options_for(task)

        async def play_member(_: int) -> list[Trajectory]:
            tries = await self._tries(task, {"group": name, "group_size": self.group_size, **options})
            on_member()
            return tries

        return GroupPlan(name, options, play_member)

    async def _tries(self, task: Any, options: dict[str, Any]) -> list[Trajectory]:
        tries: list[Trajectory] = []
        while not tries or tries[-1].retried:
            may_retry = len(tries) < self.retries
            tries.append(await run_agent(self.recorder, self.agent, task, retry=may_retry, **options))
        return tries

    def _options_for(self, task: Any) -> dict[str, Any]:
        options = dict(self.options)
        for name in _PER_TASK:
            if callable(options.get(name)):
                options[name] = options[name](task)
        return options


def _settled(sessions: list[Trajectory]) -> list[Trajectory]:
    """Give all of a group's sessions its final state. The early ones were downloaded while it was still filling."""
    is_incomplete = any(session.group_state is GroupState.INCOMPLETE for session in sessions)
    state = GroupState.INCOMPLETE if is_incomplete else GroupState.COMPLETE
    return [replace(session, group_state=state) for session in sessions]
