import pytest

from tests.support.vision import seeing_model


@pytest.fixture
def start_seeing(start):
    return lambda **options: start(model=seeing_model(), **options)


@pytest.fixture
async def rig(start_seeing):
    return await start_seeing()
