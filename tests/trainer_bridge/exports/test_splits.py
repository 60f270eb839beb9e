"""A session's `task` and `split`, from its creation to the rows of an export."""

import json

import pyarrow.parquet as pq
import pytest

from recorder import TokentapeError, read_trajectories
from tests.support.processes import tokentape
from tests.support.rig import user
from trainer_bridge import Filter, Recorder, export, report

MEMBERS = [("train", 1), ("train", 0), ("eval", 5), ("eval", 5)]


@pytest.fixture
async def store(rig):
    for number, (split, reward) in enumerate(MEMBERS):
        agent = await rig.session(id=f"s{number}", group="g", task="<b>t17", split=split)
        await agent.chat([user("Hello.")])
        await agent.finish(reward=reward)
    return rig.store


async def test_the_labels_are_in_the_trajectory_the_listing_the_store_and_the_viewer(rig, store):
    expected = [("<b>t17", split) for split, _ in MEMBERS]
    listed = (await rig.http.get("/sessions")).json()["sessions"]
    assert [(each["task"], each["split"]) for each in listed] == expected
    assert [(each["task"], each["split"]) for each in await rig.trajectories()] == expected
    assert [(each.task, each.split) for each in read_trajectories(store)] == expected
    page = (await rig.http.get("/ui/sessions/s2")).text
    assert "&lt;b&gt;t17" in page
    assert "<dd>eval</dd>" in page


async def test_a_recorder_gets_the_labels_back(rig):
    async with Recorder.connect(rig.url) as recorder, recorder.session(task="t17", split="eval") as session:
        pass
    assert (session.trajectory.task, session.trajectory.split) == ("t17", "eval")


async def test_an_evaluation_session_enters_no_training_export_and_moves_no_baseline(rig, store, tmp_path):
    await rig.session(group="g", split="eval")  # An open member would hold the group back.
    summary = export(store, tmp_path / "rows.parquet", scale=False)
    rows = pq.read_table(tmp_path / "rows.parquet").to_pylist()
    assert [(row["task"], row["split"], row["advantage"]) for row in rows] == [
        ("<b>t17", "train", 0.5),
        ("<b>t17", "train", -0.5),
    ]
    assert summary.left_out == {"other_split": 3}


@pytest.mark.slow
async def test_the_evaluation_sessions_are_exported_when_they_are_asked_for(store, tmp_path):
    done = tokentape("export", store, "-o", tmp_path / "rows.jsonl", "--split", "eval")
    assert "2 of the other --split" in done.stdout
    rows = [json.loads(line) for line in (tmp_path / "rows.jsonl").read_text().splitlines()]
    assert [(row["session_id"], row["split"], row["advantage"]) for row in rows] == [
        ("s2", "eval", 0),
        ("s3", "eval", 0),
    ]


async def test_an_unknown_split_and_a_repeated_create_with_other_labels_are_refused(rig):
    refused = await rig.http.post("/sessions", json={"split": "test"})
    assert refused.status_code == 400
    assert "'train' or 'eval'" in refused.text
    await rig.session(id="s", task="a")
    for other in ({"task": "b"}, {"task": "a", "split": "eval"}):
        assert (await rig.http.post("/sessions", json={"id": "s", **other})).status_code == 409
    with pytest.raises(TokentapeError, match="train or eval"):
        Filter(split="test")


@pytest.mark.parametrize(
    ("fields", "picked"),
    [
        ({"task": "<b>t17"}, 2),
        ({"task": "another"}, 0),
        ({"run": "another"}, 0),
        ({"groups": ["g*"], "min_reward": 1}, 1),
        ({"needs_spread": True}, 2),
        ({"needs_spread": True, "split": "eval"}, 0),
    ],
)
async def test_an_export_and_a_report_pick_the_same_sessions(store, tmp_path, fields, picked):
    only = Filter(**{"split": "train"} | fields)
    assert export(store, tmp_path / "rows.jsonl", only=only).sessions == picked
    assert report(store, only=only)["sessions_completed"] == picked
