import pytest

from trainer_bridge import Recorder


@pytest.fixture
async def recorder(rig):
    async with Recorder.connect(rig.url) as recorder:
        yield recorder
