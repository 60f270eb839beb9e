"""A solver and a critic: two policies in one episode, each with its own feed and version.

    python examples/solver_and_critic.py http://127.0.0.1:8400

Its engine serves the LoRA adapters `solver` and `critic`. Put your optimiser's step where `train` prints.
"""

import asyncio
import itertools
import sys

from openai import AsyncOpenAI

from trainer_bridge import Recorder, Session, supply_feed


async def ask(session: Session, question: str) -> str:
    async with AsyncOpenAI(base_url=session.base_url, api_key=session.api_key) as client:
        reply = await client.chat.completions.create(model="policy", messages=[{"role": "user", "content": question}])
    return reply.choices[0].message.content or ""


async def agent(solver: Session, number: int) -> float:
    answer = await ask(solver, f"What is {number} times 7? Give only the number.")
    is_right = answer.strip() == str(number * 7)
    critic = solver.of_policy("critic")
    verdict = await ask(critic, f"Is {number} times 7 equal to {answer}? Say yes or no.")
    critic.reward = float(("yes" in verdict.lower()) == is_right)
    return float(is_right)


async def train(recorder: Recorder, policy: str) -> None:
    feed = recorder.feed(policy, policy=policy)
    for step in range(1, 4):
        batch = await feed.take(2, max_lag=1)
        await recorder.pause(policy=policy, wait=True)  # The other policy goes on sampling.
        print(policy, step, [[member.trajectory.reward for member in group.members] for group in batch.groups])
        await recorder.resume(step, policy=policy)
        await batch.commit()


async def main(url: str) -> None:
    async with Recorder.connect(url) as recorder:
        for policy in ("solver", "critic"):
            await recorder.resume(0, policy=policy)
            await recorder.feed(policy, policy=policy).set_ahead(4)
        solver = {"policy": "solver", "adapter": "solver", "feed": "solver"}
        others = {"critic": {"adapter": "critic", "feed": "critic"}}
        playing = supply_feed(recorder, agent, itertools.count(), group_size=4, other_policies=others, **solver)
        async with asyncio.TaskGroup() as tasks:
            producer = tasks.create_task(playing)
            await asyncio.gather(train(recorder, "solver"), train(recorder, "critic"))
            producer.cancel()


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
