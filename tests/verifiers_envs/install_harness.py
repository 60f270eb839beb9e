"""Has verifiers install its plain chat harness, so that the tests need no network."""

import asyncio

from verifiers.v1.harnesses.utils.launch import CHAT_PROGRAM_SOURCE
from verifiers.v1.runtimes import SubprocessConfig, make_runtime


async def main():
    runtime = make_runtime(SubprocessConfig())
    await runtime.start()
    _, script = await runtime.prepare_uv_script(CHAT_PROGRAM_SOURCE, activate=False)
    locked = await runtime.run(["uv", "lock", "--no-config", "--script", script], {})  # Or each run asks the index.
    assert locked.exit_code == 0, locked.stderr
    await runtime.stop()


asyncio.run(main())
