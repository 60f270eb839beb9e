"""Real Harbor, in its own Python, on tasks made here and the scripted engine."""

import asyncio
import itertools
import json
import re
import subprocess
import tomllib
from datetime import datetime
from pathlib import Path

import pytest

from gateway import limits
from tests.harnesses.recipes import CODEX_CONFIG, MINI_SWE_AGENT
from tests.support.engine import Step
from tests.support.models import ROOT
from tests.support.processes import require_loopback_only
from tests.support.rig import call, think, until
from trainer_bridge import Recorder

pytestmark = pytest.mark.harbor

PYTHON = (ROOT / ".venvs/harbor").resolve() / "bin/python"
QUIET = MINI_SWE_AGENT.environment | {"HARBOR_TELEMETRY": "0", "DO_NOT_TRACK": "1", "HF_HUB_OFFLINE": "1"}
ENVIRONMENT = {"import_path": "tests.harbor.local_environment:LocalEnvironment"}
AGENTS = {
    "terminus-2": {"kwargs": {"record_terminal_session": False}},
    "mini-swe-agent": {"kwargs": {"skip_install": True}, "env": {"LITELLM_LOCAL_MODEL_COST_MAP": "True"}},
}
VERIFIER = """grep -qx 42 /app/answer && solved=1 || solved=0
echo "{\\"reward\\": $solved, \\"style\\": 0.5}" > /logs/verifier/reward.json"""
SOLVE = "echo 42 > answer"


def write_task(folder, command, *, timeout=300, verifier=VERIFIER, fault=None):
    """The instruction holds the command that the scripted policy will run."""
    files = {
        "instruction.md": f"Please run <<{command}>> now.",
        "task.toml": f"[agent]\ntimeout_sec = {timeout}\n",
        "environment/notes.txt": "Nothing here.",
        "tests/test.sh": f"#!/bin/bash\n{verifier}\n",
    }
    if fault:
        files[f"environment/{fault}"] = ""
    write_files(folder, files)


