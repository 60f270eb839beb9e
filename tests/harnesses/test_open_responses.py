"""The Open Responses compliance suite, from the checkout that OPENRESPONSES_CHECKOUT names, with `bun` on the PATH."""

import asyncio
import json
import os
import subprocess
from functools import partial

import pytest

from tests.support.engine import Step
from tests.support.processes import require_loopback_only
from tests.support.rig import call, think
from tests.support.vision import seeing_model

CHECKOUT = os.environ.get("OPENRESPONSES_CHECKOUT")
pytestmark = [pytest.mark.harnesses, pytest.mark.skipif(not CHECKOUT, reason="OPENRESPONSES_CHECKOUT isn't set")]


def improvise(reasoning, prompt):
    reply = call(name="get_weather", arguments='{"location": "Oslo"}') if "get_weather" in prompt else "Hello there."
    return Step(f"{reasoning}{reply}<|im_end|>")


async def failures(rig, reasoning=""):
    """The errors of each test that fails, leaving out those of WebSockets and of compaction."""
    require_loopback_only()
    rig.engine.improvise = partial(improvise, reasoning)
    agent = await rig.session()
    command = ["bun", "run", "bin/compliance-test.ts", "-u", agent.url, "-k", agent.key, "-m", "policy", "--json"]
    environment = {"PATH": os.environ["PATH"], "DO_NOT_TRACK": "1"}
    done = await asyncio.to_thread(subprocess.run, command, cwd=CHECKOUT, env=environment, capture_output=True)
    results = json.loads(done.stdout)["results"]
    served = [result for result in results if not result["id"].startswith(("websocket-", "compact-"))]
    assert (len(served), len(results)) == (8, 17)
    await rig.check()
    return {result["id"]: result.get("errors") for result in served if result["status"] != "passed"}


async def test_all_pass_but_for_those_of_websockets_and_compaction(start):
    assert await failures(await start(model=seeing_model())) == {}


async def test_a_model_that_reasons_and_is_blind_also_fails_those_of_streaming_and_images(rig):
    failed = await failures(rig, think("Hm."))
    assert failed.keys() == {"streaming-response", "image-input"}
