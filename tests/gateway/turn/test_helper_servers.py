"""A `--helper` answers from a server of its own. It is recorded as text, and its failure is never the policy's."""

import asyncio
import json
import sys
from types import SimpleNamespace

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from gateway.errors import SetupError
from gateway.settings import GatewaySettings
from tests.support.engine import ScriptedEngine
from tests.support.models import chat_model, tiny_folder
from tests.support.processes import tokentape
from tests.support.promises import assert_exact_and_once
from tests.support.rig import SCHEMA, TOOLS, until, user
from trainer_bridge import export, report

KEY = "sk-the-judges-secret"
HELLO, RUBRIC = [user("Hello.")], [user("Is it polite?")]


@pytest.fixture
async def judge(monkeypatch):
    monkeypatch.setenv("TOKENTAPE_HELPER_KEY_BIG_JUDGE", KEY)
    judge = SimpleNamespace(asked=[], statuses=[], message={"content": "Yes."}, thawed=asyncio.Event())
    judge.thawed.set()

    async def complete(request):
        judge.asked.append(await request.json())
        await judge.thawed.wait()
        if request.headers["Authorization"] != f"Bearer {KEY}" or judge.statuses:
            return web.json_response({"error": {"message": f"No, {KEY}."}}, status=judge.statuses.pop(0))
        choices = [{"message": {"role": "assistant", **judge.message}, "finish_reason": "stop"}]
        return web.json_response({"choices": choices, "usage": {"prompt_tokens": 11, "completion_tokens": 3}})

    app = web.Application()
    app.router.add_post("/v1/chat/completions", complete)
    async with TestServer(app) as server:
        judge.flag = f"big-judge={server.make_url('/v1')}"
        yield judge


@pytest.fixture
async def rig(judge, start):
    return await start(helpers=(judge.flag,))


async def test_each_api_reaches_a_helper_streamed_or_not_even_in_a_pause(rig, agent, judge):
    await rig.control("/policy/pause")
    asked = {"model": "big-judge", "max_tokens": 9, "messages": RUBRIC}
    chat = await agent.openai.chat.completions.create(**asked, temperature=0)
    assert (chat.model, chat.usage.prompt_tokens, chat.usage.completion_tokens) == ("big-judge", 11, 3)
    assert judge.asked == [asked | {"temperature": 0}]
    chunks = [chunk async for chunk in await agent.openai.chat.completions.create(**asked, stream=True)]
    async with agent.anthropic.messages.stream(**asked) as stream:
        streamed = await stream.get_final_message()
    response = await agent.openai.responses.create(model="big-judge", input=RUBRIC)
    async with agent.openai.responses.stream(model="big-judge", input="Why?", previous_response_id=response.id) as more:
        followed = await more.get_final_response()
    texts = [
        chat.choices[0].message.content,
        "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices),
        (await agent.anthropic.messages.create(**asked)).content[0].text,
        streamed.content[0].text,
        response.output_text,
        followed.output_text,
    ]
    assert texts == ["Yes."] * 6 and not rig.engine.log
    assert [message["content"] for message in judge.asked[-2]["messages"]] == ["Is it polite?", "Yes.", "Why?"]


async def test_a_helper_calls_tools_and_follows_a_schema_whatever_the_session_allows(agent, judge):
    judge.message = {"tool_calls": [{"id": "1", "function": {"name": "bash", "arguments": '{"cmd": "ls"}'}}]}
    tools = [{"name": "bash", "input_schema": SCHEMA}]
    reply = await agent.anthropic.messages.create(
        model="big-judge", max_tokens=9, messages=RUBRIC, tools=tools, tool_choice={"type": "any"}
    )
    assert (reply.stop_reason, reply.content[0].input) == ("tool_use", {"cmd": "ls"})
    assert (judge.asked[0]["tool_choice"], judge.asked[0]["tools"][0]["function"]["parameters"]) == ("required", SCHEMA)
    for wanted in (
        {"type": "json_object"},
        {"type": "json_schema", "json_schema": {"name": "reply", "schema": SCHEMA}},
    ):
        await agent.chat(RUBRIC, model="big-judge", response_format=wanted)
        assert judge.asked[-1]["response_format"] == wanted


