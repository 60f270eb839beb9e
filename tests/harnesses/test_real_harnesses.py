"""Unmodified harnesses, through `tokentape run`, on the scripted engine."""

import asyncio
import json
import shutil
import subprocess
import sysconfig
from collections import deque
from pathlib import Path

import pytest

from tests.harnesses.recipes import AGENTS, CODEX_AS_OPENAI, NODE, PYTHON, RECIPES, library
from tests.support.engine import Step
from tests.support.models import ROOT
from tests.support.processes import require_loopback_only, tokentape
from tests.support.rig import call, think

pytestmark = pytest.mark.harnesses

FINAL = "All of it is done."
SUMMARY = "<summary>Some commands were run.</summary>"


def odd_call(recipe, command):
    """Spacing and escapes that no harness would write again."""
    arguments = f'{{ "{recipe.argument}" :{json.dumps(command)}  {recipe.other_arguments} }}'
    return call(name=recipe.tool, arguments=arguments)


def ending(recipe):
    return think("That was all.") + FINAL + (f"\n{odd_call(recipe, recipe.final_call)}" if recipe.final_call else "")


def script(rig, replies):
    """The main conversation gets the replies in turn. Titles and summaries get one of their own."""
    remaining = deque(replies)

    def improvise(prompt):
        is_aside = "<tools>" not in prompt or "Do NOT call any tools" in prompt
        return Step(f"{SUMMARY if is_aside else remaining.popleft()}<|im_end|>")

    rig.engine.improvise = improvise
    return remaining


async def prepared(recipe, tmp_path):
    """Makes a home and a repository, and gives the latter with the environment."""
    require_loopback_only()
    home, work, scratch = tmp_path / "home", tmp_path / "work", tmp_path / "tmp"
    for folder in (home, work, scratch):
        folder.mkdir()
    for name, content in recipe.files.items():
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_text(content)
    environment = recipe.environment | {
        "PATH": f"{Path(shutil.which('node')).parent}:/usr/bin:/bin",
        "PYTHONPATH": str(ROOT),
        "HOME": str(home),
        "PWD": str(work),
        "TMPDIR": str(scratch),
        "TASK": "Run a few commands.",
        "DO_NOT_TRACK": "1",
        "OTEL_SDK_DISABLED": "true",
        "HF_HUB_OFFLINE": "1",
    }
    await asyncio.to_thread(subprocess.run, ["git", "init", "-q", work], env=environment, check=True)
    return work, environment


async def run(rig, recipe, tmp_path, where="--workspace=.", **session):
    work, environment = await prepared(recipe, tmp_path)
    flags = ["--url", rig.url, where, "--time-limit", 120, "--session", json.dumps(session)]
    flags += ["--reward-command", f"grep -c '{FINAL}' \"$TOKENTAPE_OUTPUT\" || true"]
    command = ("run", *flags, "--", "sh", "-c", recipe.command)
    done = await asyncio.to_thread(tokentape, *command, env=environment, cwd=work, start=subprocess.Popen)
    (trajectory,) = await rig.trajectories()
    print(done.stdout[-2000:], done.stderr[-2000:], trajectory["counters"], [len(c.prompt) for c in rig.engine.log])
    assert (trajectory["outcome"], trajectory["reward"] >= 1) == ("completed", True)
    await rig.check()
    return trajectory


@pytest.mark.parametrize("delivery", ["committed", "live"])
@pytest.mark.parametrize("name", RECIPES)
async def test_a_real_harnesss_episode_is_one_exact_stream(start, tmp_path, name, delivery):
    rig, recipe = await start(), RECIPES[name]
    parallel = f"{odd_call(recipe, 'sleep 0.5; echo slow$((1+1))')}\n{odd_call(recipe, 'echo quick$((1+1))')}"
    replies = [
        think("Plan é  first.") + "I will look. \n\n" + odd_call(recipe, "echo 'é 日本'"),
        think("Two at once.") + parallel,
        think("One more.") + " \n" + odd_call(recipe, "echo three"),
        ending(recipe),
    ]
    script(rig, replies)
    trajectory = await run(rig, recipe, tmp_path, delivery=delivery)

    (main,) = [stream for stream in trajectory["streams"] if stream["purpose"] == "main"]
    text = rig.engine.vocabulary.decode(main["token_ids"])
    assert len(main["turn_ids"]) == 4
    assert all(reply in text for reply in replies)
    slow, quick = text.partition(parallel)[2].split("<tool_response>")[1:3]
    assert ("slow2" in slow and "quick2" in quick) or ("ran sleep" in slow and "ran echo quick" in quick)


