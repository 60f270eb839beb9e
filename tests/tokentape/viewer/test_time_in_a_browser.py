"""The pages of time in headless Chromium, on the planted run and on recordings of real harnesses."""

import re

import pytest

from tests.harnesses.test_real_harnesses import FINAL
from tests.support.groups import take
from tests.support.planted import SLOW, SLOW_FROM, plant
from tests.tokentape.viewer.test_figures_in_a_browser import browsing, click, play, rows
from tokentape.viewer import running_viewer

pytestmark = pytest.mark.browser


async def test_the_slow_tools_are_one_click_away_and_a_slow_session_two(tmp_path):
    await plant(tmp_path)
    async with running_viewer(tmp_path, "127.0.0.1", 0, None) as url, browsing(url) as page:
        alarm = f"In the environment {SLOW}: The tools have become slow: from version {SLOW_FROM} on"
        assert alarm in await page.inner_text("main")
        await click(page, "Where the time goes")
        assert f"The tools of the environment {SLOW} limit the run" in await page.inner_text("#bottleneck")
        tool_seconds = {row[0]: float(row[4]) for row in await rows(page, "The figures by environment")}
        assert tool_seconds == pytest.approx({SLOW: 31, "code": 2, "math": 2}, abs=0.5)
        await click(page, "Its timeline")
        assert "tool 60 s" in await page.inner_text("#timeline")
        async with page.expect_navigation():
            await page.locator("#timeline .tool >> nth=-1").click()
        assert "turn 2" in await page.inner_text("#turns .chosen")

        await page.set_viewport_size({"width": 390, "height": 800})
        for address in (page.url, "/ui/time", f"/ui/time?version={SLOW_FROM}", f"/ui/time?environment={SLOW}"):
            await page.goto(address)
            assert await page.evaluate("document.documentElement.scrollWidth") == 390, address


@pytest.mark.timeout(600)
@pytest.mark.parametrize("harness", ["claude-code", "codex", "pi-chat"])
async def test_a_step_leads_to_the_timeline_of_a_real_harness_and_to_where_its_members_part(rig, tmp_path, harness):
    await rig.control("/policy/resume", version=1)
    await take(rig, 1)
    await play(rig, tmp_path / "run", harness, [FINAL, "I give up."], "sleep 2", environment=harness)
    (group,) = (await take(rig, 1, wait=30))["groups"]
    async with browsing(rig.url) as page:
        assert "The tools limit the run" in await page.inner_text("#bottleneck")
        await click(page, "Time")
        await click(page, re.compile("Version 1, feed trainer: 1 given, 0 skipped, waited"))
        assert re.search(f"{group['name']} {harness} It was ready after .* tool ", await page.inner_text(".step"))
        await click(page, "Its timeline")
        assert float(re.search(r"tool (\S+) s", await page.inner_text("#timeline"))[1]) >= 2
        widths = await page.locator("#timeline rect").evaluate_all("all => all.map(each => each.width.baseVal.value)")
        assert sum(widths) == pytest.approx(1000, abs=1)
        await page.goto(f"/ui/compare?group={group['name']}")
        assert re.search(f"turn \\d\\s+{FINAL}.*turn \\d\\s+I give up", await page.inner_text("main"), re.DOTALL)
