"""Runs the full simulation of agents and faults, and prints the table of causes against outcomes."""

import argparse
import asyncio
import logging
import sys
import tempfile
from pathlib import Path

from tests.simulation.run import all_faults, simulate, table, wrong_verdicts

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--episodes", type=int, default=2000, help="The least number to play.")
parser.add_argument("--keep", type=Path, help="An empty folder in which to keep the store and the gateways' log.")
arguments = parser.parse_args()

logging.getLogger("tokentape").setLevel(logging.ERROR)  # The Recorder warns of each exception that it swallows.
with tempfile.TemporaryDirectory() as scratch:
    episodes = asyncio.run(simulate(arguments.keep or Path(scratch), arguments.seed, arguments.episodes, all_faults))
print(table(episodes))
if wrong := wrong_verdicts(episodes):
    sys.exit("\n".join([*wrong, f"{len(wrong):,} of {len(episodes):,} verdicts are wrong."]))
print(
    f"Of {len(episodes):,} episodes, none that had to be aborted is trained, and none that had to be scored is aborted."
)
