import asyncio

import pytest

from tests.support.engine import ScriptedEngine
from tests.support.models import chat_model, smol_folder
from tests.support.processes import require_loopback_only
from trainer_bridge.client.recorder import _BY_LOOP


@pytest.fixture(autouse=True)
async def _own_store(tmp_path, monkeypatch):
    require_loopback_only()
    monkeypatch.setenv("TOKENTAPE_STORE", str(tmp_path / "tape"))
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    yield
    for made in _BY_LOOP.pop(asyncio.get_running_loop(), {}).values():
        await (await made).close()


@pytest.fixture
async def engine():
    async with ScriptedEngine(chat_model(smol_folder()).vocabulary).serving() as engine:
        yield engine
