"""Environments: sources of tasks, each with its agent and settings, and the curriculum that thins their tasks out."""

import hashlib
import math
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
from pydantic_core import to_jsonable_python

from recorder.errors import TokentapeError
from recorder.terms import Split
from trainer_bridge.client.runner import Agent, Scorer

Tasks = Iterable[Any] | AsyncIterable[Any]

_PER_TASK = ("task", "metadata")
_LONGEST_OWN_NAME = 256


@dataclass(frozen=True, slots=True)
class TaskHistory:
    """How a task has gone, which is what a curriculum decides by.

    Attributes:
        task: Its name.
        epoch: The one in which it would be played now, from 0.
        rewards: Those of each of its last 16 groups, oldest first. Aborted members and lost groups are left out.
    """

    task: str
    epoch: int
    rewards: Sequence[Sequence[float]]


Curriculum = Callable[[TaskHistory], float]
"""Gives the chance, from 0 to 1, that a task is played in an epoch."""


def learnable(solved: float = 0.5, groups: int = 2, probe: float = 0.1) -> Curriculum:
    """A curriculum that seldom draws the tasks which are always solved, or never, since those teach nothing.

    Args:
        solved: The least reward that counts as a solution.
        groups: How many of a task's latest groups have to agree.
        probe: The share of epochs in which such a task is played all the same, to see whether that still holds.
    """

    def chance(history: TaskHistory) -> float:
        results = {reward >= solved for rewards in history.rewards[-groups:] for reward in rewards}
        return probe if len(history.rewards) >= groups and len(results) == 1 else 1.0

    return chance


class Environment:
    """One source of tasks, with the agent that plays them. `supply_feed` and `collect_groups` take one or several.

    Under `supply_feed` the gateway saves the place in the tasks. Each is trained once in an epoch, through any crash
    and with any number of producers. It knows a task by its name: text or an integer is its own name, anything else
    is named by a digest of its JSON, and the setting `task` may be a function that gives a better one. A name that
    comes again counts as that task's next epoch. A task that is left out of an epoch, having been lost three times,
    gets one more try from each later start, unless `epochs` is None.

    Args:
        name: What its sessions record as their `environment`, and what its place is saved under.
        agent: An async function of a session and a task, which returns the reward.
        tasks: Anything that the agent understands, in an iterable that may be endless or asynchronous. The other
            environments wait a minute for its next task, and then go on without it until that comes.
        weight: Its share of the groups that are drawn, against the weights of the others.
        group_size: How many sessions each task gets, which for an evaluation is the k of pass@k.
        score: Scores each of its groups, as for `collect_groups`.
        epochs: How many times to go through the tasks. None never stops.
        curriculum: A function of a `TaskHistory` that gives the chance of playing the task, such as `learnable()`.
        every: With `split="eval"`: play all the tasks under each version that this divides. The next update of its
            policy, or of its `other_policies`, waits until that is done: a `pause`, `load_weights`, or a `resume` that
            names an adapter. Under a `policy` of its own, it doesn't get the runner's `adapter`.
        **session: Arguments for `Recorder.session`. `task` and `metadata` may be functions of each task.
    """

    def __init__(
        self,
        name: str,
        agent: Agent,
        tasks: Tasks,
        *,
        weight: float = 1.0,
        group_size: int | None = None,
        score: Scorer | None = None,
        epochs: int | None = 1,
        curriculum: Curriculum | None = None,
        every: int | None = None,
        **session: Any,
    ) -> None:
        self.name = name
        self.agent = agent
        self.tasks = tasks
        self.weight = weight
        self.group_size = group_size
        self.score = score
        self.epochs = epochs
        self.curriculum = curriculum
        self.every = every
        self.session = session
        if mistake := self._mistake():
            raise TokentapeError(f"The environment {name!r} {mistake}.")

    def _mistake(self) -> str | None:
        is_iterable = isinstance(self.tasks, Iterable | AsyncIterable) and not isinstance(self.tasks, str | Mapping)
        is_scheduled = self.every is not None
        counts = [count for count in (self.group_size, self.epochs, self.every) if count is not None]
        table = [
            (not (isinstance(self.name, str) and self.name), "needs text as its name"),
            (not callable(self.agent), "needs an async function as its agent"),
            (not is_iterable, f"needs a list or another iterable of tasks, and has a {type(self.tasks).__name__}"),
            (not (isinstance(self.weight, int | float) and 0 < self.weight < math.inf), "needs a weight above 0"),
            (
                not all(isinstance(count, int) and count > 0 for count in counts),
                "needs whole numbers of at least 1 as its group_size, epochs and every",
            ),
            (is_scheduled and self.session.get("split") != Split.EVAL, 'has `every`, which needs split="eval"'),
            (
                self.session.get("split") == Split.EVAL and (self.curriculum or self.epochs != 1),
                "is an evaluation, which plays all its tasks once. Leave out epochs and curriculum",
            ),
            (
                is_one_pass(self.tasks) and (is_scheduled or self.epochs != 1),
                "goes through its tasks more than once, and an iterator can't be read again. Give a list",
            ),
        ]
        return next((mistake for applies, mistake in table if applies), None)


def is_one_pass(tasks: Tasks) -> bool:
    """Whether reading the tasks uses them up."""
    return isinstance(tasks, Iterator | AsyncIterator)


def settings_for(task: Any, session: Mapping[str, Any]) -> dict[str, Any]:
    """A task's arguments for `Recorder.session`, with those that are functions of it worked out."""
    return {name: value(task) if name in _PER_TASK and callable(value) else value for name, value in session.items()}


def name_of(task: Any, session: Mapping[str, Any]) -> str:
    """What a task is known by. A digest gives no answer away to a policy that lists the sessions."""
    if (chosen := session.get("task")) is not None:
        name = chosen(task) if callable(chosen) else chosen
        if not isinstance(name, str):
            raise TokentapeError(f"The setting `task` has to give each task's name as text, and gave {name!r}.")
        return name
    if isinstance(task, str | int) and 0 < len(str(task)) <= _LONGEST_OWN_NAME:
        return str(task)
    try:
        encoded = msgspec.json.encode(task, enc_hook=to_jsonable_python, order="deterministic")
    except (TypeError, ValueError) as error:
        raise TokentapeError(
            f"A task has no JSON to name it by: {error}. Set `task` to a function that does."
        ) from None
    return f"#{hashlib.blake2b(encoded, digest_size=8).hexdigest()}"
