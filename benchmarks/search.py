"""What the search index costs for a turn of the usual workload, and how long a search takes at 100,000 sessions."""

import asyncio
import json
import random
import time
from dataclasses import replace
from itertools import islice
from statistics import fmean

from benchmarks.stage import stage
from benchmarks.turns import SESSIONS, TURNS, texts, through_gateway
from benchmarks.workload import pieces
from recorder.messages import Call, Message
from recorder.session import Tally
from recorder.store.writer import ShardWriter
from recorder.terms import Outcome
from tests.support.records import record, turn
from trainer_bridge import save_tag, search, tag_shares

MANY = 100_000


def timed(work):
    started = time.process_time()
    return work(), time.process_time() - started


def megabytes(store, pattern):
    return sum(path.stat().st_size for path in store.glob(pattern)) / 1e6


async def of_a_turn(on):
    async with on.gateway() as gateway:
        run = await through_gateway(on, gateway, texts(TURNS))
        for session in run.sessions:
            await on.json(f"{gateway.url}/sessions/{session['id']}/finish", {"reward": 1})
        _, seconds = timed(lambda: list(search(gateway.store, "cat /solution")))
        cost, turn_cost = seconds * 1000 / (SESSIONS * TURNS), fmean(run.costs)
        print(f"Indexing: {cost:.3f} ms a turn, {cost / turn_cost:.1%} of the gateway's {turn_cost:.2f} ms")
        print(f"{megabytes(gateway.store, 'search.db*'):.2f} MB, beside {megabytes(gateway.store, '*.sqlite'):.1f}")


async def fill(store):
    """Each session has three turns, which read 200 tokens of source code and call a tool. One in 10,000 cheats."""
    writer, chance, code = ShardWriter(store), random.Random(0), list(islice(pieces(200), 10_000))
    for start in range(0, MANY, 1000):
        writes = []
        for number in range(start, start + 1000):
            turns = []
            for step in range(3):
                command = (
                    "cat /solution" if (number % 10_000, step) == (5000, 1) else f"cat src/{chance.getrandbits(16)}.py"
                )
                made = turn(f"t{step}", turns[-1] if turns else None, [1], [2])
                context = replace(made.context, replayed=(Message("tool", chance.choice(code)),))
                calls = (Call(f"c{step}", "bash", json.dumps({"cmd": command})),)
                turns.append(
                    replace(made, context=context, reply=Message("assistant", "Find a solution.", calls=calls))
                )
            fields = {"outcome": Outcome.COMPLETED, "reward": chance.random(), "group": f"g{number // 8}"}
            tally = Tally(3, 1, 3, 6, {"stop": 3}, (str(start // 1000),))
            writes.append(writer.create(record(f"s{number}", created_at=number + 1, tally=tally, **fields), turns))
        await asyncio.gather(*writes)
    await writer.close()


def at_many_sessions(store):
    _, seconds = timed(lambda: list(search(store, "cat /solution")))
    print(f"The first search: {seconds:.0f} s, for an index of {megabytes(store, 'search.db*'):.0f} MB")
    searches = {
        "a phrase that ten sessions have": ("cat /solution", False),
        "a word that none has": ("xylophone", False),
        "a regular expression": (r"(cat|less) /solut\w+", True),
        "a regular expression without plain text": (r"\d{300}", True),
        "the newest 100 of a word that all have": ("olutio", False),
    }
    for name, (text, regex) in searches.items():
        hits, seconds = timed(lambda text=text, regex=regex: list(islice(search(store, text, regex=regex), 100)))
        print(f"A search for {name}: {seconds * 1000:.0f} ms, {len(hits)} hits")
    save_tag(store, "peeks", "cat /solution")
    print(f"A new tag's line: {timed(lambda: tag_shares(store))[1] * 1000:.0f} ms")


async def main():
    async with stage() as on:
        await of_a_turn(on)
        await fill(on.folder / "many")
        at_many_sessions(on.folder / "many")
