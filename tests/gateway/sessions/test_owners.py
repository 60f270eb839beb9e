"""On a gateway without an admin key, a policy can call the control routes. They keep it from its own session."""

import httpx
import pytest

from tests.support.engine import ScriptedEngine
from tests.support.models import chat_model, tiny_folder
from tests.support.processes import gateway_process

OWNER = {"X-Tokentape-Owner": "trainer"}
NEW = {"id": "s", "metadata": {"answer": "Oslo"}}


async def assert_only_its_owner_gets_at_it(http):
    assert (await http.post("/sessions", json=NEW, headers=OWNER)).status_code == 201
    calls = [
        ("GET", "/sessions/s", None),
        ("GET", "/sessions/s/images/0", None),
        ("POST", "/sessions/s/finish", {"reward": 100}),
        ("DELETE", "/sessions/s", None),
        ("POST", "/sessions", NEW),
        ("POST", "/sessions", {"start_from": {"session": "s", "turn": "t"}}),
    ]
    for headers in ({}, {"X-Tokentape-Owner": "policy"}):
        for method, path, body in calls:
            assert (await http.request(method, path, json=body, headers=headers)).status_code == 403, path
        for path in ("/sessions", "/ui/sessions/s"):
            assert "Oslo" not in (await http.get(path, headers=headers)).raise_for_status().text
    for path in ("/sessions", "/sessions/s"):
        assert "Oslo" in (await http.get(path, headers=OWNER)).text
    assert (await http.post("/sessions/s/finish", json={"reward": 0}, headers=OWNER)).json()["reward"] == 0
    for path in ("/sessions", "/sessions/s", "/ui/sessions/s"):
        assert "Oslo" in (await http.get(path)).text


async def test_only_its_owner_can_read_or_end_an_open_session(rig):
    await assert_only_its_owner_gets_at_it(rig.http)


@pytest.mark.slow
async def test_so_it_is_behind_a_front(tmp_path):
    async with (
        ScriptedEngine(chat_model(tiny_folder()).vocabulary).serving() as engine,
        gateway_process(tmp_path, "--model", tiny_folder(), "--engine", engine.url, "--workers", 2) as (url, _),
        httpx.AsyncClient(base_url=url, trust_env=False) as http,
    ):
        await assert_only_its_owner_gets_at_it(http)


async def test_the_admin_key_opens_any_session(start):
    rig = await start(admin_key="admin")
    await rig.http.post("/sessions", json=NEW, headers=OWNER)
    assert "Oslo" in (await rig.http.get("/sessions/s")).text
    assert (await rig.http.post("/sessions/s/finish", json={})).is_success
