"""Environments, and a producer's way through their tasks. A draw is a task in one epoch, and is dealt once.

Every producer reads all the tasks from the start, and passes over the draws that some group holds already. So it
needs no memory of its own to go on after a crash, and the tasks may be reordered, added to or split up meanwhile.
"""

import asyncio
import hashlib
import itertools
import logging
import math
import random
import secrets
import time
from collections import Counter, OrderedDict, deque
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    AsyncIterator,
    Callable,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple
from urllib.parse import quote

import msgspec
from pydantic_core import to_jsonable_python

from recorder.errors import TokentapeError
from recorder.groups import Exclusion
from recorder.run import OFFERED_DRAWS
from recorder.terms import Split
from recorder.threads import cancel_and_wait, each_of
from trainer_bridge.client.control import Control, Json
from trainer_bridge.client.runner import Agent, Scorer

Tasks = Iterable[Any] | AsyncIterable[Any]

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
        weight: Its share of the groups that are drawn, against the weights of the others. None counts as 1.
        group_size: How many sessions each task gets, which for an evaluation is the k of pass@k.
        score: Scores each of its groups, as for `collect_groups`.
        epochs: How many times to go through the tasks. None never stops. `"auto"` is once, and in a mix that has any
            `weight` as often again as keeps its share, until the others have been through theirs.
        curriculum: A function of a `TaskHistory` that gives the chance of playing the task, such as `learnable()`.
        every: With `split="eval"`: play all the tasks under each version that this divides. The next update of its
            policy, or of its `other_policies`, waits until that is done: a `pause`, `load_weights`, or a `resume` that
            names an adapter. Under a `policy` of its own, it doesn't get the runner's `adapter`.
        **session: Arguments for `Recorder.session`, and `score_time_limit`, as for `collect_groups`.
    """

    def __init__(
        self,
        name: str,
        agent: Agent,
        tasks: Tasks,
        *,
        weight: float | None = None,
        group_size: int | None = None,
        score: Scorer | None = None,
        epochs: int | Literal["auto"] | None = "auto",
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
        epochs = 1 if self.epochs == "auto" else self.epochs
        weight = 1 if self.weight is None else self.weight
        counts = [count for count in (self.group_size, epochs, self.every) if count is not None]
        table = [
            (not (isinstance(self.name, str) and self.name), "needs text as its name"),
            (not callable(self.agent), "needs an async function as its agent"),
            (not is_iterable, f"needs a list or another iterable of tasks, and has a {type(self.tasks).__name__}"),
            (not (isinstance(weight, int | float) and 0 < weight < math.inf), "needs a weight above 0"),
            (
                not all(isinstance(count, int) and count > 0 for count in counts),
                "needs whole numbers of at least 1 as its group_size, epochs and every",
            ),
            (is_scheduled and self.session.get("split") != Split.EVAL, 'has `every`, which needs split="eval"'),
            (
                self.session.get("split") == Split.EVAL and (self.curriculum or epochs != 1),
                "is an evaluation, which plays all its tasks once. Leave out epochs and curriculum",
            ),
            (
                is_one_pass(self.tasks) and (is_scheduled or epochs != 1),
                "goes through its tasks more than once, and an iterator can't be read again. Give a list",
            ),
        ]
        return next((mistake for applies, mistake in table if applies), None)


def is_one_pass(tasks: Tasks) -> bool:
    """Whether reading the tasks uses them up."""
    return isinstance(tasks, Iterator | AsyncIterator)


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


log = logging.getLogger("tokentape")

Draw = tuple[str, int]
"""A task's name, and an epoch."""

_TRIES = 3
_REMEMBERED_TASKS = 4096
_MOST_PASSED_OVER = 1_000_000
_IDLE_SECONDS = 0.25
_NEXT_TASK_SECONDS = 0.01
_DRY_SECONDS = 60.0
"""How long the other environments wait for one's next task, so that it keeps its share."""


class Offer(NamedTuple):
    """The task of a free draw, and how many of its groups have been lost, but for those that were rolled back."""

    task: Any
    losses: int
    was_played: bool


