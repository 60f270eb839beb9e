"""Whatever happens to calls, sessions and engines, the ledgers add up, every wait ends, and no room stays taken."""

import asyncio
import random

import numpy as np
import pytest

from gateway.scheduler.admission import Admission
from gateway.scheduler.ledger import BLOCK, Cache
from tests.support import virtual_time

LONGEST_HOLD = 20


class Chaos:
    def __init__(self, seed):
        self.chance = random.Random(seed)
        self.caches, self.usable = [], []
        self.admission = Admission(lambda: self.usable, is_on=seed % 5 > 0)
        self.running = {}
        self.change_engines()

    def change_engines(self):
        self.caches.append(Cache(str(len(self.caches)), None, self.chance.choice([None, 500, 8000, 30_000])))
        self.usable = self.chance.sample(self.caches[-3:], min(len(self.caches), self.chance.randrange(3)))

    async def sleep(self):
        await asyncio.sleep(self.chance.choice([0, 0.1, 1, 10]) * self.chance.random())

    async def run(self):
        sessions = [asyncio.create_task(self.session(str(number))) for number in range(24)]
        while not all(each.done() for each in sessions):
            await self.sleep()
            if self.chance.random() < 0.1 or not self.usable:
                self.change_engines()
            if self.chance.random() < 0.1:
                self.chance.choice(sessions).cancel()
            self.admission.share_with({cache.name: self.chance.choice([0, 0, 9000]) for cache in self.usable})
            self.check()
            assert asyncio.get_running_loop().time() < 10_000
        assert not any(each.exception() for each in sessions if not each.cancelled())
        assert not self.admission.waiting_sessions
        for cache in self.caches:
            assert (cache.used_tokens, cache.running_tokens, cache.sessions, len(cache.starting)) == (0, 0, 0, 0)

    def check(self):
        for cache in self.caches:
            blocks = {block for history in cache.kept for block in history.blocks}
            assert cache.kept_tokens == len(blocks) * BLOCK + sum(history.own_tokens for history in cache.kept)
            running = [ticket.history for ticket in self.running if ticket.history.is_running]
            assert cache.running_tokens == sum(history.tokens for history in running if history.cache is cache)
            assert cache.used_tokens >= cache.kept_tokens
            assert cache.room > 0

    async def session(self, name):
        chance = self.chance
        await self.sleep()
        session = self.admission.session(name, chance.choice([None, "a", "b"]))
        try:
            if chance.random() < 0.5:
                await self.admission.ask_to_start(session)
            prompt = np.zeros(chance.choice([10, 1000]), np.int32)
            for _ in range(8):
                kept = len(prompt) if chance.random() < 0.8 else chance.randrange(len(prompt))
                prompt = np.append(prompt[:kept], np.full(chance.randrange(1, 2000), chance.randrange(99), np.int32))
                async with asyncio.TaskGroup() as choices:
                    for _ in range(chance.choice([1, 1, 3])):
                        call = choices.create_task(self.call(session, prompt, is_main=chance.random() < 0.7))
                    if chance.random() < 0.2:
                        await self.sleep()
                        call.cancel()
                await self.sleep()
        finally:
            self.admission.release(name)

    async def call(self, session, prompt, is_main):
        ticket = self.admission.ask_to_call(session, prompt, is_main, LONGEST_HOLD)
        self.running[ticket] = None
        try:
            await asyncio.wait_for(ticket.granted, LONGEST_HOLD + 1)
            for _ in range(self.chance.choice([1, 1, 2])):
                while not self.usable:  # noqa: ASYNC110
                    await asyncio.sleep(1)
                self.admission.place(ticket, self.chance.choice([self.usable, self.usable[-1:]]))
                await self.sleep()
                cached = self.chance.choice([None, 0, len(prompt)])
                self.admission.note_answer(ticket, len(prompt) + self.chance.randrange(300), cached, "", 1)
        finally:
            del self.running[ticket]
            self.admission.leave(ticket)


@pytest.mark.parametrize("seed", range(5))
def test_the_ledgers_add_up_through_cancels_moves_and_outages(seed):
    virtual_time.run(Chaos(seed).run())
