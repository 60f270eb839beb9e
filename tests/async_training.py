"""Runs the asynchronous training example, and on the way kills each of its processes and rolls the trainer back."""

import asyncio
import os
import shutil
import sys
import tempfile
from collections import Counter, defaultdict
from contextlib import AsyncExitStack
from pathlib import Path
from statistics import fmean

import torch

from examples.password import HELD_OUT_WORDS
from recorder.groups import exclusions_of
from recorder.store.reader import open_store
from tests.support.models import ROOT, SMOL
from tests.support.processes import free_port, gateway_process, started
from tests.support.rig import until
from trainer_bridge import Recorder

PATIENCE_SECONDS = 3600
UNDER_WAY = 8
"""The groups that the trainer's `ahead` lets begin after its last step."""
LEAST_GAIN = 0.3
"""Over three standard errors of the difference between two means of 64 sessions."""


async def run(folder):
    port, log = free_port(), folder / "trainer.log"
    url = f"http://127.0.0.1:{port}"
    async with AsyncExitStack() as stack:

        def start(role):
            command = [sys.executable, ROOT / "examples" / f"async_{role}.py"]
            options = {"cwd": folder, "env": os.environ | {"TOKENTAPE_URL": url}}
            return stack.enter_context(started(command, folder / f"{role}.log", **options))

        async def start_gateway():
            return (await stack.enter_async_context(gateway_process(folder, "--model", SMOL, port=port)))[1]

        async def kill_after(step, process):
            async def is_sampling():
                await asyncio.sleep(0.2)
                assert trainer.poll() is None, log.read_text()
                return f"step {step}:" in log.read_text() and await recorder.sessions(outcome="open")

            await until(is_sampling, PATIENCE_SECONDS)
            process.kill()
            process.wait()

        gateway = await start_gateway()
        recorder = await stack.enter_async_context(Recorder.connect(url))
        trainer, producer, other_producer = start("trainer"), start("producer"), start("producer")
        await kill_after(2, producer)
        producer = start("producer")
        await kill_after(6, trainer)
        for saved in (folder / "checkpoints").glob("[4-9]"):
            shutil.rmtree(saved)
        trainer = start("trainer")
        await kill_after(9, gateway)
        await start_gateway()
        assert await asyncio.to_thread(trainer.wait, PATIENCE_SECONDS) == 0, log.read_text()
        assert (producer.poll(), other_producer.poll()) == (None, None)
        print(*(line for line in log.read_text().splitlines() if line.startswith("step")), sep="\n")
    check(folder)


def check(folder):
    names = torch.load(folder / "checkpoints/12/run.pt")["groups"]
    steps = {name: number // 4 for number, name in enumerate(names)}
    assert len(steps) == len(names) == 48, "a group was trained twice"
    with open_store(folder / "tape") as store:
        groups = [[member.record for member in members] for members in store.groups()]
    lags, trained, left, evaluations = Counter(), Counter(), Counter(), defaultdict(list)
    for members in groups:
        first, counting = members[0], [each for each in members if not each.retried]
        draw = (first.environment, first.task, first.draw.epoch)
        if first.group in steps:
            assert [each.outcome != "aborted" and not each.rolled_back for each in counting] == [True] * 8
            lags.update(steps[first.group] - each.tally.version_range.oldest for each in counting)
            trained[draw] += 1
        elif first.split == "train":
            left[draw] += 1
        elif not any(exclusions_of(counting)) and not first.rolled_back:
            assert {each.tally.versions for each in counting} == {(str(first.draw.epoch),)}
            evaluations[first.draw.epoch] += counting
    assert set(lags) <= {0, 1}
    assert set(trained.values()) == {1}, "a task was trained twice in an epoch"
    assert len(left.keys() - trained.keys()) <= UNDER_WAY, "tasks were lost"
    for version in (0, 4, 8, 12):
        assert Counter(each.task for each in evaluations[version]) == dict.fromkeys(HELD_OUT_WORDS.split(), 4)
    rewards = {version: fmean(each.reward for each in sessions) for version, sessions in sorted(evaluations.items())}
    print(f"Groups trained, each task once in its epoch: {dict(Counter(draw[0] for draw in trained))}.")
    print(f"{len(left.keys() & trained.keys())} of them took the place of a lost one. Sessions by lag: {dict(lags)}.")
    print(f"Held-out reward by version: {rewards}.")
    assert rewards[12] >= rewards[0] + LEAST_GAIN, "it didn't learn"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        asyncio.run(run(Path(scratch)))
