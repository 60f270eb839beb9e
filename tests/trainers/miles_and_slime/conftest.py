from contextlib import ExitStack
from functools import cache

import pytest

from recorder import read_trajectories
from tests.trainers.miles_and_slime.checkouts import use_checkout
from tests.trainers.miles_and_slime.rollout_managers import trainer_in
from tests.trainers.miles_and_slime.routers import routed_engine


@pytest.fixture(params=["miles", "slime"])
def name(request):
    return request.param


@pytest.fixture
def router():
    return "sglang-router"


@pytest.fixture(scope="package")
def engine_behind(tmp_path_factory):
    """Starts each kind of router once, when a test first asks for it."""
    with ExitStack() as stack:
        yield cache(lambda router: stack.enter_context(routed_engine(tmp_path_factory.mktemp(router), router)))


@pytest.fixture
def engine(engine_behind, router):
    engine_behind(router).reset()
    return engine_behind(router)


@pytest.fixture
def trainer(name, engine, tmp_path):
    use_checkout(name)
    with trainer_in(name, tmp_path, engine.router_port) as trainer:
        yield trainer


@pytest.fixture
def sessions(tmp_path):
    return lambda: list(read_trajectories(tmp_path / "tape"))


@pytest.fixture
def warnings(monkeypatch):
    """What Tokentape warns of. The trainers replace the handlers through which pytest would see it."""
    found = set()
    monkeypatch.setattr("trainer_bridge.adapters.episodes.warn_once", found.add)
    return found
