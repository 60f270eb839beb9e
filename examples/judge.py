"""Ranks each group's replies with a judge, which is a frozen model on a server of its own.

python examples/judge.py http://127.0.0.1:8400 http://127.0.0.1:9000/v1 JUDGE_MODEL
"""

import asyncio
import json
import os
import random
import sys

from openai import AsyncOpenAI

from trainer_bridge import Environment, Recorder, collect_groups

GATEWAY, JUDGE_URL, JUDGE_MODEL = sys.argv[1:]
QUESTIONS = ["Why is the sky blue?", "How does a vaccine work?"]
RUBRIC = 'Rank the numbered answers by how correct and clear they are. Reply as {"best_first": [numbers]}.'


async def agent(session, question):
    async with AsyncOpenAI(base_url=session.base_url, api_key=session.api_key) as client:
        await client.chat.completions.create(model="policy", messages=[{"role": "user", "content": question}])


async def rank(trajectories, question):
    """The best gets 1, and the worst 0. A ranking that can't be read raises, and so is asked for again."""
    shown = random.sample(trajectories, len(trajectories))  # Judges favour some positions.
    answers = {number: each.messages()[-1]["content"] for number, each in enumerate(shown)}
    messages = [
        {"role": "system", "content": RUBRIC},
        {"role": "user", "content": json.dumps({"question": question, "answers": answers})},
    ]
    async with AsyncOpenAI(base_url=JUDGE_URL, api_key=os.environ.get("JUDGE_API_KEY", "none")) as judge:
        reply = await judge.chat.completions.create(model=JUDGE_MODEL, messages=messages)
    order = json.loads(reply.choices[0].message.content)["best_first"]
    if sorted(order) != list(answers):
        raise ValueError(f"The judge gave the ranking {order}.")
    return [1 - order.index(shown.index(each)) / max(1, len(order) - 1) for each in trajectories]


async def main():
    async with Recorder.connect(GATEWAY) as recorder:
        for group in await collect_groups(recorder, Environment("explain", agent, QUESTIONS, group_size=3, score=rank)):
            sessions = [member.trajectory for member in group.members]
            print(json.dumps({each.messages()[-1]["content"]: each.reward for each in sessions}))


asyncio.run(main())
