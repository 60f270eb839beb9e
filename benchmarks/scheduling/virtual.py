"""Plays a workload on simulated engines, under the gateway's own `Admission`, on a clock that needn't wait."""

import asyncio
import itertools
import random
import time
from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np

from gateway.scheduler.admission import Admission, expected_seconds
from gateway.scheduler.ledger import Cache
from gateway.settings import LONGEST_HOLD
from tests.support import virtual_time

CREATE_SECONDS = 0.001
UPDATE_SECONDS = 5
SUBAGENTS_PROMPT = 1500


@dataclass(frozen=True, kw_only=True)
class Setup:
    """How a workload is played. `cap` limits the sessions that run at once."""

    is_on: bool = True
    cap: int | None = None
    longest_hold: float = LONGEST_HOLD
    waits_to_start: bool = True
    knows_size: bool = True
    is_second_epoch: bool = False
    """Whether the same gateways have played the same tasks before. Only the second time is measured."""
    scattered: float = 0
    """The share of calls that find nothing cached, whatever the load."""
    flushed_at: tuple[float, ...] = ()
    """When the engines lose their caches, of which no gateway is told."""


@dataclass(frozen=True)
class Result:
    seconds: float
    prefilled: int
    longest_hold: float
    longest_request: float


def play(workload, seed=0, **setup):
    return virtual_time.run(_Rollout(workload, seed, Setup(**setup)).run())


class _Rollout:
    def __init__(self, workload, seed, setup):
        self.workload, self.seed, self.setup = workload, seed, setup
        self.engines = [workload.new_engine() for _ in range(workload.engines)]
        self.gateways = [self.new_gateway(number) for number in range(workload.gateways)]
        limit = min(filter(None, [setup.cap, workload.in_flight]), default=None)
        self.slots = asyncio.Semaphore(limit) if limit else nullcontext()
        self.expected = {}
        self.version = 0
        self.serial, self.chance = itertools.count(), random.Random(seed)
        self.serving = asyncio.Event()
        self.serving.set()

    def new_gateway(self, number):
        """None is told of the others."""
        size = self.workload.cache if self.setup.knows_size else None
        caches = [Cache(str(engine), None, size) for engine in range(self.workload.engines)]
        first = number * len(caches) // self.workload.gateways
        caches = caches[first:] + caches[:first]
        return Admission(lambda: caches, self.setup.is_on)

    def new_ids(self, count):
        return np.full(count, next(self.serial), np.int32)

    async def run(self):
        if self.setup.is_second_epoch:
            played = self.workload.episodes(self.seed, epoch=-1)
            await self.play(played)
            for group, turns in played:
                self.expected[group] = expected_seconds(len(turns), sum(turn.sampled for turn in turns))
        return await self.play(self.workload.episodes(self.seed))

    async def play(self, episodes):
        workload, began, before = self.workload, time.monotonic(), self.prefilled()
        self.longest_hold, self.longest_request, self.step = 0, 0, next(self.serial)
        self.system = self.new_ids(workload.system_prompt)
        prompts = [np.append(self.system, self.new_ids(workload.task_prompt)) for _ in range(workload.groups)]
        updating = asyncio.create_task(self.keep_updating())
        for seconds, engine in itertools.product(self.setup.flushed_at, self.engines):
            asyncio.get_running_loop().call_later(seconds, engine.flush)
        async with asyncio.TaskGroup() as tasks:
            for each in episodes:
                tasks.create_task(self.episode(str(next(self.serial)), each, prompts[each.group]))
                await asyncio.sleep(CREATE_SECONDS)
        updating.cancel()
        self.serving.set()
        return Result(time.monotonic() - began, self.prefilled() - before, self.longest_hold, self.longest_request)

    def prefilled(self):
        return sum(engine.prefilled for engine in self.engines)

    async def keep_updating(self):
        while self.workload.update_every:
            await asyncio.sleep(self.workload.update_every)
            self.serving.clear()
            await asyncio.sleep(UPDATE_SECONDS)
            self.version += 1
            self.serving.set()

    async def episode(self, session_id, episode, prompt):
        gateway = self.gateways[episode.group % len(self.gateways)]
        async with self.slots:
            session = gateway.session(session_id, f"{self.step}.{episode.group}", self.expected.get(episode.group, 0))
            if self.setup.waits_to_start:
                await gateway.ask_to_start(session)
            await asyncio.sleep(self.workload.start_seconds)
            await self.converse(gateway, session, prompt, episode.turns, is_main=True)
            gateway.release(session_id)

    async def converse(self, gateway, session, first_prompt, turns, is_main):
        ids = first_prompt
        for turn in turns:
            ids = np.append(first_prompt if turn.compacts else ids, self.new_ids(turn.added))
            if self.workload.rewrites_history:
                ids = np.append(self.system, self.new_ids(len(ids) - len(self.system)))
            reply = self.new_ids(turn.sampled)
            await self.call(gateway, session, ids, reply, is_main)
            ids = np.append(ids, reply)
            if turn.subagent:
                prompt = np.append(self.system, self.new_ids(SUBAGENTS_PROMPT))
                await self.converse(gateway, session, prompt, turn.subagent, is_main=False)
            elif turn is not turns[-1]:
                await asyncio.sleep(turn.tool_seconds)

    async def call(self, gateway, session, prompt, reply, is_main):
        asked = time.monotonic()
        ticket = gateway.ask_to_call(session, prompt, is_main, self.setup.longest_hold)
        await ticket.granted
        self.longest_hold = max(self.longest_hold, time.monotonic() - asked)
        await self.serving.wait()
        began, salt = time.monotonic(), str(self.version)
        is_scattered = self.chance.random() < self.setup.scattered
        engine = self.engines[int(ticket.history.cache.engine)]
        cached = await engine.sample(prompt, reply, self.chance.random() if is_scattered else salt)
        gateway.note_answer(ticket, len(prompt) + len(reply), cached, salt, time.monotonic() - began)
        gateway.leave(ticket)
        self.longest_request = max(self.longest_request, time.monotonic() - asked)
