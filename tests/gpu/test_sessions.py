"""Sessions on a real engine, in its own dtype. The model needn't make sense, so random weights will do."""

import asyncio
import shutil

import numpy as np
import pytest

from gateway.templates.files import load_expert_shape, load_model_files
from tests.gpu.conftest import given
from tests.support.clients import CLIENTS
from tests.support.processes import tokentape_in_process
from tests.support.rig import results, user
from tests.support.stores import change
from trainer_bridge.audit import audit

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(1800)]

CHOICE = {"type": "object", "properties": {"side": {"enum": ["left", "right"]}}, "required": ["side"]}
TURN = [{"type": "function", "function": {"name": "turn", "parameters": CHOICE | {"additionalProperties": False}}}]


async def converse(client):
    for number in range(3):
        await client.tell(f"Result {number}:" + " some words, and 123 digits." * 20).ask(limit=48)


async def record(rig, **settings):
    """Each API, whole and live, at two temperatures, side by side."""
    clients = []
    for kind in CLIENTS:
        for stream, temperature in ((False, 1), (True, 1), (False, 0.7), (True, 0.7)):
            delivery = "live" if stream else "committed"
            clients.append(
                kind(await rig.session(delivery=delivery, sampling={"temperature": temperature}, **settings), stream)
            )
    await asyncio.gather(*map(converse, clients))
    trajectories = await rig.trajectories()
    assert [(len(each["streams"]), len(each["turns"])) for each in trajectories] == [(1, 3)] * len(clients)
    return trajectories


async def audited(store, served, title, **options):
    result = await asyncio.to_thread(audit, store, served.model, **options)
    print(f"\n{title}: {result.tokens} tokens, mean {result.mean:.3f}, largest {result.largest:.2f}, {result.limits}")
    return result


async def test_check_passes_and_the_cache_salt_has_its_effect(served):
    done = await asyncio.to_thread(tokentape_in_process, "check", "--model", served.model, "--engine", served.url)
    print(done.stdout)
    assert done.exit_code == 0
    (salt,) = [line for line in done.stdout.splitlines() if "cache salt" in line]
    assert "no:" not in salt


async def test_every_api_is_recorded_exactly(rig, served):
    await record(rig)
    assert (await audited(rig.store, served, "all APIs")).passed
    assert (await audited(rig.store, served, "all APIs, scored on the engine", engine=served.url)).passed


async def test_routed_experts_come_whole_and_are_replayed(rig, served):
    if not load_expert_shape(served.model):
        pytest.skip("The model is dense.")
    trajectories = await record(rig, routed_experts=True)
    assert [each["streams"][0]["routed_experts_gaps"] for each in trajectories] == [[]] * len(trajectories)
    result = await audited(rig.store, served, "experts replayed")
    assert (result.passed, result.loosened_by) == (True, None)


async def call_a_tool(rig, served):
    can_stop_thinking = "enable_thinking" in load_model_files(served.model).template
    agent = await rig.session(allow=["grammars"], template_args={"enable_thinking": False} if can_stop_thinking else {})
    history = [user("Which way?")]
    history.append(await agent.chat(history, tools=TURN, tool_choice="required", max_tokens=2000))
    assert history[-1]["tool_calls"][0]["function"]["name"] == "turn"
    await agent.chat([*history, *results(history[-1], "You stand before a door. " * 10)], tools=TURN, max_tokens=32)
    assert await agent.origins() == ["first"]


async def test_a_forced_tool_is_called_and_one_wrong_token_fails_the_audit(rig, served, tmp_path):
    await call_a_tool(rig, served)
    assert (await audited(rig.store, served, "a forced tool", engine=served.url)).passed
    places = {
        "first prompt": ("contexts", 1, 5),
        "seam": ("contexts", 2, 0),
        "result": ("contexts", 2, 30),
        "call": ("turns", 1, 3),
        "last token": ("turns", 2, -1),
    }
    for place, (table, row, position) in places.items():
        store = shutil.copytree(rig.store, tmp_path / place)
        token_ids = np.frombuffer(change(store, f"SELECT token_ids FROM {table} WHERE rowid = ?", row)[0], "<i4").copy()
        token_ids[position] ^= 1
        change(store, f"UPDATE {table} SET token_ids = ? WHERE rowid = ?", token_ids.tobytes(), row)
        assert (await audited(store, served, f"wrong in the {place}", engine=served.url)).ids.wrong, place


async def test_the_fifth_stop_string_ends_a_reply(rig):
    agent = await rig.session()
    await agent.chat([user("Say much.")], stop=["\x01a", "\x01b", "\x01c", "\x01d", "e"], max_tokens=200)
    (turn,) = (await agent.trajectory())["turns"]
    assert (turn["finish_reason"], turn["end"] - turn["start"] < 50) == ("stop", True)


async def test_members_on_two_engines_share_no_random_stream(rig):
    await rig.control("/engines", url=given("SECOND_ENGINE", "another engine with the same weights and flags"))
    agents = [await rig.session() for _ in range(8)]
    replies = [str(await agent.chat([user("Tell a story.")], max_tokens=32)) for agent in agents]
    assert len({engine for agent in agents for engine in await agent.engines()}) == 2
    assert len(set(replies)) == 8