def write_files(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def policy(prompt):
    """Runs the instruction's command, and then says that it is done, in the form that the agent asks for."""
    command = re.findall("<<(.*?)>>", prompt)[-1]
    goes_on = prompt.count("<|im_start|>assistant") == 1 or "sleep" in command
    if "<tools>" in prompt:
        arguments = {"command": command if goes_on else MINI_SWE_AGENT.final_call}
        reply = call(arguments=json.dumps(arguments, separators=(" ,", " :")))
    else:
        typed = [{"keystrokes": f"{command}\n", "duration": 60 if "sleep" in command else 0.5}] if goes_on else []
        reply = json.dumps({"analysis": "é", "plan": "Go.", "commands": typed, "task_complete": not goes_on}, indent=1)
    return Step(f"{think('Let me see.')}{reply}<|im_end|>")


async def in_harbors_python(tmp_path, *arguments, **variables):
    require_loopback_only()
    environment = (
        QUIET | variables | {"PATH": "/usr/sbin:/usr/bin:/bin", "HOME": str(tmp_path), "PYTHONPATH": str(ROOT)}
    )
    done = await asyncio.to_thread(
        subprocess.run, [PYTHON, *map(str, arguments)], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    print(done.stdout[-4000:], done.stderr[-4000:])
    return done


async def run(rig, tmp_path, agent, *flags, playing=policy, **agents_config):
    rig.engine.improvise = playing
    config = json.dumps({"environment": ENVIRONMENT, "agent": AGENTS.get(agent, {}) | agents_config})
    flags = ("--url", rig.url, "--name", "trial", "--harbor-agent", agent, "--harbor-config", config, *flags)
    done = await in_harbors_python(tmp_path, "-m", "tokentape", "run", "--harbor", "tasks", *flags)
    return done, {session["task"]: session for session in await rig.trajectories()}


def agents_seconds(session):
    phase = json.loads((trial_of(session) / "result.json").read_text())["agent_execution"]
    return (datetime.fromisoformat(phase["finished_at"]) - datetime.fromisoformat(phase["started_at"])).total_seconds()


def verdicts(sessions):
    return {task: (session["outcome"], session["reward"]) for task, session in sessions.items()}


@pytest.mark.timeout(900)
@pytest.mark.parametrize("agent", AGENTS)
async def test_a_pass_a_fail_a_timeout_and_a_broken_sandbox(rig, tmp_path, agent):
    tasks = tmp_path / "tasks"
    write_task(tasks / "passes", SOLVE)
    write_task(tasks / "fails", "echo 41 > answer")
    _, sessions = await run(rig, tmp_path, agent, "--jobs", 2)
    # The run is resumed with two more tasks, now that it is known how long this agent needs on this machine.
    write_task(tasks / "times-out", f"{SOLVE}; sleep 600", timeout=1.5 * agents_seconds(sessions["passes"]) + 5)
    write_task(tasks / "wont-start", SOLVE, fault="wont-start")
    done, sessions = await run(rig, tmp_path, agent)

    assert verdicts(sessions) == {
        "passes": ("completed", 1),
        "fails": ("completed", 0),
        "times-out": ("truncated", 1),
        "wont-start": ("aborted", None),
    }
    assert sessions["times-out"]["reason"] == "AgentTimeoutError"
    assert sessions["wont-start"]["reason"] == "OSError: no room for another sandbox"
    for task in ("passes", "fails"):
        (stream,) = sessions[task]["streams"]
        assert len(stream["turn_ids"]) == len(sessions[task]["turns"]) >= 2
    assert sessions["fails"]["rewards"] == {"reward": 0, "style": 0.5}
    assert (tmp_path / sessions["fails"]["metadata"]["log_folder"] / "verifier/reward.json").exists()
    assert (done.returncode, "3 of 4" in done.stdout, len(await rig.trajectories())) == (1, True, 4)
    assert len(done.stderr.splitlines()) < 10
    await rig.check()


@pytest.mark.quick
async def test_a_sandbox_or_verifier_that_fails_is_an_abort_whatever_the_policy_did(rig, tmp_path):
    tasks = tmp_path / "tasks"
    write_task(tasks / "dies", SOLVE, fault="dies")
    write_task(tasks / "no-reward", SOLVE, verifier="exit 1")
    write_task(tasks / "no-reward-after-timeout", "sleep 600", verifier="exit 1", timeout=8)
    write_task(tasks / "unnamed", SOLVE, verifier="""echo '{"a": 1, "b": 0}' > /logs/verifier/reward.json""")
    write_task(tasks / "plain-number", SOLVE, verifier="echo 0.25 > /logs/verifier/reward.txt")
    gaps = """echo '{"reward": %s, "style": NaN, "tests": null, "speed": 2}' > /logs/verifier/reward.json"""
    write_task(tasks / "gaps", SOLVE, verifier=gaps % 1)
    write_task(tasks / "gap-in-the-reward", SOLVE, verifier=gaps % "null")
    _, sessions = await run(rig, tmp_path, "terminus-2", "--jobs", 7)

    with_gaps = sessions.pop("gaps")
    assert (with_gaps["reward"], with_gaps["rewards"]) == (1, {"reward": 1, "speed": 2})
    assert verdicts({"": sessions.pop("plain-number")}) == {"": ("completed", 0.25)}
    assert set(verdicts(sessions).values()) == {("aborted", None)}
    assert sessions["dies"]["reason"] == "OSError: the sandbox is gone"
    assert sessions["no-reward"]["reason"].startswith("RewardFileNotFoundError")
    assert sessions["no-reward-after-timeout"]["reason"].startswith("the verifier gave no reward, after AgentTimeout")
    assert "--harbor-reward" in sessions["unnamed"]["reason"]


@pytest.mark.parametrize("agent", AGENTS)
async def test_a_sessions_limit_is_scored_whatever_harbor_calls_the_error(rig, tmp_path, monkeypatch, agent):
    monkeypatch.setattr(limits, "SESSION_TURNS", 1)
    write_task(tmp_path / "tasks/limited", f"{SOLVE}; echo Connection refused")
    environment = AGENTS[agent].get("env", {}) | {"MSWEA_MODEL_RETRY_STOP_AFTER_ATTEMPT": "1"}
    _, sessions = await run(rig, tmp_path, agent, env=environment)
    assert (verdicts(sessions), sessions["limited"]["reason"]) == ({"limited": ("truncated", 1)}, "session_limit")


async def test_a_sandboxs_own_timeout_is_not_the_agents(rig, tmp_path):
    write_task(tmp_path / "tasks/silent", SOLVE, fault="silent")
    _, sessions = await run(rig, tmp_path, "mini-swe-agent")
    assert sessions["silent"]["reason"] == "TimeoutError: the sandbox doesn't answer"


async def test_a_task_of_several_steps_is_scored_only_if_each_step_was(rig, tmp_path):
    steps = '[[steps]]\nname = "one"\n[[steps]]\nname = "two"\n[steps.agent]\ntimeout_sec = 8\n'
    for task, last_verifier in {"whole": "echo 0 > /logs/verifier/reward.txt", "half": "exit 1"}.items():
        files = {
            "task.toml": steps,
            "environment/notes.txt": "",
            "steps/one/instruction.md": f"<<{SOLVE}>>",
            "steps/one/tests/test.sh": "#!/bin/bash\necho 1 > /logs/verifier/reward.txt\n",
            "steps/two/instruction.md": "<<sleep 600>>",
            "steps/two/tests/test.sh": f"#!/bin/bash\n{last_verifier}\n",
        }
        write_files(tmp_path / "tasks" / task, files)
    _, sessions = await run(rig, tmp_path, "terminus-2", "--jobs", 2)
    assert verdicts(sessions) == {"whole": ("truncated", 0.5), "half": ("aborted", None)}


async def test_the_agents_timeout_is_not_charged_for_a_pause(rig, tmp_path):
    write_task(tmp_path / "tasks/paused", SOLVE, timeout=10)
    await rig.control("/policy/pause")
    running = asyncio.create_task(run(rig, tmp_path, "terminus-2", model_api_format="anthropic_messages"))
    await until(rig.trajectories, 120)
    await asyncio.sleep(15)
    await rig.control("/policy/resume")
    assert verdicts((await running)[1]) == {"paused": ("completed", 1)}


def trial_of(session):
    return Path(session["metadata"]["log_folder"])


@pytest.mark.parametrize(
    ("context", "limits", "api_format"),
    [
        pytest.param(8192, {}, "openai_chat_completions", marks=pytest.mark.quick),
        (200_000, {"max_stream_tokens": 8192}, "anthropic_messages"),
    ],
)
async def test_terminus_summarises_in_time_and_not_at_every_turn(start, tmp_path, context, limits, api_format):
    rig = await start(engine_context=context)
    steps = itertools.count(1)

    def wordy(prompt):
        if re.search(
            "hand off your work|picking up work|has a few questions", prompt.rpartition("<|im_start|>user")[2]
        ):
            return Step("All is well.<|im_end|>")
        is_done = next(steps) > 10
        typed = [] if is_done else [{"keystrokes": f"{SOLVE}\n", "duration": 0.1}]
        reply = {"analysis": "word " * 900, "plan": "Go.", "commands": typed, "task_complete": is_done}
        return Step(f"{json.dumps(reply)}<|im_end|>")

    write_task(tmp_path / "tasks/long", SOLVE, timeout=90)
    flags = "--session", json.dumps(limits)
    _, sessions = await run(rig, tmp_path, "terminus-2", *flags, playing=wordy, model_api_format=api_format)
    assert verdicts(sessions) == {"long": ("completed", 1)}
    log = (trial_of(sessions["long"]) / "trial.log").read_text()
    assert not re.search("summary failed|Error in proactively|Context length exceeded", log)
    assert 1 <= len(list(trial_of(sessions["long"]).glob("agent/trajectory.summarization-*-answers.json"))) <= 3
    await rig.check()


async def test_codex_compacts_in_time_under_its_own_provider(start, tmp_path):
    rig = await start(engine_context=24_000)
    steps = itertools.count(1)

    def wordy(prompt):
        if "<tools>" not in prompt:
            return Step("All is well.<|im_end|>")
        if next(steps) > 12:
            return Step("Done.<|im_end|>")
        return Step(f"{'word ' * 1500}{call(name='exec_command', cmd=SOLVE)}<|im_end|>")

    quiet = {name: value for name, value in tomllib.loads(CODEX_CONFIG).items() if not name.startswith("model")}
    write_task(tmp_path / "tasks/long", SOLVE)
    _, sessions = await run(rig, tmp_path, "codex", playing=wordy, kwargs={"skip_install": True, "config": quiet})
    assert verdicts(sessions) == {"long": ("completed", 1)}
    assert [stream["purpose"] for stream in sessions["long"]["streams"]] == ["main", "side_call", "main"]
    assert "Reconnecting" not in (trial_of(sessions["long"]) / "agent/codex.txt").read_text()
    await rig.check()


TOLD = """
import asyncio, json, sys
from pathlib import Path
from unittest import mock
from harbor.agents.factory import AgentFactory
from harbor.trial.trial import Trial
from trainer_bridge import Recorder
from trainer_bridge.harbor import harbor_agent

async def main():
    async with Recorder.connect(sys.argv[1]) as recorder:
        for agent in json.loads(sys.argv[2]):
            with mock.patch.object(Trial, "create", side_effect=OSError) as create:
                async with recorder.session(max_stream_tokens=9000) as session:
                    await harbor_agent(config={"agent": agent} | json.loads(sys.argv[3]))(session, {"label": "task"})
            built = AgentFactory.create_agent_from_config(create.call_args.args[0].agent, logs_dir=Path("logs"))
            print(json.dumps(str([built.options, built.extra_env])))

asyncio.run(main())
"""


@pytest.mark.quick
async def test_each_agent_that_takes_a_context_length_is_told_it_unless_the_user_has(rig, tmp_path):
    (tmp_path / "codex.toml").write_text('model_verbosity = "low"')
    expected = [
        ({"name": "claude-code"}, "'CLAUDE_CODE_MAX_CONTEXT_TOKENS': '9000'"),
        ({"name": "codex", "kwargs": {"config": "codex.toml"}}, "'model_context_window': 9000, 'model_verbosity'"),
        ({"name": "opencode"}, "{'policy': {'limit': {'context': 9000"),
        ({"name": "openhands"}, "'max_input_tokens': 9000"),
        ({"name": "goose"}, "context_limit=9000"),
        ({"name": "kimi-cli"}, "'max_input_tokens': 9000"),
        ({"name": "kimi-code"}, "'KIMI_MODEL_MAX_CONTEXT_SIZE': '9000'"),
        ({"name": "mcode"}, "context_window=9000"),
        ({"name": "terminus-2", "kwargs": {"model_info": {"max_input_tokens": 7000}}}, "'max_input_tokens': 7000"),
    ]
    agents = json.dumps([agent for agent, _ in expected])
    done = await in_harbors_python(tmp_path, "-c", TOLD, rig.url, agents, json.dumps({"environment": ENVIRONMENT}))
    built = [json.loads(line) for line in done.stdout.splitlines()]
    assert [agent for (agent, words), told in zip(expected, built, strict=True) if words not in told] == []


PRODUCER = """
import asyncio, json, sys
from trainer_bridge import Recorder, supply_feed
from trainer_bridge.adapters.episodes import task_of
from trainer_bridge.harbor import harbor_agent, harbor_tasks

async def main():
    agent = harbor_agent(config=json.loads(sys.argv[2]), reward="style")
    tasks = [task_of(row["prompt"], row["label"], None) for row in harbor_tasks("tasks")]  # As trainers give them.
    async with Recorder.connect(sys.argv[1]) as recorder:
        await supply_feed(recorder, agent, tasks, feed="trainer", group_size=2, time_limit=json.loads(sys.argv[3]))
        (group,) = (await recorder.feed("trainer").take(1)).groups
        print([member.trajectory.reward for member in group.members])

asyncio.run(main())
"""


@pytest.mark.parametrize(("command", "time_limit"), [(SOLVE, None), ("sleep 600", 8)])
async def test_the_agent_function_fills_a_feed_and_its_time_limit_spares_the_verifier(
    rig, tmp_path, command, time_limit
):
    rig.engine.improvise = policy
    write_task(tmp_path / "tasks/passes", command, verifier=f"sleep {time_limit or 0}; {VERIFIER}")
    config = json.dumps({"environment": ENVIRONMENT, "agent": AGENTS["terminus-2"]})
    done = await in_harbors_python(tmp_path, "-c", PRODUCER, rig.url, config, json.dumps(time_limit))
    assert done.stdout.splitlines()[-1] == "[0.5, 0.5]"
    await rig.check()


async def test_the_documented_producer_fills_a_feed_for_a_trainer_in_another_environment(rig, tmp_path):
    rig.engine.improvise = policy
    write_task(tmp_path / "tasks/passes", SOLVE)
    producer, *_ = re.findall(r"```py\n(.*?)```", (ROOT / "docs/guides/datasets.md").read_text(), re.DOTALL)
    local = {"environment": ENVIRONMENT, "agent": AGENTS["terminus-2"]}
    producer = producer.replace('{"environment": {"type": "docker"}}', repr(local))
    await in_harbors_python(tmp_path, "-c", producer.replace("group_size=8", "group_size=2"), TOKENTAPE_URL=rig.url)
    async with Recorder.connect(rig.url) as trainer:
        (group,) = (await asyncio.wait_for(trainer.feed("trainer").take(1), 10)).groups
    assert [(member.trajectory.task, member.trajectory.reward) for member in group.members] == [("passes", 1)] * 2


@pytest.mark.parametrize(
    ("agent", "config", "damage", "cause"),
    [
        ("terminus-9", {}, {}, "terminus-9 is not valid"),
        ("gemini-cli", {}, {}, "can't be pointed at a session"),
        ("terminus-2", {"timeout": 1}, {}, "agent.timeout: Extra inputs"),
        ("terminus-2", {}, {"tasks/b/task.toml": "[agent"}, "can't load the task"),
    ],
)
async def test_a_bad_agent_or_task_is_named_before_anything_runs(rig, tmp_path, agent, config, damage, cause):
    write_task(tmp_path / "tasks/a", SOLVE)
    write_task(tmp_path / "tasks/b", SOLVE)
    write_files(tmp_path, damage)
    done, sessions = await run(rig, tmp_path, agent, **config)
    assert (done.returncode, sessions, cause in done.stderr, "Traceback" in done.stderr) == (1, {}, True, False)
