import gc
import os
import shutil
import sys
from contextlib import AsyncExitStack

import pytest
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

# Some containers switch the cache of bytecode off. Each process that a test starts would then compile our sources.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False

pytest.register_assert_rewrite("tests.support")

from tests.support import shortcuts  # noqa: E402

MEMORY = "/dev/shm"

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
# Hypothesis also draws the constants of whichever modules are imported, which depends on the order of the tests.
providers._get_local_constants = providers.Constants


def pytest_addoption(parser):
    parser.addoption("--fast", action="store_true", help="Leave out the tests that are marked slow.")


def pytest_configure(config):
    if config.option.fast:  # A plain `-m "not slow"` would replace the expression that keeps the other tiers out.
        config.option.markexpr = f"({config.option.markexpr}) and not slow"
    if _has_room_for_tests(MEMORY):  # A gateway syncs dozens of times as it starts and stops.
        os.environ.setdefault("PYTEST_DEBUG_TEMPROOT", MEMORY)


def _has_room_for_tests(folder):
    """By default a container's has 64 MB, and runs no programs."""
    if not os.access(folder, os.W_OK):
        return False
    return shutil.disk_usage(folder).free > 8 << 30 and not os.statvfs(folder).f_flag & os.ST_NOEXEC


def pytest_ignore_collect(collection_path, config):
    """Files that are slow as a whole aren't even imported for a fast run, since some take seconds to import."""
    is_candidate = config.option.fast and collection_path.match("test_*.py")
    if is_candidate and "\npytestmark = pytest.mark.slow\n" in collection_path.read_text():
        return True
    return None  # False would overrule pytest's own reasons to ignore a path.


def pytest_collection_modifyitems(items):
    """A long test that began last would keep one worker busy while the others idle."""
    items.sort(key=lambda item: not item.get_closest_marker("first"))


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keep the garbage collector from walking the imported libraries, whose objects all stay, again and again."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(20_000)
        gc.enable()


@pytest.fixture(autouse=True, scope="session")
def _shortcuts(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TOKENTAPE_CACHE", str(tmp_path_factory.mktemp("cache")))
        shortcuts.read_certificates_once(patch)
        shortcuts.build_validators_once(patch)
        shortcuts.stop_servers_promptly(patch)
        yield


@pytest.fixture(autouse=True)
def _quick_retries(monkeypatch):
    monkeypatch.setattr("gateway.turn.generate.RETRY_DELAYS", (0.01, 0.01, 0.01))
    monkeypatch.setattr("gateway.turn.generate.FIRST_BACKOFF_SECONDS", 0.01)
    monkeypatch.setattr("gateway.backends.watch.RECHECK_SECONDS", 0.05)


@pytest.fixture
async def start(tmp_path):
    """Starts a rig with other than the usual settings."""
    from tests.support.rig import quick_rig  # At the top, xdist's controller would import both SDKs for nothing.

    async with AsyncExitStack() as stack:
        yield lambda **options: stack.enter_async_context(quick_rig(tmp_path / "tape", **options))


@pytest.fixture
async def rig(start):
    return await start()


@pytest.fixture
async def agent(rig):
    return await rig.session()


@pytest.fixture
async def stacks(tmp_path):
    """Starts particular releases of engines, routers, and gateways in front of them."""
    from tests.support.stacks import Stacks

    async with AsyncExitStack() as stack:
        yield Stacks(stack, tmp_path)
