"""What the pages say. test_browser.py has how they behave."""

import asyncio
import html
import re
import shutil
import sqlite3
from contextlib import closing

import httpx
import pytest

from recorder.session import Tally
from recorder.store.writer import ShardWriter
from recorder.terms import Outcome
from tests.support.models import ROOT
from tests.support.pages import words
from tests.support.processes import tokentape
from tests.support.records import record
from tests.support.rig import TOOLS, call, results, user
from tests.support.stores import record_a_group
from tokentape.figures import telling_apart
from tokentape.viewer import running_viewer
from tokentape.viewer.charts import Chart
from trainer_bridge import Recorder

HELLO = user("Hello.")


async def test_a_group_shows_advantages_and_who_is_isolated(rig):
    assert "Nothing has been recorded yet" in words(await rig.http.get("/ui"))
    await record_a_group(rig)
    text = words(await rig.http.get("/ui/group", params={"name": "g"}))
    assert "forked completed 1 +0.707 3 2" in text
    assert "lost aborted no sandbox – isolated: aborted" in text
    overview = words(await rig.http.get("/ui"))
    assert all(each in overview for each in ("version 1: train 0.5", "no sandbox 1", "changed_message 1", "33% of"))


async def test_a_group_has_three_decimals_and_no_trained_tokens_for_a_member_without_a_reward(rig):
    for name, reward in (("a", 12.3456), ("b", 12.3456), ("c", 0), ("d", None)):
        await play(rig, name, {"reward": reward}, group="g")
    text = words(await rig.http.get("/ui/group?name=g"))
    assert "b completed 12.346 +0.577 1 1 3 1 c completed 0 -1.155 1 1 3 1" in text
    assert "d completed – isolated: no reward 1 1 – 1" in text


async def test_tokens_spell_the_stream_with_their_own_figures(rig, agent):
    rig.engine.say("A 🦜.")
    await agent.chat([HELLO])
    call, page = rig.engine.log[0], (await rig.http.get(f"/ui/sessions/{agent.id}")).text
    tokens = re.findall(r'<span id="t\d+" class="(.*?)" title=".*?id (\d+) · (.*?)">(.*?)</span>', page, re.DOTALL)
    assert [int(token_id) for _, token_id, _, _ in tokens] == call.prompt + call.ids
    assert (
        re.sub("[↵·]", "", html.unescape("".join(text for *_, text in tokens)))
        == rig.engine.prompt_text() + "A 🦜.<|im_end|>"
    )
    assert (tokens[-1][0], tokens[-1][2]) == ("c m p0 v0", f"trained · logprob {call.logprobs[-1]:.4g} · version 1")


@pytest.mark.slow
async def test_paging_shows_each_group_once_over_several_shards_without_a_gateway(tmp_path):
    writers = [ShardWriter(tmp_path), ShardWriter(tmp_path)]
    for n in range(300):
        outcome = Outcome.ABORTED if n == 7 else Outcome.OPEN
        await writers[n % 2].create(record(f"s{n}", created_at=n, group=f"g{n % 99}", outcome=outcome))
    async with running_viewer(tmp_path, "127.0.0.1", 0, None) as url, httpx.AsyncClient(trust_env=False) as http:

        async def names(query):
            page = (await http.get(f"{url}/ui/groups{html.unescape(query)}")).text
            following = re.search(r'rel="next" href="(.*?)"', page)
            return re.findall(r"name=(g\d+)", page) + (await names(following[1]) if following else [])

        assert await names("") == [f"g{n % 99}" for n in range(299, 200, -1)]
        assert await names("?outcome=aborted") == ["g7"]
        assert await names("?task=%27+OR+1") == []
        assert (await http.get(f"{url}/ui", headers={"Host": "evil.invalid"})).status_code == 403
    for writer in writers:
        await writer.close()


