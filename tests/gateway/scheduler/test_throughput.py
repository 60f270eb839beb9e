"""The scheduler on simulated engines. The clock is virtual, so each figure is the same on every run."""

from dataclasses import replace

import pytest

from benchmarks.scheduling.virtual import play
from benchmarks.scheduling.workloads import MEASURED, Workload, between, exactly, exponential, lognormal

pytestmark = pytest.mark.slow

LONG = Workload(groups=4, turns=exactly(24), added=between(300, 2000))
ROOMY = Workload(groups=8, turns=exactly(14), tool_seconds=exponential(3), cache=1_000_000)


@pytest.mark.parametrize(("workload", "cap", "seconds"), MEASURED)
def test_the_simulated_engine_takes_as_long_as_the_real_one_did(workload, cap, seconds):
    assert play(workload, is_on=False, cap=cap).seconds == pytest.approx(seconds, rel=0.15)


@pytest.mark.parametrize(
    ("workload", "setup", "least_gain"),
    [
        pytest.param(LONG, {}, 1.8, id="long"),
        pytest.param(replace(LONG, sampled=exactly(10), tool_seconds=exactly(0.05)), {}, 3, id="in step"),
        pytest.param(LONG, {"knows_size": False}, 1.6, id="hidden size"),
        pytest.param(replace(LONG, gateways=2), {}, 1.5, id="two gateways"),
        pytest.param(replace(LONG, tool_seconds=lognormal(0.4, 1.7)), {}, 1.3, id="heavy tail"),
        pytest.param(replace(LONG, engines=2, cache=131_072), {}, 1.4, id="two engines"),
        pytest.param(Workload(tool_seconds=exponential(20)), {}, 0.95, id="slow tools"),
        pytest.param(Workload(groups=3), {}, 0.98, id="fits"),
        pytest.param(Workload(groups=3, start_seconds=60), {}, 0.98, id="fits, slow starts"),
        pytest.param(LONG, {"scattered": 0.5}, 0.9, id="a router that scatters"),
        pytest.param(ROOMY, {"flushed_at": (12, 40)}, 0.98, id="fits, and is flushed"),
        pytest.param(Workload(groups=8, rewrites_history=True, tool_seconds=exponential(8)), {}, 0.98, id="rewritten"),
    ],
)
def test_it_gains_where_histories_outgrow_the_cache_and_loses_little_elsewhere(workload, setup, least_gain):
    assert play(workload, is_on=False, **setup).seconds / play(workload, **setup).seconds > least_gain


def test_no_call_is_held_longer_than_it_may_be():
    assert 19 < play(LONG, waits_to_start=False, longest_hold=20).longest_hold < 20.1
