"""Supplies the feed of `async_trainer.py` with groups of eight, for ever. Start as many as you like, anywhere."""

import asyncio
import itertools
import random

from password import SAMPLING, TRAINING_WORDS, agent

from trainer_bridge import recorder_from_env, supply_feed


async def produce():
    words = (random.choice(TRAINING_WORDS.split()) for _ in itertools.count())
    async with recorder_from_env() as recorder:
        await supply_feed(
            recorder, agent, words, feed="trainer", group_size=8, concurrency=16, retries=3, task=str, sampling=SAMPLING
        )


asyncio.run(produce())
