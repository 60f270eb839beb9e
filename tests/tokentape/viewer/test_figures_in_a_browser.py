"""The pages of figures in headless Chromium, on the planted run and on recordings of real harnesses."""

import asyncio
import json
import shutil
import subprocess
from contextlib import asynccontextmanager
from itertools import cycle

import pytest

from tests.harnesses.recipes import RECIPES
from tests.harnesses.test_real_harnesses import FINAL, odd_call, prepared
from tests.support.engine import Step
from tests.support.planted import plant
from tests.support.processes import require_loopback_only, tokentape
from tokentape.viewer import running_viewer

pytestmark = pytest.mark.browser

PAGES = ("", "?environment=math", "/figures", "/figures?by=metadata.difficulty", "/tasks", "/tasks?solved=newly")


@asynccontextmanager
async def browsing(url):
    from playwright.async_api import async_playwright

    require_loopback_only()
    async with (
        async_playwright() as playwright,
        await playwright.chromium.launch(executable_path=shutil.which("chromium")) as browser,
    ):
        page = await browser.new_page(base_url=url)
        await page.goto("/ui")
        yield page


async def rows(page, region):
    table = page.get_by_role("region", name=region)
    await table.wait_for()
    return [text.split() for text in await table.locator("tbody tr").all_inner_texts()]


async def click(page, name):
    async with page.expect_navigation():
        await page.get_by_role("link", name=name).first.click()


async def test_the_broken_scorer_is_three_clicks_away_and_each_page_fits_a_phone(tmp_path):
    await plant(tmp_path)
    async with running_viewer(tmp_path, "127.0.0.1", 0, None) as url, browsing(url) as page:
        for name in ("Look at math", "The groups of that version", "v9-math-always"):
            await click(page, name)
        assert "with a mean reward of 0." in await page.inner_text("main")
        await page.set_viewport_size({"width": 390, "height": 800})
        for path in PAGES:
            await page.goto(f"/ui{path}")
            assert await page.evaluate("document.documentElement.scrollWidth") == 390, path


async def play(rig, folder, harness, answers, tool_command="ls", **session):
    """A group of two by a real harness, which runs a command and then gives the next of `answers`."""
    recipe, answers = RECIPES[harness], cycle(answers)

    def improvise(prompt):
        if "<tools>" not in prompt:
            return Step("A title<|im_end|>")
        text = next(answers) if "Let me look." in prompt else "Let me look." + odd_call(recipe, tool_command)
        return Step(f"{text}<|im_end|>")

    rig.engine.improvise = improvise
    folder.mkdir()
    work, environment = await prepared(recipe, folder)
    flags = ["--url", rig.url, "-n", 2, "--jobs", 1, "--time-limit", 120, "--session", json.dumps(session)]
    flags += ["--reward-command", f"grep -q '{FINAL}' \"$TOKENTAPE_OUTPUT\" && echo 1.1 || echo 0.1"]
    command = ("run", *flags, "--", "sh", "-c", recipe.command)
    done = await asyncio.to_thread(tokentape, *command, env=environment, cwd=work, start=subprocess.Popen)
    assert done.returncode == 0, done.stderr


@pytest.mark.timeout(600)
async def test_real_harnesses_of_all_three_apis_are_told_apart_by_environment_task_and_metadata(rig, tmp_path):
    solves = {"claude-code": ("messages", "11"), "codex": ("responses", "01"), "pi-chat": ("chat", "00")}
    for version in 0, 1:
        rig.engine.version = str(version)
        for harness, (api, history) in solves.items():
            answers = [FINAL if history[version] == "1" else "I give up."]
            labels = {"environment": harness, "task": f"{api}-task", "metadata": {"api": api}}
            await play(rig, tmp_path / f"{harness}-{version}", harness, answers, **labels)
    await play(rig, tmp_path / "eval", "codex", [FINAL, "I give up."], environment="codex", task="new", split="eval")
    await rig.check()

    async with browsing(rig.url) as page:
        by_environment = [row[:3] for row in await rows(page, "The figures by environment")]
        assert by_environment == [["claude-code", "1.1", "2"], ["codex", "0.6", "2"], ["pi-chat", "0.1", "2"]]
        assert await rows(page, "Evaluations") == [["codex", "1", "0.6", "@1", "0.5", "@2", "1", "1", "2", "0"]]

        await click(page, "every figure")
        await page.get_by_label("or a key of the metadata").fill("metadata.api")
        await page.keyboard.press("Enter")
        by_api = [row[:2] for row in await rows(page, "The figures by metadata.api")]
        assert by_api == [["chat", "0.1"], ["messages", "1.1"], ["responses", "0.6"]]
        await click(page, "turns per session")
        assert await page.locator("figure", has_text="Turns per session").locator("circle").count() == 6

        await click(page, "Tasks")
        expected = {"never": "chat-task 0/2 0/2", "always": "messages-task 2/2 2/2", "newly": "responses-task 0/2 2/2"}
        for solved, text in expected.items():
            await click(page, f"{solved} solved (1)")
            assert [[row[0], *row[-2:]] for row in await rows(page, "The tasks")] == [text.split()]
