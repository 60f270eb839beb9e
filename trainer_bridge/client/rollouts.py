"""Runs an agent function in sessions."""

import asyncio
import logging
import secrets
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Mapping
from typing import Any, TypeVar

from rich.console import Console
from rich.progress import Progress

from recorder.errors import TokentapeError
from recorder.terms import Outcome
from recorder.trajectory import Trajectory
from trainer_bridge.client.episode import Session
from trainer_bridge.client.recorder import Recorder
from trainer_bridge.groups import Group, grpo_groups

log = logging.getLogger("tokentape")

T = TypeVar("T")
Agent = Callable[[Session, Any], Awaitable[float | None]]

_SAME_NAME = ("temperature", "top_p", "top_k", "min_p", "max_tokens", "stop")
_NO_PENALTY = {"repetition_penalty": 1, "frequency_penalty": 0, "presence_penalty": 0}
# These shape an engine's answer and not what it samples. The gateway always gets logprobs, and decodes for itself.
_BESIDE_THE_POINT = ("logprobs", "skip_special_tokens", "no_stop_trim", "spaces_between_special_tokens")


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
    """Sample each task `group_size` times, and give its group, in the order of `tasks`.

    An aborted member is sampled again up to `retries` times. `session` goes to `Recorder.session`.
    """
    if group_size < 1 or concurrency < 1 or retries < 0:
        raise TokentapeError("group_size and concurrency have to be at least 1, and retries at least 0.")
    tasks, slots, run = list(tasks), asyncio.Semaphore(concurrency), secrets.token_hex(6)

    async def member(number: int, task: Any) -> list[Trajectory]:
        tries: list[Trajectory] = []
        async with slots:
            while len(tries) <= retries and all(each.outcome is Outcome.ABORTED for each in tries):
                tries.append(await run_agent(recorder, agent, task, group=f"{run}-{number}", **session))
        bar.advance(counter)
        return tries

    with Progress(console=Console(stderr=True), disable=not progress, transient=True) as bar:
        counter = bar.add_task("Sessions", total=len(tasks) * group_size)
        members = await all_of(member(number, task) for number, task in enumerate(tasks) for _ in range(group_size))
    return grpo_groups(trajectory for tries in members for trajectory in tries)


async def run_agent(recorder: Recorder, agent: Agent, task: Any, **settings: Any) -> Trajectory:
    """An agent that raises costs its own session and nothing else. A gateway that refuses or is gone raises."""
    session = None
    try:
        async with recorder.session(**settings) as session:
            if (reward := await agent(session, task)) is not None:
                session.reward = reward
    except Exception:
        if session is None or session._trajectory is None:
            raise
        log.exception("Session %s is aborted, because its agent raised.", session.id)
    assert session
    return session.trajectory


async def all_of(work: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Like `gather`, but when one fails the others are stopped, and have finished their sessions, before it raises."""
    running = [asyncio.create_task(each) for each in work]
    try:
        return await asyncio.gather(*running)
    except BaseException:
        for task in running:
            task.cancel()
        await asyncio.gather(*running, return_exceptions=True)
        raise


def with_trainers_sampling(settings: Mapping[str, Any], params: Mapping[str, Any]) -> dict[str, Any]:
    """Session settings whose sampling is the trainer's. A value that a session can't honour is refused."""
    sampling, allow = dict(settings.get("sampling", {})), set(settings.get("allow", ()))
    for name, value in params.items():
        if value is None or value == [] or name in _BESIDE_THE_POINT or _NO_PENALTY.get(name) == value:
            continue
        if name in _NO_PENALTY:
            allow.add("penalties")
        elif name not in (*_SAME_NAME, "max_new_tokens"):
            raise TokentapeError(f"The trainer samples with {name}={value!r}, which a session can't honour. Unset it.")
        sampling["max_tokens" if name == "max_new_tokens" else name] = value
    return {**settings, "sampling": sampling} | ({"allow": sorted(allow)} if allow else {})
