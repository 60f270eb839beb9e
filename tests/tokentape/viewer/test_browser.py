"""The viewer in headless Chromium."""

import shutil

import pytest

from tests.support.processes import require_loopback_only
from tests.support.rig import TOOLS, call, results, user
from tests.support.stores import record_a_group

pytestmark = pytest.mark.browser

MARKUP = """"'></span></div></title><img src=x onerror="window.ran=1"><script>window.ran=1</script>"""


@pytest.fixture
async def rig(start):
    return await start(admin_key="k")


@pytest.fixture
async def page(rig):
    """Signed in, at the overview. The pages' own policy against scripts is off, so that escaping alone is tested."""
    from playwright.async_api import async_playwright

    require_loopback_only()
    assert shutil.which("chromium"), "These tests need chromium on the PATH."
    async with (
        async_playwright() as playwright,
        await playwright.chromium.launch(executable_path=shutil.which("chromium")) as browser,
    ):
        page, errors = await browser.new_page(base_url=rig.url, bypass_csp=True), []
        page.on("pageerror", lambda error: errors.append(error))
        await page.goto("/ui")
        await page.keyboard.type("k\n")
        await page.get_by_role("heading", name="Overview").wait_for()
        yield page
        assert not errors


async def test_from_the_overview_to_a_group_to_a_token(rig, page):
    await record_a_group(rig)
    await page.reload()
    for link in ("latest 1 group", "g", "forked", "turn 3"):
        await page.get_by_role("link", name=link, exact=True).press("Enter")
    await page.get_by_text("stream 2 of 2").wait_for()
    assert [await page.inner_text(f".fork {tag}") for tag in ("del", "ins")] == ["a.txt", "nothing"]

    last, first = rig.engine.log[2], page.locator(f"#t{len(rig.engine.log[2].prompt)}")
    await first.hover()
    assert f"id {last.ids[0]} · trained · logprob {last.logprobs[0]:.4g} · version 1" in await page.inner_text("output")
    await page.press(".tokens", "ArrowRight")
    assert f"id {last.ids[1]} " in await page.inner_text("output")

    colours = set()
    for mode in ("mask", "logprob", "version"):
        await page.get_by_label(mode, exact=True).check()
        colours.add(await first.evaluate("token => getComputedStyle(token).backgroundColor"))
    for scheme in ("light", "dark"):
        await page.emulate_media(color_scheme=scheme)
        colours.add(await page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert len(colours) == 5


async def test_markup_stays_text_on_every_page(rig, page):
    rig.engine.version = MARKUP
    rig.engine.say(MARKUP + call(MARKUP))
    agent, lost = await rig.session(group=MARKUP, metadata={MARKUP: MARKUP}), await rig.session(group=MARKUP)
    reply = await agent.chat([user(MARKUP)], tools=TOOLS)
    for result in ("plain", MARKUP):
        await agent.chat([user(MARKUP), reply, *results(reply, result)], tools=TOOLS)
    await agent.finish(reward=1, reason=MARKUP)
    await lost.finish(outcome="aborted", reason=MARKUP)

    async def is_inert():
        await page.wait_for_load_state()
        return await page.evaluate("!window.ran && !document.querySelector('img, body script')")

    await page.reload()
    for selector in (None, "td a", "td a", f"text={agent.id}", "text=turn 3"):
        if selector:
            await page.locator(selector).first.click()
        assert await is_inert()
        assert "<img src=x" in await page.inner_text("main")
    assert (await page.inner_text("[aria-label=Conversation]")).count(MARKUP) >= 3
    await page.set_content(MARKUP)
    assert not await is_inert()


async def test_an_open_session_updates_and_keeps_the_readers_choice(rig, page):
    agent = await rig.session()
    history = [user("Hello."), await agent.chat([user("Hello.")]), user("More.")]
    await page.goto(f"/ui/sessions/{agent.id}")
    await page.get_by_label("logprob", exact=True).check()
    await agent.chat(history)
    await page.get_by_role("link", name="turn 2").wait_for()
    await agent.finish(reward=1)
    await page.locator("h1 .completed").wait_for()
    assert await page.get_by_label("logprob", exact=True).is_checked()


async def test_a_200k_token_stream_is_laid_out_a_stretch_at_a_time(rig, page):
    agent = await rig.session()
    await agent.chat([user(" word" * 199_900)])
    await page.goto(f"/ui/sessions/{agent.id}")
    assert await page.evaluate("document.querySelectorAll('*').length + document.body.innerText.length / 10") < 10_000
    await page.get_by_role("link", name="turn 1").click()
    await page.locator(".picked.m").wait_for()
    assert f"#{len(rig.engine.log[0].prompt)} " in await page.inner_text("output")
