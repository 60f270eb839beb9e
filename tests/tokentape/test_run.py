import asyncio
import json
import shlex
import signal
import sys
from pathlib import Path

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from recorder import read_trajectories
from tests.support.engine import ScriptedEngine
from tests.support.forks import Fork
from tests.support.models import chat_model, tiny_folder
from tests.support.processes import TOKENTAPE, free_port, gateway_process, started, tokentape
from tests.support.rig import until

pytestmark = pytest.mark.slow

HARNESS = """
import json, os, sys, time, urllib.request as web
for url, key in [("{OPENAI_BASE_URL}/chat/completions", "OPENAI_API_KEY"), ("{ANTHROPIC_BASE_URL}/v1/messages", "ANTHROPIC_API_KEY")]:
    body = json.dumps({"messages": [{"role": "user", "content": url}]}).encode()
    try:
        web.build_opener(web.ProxyHandler({})).open(web.Request(url.format_map(os.environ), body, {"x-api-key": os.environ[key]}))
    except OSError as error:
        print(error)
exec(sys.argv[1])
"""  # noqa: E501


@pytest.fixture
async def rig(start):
    return await start(admin_key="the-admin-key")


def arguments(rig, flags, then):
    return ["run", "--url", rig.url, *flags, "--", sys.executable, "-c", HARNESS, then]


@pytest.fixture(autouse=True)
def _in_a_folder_and_a_home_of_its_own(tmp_path, monkeypatch):
    for name in ("project", "home"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "project")
    variables = {"HOME": str(tmp_path / "home"), "OPENAI_API_KEY": "own"}
    for name, value in (variables | dict.fromkeys(["TOKENTAPE_ADMIN_KEY", "A_COPY"], "the-admin-key")).items():
        monkeypatch.setenv(name, value)


async def run(rig, *flags, then=""):
    done = await asyncio.to_thread(tokentape, *arguments(rig, flags, then))
    return done, [(t["outcome"], t["reason"], t["reward"]) for t in await rig.trajectories()]


async def scored_by_each(rig, reward_commands):
    """One run, with a task for each command. The endings come in their order."""
    rows = [{"id": number, "reward_command": each} for number, each in enumerate(reward_commands)]
    await asyncio.to_thread(Path("tasks.json").write_text, json.dumps(rows))
    command = arguments(rig, ("--tasks", "tasks.json", "--name", "first", "--in-place"), "")
    command[-2] = HARNESS.replace("_URL}", "_URL}}").replace('"{', '"{{')
    done = await asyncio.to_thread(tokentape, *command)
    sessions = sorted(await rig.trajectories(), key=lambda each: each["task"])
    return done, [(each["outcome"], each["reason"], each["reward"]) for each in sessions]


async def test_each_session_is_scored_in_its_own_workspace_whatever_the_exit_status(rig, tmp_path):
    (tmp_path / "task").mkdir()
    (tmp_path / "task" / "score").write_text("1")
    then = "open('score', 'a').write(os.environ['TOKENTAPE_SESSION_INDEX']); print(dict(os.environ)); sys.exit(3)"
    reward = (
        'test "$TOKENTAPE_EXIT_STATUS$OPENAI_API_KEY" = 3own && test -s "$TOKENTAPE_OUTPUT" && echo noise && cat score'
    )
    flags = ("-n", 3, "--jobs", 2, "--group", "$(task)", "--workspace", tmp_path / "task", "--reward-command")
    done, endings = await run(rig, *flags, reward, then=then)

    assert (done.returncode, sorted(endings)) == (0, [("completed", None, reward) for reward in (10, 11, 12)])
    assert "OPENAI_API_BASE" in done.stdout
    assert "'CLAUDE_STREAM_IDLE_TIMEOUT_MS': '86400000'" in done.stdout
    assert "'CLAUDE_CODE_MAX_CONTEXT_TOKENS': '200000'" in done.stdout
    assert "the-admin-key" not in done.stdout
    (group,) = {trajectory["group"] for trajectory in await rig.trajectories()}
    assert group.startswith("$(task)-")
    await rig.check()


async def test_a_reward_command_that_fails_aborts_the_session(rig):
    causes = {
        "echo 1; exit 2": "status 2",
        "echo fine": "'fine'",
        "echo nan": "'nan'",
        """echo '{"reward": NaN}'""": "NaN",
    }
    done, endings = await scored_by_each(rig, causes)
    assert done.returncode == 1
    for cause, (outcome, reason, reward) in zip(causes.values(), endings, strict=True):
        assert (outcome, cause in reason, reward) == ("aborted", True, None)


