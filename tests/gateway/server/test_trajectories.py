"""Each form in which a session is sent gives the same trajectory."""

import json
import sqlite3
from contextlib import closing

import pytest
import safetensors.numpy

from recorder.encoding import SAFETENSORS, TURNS_FORM, trajectory_json
from tests.support.rig import user
from trainer_bridge import ControlError, Recorder


@pytest.fixture
async def agent(rig):
    """Twenty siblings after a long prompt."""
    agent = await rig.session(metadata={"seed": 1 << 70})
    await agent.chat([user("word " * 2000)], n=20)
    await agent.finish(reward=1)
    return agent


async def fetch(agent, accept):
    return (await agent.rig.http.get(f"/sessions/{agent.id}", headers={"Accept": accept})).raise_for_status().content


async def test_the_recorders_form_has_a_shared_prompt_once_and_no_key(rig, agent, monkeypatch):
    monkeypatch.setattr("gateway.server.control_routes._CHUNK_BYTES", 10_000)
    packed = await fetch(agent, TURNS_FORM)
    assert len(packed) < 3 * (4 + len("word ")) * 2000
    assert b'"key_hash":null' in packed
    async with Recorder.connect(rig.url) as recorder:
        assert trajectory_json(await recorder.trajectory(agent.id)) == await fetch(agent, "application/json")


async def test_safetensors_that_are_streamed_are_aligned_and_hold_what_json_does(agent):
    packed = await fetch(agent, SAFETENSORS)
    session = await agent.trajectory()
    header_length = int.from_bytes(packed[:8], "little")
    header = json.loads(packed[8 : 8 + header_length])
    streams = json.loads(header["__metadata__"]["trajectory"])["streams"]
    for name, array in safetensors.numpy.load(packed).items():
        _, index, field = name.split(".")
        streams[int(index)][field] = array.tolist()
        assert (header_length + header[name]["data_offsets"][0]) % array.itemsize == 0
    assert streams == session["streams"]


async def test_a_recorder_says_so_if_the_gateway_has_another_form(rig, agent, monkeypatch):
    monkeypatch.setattr("gateway.server.control_routes.TURNS_FORM", "application/x-tokentape-turns")
    async with Recorder.connect(rig.url) as recorder:
        with pytest.raises(ControlError, match="another release"):
            await recorder.trajectory(agent.id)


async def test_a_recorder_notices_a_changed_token(rig, agent):
    with closing(sqlite3.connect(rig.store / "shard-000.sqlite")) as db, db:
        db.execute("UPDATE turns SET token_ids = zeroblob(length(token_ids))")
    async with Recorder.connect(rig.url) as recorder:
        with pytest.raises(ControlError, match="checksum"):
            await recorder.trajectory(agent.id)