async def test_the_pages_are_behind_the_admin_key_and_their_cookie_opens_nothing_else(start, monkeypatch):
    rig = await start(admin_key="k")
    agent = await rig.session()
    async with httpx.AsyncClient(base_url=rig.url, trust_env=False) as http:
        for path in (
            "",
            "/tasks",
            "/compare?group=g",
            "/groups",
            "/search?text=a",
            "/group?name=g",
            f"/sessions/{agent.id}",
            f"/sessions/{agent.id}/stamp",
        ):
            assert (await http.get(f"/ui{path}", headers={"x-api-key": agent.key})).status_code == 401
        assert (await http.post("/ui/tags", data={"name": "a", "text": "a"})).status_code == 401
        assert (await http.post("/ui/sign-in", data={"key": "wrong"})).status_code == 401
        signed_in = await http.post("/ui/sign-in", data={"key": "k", "wanted": "https://evil.invalid"})
        assert (signed_in.headers["location"], (await http.get("/ui")).status_code) == ("/ui", 200)
        cookie = {"Cookie": signed_in.headers["set-cookie"].partition(";")[0]}
        assert (await http.get("/sessions", headers=cookie)).status_code == 401
        http.cookies.clear()
        assert (await http.get("/ui", headers=cookie)).status_code == 200
        assert (await http.get("/ui", headers={"Cookie": cookie["Cookie"].replace("=1", "=2")})).status_code == 401
        monkeypatch.setattr("tokentape.viewer.pages._SIGN_IN_SECONDS", -1)
        assert (await http.get("/ui", headers=cookie)).status_code == 401


@pytest.mark.slow
async def test_the_viewer_says_what_is_missing_or_damaged(rig, agent, tmp_path):
    await agent.chat([HELLO])
    assert (await rig.http.get("/ui/sessions/nobody")).status_code == 404
    with closing(sqlite3.connect(rig.store / "shard-000.sqlite")) as db, db:
        db.execute("UPDATE turns SET start = 1")
    assert "is damaged" in words(await rig.http.get(f"/ui/sessions/{agent.id}"))
    assert "There is no store" in tokentape("view", tmp_path / "nothing").stderr


@pytest.mark.parametrize("values", [[0], [None], [-3, 0.02], [1e30, 1], [1e-9], [5e-324]])
def test_a_chart_holds_any_values(values):
    chart = Chart("", ["v"] * len(values), {"a": values})
    assert all(chart.y(chart.ticks[-1]) <= mark.y <= chart.y(chart.ticks[0]) for mark in chart.marks("a"))
    assert 2 <= len(chart.ticks) <= 7


async def play(rig, name=None, finish=None, **settings):
    agent = await rig.session(id=name, **settings)
    await agent.chat([HELLO])
    await agent.finish(**finish or {"reward": 1})
    return agent


async def test_rewards_that_differ_are_written_differently_on_every_page(rig):
    for name, reward in zip("abc", (1.00004, 1.00001, 0.999996), strict=True):
        await play(rig, name, {"reward": reward, "rewards": {"<tests>": reward + 1}}, group="g")
    assert "1.00004 1.00001 0.999996" in words(await rig.http.get("/ui/groups"))
    group = words(await rig.http.get("/ui/group?name=g"))
    assert re.search(r"Advantage <tests> Turns .* a completed 1.00004 \S+ 2.00004 .* 1.00001 .* 0.999996", group)
    assert "reward 1.00001 reward: <tests> 2.00001" in words(await rig.http.get("/ui/sessions/b"))


@pytest.mark.parametrize(
    ("values", "written"),
    [
        ([1.004, 1.001, 0.9996], ["1.004", "1.001", "0.9996"]),
        ([25_000.25, 25_000.5, -0.0, None], ["25,000.25", "25,000.5", "0", "–"]),
        ([12.3456, -1.1547, 0.57736], ["12.346", "-1.155", "0.5774"]),
        ([0.1 + 0.2, 0.3, 0.7], ["0.3", "0.3", "0.7"]),
        ([1e30, 1e-30, 2 / 3, 2 / 3], ["1e+30", "1e-30", "0.6667", "0.6667"]),
    ],
)
def test_numbers_get_as_many_digits_as_tell_them_apart(values, written):
    assert list(map(telling_apart(values), values)) == written