@pytest.mark.parametrize(("outage", "ending"), [(0, ("truncated", "time_limit")), (8, ("aborted", "engine_failed"))])
async def test_the_time_limit_is_the_policys_unless_the_engine_was_down(rig, outage, ending):
    for _ in range(outage):
        rig.engine.then("Overloaded", status=500)
    _, endings = await run(rig, "--time-limit", 2, "--reward-command", "echo 0.25", then="time.sleep(600)")
    assert endings == [(*ending, 0.25)]


async def test_time_spent_paused_is_not_taken_from_the_time_limit(rig):
    await rig.control("/policy/pause")
    running = asyncio.create_task(run(rig, "--time-limit", 1.5))
    await until(rig.trajectories)
    await asyncio.sleep(2.5)
    await rig.control("/policy/resume")
    assert (await running)[1] == [("completed", None, None)]


async def test_a_harness_that_kills_itself_is_scored_also_after_a_pause(rig):
    await rig.control("/policy/pause")
    running = asyncio.create_task(run(rig, "--reward-command", "echo 0", then="os.kill(os.getpid(), 9)"))
    await until(rig.trajectories)
    await asyncio.sleep(0.5)
    await rig.control("/policy/resume")
    assert (await running)[1] == [("truncated", "the harness was ended by signal 9", 0)]


@pytest.mark.parametrize(("status", "ending"), [(1, ("aborted", "engine_failed", 0)), (0, ("completed", None, 0))])
async def test_a_new_conversations_500_aborts_a_harness_only_if_it_exits_on_it(rig, status, ending):
    rig.engine.say("Hello.")
    for _ in range(4):
        rig.engine.then("Broken", status=500)
    _, endings = await run(rig, "--reward-command", "echo 0", then=f"sys.exit({status})")
    assert endings == [ending]


WAIT = "touch {0}/waiting; until [ -e {0}/go ]; do sleep 0.02; done"


@pytest.mark.parametrize(
    ("harness", "scorer", "number", "ending"),
    [
        (f"{WAIT}; exit 1", "true", signal.SIGTERM, ("aborted", "gateway_stopped")),
        (WAIT, "true", signal.SIGTERM, ("aborted", "gateway_stopped")),
        ("true", WAIT, signal.SIGKILL, ("completed", None)),
    ],
    ids=["a stop that it fails on", "a stop that it swallows", "a crash while it is scored"],
)
async def test_a_gateway_that_goes_away_aborts_only_a_harness_that_had_not_ended(
    tmp_path, monkeypatch, harness, scorer, number, ending
):
    monkeypatch.delenv("TOKENTAPE_ADMIN_KEY")
    port = free_port()
    then = f"sys.exit(bool(os.system({harness.format(tmp_path)!r})))"
    flags = ("--url", f"http://127.0.0.1:{port}", "--reward-command", f"{scorer.format(tmp_path)}; echo 0")
    async with ScriptedEngine(chat_model(tiny_folder()).vocabulary).serving() as engine:
        serve = (tmp_path, "--model", tiny_folder(), "--engine", engine.url)
        async with gateway_process(*serve, port=port) as (_, gateway):
            command = ("run", *flags, "--time-limit", 60, "--", sys.executable, "-c", HARNESS, then)
            running = asyncio.create_task(asyncio.to_thread(tokentape, *command))
            await until((tmp_path / "waiting").exists, 60)
            gateway.send_signal(number)
            await asyncio.to_thread(gateway.wait)
        (tmp_path / "go").touch()
        async with gateway_process(*serve, port=port):
            await running
    assert [(t.outcome, t.reason, t.reward) for t in read_trajectories(tmp_path / "tape")] == [(*ending, 0)]


async def test_at_the_time_limit_the_session_is_finished_before_the_harness_is_killed_and_scored(rig):
    rig.engine.say("Hello.")
    rig.engine.say("Never sent.", gate=asyncio.Event())
    look = f"import httpx, os; print(int(httpx.get('{rig.url}/sessions/' + os.environ['TOKENTAPE_SESSION_ID'], "
    look += "headers={'x-api-key': 'the-admin-key'}, trust_env=False).json()['outcome'] == 'truncated'))"
    _, endings = await run(rig, "--time-limit", 2, "--reward-command", shlex.join([sys.executable, "-c", look]))
    assert endings == [("truncated", "time_limit", 1)]


