"""Runs the asynchronous training example, and kills its trainer, a producer and its gateway once each on the way."""

import asyncio
import os
import sys
import tempfile
from collections import Counter
from contextlib import AsyncExitStack
from pathlib import Path
from statistics import fmean

import torch

from examples.password import HELD_OUT_WORDS, SAMPLING, agent
from recorder import read_trajectories
from tests.support.models import ROOT, SMOL
from tests.support.processes import free_port, gateway_process, started
from tests.support.rig import until
from trainer_bridge import Recorder, collect_groups

PATIENCE_SECONDS = 3600
LEAST_GAIN = 0.3
"""Over three standard errors of the difference between two means of 64 sessions."""


async def held_out_reward(recorder):
    words = HELD_OUT_WORDS.split()
    groups = await collect_groups(recorder, agent, words, group_size=4, progress=False, split="eval", sampling=SAMPLING)
    return fmean(member.trajectory.reward for group in groups for member in group.members)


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
        before = await held_out_reward(recorder)
        trainer, producer, other_producer = start("trainer"), start("producer"), start("producer")
        await kill_after(2, producer)
        producer = start("producer")
        await kill_after(4, trainer)
        trainer = start("trainer")
        await kill_after(7, gateway)
        await start_gateway()
        assert await asyncio.to_thread(trainer.wait, PATIENCE_SECONDS) == 0, log.read_text()
        assert (producer.poll(), other_producer.poll()) == (None, None)
        print(*(line for line in log.read_text().splitlines() if line.startswith("step")), sep="\n")
        after = await held_out_reward(recorder)
        print(f"Held-out reward: {before:.2f} before, {after:.2f} after.")
    check(folder)
    assert after >= before + LEAST_GAIN, "it didn't learn"


def check(folder):
    trained = torch.load(folder / "checkpoints/latest.pt")["groups"]
    assert {size for _, size in trained} == {8}, "a group was trained with fewer members than its size"
    steps = {name: number // 4 for number, (name, _) in enumerate(trained)}
    assert len(steps) == len(trained), "a group was trained twice"
    lags, endings = Counter(), Counter()
    for session in read_trajectories(folder / "tape"):
        if session.group in steps and not session.retried:
            lags[steps[session.group] - min(int(span.oldest) for span in session.streams[0].versions)] += 1
        if session.outcome == "aborted":
            endings[session.reason, str(session.group_state)] += 1
    assert set(lags) <= {0, 1}
    print(f"{len(trained)} groups were trained, each once and whole. Sessions by lag: {dict(lags)}.")
    print(f"Aborted sessions, by reason and their group's state: {dict(endings)}.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        asyncio.run(run(Path(scratch)))
