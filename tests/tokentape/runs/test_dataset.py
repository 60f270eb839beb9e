import asyncio
import json
import shlex
import signal
import sys
from collections import Counter

import pytest

from recorder import TokentapeError, read_trajectories
from tests.support.engine import ScriptedEngine
from tests.support.forks import Fork
from tests.support.models import chat_model, tiny_folder
from tests.support.processes import TOKENTAPE, started, tokentape, tokentape_in_process
from tests.support.rig import until
from trainer_bridge import Recorder, grpo_groups

pytestmark = pytest.mark.slow

HARNESS = """
import http.client, json, os, sys, time
_, _, host, path = os.environ["OPENAI_BASE_URL"].split("/", 3)
gateway = http.client.HTTPConnection(host)
body = json.dumps({"messages": [{"role": "user", "content": sys.argv[1]}]})
gateway.request("POST", f"/{path}/chat/completions", body, {"x-api-key": os.environ["OPENAI_API_KEY"]})
gateway.getresponse().read()
exec(sys.argv[2])
"""


def dataset(folder, rows, *flags):
    """Writes the files, and gives the arguments. The harness asks a row's `prompt`, and then runs its `then`."""
    lines = [json.dumps({"prompt": "Hello.", "then": "pass"} | row) for row in rows]
    (folder / "tasks.jsonl").write_text("\n".join(lines))
    (folder / "harness.py").write_text(HARNESS)
    command = (sys.executable, "harness.py", "{prompt}", "{then}")
    return ["run", "--tasks", "tasks.jsonl", "--name", "first", *flags, "--", *command]


async def run(folder, arguments):
    return await asyncio.to_thread(tokentape, *arguments, cwd=folder)


def whole_groups(store):
    """The task and the size of each group that would be trained."""
    groups = [group.members for group in grpo_groups(read_trajectories(store)) if group.members]
    return sorted((members[0].trajectory.task, len(members)) for members in groups)


async def test_each_row_has_its_fields_its_workspace_its_scorer_and_its_logs(rig, tmp_path):
    (tmp_path / "own").mkdir()
    (tmp_path / "own/score").write_text("0.5")
    (tmp_path / "score.py").write_text(
        "import json, os, sys; print('why', file=sys.stderr)\n"
        "row = json.load(open(os.environ['TOKENTAPE_TASK_FILE']))\n"
        "print(json.dumps({'reward': row['worth'], 'metadata': {'a': 1}}))"
    )
    look = "print(os.listdir(), 'TOKENTAPE_TASK_FILE' in os.environ); sys.exit('gave up')"
    rows = [
        {"id": "../a b", "prompt": "$(touch made); {id}", "then": look, "worth": 3},
        {"id": 2, "workspace": "own", "reward_command": "cat score"},
    ]
    flags = ("--url", rig.url, "--workspace", ".", "--reward-command", f"{shlex.quote(sys.executable)} score.py")
    done = await run(tmp_path, dataset(tmp_path, rows, *flags))

    first, second = read_trajectories(rig.store)
    assert [(each.task, each.outcome, each.reward) for each in (first, second)] == [
        ("../a b", "completed", 3),
        ("2", "completed", 0.5),
    ]
    assert "$(touch made); {id}" in rig.engine.prompt_text(0)
    logs = tmp_path / "tokentape-logs/first/_._a_b" / first.id
    del rows[0]["id"]
    assert first.metadata.pop("task_digest")
    assert first.metadata == rows[0] | {"exit_status": 1, "log_folder": str(logs), "a": 1}
    assert [(logs / name).read_text() for name in ("harness.err", "reward.err")] == ["gave up\n", "why\n"]
    seen = (logs / "harness.out").read_text()
    assert ("tasks.jsonl" in seen, "tokentape-logs" in seen, seen.endswith("False\n")) == (False, False, True)
    assert (done.returncode, "gave up" in done.stderr, "mean reward 1.75, 0 aborted" in done.stderr) == (0, False, True)
    assert "tokentape report STORE --run first --pass-at 1" in done.stdout
    await rig.check()


