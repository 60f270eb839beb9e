"""Plays a workload through real gateways and `collect_groups`, in real time, on any engine.

python -m benchmarks.scheduling.served --engine http://127.0.0.1:8000 --model FOLDER --groups 6 --turns 24 off on

The weights must never end a reply, as random ones don't. Without --engine it is simulated. The words at the end name
the runs: on, off, workers (on, with four), gateways (on, in four that don't know of each other), in-request (on, with
agents that start at once), and router (off, behind vllm-router's program scheduling).
"""

import argparse
import asyncio
import json
import random
import re
import subprocess
import sys
import tempfile
import time
from contextlib import AsyncExitStack
from pathlib import Path

import aiohttp
import uvloop

from benchmarks.scheduling.wire import WORDS
from benchmarks.scheduling.workloads import Workload, between, exactly, exponential
from tests.support.models import ROOT, qwen3_folder
from tests.support.processes import free_port, gateway_process, started, wait_until_healthy
from trainer_bridge import Recorder, collect_groups, report


def text(tokens):
    return " ".join(random.choices(WORDS.split(), k=tokens))


def agent_for(http):
    """A task is its prompt and its members' episodes. Each member takes one."""

    async def agent(session, task):
        prompt, episodes = task
        messages, turns = [], episodes.pop().turns
        for turn in turns:
            messages.append({"role": "user", "content": text(turn.added) if messages else prompt})
            body = {"messages": messages, "max_tokens": turn.sampled}
            headers = {"Authorization": f"Bearer {session.api_key}"}
            async with http.post(f"{session.base_url}/chat/completions", json=body, headers=headers) as answer:
                assert answer.ok, await answer.text()
                messages.append((await answer.json())["choices"][0]["message"])
            await asyncio.sleep(0 if turn is turns[-1] else turn.tool_seconds)
        return 1

    return agent


async def prefilled(http, engine):
    async with http.get(f"{engine}/metrics") as answer:
        counts = dict(re.findall(r"^vllm:(prompt_tokens\w*)_total\{.*\} (\S+)", await answer.text(), re.MULTILINE))
    return float(counts.get("prompt_tokens", "nan")) - float(counts.get("prompt_tokens_cached", 0))


async def server(stack, folder, *command):
    """`command` has None where the port goes."""
    port, log = free_port(), folder / f"{free_port()}.log"
    process = stack.enter_context(started([port if word is None else word for word in command], log))
    await wait_until_healthy(f"http://127.0.0.1:{port}", process, log)
    return f"http://127.0.0.1:{port}"


async def behind_vllm_router(stack, folder, engine, tokens):
    config = json.dumps({"program_scheduling_enable_key": "auto", "token_capacity_per_dp_rank": tokens})
    addresses = (
        "--host",
        "127.0.0.1",
        "--port",
        None,
        "--prometheus-host",
        "127.0.0.1",
        "--prometheus-port",
        free_port(),
    )
    scheduling = ("--enable-program-scheduling", "--program-scheduling-config-json", config)
    program = ROOT / ".venvs/routers/bin/vllm-router"
    return await server(stack, folder, program, "--worker-urls", engine, *addresses, *scheduling)


async def measure(workload, run, engine, model, seed):
    async with AsyncExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        connector = aiohttp.TCPConnector(limit=0, force_close=True)
        http = await stack.enter_async_context(
            aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout())
        )
        engine = engine or await server(
            stack, folder, sys.executable, "-m", "benchmarks.scheduling.wire", None, workload.cache
        )
        address = await behind_vllm_router(stack, folder, engine, workload.cache) if run == "router" else engine
        flags = ["--model", model, "--engine", address, "--scheduler", "off" if run in ("off", "router") else "on"]
        flags += ["--workers", 4] * (run == "workers")
        recorders = []
        for number in range(4 if run == "gateways" else 1):
            (folder / str(number)).mkdir()
            port = 0 if run == "workers" else None
            gateway = gateway_process(folder / str(number), *flags, port=port, start=subprocess.Popen)
            url, _ = await stack.enter_async_context(gateway)
            recorders.append(await stack.enter_async_context(Recorder.connect(url)))

        episodes, size = workload.episodes(seed), workload.group_size
        tasks = [(text(workload.task_prompt), episodes[at : at + size]) for at in range(0, len(episodes), size)]
        if run == "router":  # It takes calls with one key for one program, and a group's members share their key.
            tasks, size = [(prompt, [each]) for prompt, members in tasks for each in members], 1
        options = {"group_size": size, "concurrency": len(episodes), "wait_for_room": run != "in-request"}
        shares = [(recorder, tasks[number :: len(recorders)]) for number, recorder in enumerate(recorders)]
        before, began = await prefilled(http, engine), time.monotonic()
        plays = [
            collect_groups(recorder, agent_for(http), share, progress=False, **options) for recorder, share in shares
        ]
        groups = [group for played in await asyncio.gather(*plays) for group in played]
        seconds, tokens = time.monotonic() - began, await prefilled(http, engine) - before
        members = [member.trajectory for group in groups for member in group.members]
        assert sum(len(member.turns) for member in members) == sum(len(episode.turns) for episode in episodes)
        hits = report(members)["cache_hit_share"]
        return f"{run}: {seconds:.1f} s, {tokens / 1e6:.2f} million tokens prefilled, {hits:.0%} of prompts cached"


async def main(given):
    workload = Workload(
        groups=given.groups,
        turns=exactly(given.turns),
        task_prompt=given.prompt,
        tool_seconds=exponential(given.tool_seconds),
        cache=given.cache,
        added=between(given.added[0], given.added[1]),
        sampled=between(given.sampled[0], given.sampled[1]),
    )
    print(f"{workload.overload(given.seed):.1f} times the cache", flush=True)
    for run in given.runs:
        print(await measure(workload, run, given.engine, given.model or qwen3_folder(), given.seed), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", nargs="+", choices=["on", "off", "workers", "gateways", "in-request", "router"])
    parser.add_argument("--engine")
    parser.add_argument("--model")
    parser.add_argument("--groups", type=int, default=6)
    parser.add_argument("--turns", type=int, default=24)
    parser.add_argument("--prompt", type=int, default=3500)
    parser.add_argument("--added", type=int, nargs=2, default=(300, 2000), metavar="TOKENS")
    parser.add_argument("--sampled", type=int, nargs=2, default=(100, 300), metavar="TOKENS")
    parser.add_argument("--tool-seconds", type=float, default=0.8)
    parser.add_argument("--cache", type=int, default=262_144)
    parser.add_argument("--seed", type=int, default=0)
    uvloop.run(main(parser.parse_args()))
