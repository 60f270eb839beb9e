"""What the pages say. test_browser.py has how they behave."""

import html
import re
import sqlite3
from contextlib import closing

import httpx
import pytest

from recorder.store.writer import ShardWriter
from recorder.terms import Outcome
from tests.support.processes import tokentape
from tests.support.records import record
from tests.support.rig import TOOLS, assistant, user
from tests.support.stores import record_a_group
from tokentape.viewer import running_viewer
from tokentape.viewer.charts import Chart

HELLO = user("Hello.")


def words(response):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", response.text)).split())


async def test_a_group_shows_advantages_and_who_is_isolated(rig):
    assert "Nothing has been recorded yet" in words(await rig.http.get("/ui"))
    await record_a_group(rig)
    text = words(await rig.http.get("/ui/group", params={"name": "g"}))
    assert "forked completed 1 +0.707 3 2" in text
    assert "lost aborted no sandbox – isolated: aborted" in text
    overview = words(await rig.http.get("/ui"))
    assert all(each in overview for each in ("version 1: reward 0.5", "no sandbox 1", "changed_message 1", "33% of"))


@pytest.mark.parametrize(
    ("second", "place", "marked"),
    [
        ({"messages": [HELLO, assistant("The blue one."), HELLO]}, "assistant message", ["red", "blue"]),
        ({"messages": [HELLO]}, "assistant message", ["The red one", "Done"]),
        ({"messages": [user("Hullo.")]}, "user message", ["Hello", "Hullo"]),
        ({"messages": [HELLO], "tools": TOOLS}, "tools", None),
    ],
)
async def test_the_viewer_shows_where_a_fork_differs(rig, agent, second, place, marked):
    rig.engine.say("The red one.")
    await agent.chat([HELLO])
    await agent.chat(**second)
    page = await rig.http.get(f"/ui/sessions/{agent.id}", params={"stream": 1})
    assert f"the {place}, against turn 1" in words(page)
    assert marked in (None, re.findall(r"<(?:del|ins)>(.*?)</", page.text))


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
        assert await names("?outcome=aborted") == await names("?text=g7+") == ["g7"]
        assert await names("?text=%27+OR+1") == []
        assert (await http.get(f"{url}/ui", headers={"Host": "evil.invalid"})).status_code == 403
    for writer in writers:
        await writer.close()


async def test_the_pages_are_behind_the_admin_key_and_their_cookie_opens_nothing_else(start):
    rig = await start(admin_key="k")
    agent = await rig.session()
    async with httpx.AsyncClient(base_url=rig.url, trust_env=False) as http:
        for path in ("", "/groups", "/group?name=g", f"/sessions/{agent.id}", f"/sessions/{agent.id}/stamp"):
            assert (await http.get(f"/ui{path}", headers={"x-api-key": agent.key})).status_code == 401
        assert (await http.post("/ui/sign-in", data={"key": "wrong"})).status_code == 401
        signed_in = await http.post("/ui/sign-in", data={"key": "k", "wanted": "https://evil.invalid"})
        assert (signed_in.headers["location"], (await http.get("/ui")).status_code) == ("/ui", 200)
        cookie = {"Cookie": signed_in.headers["set-cookie"].partition(";")[0]}
        assert (await http.get("/sessions", headers=cookie)).status_code == 401


@pytest.mark.slow
async def test_the_viewer_says_what_is_missing_or_damaged(rig, agent, tmp_path):
    await agent.chat([HELLO])
    assert (await rig.http.get("/ui/sessions/nobody")).status_code == 404
    with closing(sqlite3.connect(rig.store / "shard-000.sqlite")) as db, db:
        db.execute("UPDATE turns SET start = 1")
    assert "is damaged" in words(await rig.http.get(f"/ui/sessions/{agent.id}"))
    assert "There is no store" in tokentape("view", tmp_path / "nothing").stderr


@pytest.mark.parametrize("values", [[0], [None], [-3, 0.02], [1e30, 1], [1e-9]])
def test_a_chart_holds_any_values(values):
    chart = Chart("", ["v"] * len(values), {"a": values})
    assert all(chart.y(chart.ticks[-1]) <= mark.y <= chart.y(chart.ticks[0]) for mark in chart.marks("a"))
    assert 2 <= len(chart.ticks) <= 7