async def test_only_a_listed_exit_status_aborts_and_a_task_without_survivors_is_sampled_again(rig, tmp_path):
    once = "if not os.path.exists('{0}'): open('{0}', 'w'); sys.exit(125)"
    rows = [
        {"id": "own-failure", "then": "sys.exit(1)"},
        {"id": "flaky", "then": once.format("flaky")},
        {"id": "broken", "then": "if not os.path.exists('mended'): os.kill(os.getpid(), 9)"},
    ]
    flags = ("--url", rig.url, "--reward-command", "echo 0", "--abort-on-exit", "125,137", "--retries", 1, "--jobs", 2)
    arguments = dataset(tmp_path, rows, "--in-place", *flags)
    done = await run(tmp_path, arguments)
    assert (done.returncode, whole_groups(rig.store)) == (1, [("flaky", 1), ("own-failure", 1)])
    assert "2 lost: the harness was ended by signal 9" in done.stdout
    assert "The same command again samples the other 1 task." in done.stdout

    (tmp_path / "mended").touch()
    done = await run(tmp_path, arguments)
    assert (done.returncode, whole_groups(rig.store)) == (0, [("broken", 1), ("flaky", 1), ("own-failure", 1)])
    assert Counter(each.task for each in read_trajectories(rig.store)) == {"own-failure": 1, "flaky": 2, "broken": 3}


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
async def test_a_run_that_is_stopped_resumes_and_each_task_ends_with_one_whole_group(rig, tmp_path, number):
    stall = "while os.environ['TOKENTAPE_SESSION_INDEX'] == '1' and not os.path.exists('go'): time.sleep(0.05)"
    rows = [{"id": "a"}, {"id": "b", "then": stall}, {"id": "c"}]
    arguments = dataset(tmp_path, rows, "--url", rig.url, "-n", 2, "--in-place", "--reward-command", "echo 1")
    with started([*TOKENTAPE, *arguments], tmp_path / "log", Fork, cwd=tmp_path) as process:
        await until(lambda: len(rig.engine.log) == 4, 60)
        if number == signal.SIGINT:
            assert "is going on already" in (await run(tmp_path, arguments)).stderr
        process.send_signal(number)
        await asyncio.to_thread(process.wait)
    (tmp_path / "go").touch()
    assert whole_groups(rig.store) == [("a", 2)]

    done = await run(tmp_path, arguments)
    assert (done.returncode, "1 of 3 tasks were finished before" in done.stdout) == (0, True)
    assert whole_groups(rig.store) == [("a", 2), ("b", 2), ("c", 2)]
    assert Counter(each.outcome for each in read_trajectories(rig.store))["completed"] == 7


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
async def test_a_stop_while_a_timed_out_session_is_scored_leaves_no_group_of_the_quick_ones(rig, tmp_path, number):
    rows = [{"id": "a", "then": "time.sleep(600 * int(os.environ['TOKENTAPE_SESSION_INDEX']))"}]
    scorer = 'until [ -n "$TOKENTAPE_EXIT_STATUS" ] || [ -e go ]; do touch scoring; sleep 0.05; done; echo 1'
    flags = ("--url", rig.url, "-n", 2, "--in-place", "--time-limit", 2, "--reward-command", scorer)
    arguments = dataset(tmp_path, rows, *flags)
    with started([*TOKENTAPE, *arguments], tmp_path / "log", Fork, cwd=tmp_path) as process:
        await until((tmp_path / "scoring").exists, 60)
        process.send_signal(number)
        await asyncio.to_thread(process.wait)
    (tmp_path / "go").touch()
    if number == signal.SIGINT:
        assert whole_groups(rig.store) == []

    assert (await run(tmp_path, arguments)).returncode == 0
    assert whole_groups(rig.store) == [("a", 2)]


async def test_a_group_has_its_row_by_the_time_that_a_feed_gives_it(rig, tmp_path):
    scorer = ("--reward-command", """echo '{"reward": 1, "metadata": {"by": "me"}}'""")
    arguments = dataset(tmp_path, [{"id": "a", "answer": 4}], "--url", rig.url, "-n", 3, "--jobs", 2, *scorer)
    running = asyncio.create_task(run(tmp_path, arguments))
    async with Recorder.connect(rig.url) as recorder:
        (group,) = (await recorder.feed("trainer").take(1)).groups
    seen = [member.trajectory.metadata for member in group.members]
    assert [(each.get("answer"), each.get("by")) for each in seen] == [(4, "me")] * 3
    assert (await running).returncode == 0


async def test_a_run_is_not_resumed_over_an_edited_row(rig, tmp_path):
    flags = ("--url", rig.url, "--reward-command", "echo 1")
    await run(tmp_path, dataset(tmp_path, [{"id": "a", "answer": 1}], *flags))
    done = await run(tmp_path, dataset(tmp_path, [{"id": "b"}, {"id": "a", "answer": 2}], *flags))
    assert (done.returncode, "The task 'a' has changed" in done.stderr) == (1, True)
    assert whole_groups(rig.store) == [("a", 1)]