async def test_sessions_that_sampled_nothing_are_drawn_at_their_time_and_counted_as_one_cause(tmp_path):
    writer = ShardWriter(tmp_path)
    for version in range(130):
        tally = Tally(1, 1, 5, 9, {"stop": 1}, (str(version),))
        await writer.create(record(f"s{version}", created_at=version, outcome=Outcome.COMPLETED, tally=tally))
    for n in range(30):
        reason = f"TimeoutError: sandbox sb-{n:04}"
        await writer.create(record(f"t{n}", created_at=4.5, outcome=Outcome.ABORTED, reason=reason, tally=Tally()))
    await writer.create(record("other", created_at=4.5, outcome=Outcome.ABORTED, reason="exit status 3"))
    await writer.close()
    async with running_viewer(tmp_path, "127.0.0.1", 0, None) as url, httpx.AsyncClient(trust_env=False) as http:
        page = await http.get(f"{url}/ui")
        assert re.findall(r"version (\S+): aborted ([1-9]\d*)", page.text) == [("3–5", "31")]
        assert "Aborts 31 in all TimeoutError: sandbox sb-… 30 exit status 3 1" in words(page)
        link = html.unescape(re.search(r'href="([^"]*)">TimeoutError', page.text)[1])
        assert len(re.findall("<mark>t", (await http.get(url + link)).text)) == 30


async def test_aborts_are_told_apart_by_their_exception_and_not_by_random_names(rig):
    traceback = 'Traceback (most recent call last):\n  File "agent.py", line 3\n'
    names = ["tmpab_cdxyz/deadbeef", "tmpqrstuvwx/12ab34cd"]
    for reason in (f"{traceback}KeyError: 'k'", f"{traceback}OSError: full", *(f"no /tmp/{name}" for name in names)):
        await (await rig.session()).finish(outcome="aborted", reason=reason)
    overview = words(await rig.http.get("/ui"))
    assert all(each in overview for each in ("no /tmp/…/… 2", "KeyError: 'k' 1", "OSError: full 1"))


@pytest.mark.parametrize(
    "query", [{"reason": " SB-17"}, {"reason": "timeouterror: …is "}, {"outcome": "aborted", "version": 1, "task": ""}]
)
async def test_a_filter_takes_any_case_spacing_and_part_of_a_reason_and_marks_the_session(rig, query):
    await play(rig, "fine", group="g")
    ending = {"outcome": "aborted", "reason": "TimeoutError: sandbox sb-17 is gone"}
    await play(rig, "lost", ending, group="g", task="été-[2]")
    await play(rig, "unrelated", group="h", task="été-2")
    page = await rig.http.get("/ui/groups", params=query)
    assert (re.findall("<mark>(.*?)<", page.text), re.findall(r"name=(\w+)", page.text)) == (["lost"], ["g"])


async def test_a_session_that_failed_on_its_first_turn_shows_all_that_is_known(rig):
    reason = "x" * 900 + " the end of it"
    agent = await rig.session(metadata={"note": "a < b"}, sampling={"temperature": 0.7})
    await agent.finish(outcome="aborted", reason=reason)
    text = words(await rig.http.get(f"/ui/sessions/{agent.id}"))
    assert all(each in text for each in (reason, '"note": "a < b"', '"temperature": 0.7'))


@pytest.mark.parametrize(
    ("settings", "finish", "why"),
    [
        ({}, {"outcome": "aborted"}, "aborted"),
        ({"split": "eval"}, {"reward": 1}, "evaluation"),
        ({}, {"reason": "unscored"}, "no reward"),
        ({"policy_models": ["another"]}, {"reward": 1}, "helper"),
    ],
)
async def test_tokens_that_no_trainer_gets_are_never_called_trained(rig, settings, finish, why):
    agent = await play(rig, finish=finish, **settings)
    page = await rig.http.get(f"/ui/sessions/{agent.id}")
    assert set(re.findall(r"id \d+ · ([^·]*) · logprob", page.text)) == {f"not trained: {why}"}
    assert not re.search(r'id="t\d+" class="(c )?m ', page.text)


