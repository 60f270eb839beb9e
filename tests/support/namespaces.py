"""A disk that really fills up, and a program that really runs under another host name."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import pytest


def unshared(*flags):
    """The start of a command that gets namespaces of its own. The test is skipped where there are none."""
    command = ["unshare", "--map-root-user", *flags]
    if sys.platform != "linux" or subprocess.run([*command, "true"], check=False).returncode:
        pytest.skip("It needs Linux's user namespaces.")
    return command


def on_host(name):
    """The start of a command that runs under a host name, with the same files."""
    return [*unshared("--uts"), "sh", "-c", 'hostname "$0" && exec "$@"', name]


def run_on_small_disk(scene, folder, megabytes):
    """Call an async function with the folder of a tmpfs, in a process that has the mounts of its own."""
    disk = folder / "disk"
    disk.mkdir()
    script = f"import asyncio, pathlib, sys, {scene.__module__} as m\n"
    script += f"asyncio.run(m.{scene.__name__}(pathlib.Path(sys.argv[1])))"
    mount = f'mount -t tmpfs -o size={megabytes}m tmpfs "$0" && exec "$@"'
    command = [*unshared("--mount"), "sh", "-c", mount, disk, sys.executable, "-c", script, disk]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-6000:]


def fill(disk):
    """Leave not a byte free. Returns the file that took the room."""
    with (disk / "filler").open("ab", buffering=0) as file, contextlib.suppress(OSError):
        while True:
            file.write(bytes(1 << 16))
    assert os.statvfs(disk).f_bavail == 0
    return disk / "filler"
