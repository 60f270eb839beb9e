"""Drives sessions through a gateway that is killed again and again, in front of an engine that fails and aborts.

Beside them, groups are supplied to a feed whose trainer keeps going back to its checkpoint.

Then it holds the store against the engine's log and the clients' own. The seed fixes which faults are drawn; where a
kill lands is up to the scheduler.
"""

import argparse
import asyncio
import itertools
import json
import logging
import random
import tempfile
from collections import Counter
from dataclasses import asdict, dataclass, field
from pathlib import Path

import aiohttp

from recorder import read_trajectories
from recorder.encoding import trajectory_json
from tests.chaos_feed import FeedRun
from tests.support.engine import ScriptedEngine, Step
from tests.support.models import chat_model, tiny_folder
from tests.support.processes import free_port, gateway_process
from tests.support.promises import assert_exact_and_once
from tests.support.rig import until, user


class LostSandbox(Exception):
    pass


class Digest:
    """Stands in the log for a prompt, since the prompts together would take gigabytes."""

    def __init__(self, ids):
        self.length, self.hash = len(ids), hash(tuple(ids))

    def __len__(self):
        return self.length

    def __eq__(self, ids):
        return (len(ids), hash(tuple(ids))) == (self.length, self.hash)


class ChaoticEngine(ScriptedEngine):
    """Each call says its own number, so a reply's text names the calls that sampled it."""

    def __init__(self, chance, seen):
        super().__init__(chat_model(tiny_folder()).vocabulary)
        self.chance, self.seen = chance, seen

    def next_step(self, call):
        call.prompt, call.body, text = Digest(call.prompt), {}, f" {len(self.log) - 1}"
        fault = self.chance.choices([None, "aborts", "errors", "cut answers"], [90, 6, 2, 2])[0]
        self.seen[f"engine {fault}"] += bool(fault)
        delay = asyncio.Event()
        asyncio.get_running_loop().call_later(self.chance.expovariate(100), delay.set)
        ending = "" if fault == "aborts" else "<|im_end|>"
        return Step(text + ending, fault == "aborts", 500 * (fault == "errors"), delay, cut=fault == "cut answers")


@dataclass
class Client:
    session: dict
    chance: random.Random
    seen: Counter
    acknowledged: list = field(default_factory=list)
    broken_off: set = field(default_factory=set)
    """The depths at which a request of this client's ended without a reply."""

    async def play(self, http, enough):
        history = [user("Go.")]
        while not enough():
            self.acknowledged.append(await self.turn(http, history))
            history += [{"role": "assistant", "content": self.acknowledged[-1]}, user("Go.")]
            self.seen["turns acknowledged"] += 1

    async def turn(self, http, history):
        """Half of the clients' repeats are marked as retries, as an SDK's are. The others are a harness's own."""
        is_marked = self.chance.random() < 0.5
        for tries in itertools.count():
            headers = {"x-api-key": self.session["api_key"], "x-stainless-retry-count": str(tries * is_marked)}
            body = {"messages": history, "stream": self.chance.random() < 0.5}
            try:
                async with (
                    asyncio.timeout(self.chance.uniform(0, 0.3) if self.chance.random() < 0.05 else None),
                    http.post(f"{self.session['base_url']}/chat/completions", json=body, headers=headers) as response,
                ):
                    assert response.status in (200, 503), await response.text()
                    if response.status == 200 and (reply := text_of(await response.text())):
                        return reply
            except aiohttp.ClientConnectorError:
                await asyncio.sleep(0.2)
                continue
            except TimeoutError:
                self.seen["hang-ups"] += 1
            except aiohttp.ClientError:
                self.seen["requests cut by a kill"] += 1
            self.broken_off.add(len(self.acknowledged))
        return None


def text_of(answer):
    if answer.startswith("{"):
        return json.loads(answer)["choices"][0]["message"]["content"]
    chunks = (json.loads(line[6:]) for line in answer.splitlines() if line.startswith("data: {"))
    return "[DONE]" in answer and "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks)