async def test_the_main_stream_is_the_default_and_links_name_turns(rig, agent):
    await agent.chat([user("A title, please.")])
    rig.engine.say(call(), "Main goes on.", "The sub-agent.", "An unlabelled sub-agent.")
    reply = await agent.chat([HELLO], tools=TOOLS)
    second = (await agent.post(messages=[HELLO, reply, *results(reply)], tools=TOOLS)).json()["id"]
    await agent.chat([user("Look around.")], tools=TOOLS, headers={"x-tokentape-purpose": "subagent"})
    await agent.chat([user("Search.")], tools=[{"type": "function", "function": {"name": "grep"}}])
    turns = (await agent.trajectory())["turns"]
    await agent.finish(reward=1, untrained=[second])

    async def text(**view):
        return words(await rig.http.get(f"/ui/sessions/{agent.id}", params=view))

    default = await text()
    assert re.search(
        "Main stream 1 · 2 turns.* stream 2 · 1 turn.* Sub-agents stream 1 .* Side calls stream 1", default
    )
    assert "turn 3 · not trained: marked untrained Main goes on." in default
    assert "Main goes on." in await text(turn=second)
    for view in ({"turn": turns[3]["id"]}, {"via": turns[3]["id"], "at": 5}, {"turn": "last", "via": turns[3]["id"]}):
        assert re.search("Conversation subagent .* Look around. assistant · turn 4 The sub", await text(**view))
    assert "has no turn 'nope'" in await text(turn="nope")


async def test_evaluation_tasks_feeds_and_unwhole_groups_are_shown_apart_from_training(rig):
    await rig.http.put("/feeds/trainer", json={"ahead": 7})
    for name, reward in (("a", 0), ("b", 0.5)):
        await play(rig, name, {"reward": reward, "rewards": {"style": 2}}, group="g", group_size=2, task="t")
    await play(rig, "c", {"reward": 9, "rewards": {"style": 4}}, group="g2", split="eval", task="t")
    for group in ("given-up", "waiting"):
        await play(rig, f"quick-{group}", {"reward": 99, "rewards": {"style": 99}}, group=group, group_size=2, task="t")
    await play(rig, "d", {"interrupted": True}, group="given-up", group_size=2, task="t")

    overview = words(await rig.http.get("/ui"))
    for expected in (
        "mean reward 0.25 ",
        "none 1 9 @1 1 1 1 0",
        "Groups that are incomplete 1 Groups that are filling 1",
        "trainer 1 2 7",
    ):
        assert expected in overview
    assert re.search("Mean reward .* train 0.25 .* eval 9 .* Reward: style .* train 2 .* eval 4", overview)
    assert "t 0 of 2 0.25 1 1 of 1 9 0" in words(await rig.http.get("/ui/tasks?order=eval"))
    for query, names in (
        ("group_state=incomplete", ["given-up"]),
        ("task=t", ["given-up", "waiting", "g2", "g"]),
        ("split=eval", ["g2"]),
    ):
        assert re.findall(r"name=([\w-]+)", (await rig.http.get(f"/ui/groups?{query}")).text) == names
    assert "given up before all 2 had ended" in words(await rig.http.get("/ui/group?name=given-up"))
    assert "evaluation: not trained" in words(await rig.http.get("/ui/group?name=g2"))


async def test_every_page_says_when_the_gateway_is_paused_or_has_no_engine(rig, agent):
    async def notices(url):
        pages = [await rig.http.get(f"{url}/ui{path}") for path in ("", "/groups", f"/sessions/{agent.id}")]
        return {" ".join(re.findall('class="notice"[^>]*>(.*?)<', page.text)) for page in pages}

    assert await notices(rig.url) == {""}
    await rig.control("/policy/pause")
    assert ["paused" in notice for notice in await notices(rig.url)] == [True]
    async with running_viewer(rig.store, "127.0.0.1", 0, None) as url:
        assert ["paused" in notice for notice in await notices(url)] == [True]
    await rig.control("/policy/resume")
    (await rig.http.delete("/engines", params={"url": rig.engine.url})).raise_for_status()
    assert ["engine" in notice for notice in await notices(rig.url)] == [True]


