"""An engine that someone else has started, usually on a GPU. `make test-gpu` says where it is, and what it serves."""

import os
from types import SimpleNamespace

import pytest

from tests.support.real import real_rig


def given(name, purpose):
    return os.environ.get(name) or pytest.skip(f"Give {name}: {purpose}.")


@pytest.fixture
def served():
    url = given("ENGINE", "the address of SGLang or vLLM")
    return SimpleNamespace(url=url, model=given("MODEL", "the weights that the engine serves"))


@pytest.fixture
async def rig(served, tmp_path):
    async with real_rig(tmp_path / "tape", served.model, engines=(served.url,), engine_patience=30) as rig:
        yield rig
