"""How often the engines read a long prompt that a group's members share, and how evenly those members are spread."""

import random
from contextlib import AsyncExitStack

from benchmarks.engine import assert_exact
from benchmarks.stage import stage
from benchmarks.workload import Chat, pieces

ENGINES = 4


async def play(on, gateway, engines, system, members, declared_size):
    """`members` lists each session's group, in the order of their first turns."""
    sessions = []
    for group in members:
        session = await on.json(f"{gateway.url}/sessions", {"group": group, "group_size": declared_size})
        body = Chat(system, f"Mend {group}.", stream=False).body
        await on.call(f"{session['base_url']}/{Chat.route}", body, Authorization=f"Bearer {session['api_key']}")
        sessions.append(session)

    logs = [[checksum for checksum, _ in await on.engine_log(engine)] for engine in engines]
    all_prompts = set().union(*logs)
    for session in sessions:
        assert_exact(await on.trajectory(gateway, session), all_prompts)
        await on.json(f"{gateway.url}/sessions/{session['id']}/finish", {"reward": 1})
    prefills = sum(len(set(log)) for log in logs)
    busiest = max(map(len, logs)) / (len(members) / ENGINES)
    return f"{prefills} prefills of {len(all_prompts)} prompts, and the busiest engine has {busiest:.2f} of its share"


async def main():
    system = next(pieces(2000))
    async with stage() as on, AsyncExitStack() as stack:
        engines = [on.engine] + [await stack.enter_async_context(on.script("engine", 0)) for _ in range(ENGINES - 1)]
        flags = [word for engine in engines[1:] for word in ("--engine", engine.url)]
        gateway = await stack.enter_async_context(on.gateway(*flags))
        for engine in engines:
            await on.engine_log(engine)  # This drops the gateway's probes.
        for groups, size in ((8, 8), (80, 8), (1, 64), (1, 640)):
            for declared_size, order in ((size, "in order"), (None, "shuffled, with no declared size")):
                members = [f"{groups}x{size} {order} {group}" for group in range(groups) for _ in range(size)]
                if not declared_size:
                    random.Random(0).shuffle(members)
                result = await play(on, gateway, engines, system, members, declared_size)
                print(f"{groups} groups of {size}, {order}: {result}")
