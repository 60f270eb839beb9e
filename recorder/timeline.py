"""Where a session's time went: to the engines, to holds, to its tools and to its scorer.

The time between two turns is the tools', and that after the last is the scorer's. A helper's turns are part of either.
"""

import heapq
import math
from collections.abc import Iterable, Iterator, Mapping
from enum import StrEnum, auto
from typing import NamedTuple

from recorder.requests import Cause
from recorder.tree import Tree


class Activity(StrEnum):
    """What a session is busy with.

    Attributes:
        SETUP: Its agent has been started, and hasn't asked for a turn yet.
        ENGINE: An engine is working on one of its turns.
        HOLD: It is kept waiting.
        TOOL: Its agent is at work between two turns.
        SCORER: It has had its last turn, and has no reward yet.
    """

    SETUP = auto()
    ENGINE = auto()
    HOLD = auto()
    TOOL = auto()
    SCORER = auto()


REST_OF_GROUP = "group"
"""The cause of the hold between a session's end and that of its group, when the group is scored as a whole."""

Spent = Mapping[str, float]
"""Seconds by activity. Those of holds are under their causes."""


class Stretch(NamedTuple):
    """A part of a session's timeline.

    Attributes:
        start: When it began, in seconds since the epoch.
        end: When it ended.
        activity: `setup`, `engine`, `hold`, `tool` or `scorer`.
        cause: Of a hold: `cache`, `queue`, `own_queue`, `retry`, `pause`, `outage` or `group`.
        turn: The id of the turn that was sampled or held, or whose reply the agent was acting on.
    """

    start: float
    end: float
    activity: Activity
    cause: str | None = None
    turn: str | None = None


def stretches_of_turns(tree: Tree) -> Iterator[Stretch]:
    """From a session's first request to its last reply, without gaps. Where turns overlap, an engine's work counts."""
    parts = []
    for turn in tree.sampled():
        times = turn.times
        if times.started_at is not None and times.finished_at is not None and not turn.is_helpers:
            called_at = times.started_at
            if turn.held_for:
                called_at = min(times.finished_at, called_at + (times.held_seconds or 0))
                parts.append(Stretch(times.started_at, called_at, Activity.HOLD, turn.held_for, turn.id))
            parts.append(Stretch(called_at, times.finished_at, Activity.ENGINE, None, turn.id))
    parts.sort(key=lambda part: part.start, reverse=True)
    running: list[tuple[bool, float, int, Stretch]] = []
    now, last_turn = parts[-1].start if parts else 0.0, None
    while parts or running:
        while parts and parts[-1].start <= now:
            part = parts.pop()
            heapq.heappush(running, (part.activity is Activity.HOLD, part.start, len(parts), part))
        next_start = parts[-1].start if parts else math.inf
        current = running[0][-1] if running else Stretch(now, next_start, Activity.TOOL, None, last_turn)
        if (end := min(current.end, next_start)) > now:
            yield current._replace(start=now, end=end)
            now, last_turn = end, current.turn
        if running and current.end <= now:
            heapq.heappop(running)


def spent_in(stretches: Iterable[Stretch]) -> dict[str, float]:
    """Add up the seconds of each activity, and of each cause of a hold."""
    spent: dict[str, float] = {}
    for stretch in stretches:
        name = str(stretch.cause or stretch.activity)
        spent[name] = spent.get(name, 0.0) + stretch.end - stretch.start
    return spent


def by_activity(spent: Spent) -> dict[Activity, float]:
    """The seconds of every activity, with all holds as one."""
    seconds = {activity: spent.get(activity, 0.0) for activity in Activity}
    seconds[Activity.HOLD] = sum(spent.get(cause, 0.0) for cause in {*Cause, REST_OF_GROUP} - {Cause.ENGINE})
    return seconds


def duration(seconds: float) -> str:
    """A length of time as a reader is shown it, such as `40 ms`, `2.5 s` or `12 min`."""
    units = [("h", 3600, 7200), ("min", 60, 120), ("s", 1, 1), ("ms", 0.001, -math.inf)]
    unit, count = next((unit, seconds / size) for unit, size, least in units if seconds >= least)
    return f"{count:.{int(count < 9.95 and unit != 'ms')}f} {unit}"


def in_words(spent: Spent) -> str:
    """The activities that took a hundredth of the time or more, the longest first. Each hold has its cause."""
    noticed = sorted(
        (name for name in spent if spent[name] >= sum(spent.values()) / 100), key=lambda name: -spent[name]
    )
    return ", ".join(
        f"{name if name in tuple(Activity) else f'hold ({name})'} {duration(spent[name])}" for name in noticed
    )
