"""What an archive of 10,000 sessions costs to ship and to read, in CPU time."""

import asyncio
import os
import random
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import httpx

from recorder import read_trajectories
from recorder.session import Tally
from recorder.store.writer import ShardWriter
from tests.support.archives import add, files_of, ship
from tests.support.records import turn
from tokentape.viewer import running_viewer
from trainer_bridge import search

SESSIONS = 10_000
SESSIONS_A_FILE = 80


@contextmanager
def timed(name):
    started = time.process_time()
    yield
    print(f"Archive, {name}: {time.process_time() - started:.2f} s of CPU")


async def fill(store, archive):
    """With sessions of two turns and 400 tokens, in groups of 8. Gives the CPU seconds that shipping took."""
    writer, chance, seconds = ShardWriter(store), random.Random(0), 0
    for start in range(0, SESSIONS, SESSIONS_A_FILE):
        ids = chance.choices(range(150_000), k=400)
        first = turn("a", None, ids[:100], ids[100:200])
        turns = [first, turn("b", first, ids[200:300], ids[300:])]
        tally = Tally(2, 1, 200, 400, {"stop": 2}, (str(start // 1000),))
        writes = []
        for number in range(start, start + SESSIONS_A_FILE):
            fields = {"group": f"g{number // 8}", "created_at": number, "reward": chance.random(), "tally": tally}
            writes.append(add(writer, f"s{number}", turns, **fields))
        await asyncio.gather(*writes)
        started = time.process_time()
        await ship(writer, archive)
        seconds += time.process_time() - started
    await writer.close()
    return seconds


async def main():
    with tempfile.TemporaryDirectory() as name:
        store, archive = Path(name, "tape"), Path(name, "archive")
        os.environ["TOKENTAPE_CACHE"] = name
        seconds = await fill(store, archive)
        print(
            f"Archive, shipping {len(files_of(archive)):,} files: {seconds / SESSIONS * 1000:.2f} ms of CPU a session"
        )
        started = time.process_time()
        async with running_viewer(archive, "127.0.0.1", 0, None) as url, httpx.AsyncClient(trust_env=False) as http:
            print(f"Archive, opening it: {time.process_time() - started:.1f} s of CPU")
            for path in "", "/groups", "/groups?before=400", "/group?name=g500":
                with timed(f"the page /ui{path}"):
                    (await http.get(f"{url}/ui{path}", timeout=120)).raise_for_status()
        with timed("opening it again, to its first trajectory"):
            next(read_trajectories(archive))
        for name in "the first search", "the second":
            with timed(name):
                list(search(archive, "xylophone"))
        for source in store, archive:
            with timed(f"every trajectory from the {source.name}"):
                assert sum(1 for _ in read_trajectories(source)) == SESSIONS
