from contextlib import AsyncExitStack

import pytest
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("tests.support")

from tests.support.rig import running_rig  # noqa: E402

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _quick_retries(monkeypatch):
    monkeypatch.setattr("gateway.turn.generate.RETRY_DELAYS", (0.01, 0.01, 0.01))
    monkeypatch.setattr("gateway.policy.pool.RECHECK_SECONDS", 0.05)


@pytest.fixture
async def start(tmp_path):
    """Starts a rig with other than the usual settings."""
    async with AsyncExitStack() as stack:
        yield lambda **options: stack.enter_async_context(running_rig(tmp_path / "tape", **options))


@pytest.fixture
async def rig(start):
    return await start()


@pytest.fixture
async def agent(rig):
    return await rig.session()