async def run(folder, seed, sessions, turns, kills):
    chance, seen, port = random.Random(seed), Counter(), free_port()
    clients, members, playing = [], [], []
    async with (
        ChaoticEngine(random.Random(seed), seen).serving() as engine,
        aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http,
    ):

        async def control(path):
            async with http.post(url + path, headers={"x-api-key": "k"}, raise_for_status=True) as response:
                return await response.json()

        def enough():
            return seen["kills"] == kills and seen["turns acknowledged"] >= turns

        async def play_member(session, _):
            client = Client(asdict(session), random.Random(chance.random()), seen)
            members.append(client)
            await client.play(http, lambda: len(client.acknowledged) == 2)
            if client.chance.random() < 0.1:
                raise LostSandbox
            return client.chance.random()

        flags = ("--model", tiny_folder(), "--engine", engine.url, "--admin-key", "k", "--context-length", 100_000)
        for life in range(1, kills + 2):
            async with gateway_process(folder, *flags, port=port) as (url, _):
                while len(clients) < sessions:
                    clients.append(Client(await control("/sessions"), random.Random(chance.random()), seen))
                    playing.append(asyncio.create_task(clients[-1].play(http, enough)))
                if life == 1:
                    feed_run = FeedRun(url, "k", random.Random(seed), seen)
                    feeding = asyncio.create_task(feed_run.run(play_member, enough))
                    await feed_run.has_begun.wait()
                if life > kills:
                    await asyncio.gather(feeding, *playing)
                    for client in clients:
                        await control(f"/sessions/{client.session['id']}/finish")
                    break
                due = max(turns * life / (kills + 1), seen["turns acknowledged"] + 1)
                await until(lambda due=due: seen["turns acknowledged"] >= due or any(p.done() for p in playing), 300)
                await asyncio.sleep(chance.uniform(0, 0.1))
            seen["kills"] += 1
    check(folder / "tape", engine, {client.session["id"]: client for client in clients + members}, seen)
    feed_run.check(folder / "tape")
    return +seen


def check(store, engine, clients, seen):
    trajectories, trained_calls = [], set()
    for session in read_trajectories(store):
        client, depths, said = clients.pop(session.id), {None: -1}, {}
        trajectories.append(json.loads(trajectory_json(session)))
        for stream in session.streams:
            for turn in (turn for turn in session.turns if turn.id in stream.turn_ids and stream.loss_mask[turn.start]):
                said[turn.id] = engine.vocabulary.decode(stream.token_ids[turn.start : turn.end - 1].tolist())
                trained_calls |= set(map(int, said[turn.id].split()))
        whole = [[said[turn_id] for turn_id in stream.turn_ids] for stream in session.streams]
        assert client.acknowledged in whole, f"the replies that session {session.id} got are not one stream"
        for turn in session.turns:
            depths[turn.id] = depths[turn.parent] + 1
            if said.get(turn.id) not in client.acknowledged:
                assert depths[turn.id] in client.broken_off, "a turn is recorded that no request was cut off from"
                seen[f"turns never seen, delivered: {json.dumps(turn.delivered)}"] += 1
        seen["retries given an earlier reply"] += session.counters.get("request_retried", 0)
    assert not clients, "sessions are missing"
    assert_exact_and_once(engine.log, trajectories, untrained=set(range(len(engine.log))) - trained_calls)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"seed": 0, "sessions": 64, "turns": 20_000, "kills": 50}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    logging.disable(logging.ERROR)  # The Recorder would log each lost sandbox.
    with tempfile.TemporaryDirectory() as scratch:
        figures = asyncio.run(run(Path(scratch), **vars(parser.parse_args())))
    print(*(f"{count:>7,} {name}" for name, count in sorted(figures.items())), sep="\n")
    print("No acknowledged turn is lost, none is trained twice, and every stream is exact.")
    print("The feed gave each complete group once, and whole.")
