"""The viewer in headless Chromium."""

import shutil
from urllib.parse import urlencode, urlsplit

import pytest

from tests.support.processes import require_loopback_only
from tests.support.rig import TOOLS, call, quick_rig, results, user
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
        await page.locator("input:focus").press_sequentially("k\n")
        await page.get_by_role("heading", name="Overview").wait_for()
        yield page
        assert not errors


async def test_from_the_overview_to_a_group_to_a_token(rig, page):
    await record_a_group(rig)
    await page.reload()
    for link in ("all its groups", "g", "forked", "turn 3"):
        await page.get_by_role("link", name=link, exact=True).press("Enter")
    await page.locator("#turns .chosen", has_text="turn 3").wait_for()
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
    agent, lost = [
        await rig.session(group=MARKUP, task=MARKUP, environment=MARKUP, metadata={MARKUP: MARKUP}) for _ in range(2)
    ]
    reply = await agent.chat([user(MARKUP)], tools=TOOLS)
    for result in ("plain", MARKUP):
        await agent.chat([user(MARKUP), reply, *results(reply, result)], tools=TOOLS)
    await lost.chat([user(MARKUP + MARKUP)])
    await agent.finish(reward=1, reason=MARKUP, rewards={MARKUP: 1})
    await lost.finish(outcome="aborted", reason=MARKUP)

    async def is_inert():
        await page.wait_for_load_state()
        return await page.evaluate("!window.ran && !document.querySelector('img, body script')")

    await page.reload()
    for selector in (None, "td a[href*=reason]", "td a", f"text={agent.id}", "text=turn 3"):
        if selector:
            await page.locator(selector).first.click()
        assert await is_inert()
        assert "<img src=x" in await page.inner_text("main")
    assert (await page.inner_text("[aria-label=Conversation]")).count(MARKUP) >= 3
    both = urlencode({"group": MARKUP, "session": [agent.id, lost.id]}, doseq=True)
    for address in (
        "tasks",
        "figures?by=task",
        "figures",
        "time",
        f"figures?{urlencode({'by': 'metadata.' + MARKUP})}",
        f"compare?{both}",
        f"groups?{urlencode({'task': MARKUP})}",
    ):
        await page.goto(f"/ui/{address}")
        assert await is_inert()
        assert "<img src=x" in await page.inner_text("main")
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


class LongEpisode:
    """An agent whose turns have 150 tokens each, so that 50 of them fill two pages of tokens."""

    def __init__(self, agent):
        self.agent = agent
        self.history = [user("Begin.")]
        self.steps = 0

    async def play(self, steps):
        for _ in range(steps):
            self.steps += 1
            self.agent.rig.engine.say(f"Step {self.steps}.\n" + call())
            reply = await self.agent.chat(self.history, tools=TOOLS)
            self.history += [reply, *results(reply, "a line of output\n" * 22)]

    async def delegate(self):
        self.agent.rig.engine.say("I am the sub-agent.")
        await self.agent.chat([user("Look around.")], tools=TOOLS, headers={"x-tokentape-purpose": "subagent"})


IS_IN_VIEW = """element => {
    const [own, pane] = [element, element.closest('.pane')].map(each => each.getBoundingClientRect());
    return own.top >= Math.max(0, pane.top) && own.top < Math.min(innerHeight, pane.bottom);
}"""
PLACE = """() => ({
    scrolls: [...document.querySelectorAll('.pane')].map(pane => Math.round(pane.scrollTop)),
    focus: document.activeElement.id,
    colour: document.querySelector('[name=colour]:checked').value,
    token: document.querySelector('output').textContent,
})"""


def reply(page, step):
    return page.locator("#conversation .text", has_text=f"Step {step}.")


async def test_a_long_session_is_followed_past_a_sub_agent_a_fork_and_a_late_reward(rig, page):
    episode = LongEpisode(await rig.session())
    await page.goto(f"/ui/sessions/{episode.agent.id}")

    async def shows_the_newest():
        last = rig.engine.log[-1]
        assert await reply(page, episode.steps).evaluate(IS_IN_VIEW)
        assert await page.locator(f"#t{len(last.prompt) + len(last.ids) - 1}").evaluate(IS_IN_VIEW)
        assert await page.locator("#turns .chosen").evaluate(IS_IN_VIEW)

    for steps in (2, 28, 22):
        await episode.play(steps)
        await shows_the_newest()
    assert len(rig.engine.log[-1].prompt) > 7000

    await episode.delegate()
    await page.get_by_role("heading", name="Sub-agents").wait_for()
    assert await reply(page, 52).evaluate(IS_IN_VIEW)
    assert await page.inner_text("#purpose") == "main"

    episode.history[10] = episode.history[10] | {"content": "(elided)"}
    await episode.play(1)
    await shows_the_newest()

    await rig.control("/policy/pause")
    await page.get_by_text("The gateway is paused").wait_for()
    await episode.agent.finish()
    await page.locator("h1 .completed").wait_for()
    await episode.agent.finish(reward=0.75)
    await page.locator("#reward", has_text="0.75").wait_for()
    await shows_the_newest()

    await page.get_by_role("link", name="turn 54").click()
    await page.locator(".picked").wait_for()
    assert await page.locator(".fork del").first.evaluate(IS_IN_VIEW)


