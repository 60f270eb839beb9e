"""The Open Responses compliance suite, from the checkout that OPENRESPONSES_CHECKOUT names, with `bun` on the PATH."""

import asyncio
import json
import os
import subprocess

import pytest

from tests.support.engine import Step
from tests.support.processes import require_loopback_only
from tests.support.rig import call

CHECKOUT = os.environ.get("OPENRESPONSES_CHECKOUT")
pytestmark = [pytest.mark.harnesses, pytest.mark.skipif(not CHECKOUT, reason="OPENRESPONSES_CHECKOUT isn't set")]


def improvise(prompt):
    reply = call(name="get_weather", arguments='{"location": "Oslo"}') if "get_weather" in prompt else "Hello there."
    return Step(f"{reply}<|im_end|>")


async def test_only_the_tests_of_websockets_and_compaction_fail(start):
    require_loopback_only()
    rig = await start()
    rig.engine.improvise = improvise
    agent = await rig.session()
    command = ["bun", "run", "bin/compliance-test.ts", "-u", agent.url, "-k", agent.key, "-m", "policy", "--json"]
    environment = {"PATH": os.environ["PATH"], "DO_NOT_TRACK": "1"}
    done = await asyncio.to_thread(subprocess.run, command, cwd=CHECKOUT, env=environment, capture_output=True)
    results = json.loads(done.stdout)["results"]
    served = [result for result in results if not result["id"].startswith(("websocket-", "compact-"))]
    assert {result["id"]: result.get("errors") for result in served if result["status"] != "passed"} == {}
    assert (len(served), len(results)) == (8, 17)
    await rig.check()
