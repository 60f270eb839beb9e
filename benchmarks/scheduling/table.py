"""The scheduler against no admission and against the best fixed cap, on simulated engines. It takes some minutes."""

import asyncio
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from statistics import fmean

from matplotlib import pyplot

from benchmarks.scheduling.engine import QWEN3_8B
from benchmarks.scheduling.virtual import play
from benchmarks.scheduling.workloads import MEASURED, Workload, between, either, exactly, exponential, lognormal
from tests.support.models import ROOT

SEEDS = (101, 102)
"""The scheduler was tuned on the seed 0, and on other sizes and shapes than most of these."""

LONG = Workload(groups=7, turns=exactly(36), spread=lognormal(1, 0.15), added=between(300, 2000), rates=QWEN3_8B)
MEDIUM = replace(LONG, groups=10, turns=exactly(18))
CODEX = Workload(  # The published medians and tails. That a group's members differ in length by 30% is assumed.
    groups=8,
    system_prompt=10_000,
    task_prompt=2300,
    turns=lognormal(30, 0.4),
    spread=lognormal(1, 0.3),
    added=lognormal(1000, 1.04),
    sampled=lognormal(315, 1),
    tool_seconds=lognormal(5.2, 1.18),
    start_seconds=10,
    cache=1_000_000,
    rates=QWEN3_8B,
)
WORKLOADS = {
    "Long episodes": LONG,
    "The published Codex shape": CODEX,
    "Long and short mixed": replace(LONG, groups=14, turns=either(exactly(45), exactly(4), 0.3)),
    "Short episodes": Workload(groups=56, turns=exactly(4), task_prompt=2000),
    "Tools of 6 s": replace(MEDIUM, tool_seconds=between(4, 8)),
    "Tools of 30 s": replace(MEDIUM, groups=14, tool_seconds=exponential(30)),
    "Heavy-tailed tools": replace(MEDIUM, tool_seconds=lognormal(0.4, 1.7)),
    "Sub-agents and compaction": replace(MEDIUM, groups=7, subagents=0.1, compactions=0.03, system_prompt=2000),
    "A load that fits": replace(MEDIUM, groups=3, turns=exactly(6)),
    "One long reply each": Workload(groups=20, turns=exactly(1), task_prompt=200, sampled=lognormal(2500, 0.7)),
    "An offload tier of four times the cache": replace(MEDIUM, offloaded=1 << 20),
    "4 engines": replace(MEDIUM, groups=28, engines=4, turns=lognormal(18, 0.3)),
    "16 engines": replace(MEDIUM, groups=64, engines=16, cache=131_072, turns=lognormal(12, 0.3)),
    "4 gateways that don't know of each other": replace(MEDIUM, groups=16, gateways=4, cache=600_000),
    "A steady feed, with updates": replace(MEDIUM, groups=20, turns=lognormal(18, 0.3), in_flight=56, update_every=90),
}
VARIANTS = {
    "Long episodes, in a second epoch": (LONG, {"is_second_epoch": True}),
    "Mixed, in a second epoch": (WORKLOADS["Long and short mixed"], {"is_second_epoch": True}),
    "Long episodes, the cache's size hidden": (LONG, {"knows_size": False}),
    "Long episodes, waiting in requests that time out at 60 s": (LONG, {"waits_to_start": False, "longest_hold": 30}),
}


def seconds(workload, **setup):
    return fmean(play(workload, seed, **setup).seconds for seed in SEEDS)


def search_caps(workload):
    """Seconds by cap: halving until it is clearly worse, and then on both sides of the best."""
    cap = workload.in_flight or workload.groups * workload.group_size
    found = {None: seconds(workload, is_on=False)}
    while cap > 3 and list(found.values())[-1] < max(1.15 * min(found.values()), 1.03 * found[None]):
        cap //= 2
        found[cap] = seconds(workload, is_on=False, cap=cap)
    best = min(found, key=found.get) or workload.groups * workload.group_size
    for cap in {round(best * factor) for factor in (0.7, 0.85, 1.2, 1.4)}:
        found[cap] = seconds(workload, is_on=False, cap=cap)
    return found


def row(name, workload, by_cap, **setup):
    best, ours = min(by_cap, key=by_cap.get), seconds(workload, **setup)
    overload = fmean(map(workload.overload, SEEDS))
    cells = [f"{overload:.1f}", f"{by_cap[None]:,.0f}", f"{by_cap[best]:,.0f} ({best or 'none'})", f"{ours:,.0f}"]
    print(f"| {name} | {' | '.join(cells)} | {by_cap[None] / ours:.2f} | {by_cap[best] / ours:.2f} |", flush=True)


def draw(path):
    workloads = [replace(LONG, groups=groups, group_size=4) for groups in (1, 2, 3, 4, 6, 8, 11)]
    overloads = [workload.overload(SEEDS[0]) for workload in workloads]
    pyplot.rcParams["svg.fonttype"] = "none"
    figure, panel = pyplot.subplots(figsize=(7, 3), layout="constrained")
    for name, is_on in (("scheduler on", True), ("off", False)):
        rates = [3600 * each.groups * each.group_size / seconds(each, is_on=is_on) for each in workloads]
        panel.plot(overloads, rates, ".-", label=name)
    panel.set(xlabel="final histories, as a multiple of the KV cache", ylabel="episodes an hour", ylim=0)
    panel.legend(title="simulated")
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def show():
    for workload, cap, measured in MEASURED:
        print(f"Measured {measured} s, simulated {play(workload, is_on=False, cap=cap).seconds:.0f}")
    print("| Workload | Times the cache | Off, s | Best cap, s | On, s | Against off | Against the cap |")
    caps = {}
    for name, workload in WORKLOADS.items():
        caps[workload] = search_caps(workload)
        row(name, workload, caps[workload])
    for name, (workload, setup) in VARIANTS.items():
        row(name, workload, caps[workload], **setup)
    draw(ROOT / "docs/images/scheduler.svg")


async def main():
    with ProcessPoolExecutor(1) as apart:  # The virtual clock needs an event loop of its own.
        await asyncio.wrap_future(apart.submit(show))
