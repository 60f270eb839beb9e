import asyncio
import time
from types import SimpleNamespace

import pytest

from gateway import process
from tests.support.rig import until


@pytest.mark.parametrize(("cpu_share", "longer_wait"), [(0, "_BUSY_TRIM_SECONDS"), (1, "TRIM_SECONDS")])
async def test_freed_memory_is_returned_once_the_gateway_is_quiet_or_after_a_while(monkeypatch, cpu_share, longer_wait):
    trims = pretend(monkeypatch, cpu_share, **{longer_wait: 1000})
    trimming = asyncio.create_task(process._give_freed_memory_back())
    await until(lambda: len(trims) >= 3)
    trimming.cancel()


async def test_a_busy_gateway_keeps_its_freed_memory_for_a_while(monkeypatch):
    trims = pretend(monkeypatch, cpu_share=1, _BUSY_TRIM_SECONDS=1000)
    trimming = asyncio.create_task(process._give_freed_memory_back())
    await until(lambda: trims)
    await asyncio.sleep(0.1)
    trimming.cancel()
    assert len(trims) == 1


def pretend(monkeypatch, cpu_share, **waits):
    """Gives the list of trims. Each wait is a hundredth of a second, unless it is named."""
    trims = []
    library = SimpleNamespace(malloc_trim=trims.append)
    monkeypatch.setattr(process, "ctypes", SimpleNamespace(CDLL=lambda _: library))
    monkeypatch.setattr(process, "time", SimpleNamespace(process_time=lambda: cpu_share * time.monotonic()))
    for name in ("TRIM_SECONDS", "_BUSY_TRIM_SECONDS"):
        monkeypatch.setattr(process, name, waits.get(name, 0.01))
    return trims
