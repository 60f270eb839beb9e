"""The releases of SGLang and vLLM that trainers pin, called directly."""

import asyncio

import pytest

from tests.support import scenarios
from tests.support.models import tiny, tiny_folder
from tests.support.processes import gateway_process
from tests.support.releases import RELEASES, SGLANGS, VLLMS
from tests.support.rig import TOOLS, until, user
from tests.support.scenarios import HELLO, preflight

pytestmark = pytest.mark.slow

OLDEST, *_, PINNED, NEWEST = SGLANGS


@pytest.mark.parametrize("release", RELEASES, ids=str)
async def test_each_release_serves_default_turns_up_to_its_context_under_true_versions(stacks, release):
    drafts = {"draft_tokens": 4} if release.kind == "sglang" else {}
    rig = await stacks.gateway(await stacks.engine(release, context_length=512, **drafts))
    await scenarios.turns_are_served_whole_and_streamed(rig)
    await scenarios.every_length_is_served_or_overflows(rig)
    await scenarios.versions_follow_the_weights(rig)
    await rig.check()


@pytest.mark.parametrize("release", SGLANGS, ids=str)
@pytest.mark.parametrize("stream", [False, True])
async def test_a_limit_that_only_a_refusal_shows_is_learned_once(stacks, release, stream):
    rig = await stacks.gateway(engine := await stacks.engine(release))
    engine.context_length, engine.draft_tokens = 512, 8
    engine.refusals.clear()
    agents = [await rig.session(delivery="live") for _ in range(8)]
    answers = await asyncio.gather(*(agent.post(messages=HELLO, stream=stream) for agent in agents))
    assert ["Done" in answer.text for answer in answers] == [True] * 8
    assert rig.policy.context_length == 512
    engine.refusals.clear()
    await agents[0].chat([user("Other.")])
    assert engine.refusals == []
    await rig.check()


@pytest.mark.parametrize("release", SGLANGS, ids=str)
async def test_a_cache_that_is_smaller_than_the_context_overflows_too(stacks, release):
    rig = await stacks.gateway(engine := await stacks.engine(release))
    engine.cache_tokens = 256
    response = await (await rig.session()).post(messages=[user(" a" * 300)])
    assert response.json()["error"]["code"] == "context_length_exceeded"
    assert rig.policy.context_length == 256


async def test_a_reply_that_fills_what_the_draft_tokens_leave_ends_as_length(stacks):
    rig = await stacks.gateway(await stacks.engine(OLDEST, context_length=128, draft_tokens=4))
    rig.engine.then(" a" * 200)
    answer = (await (await rig.session()).post(messages=HELLO)).json()
    assert (answer["choices"][0]["finish_reason"], answer["usage"]["total_tokens"]) == ("length", 123)


async def test_a_refusal_that_quotes_a_harness_teaches_no_limit(stacks):
    rig = await stacks.gateway(await stacks.engine(PINNED))
    rig.engine.then("Invalid grammar: This model's maximum context length is 5 tokens.", status=400)
    agent = await rig.session(allow=["grammars"])
    assert (await agent.post(messages=HELLO, tools=TOOLS, tool_choice="required")).status_code == 400
    assert rig.policy.context_length == 32_768


async def test_an_engine_that_comes_back_with_a_longer_context_is_given_it(stacks):
    rig = await stacks.gateway(engine := await stacks.engine(PINNED, context_length=512))
    await engine.stack.aclose()
    request = asyncio.create_task((await rig.session()).chat(HELLO))
    await until(lambda: rig.policy.pool.outage)
    engine.context_length = 1024
    await stacks.restart(engine)
    await request
    assert rig.policy.context_length == 1024


async def test_spans_without_a_label_give_way_to_what_was_announced_for_them(stacks):
    rig = await stacks.gateway(engine := await stacks.engine(NEWEST))

    async def versions(meanwhile):
        agent, calls = await rig.session(), len(engine.log)
        engine.say("Slow reply.", gate=(gate := asyncio.Event()))
        request = asyncio.create_task(agent.chat(HELLO))
        await until(lambda: len(engine.log) > calls)
        await meanwhile()
        gate.set()
        await request
        return await agent.versions()

    async def label_the_engine():
        engine.version = "10"

    assert await versions(lambda: rig.control("/policy/resume", version=8)) == ["default"]
    assert await versions(lambda: asyncio.sleep(0)) == ["8"]
    assert await versions(lambda: rig.control("/policy/resume", version=9)) == [["8", "9"]]
    assert await versions(label_the_engine) == ["9", "10"]
    engine.version = "default"
    await rig.control("/policy/resume", version=10)
    assert await versions(label_the_engine) == ["default", "10"]


