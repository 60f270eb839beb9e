"""Flags and labels that these tests share, and checks on a step's rows."""

import pytest

from tests.support import agents
from tests.support.promises import assert_rows_exact

EQUAL = agents.EQUAL[0]
MIXED = agents.MIXED[0]
SPREAD = "1 1 0 1"
FILTER = "--dynamic-sampling-filter-path"
SLIMES_ASYNC = "--rollout-function-path slime.rollout.fully_async_rollout.generate_rollout_fully_async"
ASYNC = {"miles": "--fully-async", "slime": f"{SLIMES_ASYNC} --sglang-server-concurrency 2"}

only_miles = pytest.mark.parametrize("name", ["miles"])
only_slime = pytest.mark.parametrize("name", ["slime"])


def advantages(step):
    """Of each session that trains anything, lowest first."""
    by_session = {row.rollout_ids: round(float(row.rewards), 3) for row in step.rows if any(row.loss_masks)}
    return sorted(by_session.values())


def assert_exact(engine, step):
    rows = []
    for row in step.rows:
        tokens = [int(token) for token in row.tokens]
        cut = len(tokens) - row.response_lengths
        rows.append((tokens[:cut], tokens[cut:], row.loss_masks, row.rollout_log_probs))
    assert_rows_exact(engine.log, rows)