@pytest.mark.parametrize("recipe", [RECIPES["codex"], RECIPES["claude-code"], library("openai", "chat")])
async def test_harnesses_that_wait_in_their_requests_all_finish_under_eight_times_the_cache(start, tmp_path, recipe):
    cache, turns = 6000, 4
    rig = await start(kv_tokens=cache)

    def improvise(prompt):
        asyncio.get_running_loop().call_later(4, (sampled := asyncio.Event()).set)
        goes_on = "<tools>" in prompt and prompt.count("Once more.") < turns - 1
        reply = "Once more." + odd_call(recipe, "seq 1000 1500") if goes_on else FINAL
        return Step(f"{reply}<|im_end|>", gate=sampled)

    rig.engine.improvise = improvise
    work, environment = await prepared(recipe, tmp_path)
    flags = ["--url", rig.url, "-n", 8, "--jobs", 8, "--time-limit", 90, "--session", '{"wait_for_room": false}']
    flags += ["--reward-command", f"grep -c '{FINAL}' \"$TOKENTAPE_OUTPUT\""]
    command = ("run", *flags, "--", "sh", "-c", recipe.command)
    await asyncio.to_thread(tokentape, *command, env=environment, cwd=work, start=subprocess.Popen)

    trajectories = await rig.trajectories()
    assert [(each["outcome"], each["reward"] >= 1) for each in trajectories] == [("completed", True)] * 8
    holds = [turn["held_seconds"] for each in trajectories for turn in each["turns"]]
    own_tokens = sum(each["turns"][-1]["end"] - each["turns"][0]["start"] for each in trajectories)
    print(f"{own_tokens / cache:.1f} times the cache, and a longest hold of {max(holds):.0f} s")
    assert own_tokens >= 8 * cache
    assert max(holds) > 25
    await rig.check()


async def test_opencode_started_without_a_shell_works_in_its_own_copy_and_home(rig, tmp_path):
    recipe = RECIPES["opencode"]
    work, environment = await prepared(recipe, tmp_path)
    before = sorted([*work.rglob("*"), *(tmp_path / "home").rglob("*")])
    script(rig, [odd_call(recipe, "echo 42 > answer"), FINAL, odd_call(recipe, "true"), FINAL])
    flags = ("--url", rig.url, "-n", 2, "--time-limit", 120, "--reward-command", "cat answer | grep -c 42; true")
    command = ("run", *flags, "--", NODE / "opencode-linux-x64/bin/opencode", "run", "Write the answer.")
    await asyncio.to_thread(tokentape, *command, env=environment, cwd=work, start=subprocess.Popen)
    sessions = sorted(await rig.trajectories(), key=lambda each: each["created_at"])
    assert [(each["outcome"], each["reward"]) for each in sessions] == [("completed", 1), ("completed", 0)]
    assert sorted([*work.rglob("*"), *(tmp_path / "home").rglob("*")]) == before
    await rig.check()


@pytest.mark.parametrize(
    ("framework", "error"),
    [
        ("openai_agents", "MaxTurnsExceeded"),
        ("langgraph", "GraphRecursionError"),
        ("langchain_models", "ModelCallLimitExceededError"),
        ("langchain_tools", "ToolCallLimitExceededError"),
        ("pydantic_ai", "UsageLimitExceeded"),
        ("pydantic_ai_retries", "ToolRetriesExceeded"),
    ],
)
async def test_a_policy_that_loops_until_its_framework_raises_is_truncated(rig, tmp_path, framework, error):
    """The framework and the Recorder share one process, which takes the latter's packages from this one's."""
    _, environment = await prepared(library(framework, ""), tmp_path)
    rig.engine.improvise = lambda _: Step(f"{odd_call(library(framework, ''), 'again')}<|im_end|>")
    command = [PYTHON / "python", AGENTS / "in_a_loop.py", framework, rig.url, sysconfig.get_path("purelib")]
    await asyncio.to_thread(subprocess.run, command, env=environment, check=True)
    (session,) = await rig.trajectories()
    assert (session["outcome"], session["reason"], session["reward"]) == ("truncated", error, 0)


