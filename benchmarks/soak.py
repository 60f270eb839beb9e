"""Many turns in short sessions. It fails unless the gateway's memory and open files stay flat."""

import argparse
import asyncio

import uvloop

from benchmarks.engine import assert_exact
from benchmarks.stage import stage
from benchmarks.workload import Chat

AT_ONCE, TURNS, STRETCHES = 32, 4, 10


async def episode(on, gateway, number):
    session, conversation = (
        await on.json(f"{gateway.url}/sessions", {}),
        Chat("Be brief.", f"Task {number}.", number % 2 == 1),
    )
    for _ in range(TURNS):
        url, key = f"{session['base_url']}/chat/completions", f"Bearer {session['api_key']}"
        conversation.add(await on.call(url, conversation.body, Authorization=key), f"Result {number}.")
    await on.json(f"{gateway.url}/sessions/{session['id']}/finish", {"reward": 1})
    return await on.trajectory(gateway, session)


async def main(turns):
    readings, numbers = [], range(turns // TURNS)
    async with stage() as on, on.gateway("--admin-key", "k") as gateway:
        on.http.headers["Authorization"] = "Bearer k"

        async def worker(waiting):
            return [await episode(on, gateway, number) for number in waiting]

        for stretch in range(STRETCHES):
            waiting = iter(numbers[stretch::STRETCHES])
            done = await asyncio.gather(*(worker(waiting) for _ in range(AT_ONCE)))
            log = {checksum for checksum, _ in await on.engine_log()}
            readings.append((await gateway.settled_memory() / 1e6, gateway.open_files()))
            for trajectory in (trajectory for each in done for trajectory in each):
                assert_exact(trajectory, log)
            print("{:>7,} turns: {:.1f} MB, {} open files".format(turns * (stretch + 1) // STRETCHES, *readings[-1]))
    (warm_memory, warm_files), (memory, files) = readings[1], readings[-1]
    assert memory < warm_memory * 1.03, "memory grows"
    assert files <= warm_files + 8, "open files grow"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=100_000)
    uvloop.run(main(parser.parse_args().turns))
