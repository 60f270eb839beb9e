"""Runs the measurements, each against an instant scripted engine."""

import argparse
import importlib

import uvloop

NAMES = (
    "turns",
    "scheduling.table",
    "scheduling.cost",
    "prefill",
    "long_replies",
    "fetching",
    "footprint",
    "start",
    "stalls",
    "waiting",
    "exports",
    "pages",
    "search",
    "feeds",
    "slow_groups",
    "finishes",
    "archive",
    "images",
    "growth",
)

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("names", nargs="*", default=NAMES, help=f"some of: {', '.join(NAMES)}")
for name in parser.parse_args().names:
    uvloop.run(importlib.import_module(f"benchmarks.{name}").main())