async def test_members_are_read_side_by_side_from_where_they_first_differ(rig):
    for name, reward, ending in (("worse", 0, "<b>No idea."), ("better", 1, "It is 5.")):
        agent = await rig.session(id=name, group="g")
        rig.engine.say(call(), ending)
        opening = [{"role": "system", "content": f"You work in /tmp/{name}."}, HELLO]
        reply = await agent.chat(opening, tools=TOOLS)
        await agent.chat([*opening, reply, *results(reply, "five")], tools=TOOLS)
        await agent.finish(reward=reward)
    text = words(await rig.http.get("/ui/compare?group=g"))
    assert re.search(
        "message 5.* openings differ.* tool five better .* worse .* turn 2 It is 5. .* turn 2 <b>No idea.$", text
    )
    assert "Hello." not in text
    assert "don't differ" in words(await rig.http.get("/ui/compare?group=g&session=worse"))
    assert (await rig.http.get("/ui/compare?group=g&session=stranger")).status_code == 404


async def test_members_stay_level_side_by_side_when_their_harness_forks(rig):
    for name, reward, second, forks in (("worse", 0, "Left.", True), ("better", 1, "Right.", False)):
        agent = await rig.session(id=name, group="g")
        rig.engine.say("First.", second, "Done.")
        history = [HELLO]
        for minute in range(3):
            system = {"role": "system", "content": f"It is 12:0{minute * forks}."}
            history += [await agent.chat([system, *history]), user("Go on.")]
        await agent.finish(reward=reward)
    text = words(await rig.http.get("/ui/compare?group=g"))
    assert re.search(
        "which is message 5.* turn 2 Right. .* turn 2 Left. .* turn 3 Done. .* As in the first column.$", text
    )


@pytest.mark.parametrize("by_the_gateway", [False, True])
async def test_members_that_are_compacted_to_one_summary_part_where_they_differed(start, by_the_gateway):
    rig = await start(engine_context=1000)
    for name, second in (("worse", "Left."), ("better", "Right.")):
        rules = {"compaction": {"threshold": 500, "keep_steps": 0}} if by_the_gateway else {}
        agent, history = await rig.session(id=name, group="g", **rules), [HELLO]
        rig.engine.say("First.", second, "The gist.", "Done.")
        for result in ("Go on.", " word" * 500):
            history += [await agent.chat(history), user(result)]
        if not by_the_gateway:
            history = [user((await agent.chat([*history, user("Sum up.")]))["content"])]
        assert (await agent.chat(history))["content"] == "Done."
        assert len(await agent.origins()) == 2
        await agent.finish(reward=int(name == "better"))
    text = words(await rig.http.get("/ui/compare?group=g"))
    assert re.search("which is message 4.* turn 2 Right. .* turn 2 Left. .* Done.", text)


async def test_an_unlabelled_sub_agent_with_the_same_tools_is_neither_the_main_stream_nor_an_edit(rig, agent):
    rig.engine.say("Main.", "Started again.", "Helping.")
    for system in ("You mend bugs, and it is 12:00.", "You mend bugs, and it is 12:01.", "Search the files."):
        await agent.chat([{"role": "system", "content": system}, HELLO], tools=TOOLS)
    assert "Started again." in words(await rig.http.get(f"/ui/sessions/{agent.id}"))
    assert "Fork (" not in words(await rig.http.get(f"/ui/sessions/{agent.id}?turn=3"))


@pytest.mark.parametrize(
    ("path", "status"), [("sessions", 200), ("groups/", 200), ("nothing", 404), ("sessions/s?at=-1", 400)]
)
async def test_a_mistyped_address_gets_a_page(rig, path, status):
    page = await rig.http.get(f"/ui/{path}", follow_redirects=True)
    assert (page.status_code, page.headers["content-type"].partition(";")[0]) == (status, "text/html")


async def test_every_page_shows_a_store_of_the_first_release(tmp_path):
    store = shutil.copytree(ROOT / "tests/stores/format-1/tape", tmp_path / "tape")
    async with running_viewer(store, "127.0.0.1", 0, None) as url, httpx.AsyncClient(trust_env=False) as http:
        for path in ("", "/tasks", "/search?text=FORK&split=train", "/compare?group=g", "/sessions/forked"):
            page = (await http.get(f"{url}/ui{path}")).raise_for_status()
            assert "forked" in page.text or path in ("", "/tasks")


