"""Reward functions, estimators, and the exports that are for reading."""

import json

import pyarrow.parquet as pq
import pytest

from recorder import TokentapeError, read_trajectories
from tests.support.engine import Step
from tests.support.processes import tokentape_in_process
from tests.support.rig import TOOLS, call, results, think, user
from tests.support.stores import change
from trainer_bridge import Filter, Recorder, export, grpo_groups

HELLO = [user("Hello.")]


@pytest.fixture
def exported(rig, tmp_path):
    def rows(**options):
        export(rig.store, tmp_path / "rows.jsonl", **options)
        return [json.loads(line) for line in (tmp_path / "rows.jsonl").read_text().splitlines()]

    return rows


async def record_group(rig):
    """Rewards of 0, 0 and 3, each with a named part, and an abort."""
    for name, reward in zip("abcd", (0, 0, 3, 9), strict=True):
        agent = await rig.session(id=name, group="g", group_size=4, task="t")
        await agent.chat(HELLO)
        outcome = "aborted" if name == "d" else None
        await agent.finish(reward=reward, rewards={"style": -reward}, outcome=outcome)


def style(session):
    return session.rewards["style"]


async def test_a_reward_function_and_leave_one_out_give_the_same_in_groups_feeds_and_exports(rig, exported):
    await record_group(rig)
    options = {"reward_function": style, "estimator": "leave_one_out"}
    async with Recorder.connect(rig.url) as recorder:
        batch = await recorder.feed("f").take(1, **options)
    for (group,) in (grpo_groups(read_trajectories(rig.store), **options), batch.groups):
        assert [member.advantage for member in group.members] == [1.5, 1.5, -3]
    assert [(row["reward"], row["advantage"]) for row in exported(**options)] == [(0, 1.5), (0, 1.5), (-3, -3)]


@pytest.mark.slow
async def test_the_command_finds_a_reward_function_in_the_current_folder(rig, tmp_path, monkeypatch):
    await record_group(rig)
    (tmp_path / "my_rewards.py").write_text("def flipped(session): return -session.reward")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend("nowhere")  # This has the path put back afterwards.
    flags = ("--reward-function", "my_rewards:flipped", "--estimator", "leave_one_out", "--text")
    tokentape_in_process("export", rig.store, "-o", "rows.parquet", *flags)
    rows = pq.read_table("rows.parquet").to_pylist()
    assert [(row["advantage"], row["turns"][0]["text"]) for row in rows][-1] == (-3, "Done.<|im_end|>")


@pytest.mark.parametrize("function", [lambda _: float("nan"), lambda session: session.rewards["missing"], str])
async def test_a_reward_function_that_fails_names_the_session_and_writes_nothing(rig, exported, tmp_path, function):
    await record_group(rig)
    with pytest.raises(TokentapeError, match="session a"):
        exported(reward_function=function)
    assert not (tmp_path / "rows.jsonl").exists()


async def test_the_sessions_format_has_a_row_for_each_session_whatever_became_of_it(rig, exported, tmp_path):
    await record_group(rig)
    await rig.session(id="e")
    rows = {row["session_id"]: row for row in exported(format="sessions", scale=False)}
    found = {name: (row["outcome"], row["advantage"], row["left_out"]) for name, row in rows.items()}
    assert (found["c"], found["d"]) == (("completed", 2, None), ("aborted", None, "aborted"))
    assert found["e"] == ("open", None, "open")
    assert (rows["c"]["task"], rows["c"]["rewards"], rows["c"]["versions"]) == ("t", {"style": -3}, ["1"])
    assert rows["c"]["created_at"] < rows["c"]["finished_at"]
    assert [row["session_id"] for row in exported(format="sessions", only=Filter(min_reward=1))] == ["c", "d"]
    export(rig.store, tmp_path / "rows.parquet", format="sessions")
    assert sorted(pq.read_table(tmp_path / "rows.parquet")["session_id"].to_pylist()) == list("abcde")


