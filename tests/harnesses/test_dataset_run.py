"""Real mini-swe-agent over a dataset, killed halfway and resumed."""

import asyncio
import json
import re
import subprocess
from collections import Counter

import pytest

from recorder import read_trajectories
from tests.harnesses.recipes import MINI_SWE_AGENT, PYTHON
from tests.support.engine import Step
from tests.support.models import ROOT
from tests.support.processes import TOKENTAPE, require_loopback_only, started, tokentape
from tests.support.rig import call, think, until

pytestmark = pytest.mark.harnesses

PASSES = {"once": 1, "twice": 2, "never": 0}
"""In how many of its three sessions the scripted policy solves each task."""


def policy(prompt):
    if prompt.count("<|im_start|>assistant") > 1:
        command = MINI_SWE_AGENT.final_call
    else:
        word, passes = re.search(r"Write '(\w+)' \((\d) of 3\)", prompt).groups()
        command = f'[ "$TOKENTAPE_SESSION_INDEX" -lt {passes} ] && echo {word} > answer'
    return Step(f"{think('On.')}{call(arguments=json.dumps({'command': command}))}<|im_end|>")


@pytest.mark.timeout(1200)  # It starts mini-swe-agent about twelve times.
async def test_a_killed_run_resumes_to_whole_groups_with_the_pass_at_k_worked_out_by_hand(start, tmp_path):
    require_loopback_only()
    rig = await start(admin_key="key")
    rig.engine.improvise = policy
    rows = [f"{word},Write '{word}' ({passes} of 3) into the file $(answer)." for word, passes in PASSES.items()]
    (tmp_path / "tasks.csv").write_text("\n".join(["id,prompt", *rows]))
    (tmp_path / "repo").mkdir()
    (tmp_path / "score.sh").write_text('#!/bin/sh\ngrep -qx "$TOKENTAPE_TASK_ID" answer && echo 1 || echo 0\n')
    (tmp_path / "score.sh").chmod(0o755)
    environment = MINI_SWE_AGENT.environment | {"PATH": "/usr/bin:/bin", "HOME": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    environment |= {"PYTHONPATH": str(ROOT), "TOKENTAPE_ADMIN_KEY": "key"}
    flags = ["--url", rig.url, "--tasks", "tasks.csv", "--name", "mini", "-n", 3, "--jobs", 2, "--workspace", "repo"]
    harness = [PYTHON / "mini", "-y", "--exit-immediately", "-m", "openai/policy", "-t", "{prompt}"]
    arguments = ["run", *flags, "--reward-command", "./score.sh", "--", *harness]

    async def second_task_is_half_done():
        listed = await rig.http.get("/sessions", params={"outcome": "completed"})
        return len(listed.json()["sessions"]) >= 4 or await asyncio.sleep(0.2)

    with started([*TOKENTAPE, *arguments], tmp_path / "log", cwd=tmp_path, env=environment):
        await until(second_task_is_half_done, 700)  # The end of the block is a kill -9.
    before = list(read_trajectories(rig.store))
    finished = {session.task for session in before if session.group_state == "complete"}
    assert "once" in finished
    assert "twice" not in finished
    assert "open" in {session.outcome for session in before}

    done = await asyncio.to_thread(tokentape, *arguments, cwd=tmp_path, env=environment, start=subprocess.Popen)
    print(done.stdout, done.stderr)
    assert (done.returncode, len((done.stdout + done.stderr).splitlines()) < 12) == (0, True)
    earlier_groups = {session.group for session in before}
    later = [each for each in read_trajectories(rig.store) if each.group not in earlier_groups]
    sampled_again = Counter(each.task for each in later if each.outcome == "completed")
    assert "open" not in {each.outcome for each in read_trajectories(rig.store)}
    assert sampled_again == dict.fromkeys(PASSES.keys() - finished, 3)

    await asyncio.to_thread(tokentape, "export", rig.store, "-o", tmp_path / "rows.jsonl")
    exported = [json.loads(line) for line in (tmp_path / "rows.jsonl").read_text().splitlines()]
    assert Counter(row["task"] for row in exported) == dict.fromkeys(PASSES, 3)
    assert len({row["group"] for row in exported}) == 3
    report = await asyncio.to_thread(tokentape, "report", rig.store, "--run", "mini", "--pass-at", "1,2,3", "--json")
    figures = json.loads(report.stdout)["figures"]
    by_hand = [(1 / 3 + 2 / 3 + 0) / 3, (2 / 3 + 1 + 0) / 3, (1 + 1 + 0) / 3]
    assert [figures[f"pass_at_{k}"] for k in (1, 2, 3)] == pytest.approx(by_hand)
    await rig.check()
