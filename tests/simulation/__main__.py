"""Runs the full simulation of agents and faults, and prints the table of causes against outcomes."""

import argparse
import asyncio
import logging
import sys
import tempfile
from pathlib import Path

from tests.simulation.causes import Right
from tests.simulation.cluster import GatewayProcess, GatewayTask
from tests.simulation.run import faults_of_workers, simulate, table, wrong_verdicts
from tests.support import virtual_time

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--episodes", type=int, default=20_000, help="The least number to play.")
parser.add_argument("--episodes-a-fault", type=int, default=125)
parser.add_argument("--workers", action="store_true", help="Strike real processes, in real time.")
parser.add_argument("--keep", type=Path, help="An empty folder in which to keep the store.")
arguments = parser.parse_args()

logging.disable()
with tempfile.TemporaryDirectory() as scratch:
    run = (arguments.keep or Path(scratch), arguments.seed, arguments.episodes)
    if arguments.workers:
        episodes = asyncio.run(simulate(*run, GatewayProcess, faults_of_workers, arguments.episodes_a_fault))
    else:
        episodes = virtual_time.run(simulate(*run, GatewayTask, episodes_a_fault=arguments.episodes_a_fault))
print(table(episodes))
if wrong := wrong_verdicts(episodes):
    sys.exit("\n".join([*wrong, f"{len(wrong):,} of {len(episodes):,} verdicts are wrong."]))
undecided = sum(episode.cause.right is Right.OPEN for episode in episodes)
print(f"None of {len(episodes):,} verdicts is wrong. For {undecided / len(episodes):.2%} there can be no evidence.")
