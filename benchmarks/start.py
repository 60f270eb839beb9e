"""CPU time and memory until a gateway serves, on a new store and on one that it has used, and the time for --help."""

import resource
import subprocess
import sys

from benchmarks.stage import Server, stage
from tests.support.models import qwen3_folder
from tests.support.processes import TOKENTAPE, gateway_process


def cpu_seconds(*command):
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run(command, check=True, capture_output=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


async def main():
    print(f"Python alone: {cpu_seconds(sys.executable, '-c', ''):.2f} s")
    print(f"tokentape --help: {cpu_seconds(*TOKENTAPE, '--help'):.2f} s")
    async with stage() as on:
        flags = ("--model", qwen3_folder(), "--engine", on.engine.url, "--context-length", 100_000)
        for which in ("First", "Second"):
            async with gateway_process(on.folder, *flags, start=subprocess.Popen) as (url, process):
                gateway = Server(url, process.pid)
                seconds = gateway.cpu_ms() / 1000
                print(f"{which} start: {seconds:.2f} s, {await gateway.settled_memory() / 1e6:.0f} MB")