@pytest.mark.parametrize("is_late", [False, True])
async def test_a_cleared_mask_stays_cleared_in_every_format(rig, agent, exported, tmp_path, is_late):
    first = await agent.chat(HELLO)
    await agent.chat([*HELLO, first, user("More.")])
    await agent.chat([user("A stream that trains nothing.")])
    one, two, three = (await agent.trajectory())["turns"]
    score = {"reward": 1, "untrained": [one["reply_id"], three["id"]], "turn_rewards": {two["id"]: 0.5}}
    options = {}
    if is_late:
        options["rewards"] = tmp_path / "rewards.json"
        options["rewards"].write_text(json.dumps([{"session_id": agent.id, **score}], indent=2))
    else:
        await agent.finish(**score)
    sampled = two["end"] - two["start"]

    (row,) = exported(**options)
    assert sum(row["loss_mask"]) == sampled
    turns = [(turn["start"], turn["trained"], turn["reward"]) for turn in row["turns"]]
    assert turns == [(one["start"], False, None), (two["start"], True, 0.5)]
    (datum,) = exported(format="tinker", **options)
    assert sum(map(bool, datum["loss_fn_inputs"]["logprobs"]["data"])) == sampled
    (chat,) = exported(format="sft", **options)
    assert [message.get("weight") for message in chat["messages"]] == [None, 0, None, 1]
    (atif,) = exported(format="atif", **options)
    assert ["metrics" in step for step in atif["steps"]] == [False, False, False, True]


async def test_sft_teaches_no_broken_call_and_can_keep_to_the_end_with_its_reasoning(rig, agent, exported):
    rig.engine.say(think("First.") + call(), call(arguments="{broken"), think("Again.") + "Good.")
    reply = await agent.chat(HELLO, tools=TOOLS)
    history = [*HELLO, reply, *results(reply)]
    await agent.chat(history, tools=TOOLS)
    await agent.chat([*history, user("Try again.")], tools=TOOLS)
    await agent.finish(reward=1)

    def replies(row, field):
        return [message.get(field) for message in row["messages"] if message["role"] == "assistant"]

    assert [replies(row, "weight") for row in exported(format="sft")] == [[1, 0], [0, 1]]
    (row,) = exported(format="sft", final_only=True, reasoning=True)
    assert (row["session_id"], replies(row, "weight")) == (agent.id, [1, 1])
    assert [text.strip() for text in replies(row, "reasoning_content")] == ["First.", "Again."]


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"format": "sft", "text": True}, "`text` is for"),
        ({"reasoning": True}, "`reasoning` is for"),
        ({"format": "atif", "teacher": "x"}, "`teacher` is for"),
        ({"estimator": "rloo"}, "leave_one_out"),
    ],
)
def test_an_option_that_would_have_no_effect_is_refused(tmp_path, options, named):
    with pytest.raises(TokentapeError, match=named):
        export(tmp_path, tmp_path / "rows.jsonl", **options)


async def test_the_conversation_that_reached_the_end_is_chosen_even_if_its_own_turn_is_untrained(agent, exported):
    first = await agent.chat(HELLO)
    await agent.chat([*HELLO, first, user("A dead end.")])
    last = (await agent.post(messages=[*HELLO, first, user("The end.")])).json()
    await agent.finish(reward=1, untrained=[last["id"]])

    (row,) = exported(format="sft", final_only=True)
    found = [(message["content"], message.get("weight")) for message in row["messages"]]
    assert found == [("Hello.", None), ("Done.", 1), ("The end.", None), ("Done.", 0)]
    (row,) = exported(format="sessions")
    assert (row["turns"], row["streams"], row["trained_tokens"]) == (3, 2, 6)


async def test_sft_after_a_compaction_pairs_each_reply_with_the_prompt_that_the_model_read(start, tmp_path):
    rig = await start(engine_context=400)
    agent = await rig.session(compaction={"keep_steps": 1})
    rig.engine.improvise = lambda _: Step(f"Reply {len(rig.engine.log)}.<|im_end|>")
    history = []
    for step in range(6):
        history.append(user(f"Step {step}." + " word" * 50))
        history.append(await agent.chat(history))
    await agent.finish(reward=1)
    assert await agent.origins() == ["first", "compaction"]

    export(rig.store, tmp_path / "rows.jsonl", format="sft")
    taught = []
    for line in (tmp_path / "rows.jsonl").read_text().splitlines():
        text = ""
        for message in json.loads(line)["messages"]:
            text += f"<|im_start|>{message['role']}\n"
            if message.get("weight"):
                taught.append(text)
            text += f"{message['content']}<|im_end|>\n"
    assert taught == [rig.engine.prompt_text(number) for number in range(len(rig.engine.log))]


async def test_sft_teaches_nothing_of_a_session_whose_broken_call_the_first_release_did_not_mark(rig, agent, exported):
    rig.engine.say(call(arguments="{broken"))
    await agent.chat(HELLO, tools=TOOLS)
    await agent.finish(reward=1)
    change(rig.store, """UPDATE turns SET details = replace(details, ',"flaw":"malformed_call"', '')""")
    (row,) = exported(format="sft")
    assert row["messages"][-1]["weight"] == 0
