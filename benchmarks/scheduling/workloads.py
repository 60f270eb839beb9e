"""Rollouts as numbers: how much each turn of each episode adds, samples and waits. A seed fixes them all."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from benchmarks.scheduling.engine import QWEN3_4B, QWEN3_8B, Rates, SimulatedEngine

Draw = Callable[[random.Random], float]


def exactly(value):
    return lambda _: value


def between(least, most):
    return lambda chance: chance.uniform(least, most)


def exponential(mean):
    return lambda chance: chance.expovariate(1 / mean)


def lognormal(median, sigma):
    return lambda chance: chance.lognormvariate(math.log(median), sigma)


def either(first, second, share_of_first):
    return lambda chance: (first if chance.random() < share_of_first else second)(chance)


class Turn(NamedTuple):
    added: int
    sampled: int
    tool_seconds: float
    subagent: tuple["Turn", ...] = ()
    """The turns of a sub-agent, in a conversation of its own, which the tool call waits for."""
    compacts: bool = False
    """The history is dropped before this turn, down to the first prompt."""


class Episode(NamedTuple):
    group: int
    turns: tuple[Turn, ...]


@dataclass(frozen=True, kw_only=True)
class Workload:
    """`turns` is drawn for a task, and `spread`, a factor on that, for each member.

    By default it is the one that was measured on an H100. Of that only the range and the total of `added` are known.
    """

    groups: int = 16
    group_size: int = 8
    system_prompt: int = 0
    task_prompt: int = 3500
    turns: Draw = field(default=exactly(10))
    spread: Draw = field(default=exactly(1))
    added: Draw = field(default=either(between(300, 500), between(500, 2000), 0.75))
    sampled: Draw = field(default=between(100, 300))
    tool_seconds: Draw = field(default=exponential(0.8))
    start_seconds: float = 0
    subagents: float = 0
    """The share of tool calls that run one."""
    compactions: float = 0
    rewrites_history: bool = False
    """Whether the harness changes all after the system prompt at every turn, so that none of it is read again."""
    context_length: int = 200_000

    engines: int = 1
    cache: int = 262_144
    offloaded: int = 0
    rates: Rates = QWEN3_4B
    gateways: int = 1
    in_flight: int | None = None
    """For a steady feed: how many sessions its producer keeps going. A synchronous step starts them all."""
    update_every: float | None = None

    def new_engine(self):
        return SimulatedEngine(self.cache, self.rates, self.offloaded)

    def episodes(self, seed, epoch=0):
        """Another epoch has the same tasks, played anew."""
        of_tasks, chance = random.Random(seed), random.Random(f"{seed}.{epoch}")
        lengths = [self.turns(of_tasks) for _ in range(self.groups)]
        return [
            Episode(group, self._turns(chance, round(length * self.spread(chance)), self.subagents))
            for group, length in enumerate(lengths)
            for _ in range(self.group_size)
        ]

    def overload(self, seed=0):
        """How many times the caches the sessions that are in flight would fill at their ends."""
        episodes = self.episodes(seed)
        own = sum(turn.added + turn.sampled for episode in episodes for turn in episode.turns)
        share = (self.in_flight or len(episodes)) / len(episodes)
        return (own + self.groups * self.task_prompt) * share / (self.cache * self.engines)

    def _turns(self, chance, count, subagents):
        turns, length = [], self.system_prompt + self.task_prompt
        for number in range(max(1, count)):
            added, sampled = round(self.added(chance)) if number else 0, max(1, round(self.sampled(chance)))
            length += added + sampled
            if length > self.context_length:
                break
            subagent = self._turns(chance, chance.randint(3, 8), 0) if chance.random() < subagents else ()
            turns.append(Turn(added, sampled, self.tool_seconds(chance), subagent, chance.random() < self.compactions))
        return tuple(turns)


MEASURED = [
    (Workload(), None, 185),
    (Workload(), 32, 140),
    (Workload(), 48, 130),
    (Workload(groups=3), None, 31.5),
    (Workload(groups=5, turns=exactly(20), rates=QWEN3_8B), None, 272),
]
"""Runs of vLLM 0.26 on an H100, with no admission: each with its cap on sessions, and its seconds."""
