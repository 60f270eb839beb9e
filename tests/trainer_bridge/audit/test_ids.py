"""The audit of the ids. The limit on logprobs is lifted, so only that check can fail here."""

import asyncio
import shutil
import time
from pathlib import Path

import numpy as np
import pytest

from tests.support.conversation import assert_serves_an_agent
from tests.support.families import CASES
from tests.support.models import qwen3, template_path
from tests.support.releases import SGLANGS
from tests.support.rig import TOOLS, assistant, call, results, running_rig, think, user
from tests.support.stand_ins import stand_in_model
from tests.support.stores import change, check_ids
from trainer_bridge.audit import audit

pytestmark = pytest.mark.slow


async def play(rig):
    """Calls and results, a reply that is cut, a stop string with text added, a prefill, a grammar and a fork."""
    agent = await rig.session(allow=["grammars"])
    history = [user("Look.")]

    async def turn(*then, **body):
        history.append(await agent.chat(history, tools=TOOLS, **body))
        history.extend(then or results(history[-1]))

    rig.engine.say(think("Hm.") + call(), think("A long thought"), "Act. Observation: no", " it is.", call())
    await turn()
    await turn(user("On."), max_tokens=3)
    await turn(user("And?"), stop=["Observation:"])
    history[-2] = assistant("Act. Observation: fine")
    await agent.chat([*history, assistant("So")], tools=TOOLS, continue_final_message=True, add_generation_prompt=False)
    await turn(tool_choice="required")
    assert len((await agent.trajectory())["turns"]) == 5
    await agent.finish(reward=1)


@pytest.fixture
async def recorded(stacks):
    rig = await stacks.gateway(await stacks.engine(SGLANGS[-1]))
    await play(rig)
    return rig


async def audit_on_the_engine(rig, store):
    (store.parent / "config.json").write_text(f'{{"vocab_size": {rig.model.vocabulary.size}}}')
    return await asyncio.to_thread(audit, store, store.parent, engine=rig.engine.url, tolerance=99)


async def test_a_true_record_passes_and_one_with_a_dropped_newline_fails(recorded):
    result = await audit_on_the_engine(recorded, recorded.store)
    assert (result.passed, result.ids.turns, result.ids.rendered, result.ids.digested) == (True, 5, 5, 5)

    (packed,) = change(recorded.store, "SELECT token_ids FROM contexts WHERE rowid = 2")
    change(recorded.store, "UPDATE contexts SET token_ids = ? WHERE rowid = 2", packed[4:])
    change(
        recorded.store,
        "UPDATE turns SET start = start - 1, details = json_remove(details, '$.ids_digest') WHERE number > 1",
    )
    result = await audit_on_the_engine(recorded, recorded.store)
    assert (result.passed, result.ids.wrong, result.ids.digested) == (False, 1, 1)
    assert "where the chat template gives '\\n<|im_start|>user" in result.ids.first_wrong.problem


@pytest.mark.parametrize("table", ["contexts", "turns"])
async def test_one_wrong_token_is_found_wherever_it_is(recorded, table):
    for row in range(1, 6):
        (packed,) = change(recorded.store, f"SELECT token_ids FROM {table} WHERE rowid = ?", row)
        length = len(packed) // 4
        for position in {0, 1, length // 2, length - 1}:
            token_ids = np.frombuffer(packed, "<i4").copy()
            token_ids[position] ^= 1
            change(recorded.store, f"UPDATE {table} SET token_ids = ? WHERE rowid = ?", token_ids.tobytes(), row)
            assert check_ids(recorded.store, qwen3()).wrong, (row, position)
        change(recorded.store, f"UPDATE {table} SET token_ids = ? WHERE rowid = ?", packed, row)
    assert not check_ids(recorded.store, qwen3()).wrong


async def test_a_fault_in_the_splice_itself_is_found(stacks, monkeypatch):
    from gateway.turn.seams import Seam

    true_ids = Seam.ids
    monkeypatch.setattr(Seam, "ids", lambda *arguments: true_ids(*arguments)[1:])
    rig = await stacks.gateway(await stacks.engine(SGLANGS[-1]))
    await play(rig)
    result = await audit_on_the_engine(rig, rig.store)
    assert "not how the chat template goes on" in result.ids.first_wrong.problem


async def test_a_template_that_prints_the_date_is_audited_in_another_time_zone(tmp_path, monkeypatch):
    model = CASES["gptoss"].model
    try:
        monkeypatch.setenv("TZ", "<+14>-14")
        time.tzset()
        await assert_serves_an_agent(model, tmp_path)
        monkeypatch.setenv("TZ", "<-11>11")
        time.tzset()
        result = check_ids(tmp_path, model)
    finally:
        monkeypatch.undo()
        time.tzset()
    assert (result.wrong, result.rendered) == (0, result.turns)


@pytest.mark.parametrize("release", ["format-1", "format-2"])
def test_the_stores_of_earlier_releases_pass_as_far_as_they_can_be_checked(tmp_path, release):
    store = shutil.copytree(Path(__file__).parents[2] / "stores" / release / "tape", tmp_path / "tape")
    result = check_ids(store)
    assert (result.wrong, result.rendered, result.digested) == (0, result.turns, 0)
    assert result.turns > 4


@pytest.mark.parametrize("name", ["mistral_nemo", "lfm2"])
async def test_a_record_passes_when_the_tools_change_places_and_the_template_is_read_from_the_store(tmp_path, name):
    other = {"type": "function", "function": {"name": "read", "description": "Read a file.", "parameters": {}}}
    model = stand_in_model(template_path(name))
    async with running_rig(tmp_path, model) as rig:
        agent, history = await rig.session(), [user("Look.")]
        for tools in ([*TOOLS, other], [other, *TOOLS]):
            rig.engine.then([*model.vocabulary.encode("Done.").tolist(), min(model.stop_ids)])
            history += [await agent.chat(history, tools=tools), user("More.")]
    found = check_ids(tmp_path)
    assert (found.rendered, found.wrong) == (2, 0)
