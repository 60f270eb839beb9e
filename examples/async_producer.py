"""Supplies the feed of `async_trainer.py`, and evaluates every fourth version. Start as many as you like, anywhere."""

import asyncio

from password import HELD_OUT_WORDS, SAMPLING, TRAINING_WORDS, agent, echo

from trainer_bridge import Environment, learnable, recorder_from_env, supply_feed

ENVIRONMENTS = [
    Environment("password", agent, TRAINING_WORDS.split()[:8], weight=3, epochs=None, curriculum=learnable()),
    Environment("echo", echo, TRAINING_WORDS.split(), epochs=None, curriculum=learnable()),
    Environment("held-out", agent, HELD_OUT_WORDS.split(), split="eval", every=4, group_size=4),
]
asyncio.run(supply_feed(recorder_from_env(), ENVIRONMENTS, feed="trainer", group_size=8, retries=3, sampling=SAMPLING))