async def test_a_reader_who_scrolls_back_in_a_live_session_is_left_there_even_by_a_fork(rig, page):
    episode = LongEpisode(await rig.session())
    await episode.play(40)
    await page.goto(f"/ui/sessions/{episode.agent.id}")
    await reply(page, 20).scroll_into_view_if_needed()
    before = await reply(page, 20).bounding_box()
    await episode.play(40)
    await page.get_by_role("link", name="turn 80").wait_for()
    assert await reply(page, 20).bounding_box() == pytest.approx(before, abs=1)

    episode.history[2] = episode.history[2] | {"content": "(elided)"}
    await episode.play(1)
    await page.get_by_role("link", name="turn 81").wait_for()
    assert await reply(page, 20).bounding_box() == pytest.approx(before, abs=1)
    await page.get_by_role("link", name="follow the newest").click()
    assert await reply(page, 81).evaluate(IS_IN_VIEW)


@pytest.mark.parametrize("selected", ["#conversation .trained .text >> nth=-2", "#tokens .m >> nth=-4"])
async def test_selected_text_stays_selected_while_turns_arrive(rig, page, selected):
    episode = LongEpisode(await rig.session())
    await episode.play(30)
    await page.goto(f"/ui/sessions/{episode.agent.id}")
    await page.locator(selected).select_text()
    text = await page.evaluate("getSelection().toString()")
    for turns in (31, 70):
        await episode.play(turns - episode.steps)
        await page.get_by_role("link", name=f"turn {turns}").wait_for()
        assert await page.evaluate("getSelection().toString()") == text != ""


async def test_a_follower_is_told_of_a_stop_and_goes_on_after_the_restart_without_signing_in(page, tmp_path):
    async with quick_rig(tmp_path / "other", admin_key="other") as first:
        episode = LongEpisode(await first.session())
        await episode.play(30)
        await page.goto(f"{first.url}/ui/sessions/{episode.agent.id}")
        await page.locator("input:focus").press_sequentially("other\n")
        await page.get_by_text("following").wait_for()
    await page.get_by_text("The server doesn't answer").wait_for()
    assert not await page.get_by_text("following").is_visible()
    assert await reply(page, 30).evaluate(IS_IN_VIEW)

    async with quick_rig(tmp_path / "other", admin_key="other", port=urlsplit(first.url).port) as episode.agent.rig:
        await page.get_by_text("following").wait_for()
        await episode.play(3)
        assert await reply(page, 33).evaluate(IS_IN_VIEW)
        assert not await page.get_by_role("status").filter(has_text="answer").count()


async def test_a_chosen_turn_is_kept_through_new_turns_reload_back_and_sign_in(rig, page):
    episode = LongEpisode(await rig.session())
    await episode.play(50)
    await page.goto(f"/ui/sessions/{episode.agent.id}")
    await page.get_by_label("logprob", exact=True).check()
    await page.get_by_role("link", name="turn 37").press("Enter")
    first_token = f"#{len(rig.engine.log[36].prompt)} "

    async def shows_turn_37():
        await page.locator("output", has_text=first_token).wait_for()
        assert await reply(page, 37).evaluate(IS_IN_VIEW)
        assert await page.locator(".picked").evaluate(IS_IN_VIEW)
        return await page.evaluate(PLACE)

    await page.mouse.move(0, 0)
    landed = await shows_turn_37()
    assert (landed["colour"], await page.evaluate("document.activeElement.innerText")) == ("logprob", "turn 37")
    await page.locator("#conversation").evaluate("pane => { pane.scrollTop -= 45; pane.focus(); }")
    moved = await shows_turn_37()
    assert moved != landed

    await episode.delegate()
    await episode.play(2)
    await page.get_by_role("link", name="turn 53").wait_for()
    assert await shows_turn_37() == moved
    await page.reload()
    assert await shows_turn_37() == moved
    await page.goto("/ui/groups")
    await page.go_back()
    assert await shows_turn_37() == moved

    address = page.url
    await page.context.clear_cookies()
    await page.goto(address)
    await page.get_by_label("Admin key").fill("k")
    await page.keyboard.press("Enter")
    signed_in = await shows_turn_37()
    assert (page.url, signed_in["colour"], signed_in["focus"]) == (address, "logprob", landed["focus"])


async def test_no_page_overflows_or_breaks_a_word_on_a_phone(rig, page):
    await record_a_group(rig)
    await page.set_viewport_size({"width": 390, "height": 800})
    broken_words = """() => {
        const texts = document.createTreeWalker(document.querySelector('main'), NodeFilter.SHOW_TEXT);
        const broken = [];
        while (texts.nextNode()) {
            if (texts.currentNode.parentElement.closest('.tokens, svg')) continue;
            for (const word of texts.currentNode.data.matchAll(/\\w+/g)) {
                const range = new Range();
                range.setStart(texts.currentNode, word.index);
                range.setEnd(texts.currentNode, word.index + word[0].length);
                if (range.getClientRects().length > 1) broken.push(word[0]);
            }
        }
        return broken;
    }"""
    for path in (
        "",
        "/figures",
        "/tasks",
        "/groups",
        "/group?name=g",
        "/compare?group=g",
        "/sessions/forked",
        "/sessions/lost",
    ):
        await page.goto(f"/ui{path}")
        assert (await page.evaluate("document.documentElement.scrollWidth"), await page.evaluate(broken_words)) == (
            390,
            [],
        )
