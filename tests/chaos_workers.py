"""Supplies a feed while the coordinator and its workers are killed and frozen, their number changes, and the trainer
goes back to earlier checkpoints. Then it holds the last checkpoint against the store.
"""

import argparse
import asyncio
import contextlib
import itertools
import logging
import os
import random
import signal
import tempfile
from collections import Counter, defaultdict
from pathlib import Path
from typing import NamedTuple

import aiohttp
import psutil

from recorder import read_trajectories
from tests.support.engine import ScriptedEngine, Step
from tests.support.models import chat_model, tiny_folder
from tests.support.processes import free_port, gateway_process
from tests.support.rig import assistant, until, user
from trainer_bridge import Recorder, supply_feed

GROUP_SIZE = 3
FAULTS = ("coordinator killed", "worker frozen", "workers changed", "worker killed", "coordinator frozen")
FREEZE_SECONDS = 3


class Checkpoint(NamedTuple):
    position: str | None
    groups: tuple


class Cluster:
    """A gateway that comes back after each fault. Its workers outlive a coordinator that is killed alone."""

    def __init__(self, folder, engine, stack, chance):
        self.folder, self.stack, self.chance = folder, stack, chance
        self.flags = ("--model", tiny_folder(), "--engine", engine.url, "--admin-key", "k")
        self.port, self.counts, self.lives = free_port(), itertools.cycle([2, 1]), []
        self.workers = next(self.counts)

    async def start(self):
        starting = gateway_process(self.folder, *self.flags, "--workers", self.workers, port=self.port)
        self.url, coordinator = await self.stack.enter_async_context(starting)
        self.lives.append(coordinator)

    async def strike(self, fault):
        coordinator = self.lives[-1].pid
        if fault == "workers changed":
            for life in self.lives:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(life.pid, signal.SIGKILL)
            self.workers = next(self.counts)
            await self.start()
            return
        victim = coordinator if "coordinator" in fault or self.workers == 1 else self.a_worker()
        if "frozen" in fault:
            os.kill(victim, signal.SIGSTOP)
            await asyncio.sleep(FREEZE_SECONDS)
            os.kill(victim, signal.SIGCONT)
            return
        os.kill(victim, signal.SIGKILL)
        if victim == coordinator:
            await self.start()

    def a_worker(self):
        lock = str(self.folder / f"tape/shard-00{self.chance.randrange(2)}.lock")
        groups = {life.pid for life in self.lives}
        while True:  # One that was killed may still be starting.
            for process in psutil.process_iter():
                with contextlib.suppress(psutil.Error, OSError):
                    if os.getpgid(process.pid) in groups and lock in [file.path for file in process.open_files()]:
                        return process.pid


async def train(recorder, supply, chance, seen):
    """A checkpoint's place in the list is its step. Gives the last."""
    checkpoints = [Checkpoint(None, ())]
    while True:
        is_last = supply.done()
        batch = await recorder.feed("trainer", after=checkpoints[-1].position).take(2, wait=0.3)
        if is_last and not batch.groups:
            return checkpoints[-1]
        checkpoints.append(Checkpoint(batch.position, (*checkpoints[-1].groups, *batch.groups)))
        await batch.commit()
        await recorder.resume(len(checkpoints) - 1)
        if len(checkpoints) > 4 and chance.random() < 0.05 and not is_last:
            del checkpoints[-chance.randint(1, 3) :]
            await recorder.resume(len(checkpoints) - 1)
            seen["rollbacks"] += 1


async def run(folder, seed, faults):
    chance, seen, acknowledged, numbers = random.Random(seed), Counter(), defaultdict(list), itertools.count()
    async with contextlib.AsyncExitStack() as stack:
        engine = ScriptedEngine(chat_model(tiny_folder()).vocabulary, "vllm-completions")
        engine.improvise = lambda _: Step(f" {next(numbers)}<|im_end|>")
        cluster = Cluster(folder, await stack.enter_async_context(engine.serving()), stack, chance)
        await cluster.start()
        http = await stack.enter_async_context(aiohttp.ClientSession(raise_for_status=True))
        recorder = await stack.enter_async_context(Recorder.connect(cluster.url, "k"))

        async def agent(session, _):
            history = [user("Go.")]
            for _ in range(3):
                asked = {"json": {"messages": history}, "headers": {"x-api-key": session.api_key}}
                async with http.post(f"{session.base_url}/chat/completions", **asked) as response:
                    text = (await response.json())["choices"][0]["message"]["content"]
                acknowledged[session.id].append(text)
                history += [assistant(text), user("Go.")]
                await asyncio.sleep(chance.uniform(0, 0.05))
            return chance.random()

        def tasks():
            while not striking.done():
                seen["groups drawn"] += 1
                yield None

        async def strike_all():
            for fault in itertools.islice(itertools.cycle(FAULTS), faults):
                due = seen["groups drawn"] + chance.randint(8, 16)
                await until(lambda due=due: seen["groups drawn"] >= due or supply.done(), 120)
                await cluster.strike(fault)
                seen[fault] += 1

        await recorder.resume(0)
        await recorder.feed("trainer").set_ahead(8)
        striking = asyncio.create_task(strike_all())
        settings = {"feed": "trainer", "group_size": GROUP_SIZE, "concurrency": 8, "retries": 50}
        supply = asyncio.create_task(supply_feed(recorder, agent, tasks(), max_failures_in_a_row=1000, **settings))
        checkpoint, *_ = await asyncio.gather(train(recorder, supply, chance, seen), supply, striking)
    check(folder / "tape", checkpoint, acknowledged, seen)
    return +seen


def check(store, checkpoint, acknowledged, seen):
    members = defaultdict(list)
    for session in read_trajectories(store):
        replies = acknowledged.pop(session.id, [])
        assert set(replies) <= {turn.messages[-1]["content"] for turn in session.turns}, "a turn was lost"
        seen["turns acknowledged"] += len(replies)
        seen["sessions aborted, and played again"] += session.retried
        if session.outcome != "aborted":
            members[session.group].append(session)
    assert not acknowledged, "sessions are missing"
    assert [len(group) for group in members.values()] == [GROUP_SIZE] * seen["groups drawn"], "a group is partial"
    kept = {name: group for name, group in members.items() if not any(each.rolled_back for each in group)}
    assert sorted(group.name for group in checkpoint.groups) == sorted(kept), "a group was lost, or fed twice"
    for group in checkpoint.groups:
        assert {member.trajectory.id for member in group.members} == {each.id for each in kept[group.name]}
    seen["groups in the checkpoint"] = len(kept)
    seen["groups rolled back"] = len(members) - len(kept)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--faults", type=int, default=50)
    logging.disable(logging.ERROR)
    with tempfile.TemporaryDirectory() as scratch:
        figures = asyncio.run(run(Path(scratch), **vars(parser.parse_args())))
    print(*(f"{count:>7,} {name}" for name, count in sorted(figures.items())), sep="\n")
    print("Each whole group of weights that were kept is in the checkpoint once, and no acknowledged turn is lost.")