async def test_smolagents_code_agent_is_one_exact_stream(start, tmp_path):
    rig = await start()
    programs = ["print(6 * 7)", "print(undefined)", "print('é')", f"final_answer('{FINAL}')"]
    rig.engine.then("<think>\nMy code ends with </code>")
    rig.engine.say(f", as asked.\n</think>\n\nThought: First.\n<code>\n{programs[0]}\n</code>")
    rig.engine.say(*(think("On.") + f"Thought: Next.\n<code>\n{program}\n</code>" for program in programs[1:]))
    trajectory = await run(rig, library("smolagents", "code"), tmp_path)

    (stream,) = trajectory["streams"]
    assert len(stream["turn_ids"]) == 4
    assert "print(6 * 7)\n</code>\nCalling tools:\n" in rig.engine.prompt_text()
    assert "Execution logs:\n42" in rig.engine.prompt_text()


async def test_smolagents_tool_calling_agent_is_served_but_rewrites_each_call(start, tmp_path):
    rig = await start()
    rig.engine.say(call(name="missing"), call(name="final_answer", arguments=json.dumps({"answer": FINAL})))
    trajectory = await run(rig, library("smolagents", "tools"), tmp_path, forced_tools="auto")
    assert [len(stream["turn_ids"]) for stream in trajectory["streams"]] == [1, 1]


@pytest.mark.parametrize(("on_edit", "streams"), [("fork", 5), ("ignore", 1)])
async def test_eliding_all_but_three_results_is_one_stream_if_edits_are_ignored(start, tmp_path, on_edit, streams):
    rig = await start()
    recipe = library("langchain", "eliding")
    script(rig, [*(think("On.") + odd_call(recipe, f"echo {number}") for number in range(7)), ending(recipe)])
    trajectory = await run(rig, recipe, tmp_path, on_edit=on_edit)
    assert len(trajectory["streams"]) == streams
    assert ("ran echo 0" in rig.engine.prompt_text()) == (on_edit == "ignore")


@pytest.mark.parametrize(("name", "context"), [("claude-code", 22_000), ("opencode", 17_000)])
async def test_an_overflow_ends_in_the_harnesss_own_compaction(start, tmp_path, name, context):
    rig, recipe = await start(engine_context=context), RECIPES[name]
    steps = [think(f"Step {n}.") + odd_call(recipe, f"seq {n}000 {n}450") for n in range(1, 7)]
    remaining = script(rig, [*steps, ending(recipe)])
    trajectory = await run(rig, recipe, tmp_path)

    assert not remaining
    assert trajectory["counters"]["context_overflow"] >= 1
    assert "Some commands were run." in rig.engine.prompt_text()
    assert len(trajectory["streams"]) >= 3
    assert "side_call" in [stream["purpose"] for stream in trajectory["streams"]]


async def test_claude_code_is_told_the_context_and_compacts_before_it_overflows(start, tmp_path):
    rig, recipe = await start(engine_context=65_536), RECIPES["claude-code"]
    steps = [think(f"Step {n}.") + odd_call(recipe, f"seq {n}000 {n}450") for n in range(1, 13)]
    script(rig, [*steps, ending(recipe)])
    trajectory = await run(rig, recipe, tmp_path)
    assert [stream["purpose"] for stream in trajectory["streams"]] == ["main", "side_call", "main"]
    assert "context_overflow" not in trajectory["counters"]


async def test_codex_with_openais_provider_falls_back_from_a_websocket_and_has_the_gateway_compact(start, tmp_path):
    rig, recipe = await start(engine_context=20_000), CODEX_AS_OPENAI
    steps = [think(f"Step {n}.") + odd_call(recipe, f"seq {n}000 {n}450") for n in range(1, 6)]
    remaining = script(rig, [*steps, ending(recipe)])
    trajectory = await run(rig, recipe, tmp_path)

    assert not remaining
    assert [stream["purpose"] for stream in trajectory["streams"]][:3] == ["main", "side_call", "main"]
    assert f"This is your own summary of it:\n\n{SUMMARY}" in rig.engine.prompt_text()
    assert not trajectory["counters"].keys() & {"request_refused", "context_overflow"}
