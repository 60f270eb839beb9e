"""The feed of the chaos run: a producer, and a trainer that dies before a save, or between the save and the commit."""

import asyncio
from collections import Counter

from recorder import read_trajectories
from trainer_bridge import Recorder, supply_feed

GROUP_SIZE = 3


class FeedRun:
    def __init__(self, url, admin_key, chance, seen):
        self.recorder, self.chance, self.seen = Recorder.connect(url, admin_key), chance, seen
        self.has_begun = asyncio.Event()
        self.tasks_drawn = 0
        self.saved_position = None
        self.saved_groups = []

    async def run(self, agent, enough):
        def tasks():
            while not enough():
                self.tasks_drawn += 1
                yield None

        async with self.recorder:
            await self.recorder.feed("trainer").set_ahead(4)
            self.has_begun.set()
            settings = {"feed": "trainer", "group_size": GROUP_SIZE, "concurrency": 8, "retries": 50}
            supply = asyncio.create_task(supply_feed(self.recorder, agent, tasks(), **settings))
            while not await self.train_until_killed(supply):
                self.seen["trainers that died"] += 1
            await supply

    async def train_until_killed(self, supply):
        """Returns True once everything has been trained."""
        feed = self.recorder.feed("trainer", after=self.saved_position)
        while True:
            is_last = supply.done()
            batch = await feed.take(2, wait=0.3)
            if is_last and not batch.groups:
                return True
            if self.chance.random() < 0.1:
                return False
            self.saved_position = batch.position
            self.saved_groups += batch.groups
            if self.chance.random() < 0.1:
                return False
            await batch.commit()

    def check(self, store):
        fed = Counter(group.name for group in self.saved_groups)
        assert set(fed.values()) == {1}, "a group was fed twice"
        assert len(fed) == self.tasks_drawn, "a group was lost"
        counting = [each for each in read_trajectories(store) if each.group and each.outcome != "aborted"]
        for group in self.saved_groups:
            recorded = [each.id for each in counting if each.group == group.name]
            assert [member.trajectory.id for member in group.members] == recorded
            assert len(recorded) == GROUP_SIZE, "a group was partial"
        self.seen["groups fed"] = len(fed)
