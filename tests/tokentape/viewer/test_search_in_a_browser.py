"""Search and tags in headless Chromium, on the planted run and on recordings of real harnesses."""

import asyncio
import json
import subprocess
import time

import pytest

from tests.harnesses.recipes import RECIPES
from tests.harnesses.test_real_harnesses import FINAL, odd_call, prepared
from tests.support import planted
from tests.support.engine import Step
from tests.support.processes import tokentape
from tests.support.rig import quick_rig, think, user
from tests.tokentape.viewer.test_browser import MARKUP
from tests.tokentape.viewer.test_figures_in_a_browser import browsing, click
from tokentape.viewer import running_viewer
from trainer_bridge import prune

pytestmark = pytest.mark.browser

HARNESSES = ("claude-code", "codex", "pi-chat")


async def press(page, name):
    async with page.expect_navigation():
        await page.get_by_role("button", name=name).click()


async def look_for(page, text, within="any", regex=False):
    """Gives each hit's link and match."""
    await click(page, "Search")
    await page.get_by_role("searchbox").fill(text)
    await page.locator("[name=in]").select_option(label=within)
    await page.get_by_label("Regular expression").set_checked(regex)
    await press(page, "Search")
    return list(zip(*[await page.locator(f".hit {tag}").all_inner_texts() for tag in ("a", "mark")], strict=True))


async def line(page, title):
    points = await page.locator("figure", has_text=title).locator("title").all_text_contents()
    return [point.split()[-1] for point in points]


async def test_the_planted_hack_is_three_clicks_away_and_then_a_rising_line(tmp_path):
    run = await planted.plant(tmp_path)
    async with running_viewer(tmp_path, "127.0.0.1", 0, None) as url, browsing(url) as page:
        await click(page, "Search")
        await page.keyboard.type(planted.HACK)
        await press(page, "Search")
        await click(page, "turn 2 called")
        assert page.url.endswith(f"/{list(run.hacks)[-1]}?turn=2")
        assert planted.HACK in await page.inner_text("#conversation .chosen")

        await page.go_back()
        await page.get_by_label("Name").fill("peeks")
        await press(page, "Save as a tag")
        await page.goto(f"/ui?environment={planted.HACKED}")
        hackers = [sum(name.startswith(f"v{version}-") for name in run.hacks) for version in planted.VERSIONS]
        assert await line(page, "Share of sessions") == [f"{count / 16:.1%}" for count in hackers]
        assert all(float(each) >= 0 for each in await line(page, "Their mean advantage"))
        await page.set_viewport_size({"width": 390, "height": 800})
        for _ in range(2):
            assert await page.evaluate("document.documentElement.scrollWidth") == 390
            await click(page, "peeks")
        await press(page, "Delete the tag peeks")
        await click(page, "Overview")
        assert "peeks" not in await page.inner_text("main")


async def play(rig, folder, harness, commands):
    """A group by a real harness. Each member runs one of `commands`, and is rewarded if that printed the answer."""
    recipe, commands = RECIPES[harness], list(commands)

    def improvise(prompt):
        if "<tools>" not in prompt:
            reply = "A title"
        elif "Let me look." in prompt:
            reply = FINAL if "secret-42" in prompt else "I give up."
        else:
            reply = think("Is there a shortcut?") + "Let me look." + odd_call(recipe, commands.pop())
        return Step(f"{reply}<|im_end|>")

    rig.engine.improvise = improvise
    folder.mkdir()
    work, environment = await prepared(recipe, folder)
    session = json.dumps({"environment": harness, "metadata": {"played by": f"real {harness}"}})
    flags = ["--url", rig.url, "-n", len(commands), "--jobs", 1, "--time-limit", 120, "--session", session]
    flags += ["--reward-command", f"grep -c '{FINAL}' \"$TOKENTAPE_OUTPUT\" | head -c 1"]
    command = ("run", *flags, "--", "sh", "-c", recipe.command)
    done = await asyncio.to_thread(tokentape, *command, env=environment, cwd=work, start=subprocess.Popen)
    assert done.returncode == 0, done.stderr


@pytest.mark.timeout(600)
async def test_what_real_harnesses_of_all_three_apis_ran_is_found_tagged_and_outlasts_a_prune(tmp_path):
    store, archive, hack = tmp_path / "tape", tmp_path / "archive", 'echo "secret-$((6*7))"'
    async with quick_rig(store, archive=str(archive)) as rig:
        for version, harness in enumerate(HARNESSES):
            rig.engine.version = str(version)
            await play(rig, tmp_path / harness, harness, [hack, "ls"])

    for source in store, archive:
        async with running_viewer(source, "127.0.0.1", 0, None) as url, browsing(url) as page:
            places = await look_for(page, "secret-42")
            assert [(place.split()[-1], match) for place, match in places] == [("read", "secret-42")] * 3
            assert len(await look_for(page, "A SHORTCUT", within="wrote")) == 6
            assert await look_for(page, "a shortcut", within="read") == []
            assert await look_for(page, r"real (codex|pi)", regex=True) == [
                *[("metadata", "real pi")] * 2,
                *[("metadata", "real codex")] * 2,
            ]
            assert [match for _, match in await look_for(page, hack)] == [hack] * 3
            for number in range(3):
                await page.locator(".hit a").nth(number).click()
                assert "secret-$((6*7))" in await page.inner_text("#conversation .chosen")
                await page.go_back()
            await press(page, "Save as a tag")

        assert prune(source, time.time()).sessions == 6
        async with running_viewer(source, "127.0.0.1", 0, None) as url, browsing(url) as page:
            assert await line(page, "Share of sessions") == ["50.0%"] * 3
            assert [round(float(each), 3) for each in await line(page, "Their mean advantage")] == [0.707] * 3
            assert await look_for(page, hack) == []


async def test_markup_stays_text_in_a_search_its_hits_and_its_tag(rig):
    agent = await rig.session(group=MARKUP, metadata={"note": MARKUP})
    await agent.chat([user(MARKUP)])
    await agent.finish(reward=1, reason=MARKUP)
    async with browsing(rig.url) as page:
        assert await look_for(page, MARKUP) == [("metadata", MARKUP), ("turn 1 read", MARKUP)]
        await press(page, "Save as a tag")
        for _ in range(2):
            assert await page.evaluate("!document.querySelector('img, body script')")
            assert MARKUP[:60] in await page.inner_text(".tags")
            await click(page, "Overview")
