"""Schemathesis on the control routes. It runs where there is only loopback, since one route connects to a given URL."""

import asyncio
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.processes import require_loopback_only
from tests.support.stores import record_a_group


@pytest.mark.timeout(900)
async def test_no_request_gives_a_500_or_hangs(start, tmp_path):
    require_loopback_only()
    rig = await start(admin_key="k")
    await record_a_group(rig)
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{rig.url}/openapi.json", "--seed=1"]
    command += ["--checks=not_a_server_error", "--max-examples=200", "--request-timeout=30", "-H", "x-api-key: k"]
    environment = os.environ | {"SCHEMATHESIS_HOOKS": str(Path(__file__).with_name("short_waits.py"))}
    # A pause or an update waits for a scheduled evaluation, which no one would play. So that route comes last.
    for routes in "--exclude-path-regex=/evaluations$", "--include-path-regex=/evaluations$":
        done = await asyncio.to_thread(subprocess.run, [*command, routes], cwd=tmp_path, env=environment)
        assert done.returncode == 0
