"""Schemathesis on the control routes. It runs where there is only loopback, since one route connects to a given URL."""

import asyncio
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
    assert (await asyncio.to_thread(subprocess.run, command, cwd=tmp_path)).returncode == 0
