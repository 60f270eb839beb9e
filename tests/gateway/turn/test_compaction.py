"""Episodes longer than the context, for a harness that just keeps replaying its history."""

import pytest

from recorder import read_trajectories
from recorder.store.reader import open_store
from tests.support.engine import Step
from tests.support.models import random_folder, smol_folder
from tests.support.promises import assert_exact_and_once
from tests.support.real import real_rig
from tests.support.rig import TOOLS, call, results, running_rig, think, user
from trainer_bridge import grpo_groups
from trainer_bridge.audit import audit

START = [{"role": "system", "content": "Be brief."}, user("Read every file.")]
RULES = {"threshold": 300, "prompt": "SUM UP"}
RETRY = {"x-stainless-retry-count": "1"}


def is_summary(prompt):
    return prompt.endswith("SUM UP<|im_end|>\n<|im_start|>assistant\n")


def improvise(prompt):
    return Step((think("Hm.") + "The gist." if is_summary(prompt) else call()) + "<|im_end|>")


@pytest.fixture
async def rig(start):
    rig = await start(engine_context=1000)
    rig.engine.improvise = improvise
    return rig


def stored_roots(store, session_id):
    with open_store(store) as opened:
        (stored,) = opened.sessions_named(session_id)
        return [root.context for root in stored.shard.tree(stored.record).children(None)]


async def read_files(agent, count, words=100, messages=START):
    """The history after so many more steps, ending with a result."""
    for _ in range(count):
        reply = await agent.chat(messages, tools=TOOLS)
        assert reply["tool_calls"]
        messages = [*messages, reply, *results(reply, f"file {len(messages) // 2}:" + " word" * words)]
    return messages


async def test_compaction_is_hidden_from_the_harness_and_the_session_counts_once(rig):
    agent, other = await rig.session(group="g", compaction=RULES), await rig.session(group="g")
    await read_files(agent, 9)

    trajectory = await agent.trajectory()
    assert [stream["origin"] for stream in trajectory["streams"]] == ["first", "compaction", "compaction", "compaction"]
    summaries = [turn["id"] for turn in trajectory["turns"] if turn["provenance"].get("compaction_summary")]
    assert summaries == [stream["turn_ids"][-1] for stream in trajectory["streams"][:3]]
    assert trajectory["counters"] == {"fork_compaction": 3}
    restarted = rig.engine.prompt_text(5)
    assert restarted.startswith("<|im_start|>system\nBe brief.")
    assert [part in restarted for part in ("The gist.", "Hm.", "file 2:", "file 3:", "file 4:")] == [1, 0, 0, 1, 1]

    await read_files(other, 1)
    await agent.finish(reward=1)
    await other.finish(reward=0)
    (group,) = grpo_groups(read_trajectories(rig.store))
    assert [round(member.advantage, 3) for member in group.members] == [0.707, -0.707]
    await rig.check()


async def test_a_compacted_root_keeps_what_was_replayed_apart_from_what_the_model_was_shown(rig):
    agent = await rig.session(compaction=RULES)
    await read_files(agent, 5)
    first, compacted = stored_roots(rig.store, agent.id)
    assert first.shown == first.replayed
    replayed, shown = (" ".join(each.text for each in messages) for messages in (compacted.replayed, compacted.shown))
    assert ("file 2:" in replayed, "The gist." in replayed) == (True, False)
    assert ("file 2:" in shown, "The gist." in shown) == (False, True)
    prompt = rig.engine.vocabulary.decode(compacted.token_ids.tolist())
    assert all(message.text in prompt for message in compacted.shown)


async def test_fewer_steps_are_kept_if_they_would_trigger_compaction_again(rig):
    await read_files(await rig.session(compaction=RULES), 3, words=260)
    assert ["file 1:" in rig.engine.prompt_text(), "file 2:" in rig.engine.prompt_text()] == [False, True]
    await rig.check()


async def test_a_result_too_long_for_the_old_stream_still_reaches_the_model(rig):
    agent = await rig.session(compaction=RULES)
    await read_files(agent, 1, messages=await read_files(agent, 1, 650, await read_files(agent, 2)))
    assert (is_summary(rig.engine.prompt_text(-2)), "file 3:" in rig.engine.prompt_text(-2)) == (True, False)
    assert "file 3:" in rig.engine.prompt_text()
    await rig.check()


@pytest.mark.parametrize(("rules", "words", "summaries"), [({}, 900, 0), ({"max_compactions": 1}, 100, 1)])
async def test_a_prompt_overflows_when_nothing_fits_or_no_compaction_is_left(rig, rules, words, summaries):
    agent = await rig.session(compaction=RULES | rules)
    with pytest.raises(AssertionError, match="context_length_exceeded"):
        await read_files(agent, 20, words)
    assert sum(is_summary(rig.engine.prompt_text(n)) for n in range(len(rig.engine.log))) == summaries
    assert (await agent.finish())["reason"] == "context_overflow"
    await rig.check()


async def test_compaction_survives_a_retry_and_a_restart_with_one_summary(tmp_path):
    async with running_rig(tmp_path, engine_context=1000) as rig:
        rig.engine.improvise, agent = improvise, await rig.session(compaction=RULES)
        messages = await read_files(agent, 4)
        rig.engine.say("The gist.")
        rig.engine.then("No.", status=400)
        assert (await agent.post(messages=messages, tools=TOOLS)).status_code == 502
    async with running_rig(tmp_path, engine_context=1000) as agent.rig:
        engine = agent.rig.engine
        engine.improvise, engine.log, engine.serial = improvise, rig.engine.log, rig.engine.serial
        reply = await agent.chat(messages, tools=TOOLS, headers=RETRY)
        assert await agent.chat(messages, tools=TOOLS, headers=RETRY) == reply
        await agent.chat(messages, tools=TOOLS)
        assert await agent.origins() == ["first", "compaction", "resampled"]
        assert engine.log[5].prompt == engine.log[6].prompt == engine.log[7].prompt
        assert_exact_and_once(engine.log, [await agent.trajectory()])


@pytest.mark.slow
@pytest.mark.parametrize("model", [random_folder, pytest.param(smol_folder, marks=pytest.mark.engines)])
async def test_a_compacted_session_of_three_contexts_passes_the_audit(tmp_path, model):
    async with real_rig(tmp_path, model(), context_length=400, seed=0, dtype="float32") as rig:
        rules = {"threshold": 150, "summary_tokens": 20, "keep_steps": 1, "max_compactions": 20}
        agent, messages = await rig.session(compaction=rules, sampling={"max_tokens": 8}), [START[0]]
        for page in range(18):
            messages.append(user(f"Page {page}: {'The fox ran over the hill and far away. ' * 5}What happened?"))
            messages.append(await agent.chat(messages))
        counted = await agent.post("/messages/count_tokens", messages=[user("A new one."), *messages[1:-1]])
        assert counted.json()["input_tokens"] > 3 * 400
        streams = (await agent.trajectory())["streams"]
        assert len(streams) >= 4
        assert max(len(stream["token_ids"]) for stream in streams) <= 400
    result = audit(tmp_path, str(model()))
    assert (result.passed, result.dtype) == (True, "float32")
