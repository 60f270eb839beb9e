import json

import pytest

from recorder import TokentapeError
from tests.support.processes import tokentape
from tests.support.stores import record_a_group
from trainer_bridge import Filter, export


@pytest.fixture
async def exported(rig, tmp_path):
    await record_a_group(rig)

    def exported(**options):
        export(rig.store, (tmp_path / "rows.jsonl").as_uri(), **options)
        return [json.loads(line) for line in (tmp_path / "rows.jsonl").read_text().splitlines()]

    return exported


async def test_tinker_rows_are_shifted_by_one(rig, exported):
    datum, call = exported(format="tinker", scale=False)[2], rig.engine.log[3]
    inputs, context = {name: each["data"] for name, each in datum["loss_fn_inputs"].items()}, len(call.prompt) - 1
    assert datum["model_input"]["chunks"][0]["tokens"] == call.prompt + call.ids[:-1]
    assert inputs["target_tokens"] == call.prompt[1:] + call.ids
    assert inputs["logprobs"] == pytest.approx([0] * context + call.logprobs)
    assert inputs["advantages"] == [0] * context + [-0.5] * len(call.ids)


async def test_sft_lines_weigh_a_shared_reply_once(exported):
    first, second, _ = exported(format="sft")
    assert [[m.get("weight", m["role"]) for m in line["messages"]] for line in (first, second)] == [
        ["system", "user", 1, "tool", 1], ["system", "user", 0, "tool", 1],
    ]  # fmt: skip
    (made,), result = first["messages"][2]["tool_calls"], first["messages"][3]
    assert (json.loads(made["function"]["arguments"]), made["id"]) == ({"cmd": "ls"}, result["tool_call_id"])
    assert first["tools"][0]["function"]["name"] == "bash"


async def test_the_summary_counts_the_rows_in_the_file(rig, exported, tmp_path):
    for format in ("streams", "sessions", "tinker", "sft", "prompt_completion", "atif"):
        assert export(rig.store, tmp_path / "other.jsonl", format=format).rows == len(exported(format=format))


async def test_atif_steps_hold_each_trained_call_once(rig, exported):
    documents = exported(format="atif")
    metrics = [step["metrics"] for each in documents for step in each["steps"] if "metrics" in step]
    assert [(m["prompt_token_ids"], m["completion_token_ids"], m["logprobs"]) for m in metrics] == [
        (call.prompt, call.ids, call.logprobs) for call in rig.engine.log[:4]
    ]
    shared = documents[1]["steps"][2]
    assert (shared["is_copied_context"], shared["observation"]["results"][0]["content"]) == (True, "nothing")


@pytest.mark.parametrize(
    ("only", "sessions"),
    [
        ({"min_reward": 0.5}, {"forked": 0.707}),
        ({"max_reward": 0}, {"plain": -0.707}),
        ({"outcome": "truncated"}, {}),
        ({"groups": ["?", "other"], "needs_spread": True}, {"forked": 0.707, "plain": -0.707}),
        ({"groups": ["[g]"]}, {}),
    ],
)
async def test_a_filter_never_moves_the_baseline(exported, only, sessions):
    assert {row["session_id"]: round(row["advantage"], 3) for row in exported(only=Filter(**only))} == sessions


@pytest.mark.slow
async def test_groups_without_spread_are_counted(rig, exported, tmp_path):
    (tmp_path / "r.csv").write_text("id,reward\nplain,1")
    done = tokentape("export", rig.store, "-o", tmp_path / "r.jsonl", "--rewards", tmp_path / "r.csv", "--needs-spread")
    assert "2 in groups whose rewards are all equal" in done.stdout


@pytest.mark.parametrize(
    ("output", "format", "cause"),
    [
        ("a.parquet", "sft", r"in \.jsonl"),
        ("a.jsonl", "csv", "streams, tinker"),
        ("no://me:secret@a/b.jsonl", "sft", "no://a/b"),
    ],
)
async def test_a_bad_format_or_uri_is_explained(rig, output, format, cause):
    with pytest.raises(TokentapeError, match=cause) as caught:
        export(rig.store, output, format=format)
    assert "secret" not in str(caught.value)