@pytest.mark.parametrize(("group", "other_group"), [("g", None), ("a\0b", "a")])
async def test_mean_rewards_wait_for_the_open_members_of_a_group_without_a_size(rig, group, other_group):
    quick, slow = [await rig.session(group=group, task="t") for _ in range(2)]
    alone = await rig.session(group=other_group, task="t")
    for agent in (quick, slow, alone):
        await agent.chat([user("Hello.")])
    await quick.finish(reward=9, rewards={"style": 9})
    await alone.finish(reward=3, rewards={"style": 1})
    assert re.search("mean reward 3 .* Reward: style .* train 1 ", words(await rig.http.get("/ui")))
    assert " t 1 of 1 3 " in words(await rig.http.get("/ui/tasks"))
    await slow.finish(reward=0, rewards={"style": 5})
    assert re.search("mean reward 4 .* Reward: style .* train 5 ", words(await rig.http.get("/ui")))
    assert " t 2 of 3 4 " in words(await rig.http.get("/ui/tasks"))


async def test_a_search_is_paged_narrowed_and_finds_the_same_while_the_index_is_behind(tmp_path, monkeypatch):
    monkeypatch.setattr("recorder.search.index.Index.catch_up", lambda *_, **__: False)
    writer = ShardWriter(tmp_path)
    sessions = [record(f"s{n}", created_at=n // 4, task=f"needle {n % 2}", outcome=Outcome.ABORTED) for n in range(120)]
    await asyncio.gather(*map(writer.create, sessions))
    await writer.close()
    async with running_viewer(tmp_path, "127.0.0.1", 0, None) as url, httpx.AsyncClient(trust_env=False) as http:

        async def pages(query):
            page = (await http.get(f"{url}/ui/search{html.unescape(query)}")).text
            following = re.search(r'rel="next" href="(.*?)"', page)
            return [re.findall(r">s(\d+)</a>", page), *(await pages(following[1]) if following else [])]

        found = await pages("?text=NEEDLE")
        assert (list(map(len, found)), len(set().union(*found))) == ([52, 52, 16], 120)
        assert {int(n) % 2 for page in await pages("?text=needle&task=needle+1&outcome=") for n in page} == {1}
        assert "is being built" in (await http.get(f"{url}/ui/search?text=a")).text
        assert "RE2" in (await http.get(f"{url}/ui/search?text=(&regex=on")).text
        (tmp_path / "tags.json").write_text("{")
        assert "The tags can't be drawn. tags.json is damaged" in words(await http.get(f"{url}/ui"))
        (tmp_path / "tags.json").unlink()
        form = {"name": "a", "text": "a"}
        refused = await http.post(f"{url}/ui/tags", data=form, headers={"Origin": "https://evil.invalid"})
        assert (refused.status_code, (tmp_path / "tags.json").exists()) == (403, False)


async def test_without_an_admin_key_the_pages_keep_an_open_sessions_metadata_and_helpers_from_its_policy(rig):
    settings = {"metadata": {"answer": "it is 42"}, "policy_models": ["policy"]}
    async with Recorder.connect(rig.url) as recorder, recorder.session(**settings) as session:
        request = {"model": "judge", "messages": [user("Say whether it is 42.")]}
        key = {"Authorization": f"Bearer {session.api_key}"}
        (await rig.http.post(f"{session.base_url}/chat/completions", json=request, headers=key)).raise_for_status()
        assert "No session has it" in words(await rig.http.get("/ui/search?text=it+is+4"))
        own = {"model": "policy", "messages": [user("Hello.")]}
        (await rig.http.post(f"{session.base_url}/chat/completions", json=own, headers=key)).raise_for_status()
        for place, status in {"": 200, "?turn=1": 404, "?turn=2": 200}.items():
            page = await rig.http.get(f"/ui/sessions/{session.id}{place}")
            assert (page.status_code, "is 42" in words(page)) == (status, False)
        session.reward = 1
    assert "whether it is 42" in words(await rig.http.get(f"/ui/sessions/{session.id}?turn=1"))
    assert "No session has it" in words(await rig.http.get("/ui/search?text=whether&in=read,wrote"))
    assert "turn 1 helper" in words(await rig.http.get("/ui/search?text=whether"))
    assert "42" in words(await rig.http.get("/ui/search?text=it+is"))
