"""A whole run of a release, as `write_run` recorded it, gives the same exports and verdicts, and goes on."""

import json
import shutil
import socket
import tarfile
import time
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from recorder import StoreError, read_trajectories
from recorder.retention import prune
from tests.stores.test_formats import like, lines
from tests.stores.write_run import MORE, SOURCES, answers, clocks, serving, write_exports
from tests.support.groups import names, take, whole_group
from tests.support.rig import quick_rig
from trainer_bridge import export

AFTER_A_CLEAN_STOP = {
    "unused": ("aborted", "no_trained_tokens"),
    "answered": ("completed", None),
    "called": ("completed", None),
    "max-tokens": ("truncated", "max_tokens"),
    "refused": ("completed", None),
    "overflowed": ("truncated", "context_overflow"),
    "engine-failed": ("aborted", "engine_failed"),
    "side-call-failed": ("aborted", "engine_failed"),
    "recovered": ("completed", None),
    "hung-up": ("truncated", "hang_up"),
    "hung-up-in-a-pause": ("aborted", "hang_up_while_held"),
    "stray": ("completed", None),
}
"""The verdict that `export --rewards` gives a session that was left open, by how its last request had ended."""

AFTER_A_CRASH = {
    ending: ("aborted", reason if reason == "engine_failed" else "gateway_crashed")
    for ending, (_, reason) in AFTER_A_CLEAN_STOP.items()
}


@pytest.fixture
def kept(tmp_path):
    with tarfile.open(Path(__file__).with_name("run-0.2.0.tar.xz")) as packed:
        packed.extractall(tmp_path / "kept", filter="data")
    return tmp_path / "kept"


@pytest.fixture
def saved(kept):
    return json.loads((kept / "saved.json").read_text())


def rows_of(path):
    rows = pq.read_table(path).to_pylist() if path.suffix == ".parquet" else lines(path)
    if path.name == "atif.jsonl":
        for row in rows:
            del row["agent"]["version"]  # That of the release which exports.
    return rows


def assert_the_same_exports(kept, source, output):
    write_exports(kept, source, output)
    for path in (kept / "exports" / source).iterdir():
        assert like(rows_of(output / path.name), rows_of(path)) == rows_of(path), path.name


def late_verdicts(kept, source):
    export(kept / source, kept / "judged.jsonl", format="sessions", rewards=kept / "rewards" / f"{source}.jsonl")
    return {row["session_id"]: (row["outcome"], row["reason"]) for row in lines(kept / "judged.jsonl")}


def named(prefix, verdicts):
    return {f"{prefix}-{ending}": verdict for ending, verdict in verdicts.items()}


LATE_VERDICTS = {
    **named("crashed", AFTER_A_CRASH),
    **named("restarted", AFTER_A_CLEAN_STOP),
    **named("stopped", AFTER_A_CLEAN_STOP),
    "crashed-and-went-on": ("completed", None),
    "stopped-in-a-request": ("aborted", "gateway_stopped"),
}


@pytest.mark.parametrize("source", SOURCES)
def test_every_export_is_what_the_release_wrote(kept, source, tmp_path):
    assert_the_same_exports(kept, source, tmp_path / "now")


@pytest.mark.parametrize(
    ("source", "expected"),
    [("crashed", named("crashed", AFTER_A_CRASH)), ("tape", LATE_VERDICTS), ("archive", LATE_VERDICTS)],
)
def test_late_rewards_give_open_sessions_the_verdicts_that_the_release_gave(kept, source, expected):
    verdicts = late_verdicts(kept, source)
    assert {name: verdicts[name] for name in expected} == expected


def test_a_crashed_store_is_an_error_without_its_log_and_stays_readable_after_a_prune(kept):
    store = kept / "crashed"
    (store / f"shard-001.writer@{socket.gethostname()}").touch()  # The fixture leaves out what names a machine.
    copy = shutil.copytree(store, kept / "copy", ignore=shutil.ignore_patterns("*-wal"))
    for _ in range(2):  # The first reading leaves an empty log.
        with pytest.raises(StoreError, match=r"shard-001\.sqlite-wal"):
            list(read_trajectories(copy))
    before = len(list(read_trajectories(store)))
    removed = prune(store, time.time(), unshipped=True, uncommitted=True).sessions
    assert 0 < removed == before - len(list(read_trajectories(store)))


async def test_one_gateway_on_another_port_feeds_what_two_workers_recorded(kept, saved):
    async with quick_rig(kept / "tape") as rig:
        taken = await take(rig, after=saved["positions"]["held"])
    assert names(taken) == names(saved["answers"]["trainer, after the position that it holds"])


@pytest.mark.slow
async def test_a_new_gateway_goes_on_with_the_run(kept, saved, tmp_path):
    async with serving(kept, saved["keys"]) as run:
        assert_the_same_exports(kept, "tape", tmp_path / "now")
        assert late_verdicts(kept, "tape").items() >= LATE_VERDICTS.items()

        assert like(await answers(run, saved["positions"]), saved["answers"]) == saved["answers"]
        outrun = await run.http.post("/feeds/trainer/take", json={"count": 1, "after": saved["positions"]["outrun"]})
        assert outrun.json()["error"]["code"] == "position_pruned"

        await run.control("/policy/resume")
        assert await clocks(run) == pytest.approx(saved["clocks"], abs=0.01)
        await assert_open_sessions_go_on(run)
        await assert_finishes_are_judged_by_what_was_stored(run)

        await run.control("/sessions/half-finished-2/finish", reward=0, outcome="completed")
        await whole_group(run, "new")
        resumed = await take(run, 1, after=saved["positions"]["held"])
        assert names(resumed) == ["late-2"]
        later = await take(run, after=resumed["position"])
        assert names(later) == ["late-3", "late-4", "late-5", "half-finished", "new"]


async def assert_open_sessions_go_on(run):
    for name in "crashed-answered", "restarted-engine-failed", "stopped-in-a-request":
        agent = run.agent(name)
        await agent.chat(MORE)
        assert [len(stream["turn_ids"]) for stream in (await agent.trajectory())["streams"]] == [2]
        assert await agent.verdict() == ("completed", None)


async def assert_finishes_are_judged_by_what_was_stored(run):
    for name, finish, verdict in [
        ("crashed-recovered", {}, ("aborted", "gateway_crashed")),
        ("crashed-side-call-failed", {}, ("aborted", "engine_failed")),
        ("restarted-answered", {}, ("completed", None)),
        ("restarted-called", {}, ("aborted", "gateway_stopped")),
        ("restarted-max-tokens", {}, ("truncated", "max_tokens")),
        ("restarted-refused", {"agent_failed": True}, ("aborted", "gateway_stopped")),
        ("stopped-answered", {"hit_limit": True}, ("aborted", "gateway_stopped")),
        ("stopped-called", {}, ("aborted", "gateway_stopped")),
        ("stopped-overflowed", {}, ("truncated", "context_overflow")),
        ("stopped-engine-failed", {}, ("aborted", "engine_failed")),
        ("stopped-hung-up", {}, ("truncated", "hang_up")),
        ("stopped-hung-up-in-a-pause", {}, ("aborted", "hang_up_while_held")),
        ("stopped-stray", {}, ("completed", None)),
    ]:
        assert await run.agent(name).verdict(**finish) == verdict, name
