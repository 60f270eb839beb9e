"""2,000 sessions that wait on a slow engine, through the gateway and without it."""

import asyncio
import time

import msgspec

from benchmarks.stage import stage
from benchmarks.turns import Chat, texts

SESSIONS, TURNS, ENGINE_SECONDS = 2000, 3, 20


async def throughput(episode):
    """Turns a second, once all are running. Sessions start evenly over one of the engine's delays."""

    async def timed(number):
        await asyncio.sleep(ENGINE_SECONDS * number / SESSIONS)
        return await episode(number)

    return sum(TURNS / seconds for seconds in await asyncio.gather(*map(timed, range(SESSIONS))))


async def main():
    system, rounds = texts(TURNS, 500)
    async with stage(ENGINE_SECONDS) as on, on.gateway() as gateway:

        async def through_gateway(number):
            conversation, started = Chat(system, f"Mend bug {number}.", False), time.monotonic()
            for results in rounds:
                answer = await on.call(f"{gateway.url}/sessions/s{number}/v1/chat/completions", conversation.body)
                conversation.add(answer, results[number % len(results)])
            return time.monotonic() - started

        async def direct(_):
            started = time.monotonic()
            for body in bodies:
                await on.call(f"{on.engine.url}/generate", body)
            return time.monotonic() - started

        ours = await throughput(through_gateway)
        lengths = sorted(length for _, length in await on.engine_log())[SESSIONS // 2 :: SESSIONS]
        bodies = [msgspec.json.encode({"input_ids": list(range(length))}) for length in lengths]
        theirs = await throughput(direct)
    print(f"{SESSIONS:,} sessions on an engine that takes {ENGINE_SECONDS} s: {ours:.1f} turns a second", end="")
    print(f", {ours / theirs:.1%} of the {theirs:.1f} without the gateway")