@pytest.mark.parametrize(("flags", "reward"), [(("--reward-command", "exit 4"), 0), ((), None)])
async def test_a_harness_that_runs_out_of_time_gets_0_if_its_scorer_then_fails(rig, flags, reward):
    done, endings = await run(rig, "--time-limit", 1, *flags, then="time.sleep(600)")
    assert (done.returncode, endings) == (0, [("truncated", "time_limit", reward)])
    assert ("the reward command exited with status 4" in done.stderr) == bool(flags)


async def test_tests_that_never_end_score_0(rig):
    done, endings = await run(rig, "--reward-time-limit", 0.2, "--reward-command", "echo 1; sleep 600")
    assert (done.returncode, endings) == (0, [("truncated", "reward_time_limit", 0)])


async def test_aborts_in_a_row_stop_the_run(rig):
    done, endings = await run(rig, "-n", 5, "--max-failures-in-a-row", 2, "--reward-command", "no-such-scorer")
    assert (done.returncode, len(endings)) == (1, 2)
    assert "2 times, is: the reward command exited with status 127" in done.stderr


async def test_the_agents_clock_charges_neither_a_slow_reply_nor_the_wait_for_a_slot(rig):
    rig.engine.say("Slow.", gate=(gate := asyncio.Event()))
    running = asyncio.create_task(run(rig, "-n", 2, "--time-limit", 2, "--clock", "agent"))
    await until(lambda: rig.engine.log)
    await asyncio.sleep(3)
    gate.set()
    assert (await running)[1] == [("completed", None, None)] * 2


async def test_lost_answers_cost_no_reward_and_make_no_second_session(rig):
    answered = set()

    async def lose_each_first_answer(request):
        sent = {"content": await request.read(), "headers": {"Accept": request.headers["Accept"]}}
        answer = await rig.http.request(request.method, request.path, **sent)
        if request.path not in answered:
            answered.add(request.path)
            return web.Response(status=502)
        return web.Response(status=answer.status_code, body=answer.content)

    async with RawTestServer(lose_each_first_answer) as proxy:
        done, endings = await run(rig, "--url", proxy.make_url(""), "--reward-command", "echo 1")
    assert (done.returncode, endings, len(answered)) == (0, [("completed", None, 1)], 7)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
async def test_an_interrupted_run_aborts_its_sessions(rig, tmp_path, number):
    command = [*TOKENTAPE, *arguments(rig, ["-n", 3, "--jobs", 2], "time.sleep(600)")]
    with started(command, tmp_path / "log", Fork) as process:
        await until(lambda: len(rig.engine.log) == 4)
        process.send_signal(number)
        assert await asyncio.to_thread(process.wait) != 0
    assert [(t["reason"], t["group_state"]) for t in await rig.trajectories()] == [("interrupted", "incomplete")] * 2


@pytest.mark.parametrize(("program", "cause"), [("true", "No gateway answers"), ("no-such-harness", "no program")])
def test_a_run_without_its_gateway_or_program_gives_one_line_of_error(program, cause):
    done = tokentape("run", "--url", f"http://127.0.0.1:{free_port()}", "--", program)
    assert (done.returncode, len(done.stderr.splitlines()), cause in done.stderr) == (1, 1, True)


async def test_a_reward_commands_object_is_no_abort_for_anything_optional(rig):
    table = [
        ("{'reward': 0, 'metadata': {'long': 'x' * 2_000_000}}", 0, "without their metadata 'long'"),
        ("{'reward': True, 'rewards': {'passed': True}, 'metadata': {'odd': chr(0xD800)}}", 1, "their metadata 'odd'"),
        ("{'reward': 1, 'rewards': {'a': float('nan'), 'b': None}, 'untrained': ['x'], 'note': 2}", 1, "has 'note'"),
        ("{'rewards': {'passed': False}}", None, "without a reward"),
    ]
    scorers = [shlex.join([sys.executable, "-c", f"import json; print(json.dumps({row[0]}))"]) for row in table]
    done, endings = await scored_by_each(rig, scorers)
    assert endings == [("completed", None, reward) for _, reward, _ in table]
    assert [warning for *_, warning in table if warning not in done.stderr] == []
