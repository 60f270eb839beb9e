"""Takes the engine away under running sessions whose harness is the OpenAI SDK, on its default timeout and retries."""

import argparse
import asyncio
import tempfile
import time
from collections import Counter
from pathlib import Path

import openai

from tests.simulation.engine import CuedEngine
from tests.support.models import tiny_folder
from tests.support.processes import gateway_process
from tests.support.rig import until, user
from trainer_bridge import Recorder, collect_groups


async def run(folder, sessions, seconds, time_limit):
    """Every other session streams. Gives the figures, once it has checked that the outage cost nothing but time."""
    under_way, is_over, waits, statuses = set(), asyncio.Event(), [], Counter()

    async def count(response):
        statuses[response.status_code] += 1

    async def reply(client, history, streams):
        answer = await client.chat.completions.create(model="policy", messages=history, stream=streams)
        if not streams:
            return answer.choices[0].message.content
        return "".join([chunk.choices[0].delta.content or "" async for chunk in answer])

    async def agent(session, streams):
        history, longest, has_seen_the_end = [user("Go.")], 0, False
        http = openai.DefaultAsyncHttpxClient(event_hooks={"response": [count]})
        async with openai.AsyncOpenAI(base_url=session.base_url, api_key=session.api_key, http_client=http) as client:
            while not has_seen_the_end:
                has_seen_the_end, began = is_over.is_set(), time.monotonic()
                history += [{"role": "assistant", "content": await reply(client, history, streams)}, user("Go.")]
                longest = max(longest, time.monotonic() - began)
                under_way.add(session.id)
                await asyncio.sleep(0.5)
        waits.append(longest)
        return 1

    async with (
        CuedEngine() as engine,
        gateway_process(folder, "--model", tiny_folder(), "--engine", engine.url) as (url, _),
        Recorder.connect(url) as recorder,
    ):
        how = {"group_size": sessions // 2, "concurrency": sessions, "time_limit": time_limit, "progress": False}
        playing = asyncio.create_task(collect_groups(recorder, agent, [False, True], **how))
        await until(lambda: len(under_way) == sessions, 120)
        for kind in ("refused", 503):  # As a router does, once its breaker has opened.
            async with engine.away(kind):
                await asyncio.sleep(seconds / 2)
        is_over.set()
        groups = await playing

    trajectories = [member.trajectory for group in groups for member in group.members]
    assert [(each.outcome, each.reward, len(each.streams)) for each in trajectories] == [("completed", 1, 1)] * sessions
    turns = sum(len(each.turns) for each in trajectories)
    assert statuses == {200: turns}, "a harness saw an error, or had to retry"
    assert min(waits) > seconds / 2, "a session didn't meet the outage"
    return {"turns": turns, "longest wait": max(waits)}


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        figures = asyncio.run(run(Path(scratch), sessions=64, seconds=60, time_limit=45))
    print(f"64 sessions took {figures['turns']:,} turns through an outage of 60 seconds, and none saw an error.")
    print(f"The longest wait for a reply was {figures['longest wait']:.1f} seconds.")