class Dealt(NamedTuple):
    """A group that has been begun. A task's last try is expected to fail, and so says nothing of its environment."""

    name: str
    environment: Environment
    task: Any
    is_last_try: bool


class Cursor:
    """One producer's place in one environment. With a `version`, it is in that version's evaluation."""

    def __init__(self, environment: Environment, version: int | None = None) -> None:
        self.environment = environment
        self.version = version
        self.weight = environment.weight or 1
        self.offered: dict[Draw, Offer] = {}
        """The draws that were free when it asked about them, in the order in which to play them."""
        self.has_asked = False
        """Whether it has asked since its last group. That is how it hears of losses, however many offers it has."""
        self._seen_lost: set[Draw] = set()
        self._reach = 1
        """How many draws it asks about at once. That grows while it finds none to play."""
        self._again: deque[Draw] = deque()
        self._recent: OrderedDict[Draw, Any] = OrderedDict()
        self._passed_over = 0
        self._reading: asyncio.Task[tuple[Draw, Any] | None] | None = None
        self._reading_since = 0.0
        self._rewind()

    @property
    def is_dry(self) -> bool:
        """Whether its next task has been awaited for long."""
        return bool(self._reading) and not self.offered and time.monotonic() - self._reading_since > _DRY_SECONDS

    @property
    def has_own_draws(self) -> bool:
        """Whether it may have more to play in the epochs that it was given."""
        return not self.is_repeating and (bool(self.offered) or not self.has_ended)

    @property
    def can_repeat(self) -> bool:
        """Whether it may go through its tasks again, to keep its share of a mix."""
        return self.environment.epochs == "auto" and bool(self._epochs) and not is_one_pass(self.environment.tasks)

    def repeat(self) -> None:
        """Begin a further epoch."""
        self._draws = self._all_draws(1)
        self.has_ended = False
        self.is_repeating = True

    async def stop_repeating(self) -> None:
        """Read no further. What was lost is still played again."""
        await self.close()
        self._draws = self._all_draws(0)
        self.offered = {draw: offer for draw, offer in self.offered.items() if offer.was_played}
        self.has_ended = True

    async def read_on(self) -> dict[Draw, Any]:
        """The lost draws with their tasks, and the next few if it has no offers. Slow ones are left out."""
        found: dict[Draw, Any] = {}
        while self._again and len(found) + len(self.offered) < OFFERED_DRAWS:
            draw = self._again.popleft()
            if draw in self._recent:
                found[draw] = self._recent[draw]
            elif is_one_pass(self.environment.tasks):
                log.warning("The task %s was lost long after it was read, and is left to the next start.", draw[0])
            else:
                await self.close()
                self._again.clear()
                self.offered.clear()
                self._rewind()
        while not self.offered and len(found) < self._reach and (read := await self._next(waits=not found)):
            draw, task = read
            found[draw] = self._recent[draw] = task
            if len(self._recent) > _REMEMBERED_TASKS:
                self._recent.popitem(last=False)
        return found

    def offer(self, read: dict[Draw, Any], free: list[Json]) -> None:
        """Keep those of the draws that it has `read` which are `free`, and which the curriculum picks or once did.

        One that was left out earlier gets one more try, since its fault may be mended, unless its task comes for ever.
        """
        if len(free) < len(read):
            self._passed_over = 0
        offers = {}
        for each in free:
            draw = (each["task"], each["epoch"])
            causes = [cause for cause in each["losses"] if cause != Exclusion.ROLLED_BACK]
            if len(causes) >= _TRIES and draw in self._seen_lost:
                lost = f"The task {draw[0]} of {self.environment.name} was lost {_TRIES} times, last as {causes[-1]}"
                log.warning("%s. It is left out of this epoch.", lost)
            elif len(causes) >= _TRIES and self.environment.epochs is None:
                continue
            elif each["losses"] or self._is_picked(TaskHistory(*draw, each["history"])):
                offers[draw] = Offer(read[draw], len(causes), was_played=bool(each["losses"]))
        if not self.offered:
            self._reach = max(1, self._reach // 2) if offers or not read else min(2 * self._reach, OFFERED_DRAWS)
        self.offered = offers | {draw: offer for draw, offer in self.offered.items() if draw not in read}
        self.has_asked = True

    def take(self, dealt: Draw | None) -> Offer | None:
        """Give the offer that was `dealt`, if any was. Those before it are dropped, since others have them."""
        self.has_asked = False
        for draw in list(self.offered):
            offer = self.offered.pop(draw)
            if draw == dealt:
                return offer
        self._reach = min(4 * self._reach, OFFERED_DRAWS)
        return None

    def note_loss(self, draw: Draw, cause: str) -> bool:
        """Take note that a draw is free again. Gives whether this producer has passed it, and so goes back for it."""
        name, epoch = draw
        if name not in self._epochs or (epoch >= self._epochs[name] if self.version is None else epoch != self.version):
            return False
        if cause != Exclusion.ROLLED_BACK:
            self._seen_lost.add(draw)
        self._again.append(draw)
        return True

    async def close(self) -> None:
        """Stop waiting for a task."""
        if self._reading:
            await cancel_and_wait([self._reading])
            self._reading = None

    def _rewind(self) -> None:
        self._epochs: Counter[str] = Counter()
        self._draws = self._all_draws(1 if self.environment.epochs == "auto" else self.environment.epochs)
        self.has_ended = False
        self.is_repeating = False

    async def _all_draws(self, epochs: int | None) -> AsyncIterator[tuple[Draw, Any]]:
        environment = self.environment
        for _ in itertools.count() if epochs is None else range(epochs):
            name = None
            async for task in each_of(environment.tasks):
                name = name_of(task, environment.session)
                self._epochs[name] += 1
                if self.version is not None and self._epochs[name] > 1:
                    raise TokentapeError(f"The evaluation {environment.name!r} has two tasks of the name {name!r}.")
                yield (name, self._epochs[name] - 1 if self.version is None else self.version), task
            if name is None:
                break
        self.has_ended = True

    async def _next(self, waits: bool) -> tuple[Draw, Any] | None:
        """A task that is slow to come is left for the next call. Meanwhile lost draws can be played."""
        if not isinstance(self.environment.tasks, AsyncIterable):
            return await anext(self._draws, None)
        if not (reading := self._reading):
            reading = self._reading = asyncio.ensure_future(anext(self._draws, None))
            self._reading_since = time.monotonic()
        await asyncio.wait([reading], timeout=_IDLE_SECONDS if waits else _NEXT_TASK_SECONDS)
        if not reading.done():
            return None
        self._reading = None
        return reading.result()

    def _is_picked(self, history: TaskHistory) -> bool:
        """All producers roll the same die for a draw. Otherwise each of them would give it another chance."""
        name, curriculum = self.environment.name, self.environment.curriculum
        if not curriculum:
            return True
        is_picked = random.Random(f"{name} {history.task} {history.epoch}").random() < curriculum(history)
        self._passed_over = 0 if is_picked else self._passed_over + 1
        if self._passed_over > _MOST_PASSED_OVER:
            raise TokentapeError(f"The curriculum of {name!r} has passed over {_MOST_PASSED_OVER:,} tasks in a row.")
        return is_picked


class Dealer:
    """Begins groups for a feed, from several cursors by their weights, and plays again what the feed loses."""

    def __init__(self, control: Control, feed: str, cursors: Sequence[Cursor]) -> None:
        self._control = control
        self._feed = feed
        self._cursors = {cursor.environment.name: cursor for cursor in cursors}
        self._is_weighted = any(cursor.environment.weight for cursor in cursors)
        die = random.Random()
        self._turns = {cursor: die.random() / cursor.weight for cursor in cursors}
        """When the turn comes of each that has draws left. Producers in step would all pick the same."""
        self._warned_of: set[Cursor] = set()
        self._has_drawn: set[Cursor] = set()
        self._begun: deque[tuple[str, Draw]] = deque(maxlen=_REMEMBERED_TASKS)
        self._owed: Counter[str] = Counter()
        """The turns whose groups were lost. Every producer hears of a loss, and only its own get their turns back."""
        self._last_loss: int | None = None
        self.is_outdated = False
        """The version that it was to evaluate is no longer being served."""

    async def groups(self) -> AsyncGenerator[Dealt, None]:
        """Yield each group that it has begun. The caller has to close it.

        It ends once no draw is left and no producer is playing one, since that might yet be lost.
        """
        try:
            while not self.is_outdated:
                if not self._turns:
                    being_played = (await self._survey({}))["being_played"]
                    if not self._turns and self._cursors.keys().isdisjoint(being_played):
                        return
                    await asyncio.sleep(0 if self._turns else _IDLE_SECONDS)
                elif begun := await self._begin_next():
                    yield begun
        finally:
            for cursor in self._cursors.values():
                await cursor.close()

    async def _begin_next(self) -> Dealt | None:
        cursor = min(self._turns, key=self._turns.__getitem__)
        environment, name = cursor.environment, cursor.environment.name
        if cursor.is_repeating and not any(other.has_own_draws for other in self._turns):
            await cursor.stop_repeating()
        if not (cursor.offered and cursor.has_asked):
            await self._refill(cursor)
            return None
        group = secrets.token_hex(8)
        new = {"name": group, "size": environment.group_size, "environment": name, "draws": list(cursor.offered)}
        answer = await self._control.begin_group(new, self._feed, environment.session)
        draw = answer["draw"] and tuple(answer["draw"])
        if not (offer := cursor.take(draw)):
            self.is_outdated = cursor.version not in (None, answer["version"])
            return None
        self._has_drawn.add(cursor)
        self._begun.append((name, draw))
        if self._owed[name]:
            self._owed[name] -= 1
        else:
            self._turns[cursor] += 1 / cursor.weight
        return Dealt(group, environment, offer.task, is_last_try=offer.losses >= _TRIES - 1)

    async def _refill(self, cursor: Cursor) -> None:
        name = cursor.environment.name
        read = await cursor.read_on()
        if cursor.is_dry and not read:
            self._pass_turn(cursor)
        if read or cursor.offered or not cursor.has_ended:
            asked = {"environment": name, "draws": list(read), "with_history": bool(cursor.environment.curriculum)}
            cursor.offer(read, (await self._survey(asked))["free"])
            return
        unfinished = [other for other in self._turns if other.has_own_draws]
        if self._is_weighted and cursor.can_repeat and unfinished:
            if any(other.offered or other.is_dry for other in unfinished):
                cursor.repeat()
            else:  # After a restart they may only seem unfinished, and then a repeat would be one too many.
                await self._refill(unfinished[0])
            return
        del self._turns[cursor]
        if cursor not in self._has_drawn and cursor.version is None:
            log.warning("The feed %s has had all tasks of %s. A new run needs a new store.", self._feed, name)
        elif unfinished:
            log.warning("The environment %s has run out of tasks, so the others now have its share.", name)

    def _pass_turn(self, cursor: Cursor) -> None:
        """Its tasks may come from the episodes of the others, which would then wait for ever."""
        if cursor not in self._warned_of and len(self._turns) > 1:
            self._warned_of.add(cursor)
            name = cursor.environment.name
            log.warning("The environment %s has had no task for a minute, so the others have its share for now.", name)
        others = [turn for other, turn in self._turns.items() if not other.is_dry]
        self._turns[cursor] = min(others, default=self._turns[cursor]) + 1 / cursor.weight

    async def _survey(self, asked: Json) -> Json:
        route = f"/feeds/{quote(self._feed, safe='')}/draws"
        answer = await self._control.json(route, asked | {"after_loss": self._last_loss})
        self._last_loss = answer["last_loss"]
        for loss in answer["losses"]:
            name, draw = loss["environment"], (loss["task"], loss["epoch"])
            if (name, draw) in self._begun:
                self._begun.remove((name, draw))
                self._owed[name] += 1
            if (cursor := self._cursors.get(name)) and cursor.note_loss(draw, loss["lost_to"]):
                self._turns.setdefault(cursor, min(self._turns.values(), default=0))
        return answer
