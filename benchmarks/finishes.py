"""How many sessions one coordinator creates and finishes in a second. Each is of a group of eight, and has a turn."""

import asyncio
import time

from benchmarks.stage import stage

SESSIONS, GROUP_SIZE, AT_ONCE = 8000, 8, 128


async def timed(gateway, calls):
    """Gives the answers, and the figures in words."""
    answers = []

    async def keep_calling():
        for call in calls:
            answers.append(await call)

    cpu_before, started = gateway.cpu_ms(), time.monotonic()
    await asyncio.gather(*(keep_calling() for _ in range(AT_ONCE)))
    rate, cost = len(answers) / (time.monotonic() - started), (gateway.cpu_ms() - cpu_before) / len(answers)
    return answers, f"{rate:,.0f} a second, at {cost:.2f} ms of the coordinator's process each"


async def measure(on, gateway):
    groups = ({"group": f"g{number // GROUP_SIZE}", "group_size": GROUP_SIZE} for number in range(SESSIONS))
    sessions, creates = await timed(gateway, (on.json(f"{gateway.url}/sessions", each) for each in groups))
    body = {"messages": [{"role": "user", "content": "Hello."}]}
    turns = (
        on.call(f"{each['base_url']}/chat/completions", body, **{"x-api-key": each["api_key"]}) for each in sessions
    )
    await timed(gateway, turns)
    finishing = (on.json(f"{gateway.url}/sessions/{each['id']}/finish", {"reward": 1}) for each in sessions)
    verdicts, finishes = await timed(gateway, finishing)
    assert {verdict["outcome"] for verdict in verdicts} == {"completed"}
    assert (await on.json(f"{gateway.url}/feeds/trainer"))["backlog"] == SESSIONS // GROUP_SIZE
    return f"creates {creates}; finishes {finishes}"


async def main():
    async with stage() as on:
        for workers in (1, 2):
            async with on.gateway("--workers", workers) as gateway:
                print(f"With --workers {workers}:", await measure(on, gateway))
