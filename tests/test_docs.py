"""The recipes in today's docs and in the last release's run as they are written, and the reference is up to date."""

import asyncio
import os
import re
import shlex
import shutil
import sys
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from openai import AsyncOpenAI

from docs import generate_reference
from tests.support.forks import TorchFork
from tests.support.groups import whole_group
from tests.support.models import ROOT, SMOL, chat_model, random_folder, smol_folder, tiny_folder
from tests.support.processes import TOKENTAPE, free_port, run_to_end, started, tokentape, wait_until_healthy
from tests.support.rig import quick_rig, user
from tests.surface import RELEASE
from tokentape.cli import app

PACKAGES = ("gateway", "recorder", "tokentape", "trainer_bridge")
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def commands(page):
    return commands_in("".join(blocks(page, "sh")))


def commands_in(script):
    """The arguments of each line that runs tokentape."""
    lines = script.replace("\\\n", "").replace(SMOL, str(random_folder())).splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("tokentape ")]


@pytest.mark.slow
@pytest.mark.first
@pytest.mark.timeout(600)
async def test_the_readmes_commands_and_every_python_example_run(tmp_path):
    """The tutorial runs on real weights, and the others on a very small network with the same tokenizer."""
    (serve, *others), port = commands(PAGES[0]), free_port()
    url, log = f"http://127.0.0.1:{port}", tmp_path / "log"
    variables = os.environ | {"TOKENTAPE_PORT": str(port)}
    with started([*TOKENTAPE, *serve], log, TorchFork, cwd=tmp_path, env=variables) as gateway:
        await wait_until_healthy(url, gateway, log)
        shutil.copy(ROOT / "examples/calculator/agent.py", tmp_path)
        todays = ["\n".join(blocks(page, "python")) for page in PAGES]
        tutorial = todays[PAGES.index(ROOT / "docs/tutorial.md")]
        for program in dict.fromkeys(filter(None, [*RELEASE["programs"].values(), *todays])):
            model = smol_folder() if program == tutorial else random_folder()
            (tmp_path / "example.py").write_text(program.replace(":8400", f":{port}").replace(SMOL, str(model)))
            done = run_to_end([sys.executable, "example.py"], TorchFork, cwd=tmp_path)
            assert done.returncode == 0, program + done.stderr
    (off_policy,) = [arguments for arguments in commands(ROOT / "docs/guides/watching.md") if "--model" in arguments]
    for arguments in [*others, *commands(ROOT / "docs/tutorial.md")[:2], off_policy]:
        done = tokentape(*arguments, start=TorchFork, cwd=tmp_path)
        assert done.returncode == 0, done.stderr
    assert "KL (k3)" in done.stdout
    assert (tmp_path / "groups.parquet").exists()


FILES_OF_THE_EXAMPLES = {
    "bin/mini": """#!$PYTHON -S
import json, os, urllib.request

body = json.dumps({"messages": [{"role": "user", "content": "Hello."}]}).encode()
key = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
urllib.request.urlopen(urllib.request.Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body, key))
""",
    "bin/pytest": "#!/bin/sh\n",
    "repo/parser.py": "",
    "rewards.py": "def with_length_penalty(session):\n    return session.reward\n",
    "score.sh": "#!/bin/sh\necho 1\n",
    "tasks.jsonl": '{"id": "fix-17", "prompt": "Fix the parser."}\n',
}


def needs_only_a_store_or_a_harness(arguments):
    needs_more = {"--harbor", "--teacher", "--logprobs", "tutorial-tape", str(random_folder())}
    return arguments[0] not in ("serve", "audit", "view") and needs_more.isdisjoint(arguments)


async def record_what_the_examples_ask_for(rig):
    for version in "100", "200":
        rig.engine.version = version
        await whole_group(rig, f"tuned/fix-17/{version}", (1.0, 0.0, 1.0, 0.0), task="fix-17", split="eval")
    await whole_group(rig, "trained")
    agent, history = await rig.session(id="SESSION_ID"), []
    for _ in range(8):
        history += [user("More."), await agent.chat([*history, user("More.")])]