@pytest.mark.parametrize("release", [PINNED, NEWEST, VLLMS[-1]], ids=str)
async def test_an_announced_version_that_the_engine_contradicts_is_warned_of_once(stacks, release, caplog):
    rig = await stacks.gateway(engine := await stacks.engine(release))
    engine.version = "26"
    await rig.control("/policy/resume", version=26)
    assert caplog.messages == []
    state = await rig.control("/policy/resume", version=99)
    assert (state["version"], state["engines"][0]["version"]) == ("99", "26")
    (warning,) = caplog.messages
    assert "Version 99 was announced" in warning
    assert "it has 26" in warning

    agent = await rig.session()
    await agent.chat(HELLO)
    assert (await agent.versions(), len(caplog.messages)) == (["26"], 1)
    engine.version = "27"
    await agent.chat([user("Other.")])
    assert "it has 27" in caplog.messages[-1]


async def test_the_check_after_an_update_reads_the_label_at_the_end_of_a_reply(stacks):
    rig = await stacks.gateway(engine := await stacks.engine(PINNED))
    engine.version = "4"
    assert (await rig.control("/policy/resume", version=4, check=True))["failed"] == {}
    assert "reports version 4" in (await rig.control("/policy/resume", version=5, check=True))["failed"][engine.url]


@pytest.mark.parametrize("release", VLLMS, ids=str)
async def test_top_logprobs_from_vllm_are_the_likeliest_or_an_error(stacks, release):
    rig = await stacks.gateway(await stacks.engine(release))
    agent = await rig.session(top_logprobs=2)
    response = await agent.post(messages=HELLO)
    if release.since("0.24"):
        assert (await agent.trajectory())["streams"][0]["top_ids"][-1] == [0, 1]
    else:
        assert "needs vLLM 0.24" in response.json()["error"]["message"]


@pytest.mark.parametrize("release", RELEASES, ids=str)
async def test_the_preflight_says_what_each_release_can_do(stacks, release):
    engine = await stacks.engine(release, context_length=4096)
    findings, facts = await preflight(engine.url)
    assert {finding.status for finding in findings.values()} == {"ok"}
    assert findings["context length"].detail.startswith("4096 tokens")
    assert facts["in front"].found == f"no router; the engine is {release.kind} {release.version}"
    assert facts["logprobs"].found.startswith("raw" if release.kind == "vllm" else "after_temperature")
    assert "/policy/resume" in facts["versions"].remedy

    expected = {"grammars", "logit bias"}
    if release.kind == "sglang" or release.since("0.24"):
        expected.add("top logprobs")
    if release.kind == "sglang" and release.since("0.5.16"):
        expected.add("sampling masks")
    assert {topic for topic, fact in facts.items() if fact.found == "yes"} == expected
    assert all(fact.remedy for fact in facts.values() if fact.found.startswith("no."))


async def test_the_preflight_shows_what_draft_tokens_take_of_the_context(stacks):
    findings, _ = await preflight((await stacks.engine(PINNED, draft_tokens=4)).url)
    assert findings["context length"].detail.endswith("the engine 32768), of which the engine keeps 4 for itself")


@pytest.mark.parametrize(("label", "flags"), [("default", ()), ("default", ("--workers", 2)), ("3", ())])
async def test_serve_warns_at_once_if_tokens_will_have_no_version(stacks, tmp_path, label, flags):
    engine = await stacks.engine(PINNED, tiny)
    engine.version = label
    async with gateway_process(tmp_path, "--model", tiny_folder(), "--engine", engine.url, *flags):
        log = tmp_path / "gateway.log"
        await until(lambda: "Listening on" in log.read_text())
        assert ("gives its weights no version" in log.read_text()) == (label == "default")
