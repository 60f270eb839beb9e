"""Images in the viewer: in the conversation, at their own address, and folded among the tokens."""

import re

import httpx

from recorder.messages import digest_of
from tests.support.models import qwen3
from tests.support.stored_images import BLUE, GREEN, RED, store_with_images
from tokentape.viewer.session import TOKENS_A_PAGE


async def viewing(start, tmp_path, run=3, **settings):
    await store_with_images(tmp_path / "tape", qwen3().digest, run)
    return await start(model=qwen3(), **settings)


async def test_each_image_stands_between_its_words_and_a_fork_names_the_one_that_changed(start, tmp_path):
    rig = await viewing(start, tmp_path)
    page = await rig.http.get("/ui/sessions/seeing", params={"turn": 3})
    assert re.search(r">Is </div>\s*<a [^>]*><img [^>]*></a>\s*<div[^>]*> red\?<", page.text)
    assert "img-src 'self'" in page.headers["content-security-policy"]
    files = [await rig.http.get(address) for address in re.findall(r'<img src="(.*?)"', page.text)]
    assert [(file.content, file.headers["content-type"]) for file in files] == [
        (RED, "image/png"),
        (GREEN, "image/png"),
    ]
    assert re.findall(r"<(?:del|ins)>(.*?)</", page.text) == [digest_of(BLUE)[:12], digest_of(GREEN)[:12]]


async def test_a_run_is_one_token_on_each_page_that_it_touches(start, tmp_path):
    rig = await viewing(start, tmp_path, run=TOKENS_A_PAGE)

    async def tokens(at):
        page = (await rig.http.get("/ui/sessions/seeing", params={"via": 2, "at": at})).text
        return [(int(position), kind == "i") for position, kind in re.findall(r'id="t(\d+)" class="(.*?)"', page)], page

    first, page = await tokens(0)
    assert first == [(0, False), (1, True)]
    assert "image 40×30 · 4,000 tokens" in page
    assert "0 to 4,000 of 4,010" in page
    second, _ = await tokens(TOKENS_A_PAGE)
    assert [position for position, _ in second] == [1, 4001, 4002, 4003, 4004, 4005, 4007, 4008, 4009]
    assert [position for position, is_image in second if is_image] == [1, 4005]


async def test_an_image_is_behind_the_admin_key_and_belongs_to_its_session(start, tmp_path):
    rig = await viewing(start, tmp_path, admin_key="k")
    async with httpx.AsyncClient(base_url=rig.url, trust_env=False) as http:
        assert (await http.get(f"/ui/sessions/seeing/images/{digest_of(RED)}")).status_code == 401
        await http.post("/ui/sign-in", data={"key": "k"})
        assert (await http.get(f"/ui/sessions/seeing/images/{digest_of(RED)}")).content == RED
        assert (await http.get(f"/ui/sessions/blind/images/{digest_of(RED)}")).status_code == 404