@pytest.mark.slow
async def test_the_commands_that_need_only_a_store_or_a_harness_run(tmp_path):
    for name, text in FILES_OF_THE_EXAMPLES.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text.replace("$PYTHON", sys.executable))
        (tmp_path / name).chmod(0o755)
    shown = [*commands_in(RELEASE["commands"]), *(arguments for page in PAGES for arguments in commands(page))]
    shown = dict.fromkeys(map(tuple, filter(needs_only_a_store_or_a_harness, shown)))

    async def run(arguments):
        here = {"Qwen/Qwen3-8B": tiny_folder(), "http://127.0.0.1:30000": rig.engine.url, "/shared/tape": "tape"}
        here["s3://bucket/run-7"] = "archive"
        variables = os.environ | {"PATH": f"{tmp_path / 'bin'}:{os.environ['PATH']}", "TOKENTAPE_URL": rig.url}
        variables["HOME"] = str(tmp_path / "repo")  # A run copies the settings in its user's home.
        arguments = [here.get(each, each) for each in arguments]
        done = await asyncio.to_thread(tokentape, *arguments, cwd=tmp_path, env=variables)
        assert done.returncode == 0, (arguments, done.stderr)

    async with quick_rig(tmp_path / "tape", chat_model(tiny_folder()), archive=str(tmp_path / "archive")) as rig:
        await record_what_the_examples_ask_for(rig)
        for arguments in (each for each in shown if each[0] in ("run", "check")):
            await run(arguments)
    for arguments in (each for each in shown if each[0] not in ("run", "check")):
        await run(arguments)
    assert pq.read_table(tmp_path / "base.parquet")["reward"].to_pylist() == [1.0] * 4


async def test_the_example_of_an_engine_of_your_own_records_a_session(tmp_path, monkeypatch):
    async def sample(prompt, sampling, max_tokens, stop_ids):
        return [5, min(stop_ids)], [-0.5, -0.25]

    monkeypatch.chdir(tmp_path)
    (program,), names = blocks(ROOT / "docs/guides/engines.md", "py"), {"sample": sample}
    await asyncio.to_thread(exec, program.replace("Qwen/Qwen3-8B", str(tiny_folder())), names)
    async with (
        names["recorder"] as recorder,
        recorder.session() as session,
        AsyncOpenAI(base_url=session.base_url, api_key=session.api_key) as client,
    ):
        await client.chat.completions.create(model="policy", messages=[user("Hello.")])
    assert session.trajectory.streams[0].logprobs[-2:].tolist() == [-0.5, -0.25]


def test_every_flag_in_the_docs_exists_and_every_flag_has_help():
    from typer.main import get_command

    known = get_command(app).commands
    assert all(parameter.help for command in known.values() for parameter in command.params)
    for name, *words in (arguments for page in PAGES for arguments in commands(page)):
        flags = {word for word in words[: [*words, "--"].index("--")] if word.startswith("-")}
        assert flags <= {flag for parameter in known[name].params for flag in parameter.opts}


def test_every_link_leads_to_a_file_and_a_heading():
    for page in PAGES:
        for target, heading in re.findall(r"\]\(([^)#:]*)#?([^)]*)\)", page.read_text()):
            path = Path(page.parent, target) if target else page
            assert path.exists(), (page.name, target)
            titles = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE) if heading else [""]
            assert heading in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles], (
                page.name,
                heading,
            )


def test_every_page_that_the_source_names_exists():
    files = [file for package in (*PACKAGES, "examples") for file in (ROOT / package).rglob("*.py")]
    named = {page for file in files for page in re.findall(r"docs/[\w/-]+\.md", file.read_text())}
    assert [page for page in named if not (ROOT / page).exists()] == []


@pytest.mark.parametrize("guide", sorted((ROOT / "docs/guides").glob("*.md")), ids=lambda guide: guide.stem)
def test_a_guide_begins_with_a_recipe_that_is_run_here(guide):
    opening = guide.read_text().partition("\n## ")[0]
    assert "```python" in opening or any(map(needs_only_a_store_or_a_harness, commands_in(opening)))


@pytest.mark.slow
def test_the_reference_is_up_to_date():
    outdated = [page.name for page, text in generate_reference.pages().items() if page.read_text() != text]
    assert outdated == [], "Run `make reference`."
