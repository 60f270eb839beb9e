"""`python -m tests.surface CHECKOUT` pins what the release in that folder offers. Its file is never changed."""

import asyncio
import json
import os
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

from tests.surface import pins, routes


def run_on(checkout, script):
    """A process of its own imports the release's packages instead of ours."""
    command = [sys.executable, pins.FOLDER / script]
    environment = os.environ | {"PYTHONPATH": str(checkout)}
    return json.loads(subprocess.check_output(command, cwd=checkout, env=environment))


def pin(checkout):
    surface = {"names": run_on(checkout, "names.py"), "commands": run_on(checkout, "commands.py")}
    for server in routes.SERVERS:
        with tempfile.TemporaryDirectory() as scratch:
            surface[server] = asyncio.run(routes.describe(checkout, server, Path(scratch)))
    version = tomllib.loads((checkout / "pyproject.toml").read_text())["project"]["version"]
    print(pins.write(version, surface))


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    pin(Path(sys.argv[1]).resolve())