async def test_a_helper_is_recorded_as_text_and_shares_no_stream(rig, judge, tmp_path):
    agent = await rig.session(policy_models=["policy"], group="g")
    history = [*RUBRIC, await agent.chat(RUBRIC, model="big-judge"), user("And?")]
    await agent.chat(RUBRIC, model="policy-as-judge")
    await agent.chat(history, model="policy-as-judge")
    assert "Is it polite?" in rig.engine.prompt_text(0) and "Is it polite?" in rig.engine.prompt_text(1)
    await agent.chat(HELLO, model="policy", tools=TOOLS)
    assert await agent.verdict() == ("completed", None)

    session = await agent.trajectory()
    assert [message["content"] for message in session["turns"][0]["messages"]] == ["Is it polite?", "Yes."]
    assert (session["turns"][0]["provenance"]["helper"], session["streams"][0]["token_ids"]) == ("big-judge", [])
    assert [stream["purpose"] for stream in session["streams"]] == ["helper"] * 3 + ["main"]
    assert_exact_and_once(
        rig.engine.log, [session | {"streams": session["streams"][1:], "turns": session["turns"][1:]}]
    )
    for format in ("streams", "sft"):
        assert export(rig.store, tmp_path / f"{format}.jsonl", format=format).groups == 1
    assert "polite" not in (tmp_path / "sft.jsonl").read_text() and report(rig.store)
    page = await rig.http.get(f"/ui/sessions/{agent.id}", params={"turn": 1})
    assert "Is it polite?" in page.text and "Yes." in page.text


@pytest.mark.parametrize(("statuses", "status"), [([400], 400), ([401], 502), ([429, 500, 503, 503], 502)])
@pytest.mark.parametrize("finish", [{}, {"agent_failed": True}])
async def test_a_helpers_failure_aborts_and_never_shows_its_key(rig, agent, judge, caplog, statuses, status, finish):
    await agent.chat(HELLO, max_tokens=1)  # An agent that failed on this alone would be scored.
    judge.statuses += statuses
    response = await agent.post(model="big-judge", messages=RUBRIC)
    assert (response.status_code, judge.statuses) == (status, [])
    assert await agent.verdict(**finish) == ("aborted", "helper_failed")
    assert KEY not in response.text + caplog.text
    assert not any(KEY.encode() in file.read_bytes() for file in rig.store.glob("*.*"))


async def test_a_slow_helper_is_not_charged_and_a_passing_fault_costs_nothing(rig, agent, judge):
    await agent.chat(HELLO)
    judge.statuses.append(503)
    await agent.chat(RUBRIC, model="big-judge")
    judge.thawed.clear()
    waiting = asyncio.create_task(agent.post(model="big-judge", messages=[user("Sure?")]))
    await until(lambda: len(judge.asked) == 3)
    assert (await rig.http.get(f"/sessions/{agent.id}/clock")).json()["is_stopped"]
    assert await agent.verdict(agent_failed=True, timed_out=True) == ("aborted", "hang_up_while_held")
    judge.thawed.set()
    await waiting


@pytest.mark.parametrize(
    "helper",
    [
        "judge",
        "=http://a",
        "a=ftp://a",
        "a=http://u:secret@a",
        "a=http://a?key=secret",
        "a=http://a a=http://b",
        "m=http://a",
    ],
)
def test_a_helper_that_cannot_be_served_is_refused(helper):
    with pytest.raises(SetupError, match="--helper") as refusal:
        GatewaySettings.from_flags({"model": "m", "helper": helper})
    assert "secret" not in str(refusal.value)


@pytest.mark.slow
async def test_a_run_takes_a_helper_and_keeps_its_key_from_the_harness(judge, tmp_path):

    harness = f"""
import json, os, urllib.request
assert {KEY!r} not in os.environ.values()
for model in ("policy", "big-judge"):
    body = json.dumps({{"model": model, "messages": {HELLO!r}}}).encode()
    key = {{"x-api-key": os.environ["OPENAI_API_KEY"]}}
    url = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
    reply = urllib.request.urlopen(urllib.request.Request(url, body, key))
open("verdict", "w").write(reply.read().decode())
"""
    async with ScriptedEngine(chat_model(tiny_folder()).vocabulary).serving() as engine:
        flags = ("--model", tiny_folder(), "--engine", engine.url, "--helper", judge.flag)
        ran = await asyncio.to_thread(tokentape, "run", *flags, "--", sys.executable, "-c", harness, cwd=tmp_path)
    assert ran.returncode == 0, ran.stderr
    assert json.loads((tmp_path / "verdict").read_text())["choices"][0]["message"]["content"] == "Yes."