@pytest.mark.parametrize("retries", [0, 1])
async def test_a_group_that_the_gateway_gave_up_is_not_called_whole_and_ends_no_run(start, tmp_path, retries):
    rig = await start(admin_key="key")
    stall = "while os.environ['TOKENTAPE_SESSION_INDEX'] == '1' and not os.path.exists('go'): time.sleep(0.05)"
    flags = (
        "--url",
        rig.url,
        "--admin-key",
        "key",
        "-n",
        2,
        "--in-place",
        "--retries",
        retries,
        "--reward-command",
        "echo 1",
    )
    running = asyncio.create_task(run(tmp_path, dataset(tmp_path, [{"id": "a", "then": stall}, {"id": "b"}], *flags)))
    await until(lambda: len(rig.engine.log) == 2, 60)
    (stalled,) = [each for each in await rig.trajectories() if each["outcome"] == "open"]
    await rig.control(f"/sessions/{stalled['id']}/finish", interrupted=True)  # As for an expiry or a silent owner.
    (tmp_path / "go").touch()
    done = await running
    assert whole_groups(rig.store) == [("b", 2)]
    assert (done.returncode, "Tasks with a whole group: 1 of 2." in done.stdout) == (1, True)


async def test_a_policy_that_deletes_its_folders_is_scored_all_the_same(rig, tmp_path):
    (tmp_path / "work").mkdir()
    rows = [
        {"id": "workspace", "workspace": "work", "then": "os.rmdir(os.getcwd())"},
        {"id": "logs", "then": "import shutil; shutil.rmtree('tokentape-logs')"},
    ]
    flags = ("--url", rig.url, "--in-place", "--reward-command", 'wc -l < "$TOKENTAPE_OUTPUT"')
    await run(tmp_path, dataset(tmp_path, rows, *flags))
    assert [(each.outcome, each.reward) for each in read_trajectories(rig.store)] == [("completed", 0)] * 2


async def test_with_a_model_it_starts_its_own_gateway_and_resumes_from_any_shard(tmp_path):
    async with ScriptedEngine(chat_model(tiny_folder()).vocabulary).serving() as engine:
        flags = ("--model", tiny_folder(), "--engine", engine.url, "--reward-command", "echo 1")
        other = await asyncio.to_thread(Recorder.embedded, tiny_folder(), engine=engine.url, store=tmp_path / "tape")
        async with other:  # It holds the first shard, which the second start will get.
            assert (await run(tmp_path, dataset(tmp_path, [{"id": "a"}], *flags))).returncode == 0
        done = await run(tmp_path, dataset(tmp_path, [{"id": "a"}, {"id": "b"}], *flags))
    assert whole_groups(tmp_path / "tape") == [("a", 1), ("b", 1)]
    assert "session=" not in done.stderr
    assert len(list((tmp_path / "tape").glob("*.sqlite"))) == 2
    for line in done.stdout.splitlines()[-2:]:
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(tmp_path)
            assert tokentape_in_process(*shlex.split(line)[1:]).exit_code == 0
    assert (tmp_path / "first.parquet").exists()


async def test_a_run_is_not_resumed_with_another_group_size(rig, tmp_path):
    agent = await rig.session(group="first/a/1", group_size=1, task="a")
    await agent.chat([{"role": "user", "content": "Hello."}])
    await agent.finish(reward=1)
    done = await run(tmp_path, dataset(tmp_path, [{"id": "a"}], "--url", rig.url, "-n", 2))
    assert (done.returncode, "has groups of 1, and -n is 2" in done.stderr) == (1, True)


@pytest.mark.parametrize(
    ("last_row", "flags", "cause"),
    [
        ({"id": "a"}, (), "line 2, repeats the id 'a'"),
        ({"id": "b", "prompt": None}, (), "line 2, can't be run. The command has {prompt}"),
        ({"id": "b", "workspace": "lost"}, (), "line 2, can't be run. Its workspace lost is no folder"),
        ({"id": "b", "reward_command": "./lost.sh"}, (), "line 2, .* no program './lost.sh'"),
        ({"id": "b", "prompt": " "}, (), "line 2, can't be run. The command has {prompt}, which is missing or empty"),
        ({"id": "b"}, ("--name", "a/b"), "--name is a letter or digit"),
        ({"id": "b"}, ("--group", "g"), "--group can't be used with --tasks"),
        ({"id": "b"}, ("--engine", "http://127.0.0.1:1"), "--engine needs --model"),
        ({"id": "b"}, ("--abort-on-exit", "0"), "whole numbers from 1"),
        ({"id": "b"}, ("--session", '{"task": "t"}'), "--session can't"),
        ({"id": "b"}, ("--session", '{"name": "t"}'), "no setting of a session"),
    ],
)
async def test_a_mistake_is_named_before_anything_runs(rig, tmp_path, monkeypatch, last_row, flags, cause):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(TokentapeError, match=cause):
        tokentape_in_process(*dataset(tmp_path, [{"id": "a"}, last_row], "--url", rig.url, *flags))
    assert not await rig.trajectories()
