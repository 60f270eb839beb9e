import json

import pyarrow.parquet as pq
import pytest

from recorder import TokentapeError
from tests.support.processes import tokentape
from tests.support.promises import assert_exact_and_once
from tests.support.rig import user
from trainer_bridge import export

HELLO = [user("Hello.")]
ENDINGS = [
    ("a", {"reward": 1}),
    ("a", {"reward": 0}),
    ("a", {"reward": 0, "outcome": "aborted", "reason": "[red]no sandbox"}),
    ("a", {}),
    ("b", {"reward": 1}),
    ("b", None),
    (None, {"reward": 3}),
]


def without_nulls(value):
    """Parquet has a null where JSON leaves a field out."""
    if isinstance(value, dict):
        return {name: without_nulls(each) for name, each in value.items() if each is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value


@pytest.fixture
async def store(rig):
    for number, (group, finish) in enumerate(ENDINGS):
        agent = await rig.session(id=f"s{number}", group=group, metadata={"n": number})
        await agent.chat(HELLO)
        if finish is not None:
            await agent.finish(**finish)
    return rig.store


async def test_parquet_and_jsonl_hold_the_same_exact_rows(rig, store, tmp_path, monkeypatch):
    monkeypatch.setattr("trainer_bridge.offline.output._ROW_GROUP_BYTES", 2300)
    export(store, tmp_path / "rows.jsonl")
    export(store, tmp_path / "new" / "rows.parquet")
    rows = [json.loads(line) for line in (tmp_path / "rows.jsonl").read_text().splitlines()]
    table = pq.ParquetFile(tmp_path / "new" / "rows.parquet")
    as_text = ("sampling", "metadata", "rewards", "turn_rewards")
    decoded = [r | {name: json.loads(r[name]) for name in as_text} for r in table.read().to_pylist()]

    assert without_nulls(decoded) == without_nulls(rows)
    assert table.num_row_groups == 2
    assert [(row["session_id"], row["group"], row["reward"], round(row["advantage"], 3)) for row in rows] == [
        ("s6", None, 3, 0), ("s0", "a", 1, 0.707), ("s1", "a", 0, -0.707),
    ]  # fmt: skip
    assert_exact_and_once(rig.engine.log, [{"streams": rows}], untrained=[2, 3, 4, 5])


@pytest.mark.slow
async def test_the_export_command_says_what_it_left_out_and_why(store, tmp_path):
    assert tokentape("export", store, "-o", tmp_path / "rows.parquet").stdout.splitlines() == [
        f"Wrote 3 rows to {tmp_path / 'rows.parquet'}: 9 trained tokens from 3 sessions in 2 groups.",
        "Left out 4 sessions:",
        "  1 aborted",
        "    1 [red]no sandbox",
        "  1 finished without a reward",
        "  1 held back, because another member of the group is open, hasn't begun or awaits its reward",
        "  1 still open",
        "Held back 1 group with members or rewards to come. Export again when they have. If they never will, "
        "--incomplete writes the groups in which none is open.",
    ]


@pytest.mark.slow
async def test_stale_groups_are_counted(store, tmp_path):
    done = tokentape("export", store, "-o", tmp_path / "rows.jsonl", "--current-version", 3, "--max-lag", 1)
    assert "Wrote 0 rows" in done.stdout
    assert "3 in groups with a stale member" in done.stdout


async def test_an_export_that_fails_leaves_the_old_file(store, tmp_path):
    def interrupt(done, total):
        if done == total:
            raise KeyboardInterrupt

    output = tmp_path / "out" / "rows.jsonl"
    export(store, output)
    before = output.read_bytes()
    with pytest.raises(KeyboardInterrupt):
        export(store, output, on_progress=interrupt)
    assert (list(output.parent.iterdir()), output.read_bytes()) == ([output], before)


async def test_an_empty_store_gives_an_empty_table(rig, tmp_path):
    export(rig.store, tmp_path / "rows.parquet")
    assert pq.read_table(tmp_path / "rows.parquet").num_rows == 0


@pytest.mark.parametrize(("name", "cause"), [("rows.csv", r"\.parquet or \.jsonl"), ("file/rows.jsonl", "Can't write")])
async def test_a_bad_output_path_is_explained(rig, tmp_path, name, cause):
    (tmp_path / "file").touch()
    with pytest.raises(TokentapeError, match=cause):
        export(rig.store, tmp_path / name)
