import asyncio
import shutil

import pytest

from recorder.store.writer import ShardWriter
from tests.support import planted
from tests.support.archives import ship


@pytest.fixture(scope="session")
def _planted_once(tmp_path_factory):
    async def plant_and_ship():
        run = await planted.plant(folder / "tape")
        writer = ShardWriter(folder / "tape")
        await ship(writer, folder / "archive")
        await writer.close()
        return run

    folder = tmp_path_factory.mktemp("planted")
    return asyncio.run(plant_and_ship()), folder


@pytest.fixture(params=["tape", "archive"])
def planted_run(request, _planted_once, tmp_path):
    """What was planted, and the test's own copy of the store or of its archive."""
    run, folder = _planted_once
    return run, shutil.copytree(folder / request.param, tmp_path / request.param, symlinks=True)
