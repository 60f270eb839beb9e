"""`tokentape run` over many trivial tasks, with a gateway of its own. It fails unless the run's memory stays flat."""

import argparse
import asyncio
import json
import os
import time

import psutil
import uvloop

from benchmarks.stage import stage
from tests.support.models import qwen3_folder
from tests.support.processes import TOKENTAPE, started
from trainer_bridge import Selection, report

STRETCHES = 10
ASK = (
    'curl -fsS --noproxy "*" "$OPENAI_BASE_URL/chat/completions" -H "Authorization: Bearer $OPENAI_API_KEY"'
    ' -H "Content-Type: application/json" --data "$1"'
)


def write_tasks(path, count):
    with path.open("w") as file:
        for number in range(count):
            request = {"messages": [{"role": "user", "content": f"Task {number}."}]}
            print(json.dumps({"id": number, "request": request, "notes": "x" * 2000}), file=file)


async def main(tasks):
    async with stage() as on:
        write_tasks(on.folder / "tasks.jsonl", tasks)
        (on.folder / "empty").mkdir()
        flags = ["--tasks", "tasks.jsonl", "--name", "soak", "--jobs", 8, "--workspace", "empty"]
        flags += ["--model", qwen3_folder(), "--engine", on.engine.url, "--reward-command", "echo 1"]
        command = [*TOKENTAPE, "run", *flags, "--", "sh", "-c", ASK, "sh", "{request}"]
        log = on.folder / "run.log"
        environment = os.environ | {"HOME": str(on.folder / "empty")}  # Each session gets a copy of a home's settings.
        readings = []
        with started(command, log, cwd=on.folder, env=environment) as run:
            process = psutil.Process(run.pid)
            asked = 0
            for stretch in range(1, STRETCHES):
                while asked < tasks * stretch / STRETCHES:
                    assert run.poll() is None, log.read_text()
                    await asyncio.sleep(0.5)
                    asked += len(await on.engine_log())
                readings.append((process.memory_info().rss / 1e6, process.num_fds(), sum(process.cpu_times()[:2])))
                print(
                    "{:>7,} tasks: {:.1f} MB, {} open files, {:.0f} s of CPU".format(asked, *readings[-1]), flush=True
                )
            assert await asyncio.to_thread(run.wait) == 0, log.read_text()
        began = time.monotonic()
        with started(command, log, cwd=on.folder, env=environment) as again:
            assert await asyncio.to_thread(again.wait) == 0, log.read_text()
        print(f"The same command again found nothing to do in {time.monotonic() - began:.0f} s.")
        assert report(on.folder / "tape", only=Selection(run="soak"))["sessions_completed"] == tasks
    (warm_memory, warm_files, _), (memory, files, _) = readings[1], readings[-1]
    assert memory < warm_memory * 1.03, "memory grows"
    assert files <= warm_files + 50, "open files grow"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", type=int, default=10_000)
    uvloop.run(main(parser.parse_args().tasks))
