"""The three real routers, in front of a stand-in for each release of SGLang and vLLM."""

import asyncio
import math

import pytest

from gateway.errors import SetupError
from recorder.errors import TokentapeError
from tests.support import scenarios
from tests.support.engine import Step
from tests.support.families import CASES
from tests.support.models import qwen3_folder
from tests.support.processes import gateway_process, tokentape
from tests.support.releases import SGLANGS, VLLMS
from tests.support.rig import TOOLS, call, metric, until, user
from tests.support.scenarios import HELLO, preflight
from tests.support.stacks import ROUTERS
from trainer_bridge.audit import audit

pytestmark = pytest.mark.routers

PINNED = SGLANGS[2]
STACKS = [(router, release) for router in ROUTERS for release in SGLANGS] + [("vllm-router", each) for each in VLLMS]
USUAL_STACKS = [("sglang-router", PINNED), ("smg", PINNED), ("vllm-router", VLLMS[2])]
SHORT_BREAKER = ("--cb-timeout-duration-secs", 3)
GETS_THROUGH_TO_SGLANG = {
    "sglang-router": {"top logprobs"},
    "smg": {"top logprobs", "routed experts", "sampling masks"},
    "vllm-router": set(),
}


@pytest.mark.parametrize(("router", "release"), STACKS, ids=str)
async def test_each_release_is_served_behind_each_router(stacks, router, release):
    drafts = {"draft_tokens": 4} if release.kind == "sglang" else {}
    engine = await stacks.engine(release, context_length=512, **drafts)
    url = await stacks.router(router, engine)
    rig = await stacks.gateway(engine, url)
    await scenarios.turns_are_served_whole_and_streamed(rig)
    await scenarios.every_length_is_served_or_overflows(rig)
    await scenarios.versions_follow_the_weights(rig)
    await rig.check()

    findings, facts = await preflight(url)
    assert "failed" not in {finding.status for finding in findings.values()}
    assert int(findings["context length"].detail.split()[0]) == rig.policy.context_length
    assert f"{router}, before 1 of {release.kind}" in facts["in front"].found


@pytest.mark.parametrize(("router", "release"), USUAL_STACKS, ids=str)
async def test_the_caches_behind_a_router_count_together_unless_it_hides_their_size(stacks, router, release):
    engines = [await stacks.engine(release) for _ in range(2)]
    rig = await stacks.gateway(engines[0], await stacks.router(router, *engines))
    assert await metric(rig, "cache_room_tokens") == (math.inf if router == "sglang-router" else 2 << 20)


@pytest.mark.parametrize("router", ROUTERS)
async def test_what_a_router_drops_on_the_way_to_sglang_is_refused_in_its_name(stacks, router):
    engine = await stacks.engine(PINNED)
    engine.returns_experts = True
    url = await stacks.router(router, engine)
    rig = await stacks.gateway(engine, url)

    agent = await rig.session(allow=["grammars", "logit_bias"])
    schema = {"type": "json_schema", "json_schema": {"name": "any", "schema": {"type": "object"}}}
    for wish in ({"tools": TOOLS, "tool_choice": "required"}, {"response_format": schema}, {"logit_bias": {"5": 1}}):
        response = await agent.post(messages=HELLO, **wish)
        assert (response.status_code, f"{router}, drops" in response.text, engine.log) == (400, True, []), response.text

    extras = {"top logprobs": {"top_logprobs": 2}, "sampling masks": {"kept_tokens": True}}
    if router != "smg":  # The stand-in's routes don't fit this model, which has no experts.
        extras["routed experts"] = {"routed_experts": True}
    for topic, options in extras.items():
        response = await (await rig.session(sampling={"top_k": 5}, **options)).post(messages=HELLO)
        gets_through = topic in GETS_THROUGH_TO_SGLANG[router]
        assert (response.is_success, f"{router}, drops" in response.text) == (gets_through, not gets_through)

    findings, facts = await preflight(url)
    assert findings["same vocabulary"].status == "ok"
    assert {topic for topic, fact in facts.items() if fact.found == "yes"} == GETS_THROUGH_TO_SGLANG[router]
    assert facts["grammars"].found == f"no: {router} drops structural_tag"
    assert "--engine" in facts["grammars"].remedy


@pytest.mark.parametrize("token_route", [True, False])
async def test_vllm_router_passes_grammars_and_biases_to_either_route_of_vllm(stacks, token_route):
    engine = await stacks.engine(VLLMS[-1], token_route=token_route)
    url = await stacks.router("vllm-router", engine)
    rig = await stacks.gateway(engine, url)
    engine.say(call())
    agent = await rig.session(allow=["grammars"])
    assert (await agent.chat(HELLO, tools=TOOLS, tool_choice="required"))["tool_calls"]
    assert "bash" in engine.log[0].params["structured_outputs"]["structural_tag"]
    await scenarios.versions_follow_the_weights(rig)
    _, facts = await preflight(url)
    assert (facts["grammars"].found, facts["logit bias"].found) == ("yes", "yes")


@pytest.mark.parametrize("router", ["sglang-router", "smg"])
async def test_vllm_behind_a_router_that_takes_no_ids_for_it_is_refused_at_the_start(stacks, router):
    engine = await stacks.engine(VLLMS[-1])
    with pytest.raises(SetupError, match=f"{router}, can send token ids only to SGLang"):
        await stacks.gateway(engine, await stacks.router(router, engine))


@pytest.mark.parametrize(("router", "release"), [*USUAL_STACKS, ("vllm-router", PINNED)], ids=str)
async def test_the_audit_scores_through_a_router_or_says_that_it_cannot(stacks, tmp_path, router, release):
    engine = await stacks.engine(release, context_length=64)
    url = await stacks.router(router, engine)
    rig = await stacks.gateway(engine, url)
    await (await rig.session()).chat(HELLO)
    (tmp_path / "config.json").write_text(f'{{"vocab_size": {rig.model.vocabulary.size}}}')
    auditing = asyncio.to_thread(audit, rig.store, tmp_path, engine=url, dtype="float32")
    if (router, release.kind) == ("vllm-router", "sglang"):
        with pytest.raises(TokentapeError, match="vllm-router, drops the field logprob_start_len"):
            await auditing
    else:
        result = await auditing
        assert (result.passed, result.tokens) == (True, len(engine.log[0].ids))


async def test_serve_and_check_need_no_flag_for_a_router(stacks, tmp_path):
    engine = await stacks.engine(PINNED, draft_tokens=4)
    engine.version = "26"
    flags = ("--model", qwen3_folder(), "--engine", await stacks.router("sglang-router", engine))
    checking = asyncio.create_task(asyncio.to_thread(tokentape, "check", *flags))
    async with gateway_process(tmp_path, *flags):
        assert "sglang behind sglang-router, context 32768 tokens" in (tmp_path / "gateway.log").read_text()
    done = await checking
    assert done.returncode == 0, done.stdout
    assert all(word in done.stdout for word in ("sglang-router", "32768", "structural_tag", "26"))


@pytest.mark.parametrize(("router", "release"), USUAL_STACKS, ids=str)
async def test_a_short_outage_that_opens_the_breaker_is_a_slow_reply(stacks, router, release):
    engine = await stacks.engine(release)
    rig = await stacks.gateway(engine, await stacks.router(router, engine, flags=SHORT_BREAKER))
    agents = [await rig.session() for _ in range(8)]
    await engine.stack.aclose()
    replies = asyncio.gather(*(agent.chat(HELLO) for agent in agents))
    await until(lambda: rig.policy.pool.outage)
    assert (await rig.http.get("/ready")).status_code == 503
    await asyncio.sleep(2)
    await stacks.restart(engine)
    assert [reply["content"] for reply in await replies] == ["Done."] * 8
    assert [await agent.verdict() for agent in agents] == [("completed", None)] * 8
    await rig.check()


async def test_no_probe_opens_the_breaker_again_while_it_is_half_open(stacks):
    engine = await stacks.engine(PINNED)
    engine.refuses_streams_by_status = True
    rig = await stacks.gateway(engine, await stacks.router("sglang-router", engine, flags=SHORT_BREAKER))
    agents = [await rig.session() for _ in range(8)]
    engine.refusals.clear()
    engine.failing_with = 503
    replies = asyncio.gather(*(agent.chat(HELLO) for agent in agents))
    await asyncio.sleep(2)
    engine.failing_with = None
    assert [reply["content"] for reply in await asyncio.wait_for(replies, 30)] == ["Done."] * 8
    assert engine.refusals == []


@pytest.mark.parametrize("router", ROUTERS)
async def test_the_cache_salt_reaches_sglang_or_check_says_that_it_does_not(stacks, router):
    engine = await stacks.engine(PINNED)
    engine.has_prefix_cache = True
    _, facts = await preflight(await stacks.router(router, engine))
    is_dropped = not any(probe.body.get("extra_key") for probe in engine.probes)
    assert is_dropped == (router == "vllm-router")
    assert facts["cache salt"].found == ("no: vllm-router drops cache_salt" if is_dropped else "yes")


@pytest.mark.parametrize("has_tokenizer", [True, False])
async def test_stop_strings_reach_only_an_engine_with_a_tokenizer_where_the_router_hides_that(stacks, has_tokenizer):
    engine = await stacks.engine(SGLANGS[0])
    engine.has_tokenizer = has_tokenizer
    rig = await stacks.gateway(engine, await stacks.router("sglang-router", engine))
    engine.say("Count to five and on")
    assert (await (await rig.session()).chat(HELLO, stop=[" five"]))["content"] == "Count to"
    assert engine.log[0].params["stop"] == [" five"] * has_tokenizer


@pytest.mark.parametrize("router", ROUTERS)
async def test_another_vocabulary_is_found_behind_each_router(stacks, router):
    engine = await stacks.engine(PINNED, lambda: CASES["glm5"].model)
    with pytest.raises(SetupError, match="another vocabulary"):
        await stacks.gateway(engine, await stacks.router(router, engine))


@pytest.mark.parametrize(("router", "release"), USUAL_STACKS, ids=str)
async def test_a_frozen_engine_is_noticed_though_its_router_says_that_all_is_well(stacks, router, release, monkeypatch):
    monkeypatch.setattr("gateway.backends.watch.SILENCE_SECONDS", 0.2)
    monkeypatch.setattr("gateway.backends.probes.PING_SECONDS", 1.0)
    engine = await stacks.engine(release)
    rig = await stacks.gateway(engine, await stacks.router(router, engine))
    agent = await rig.session()
    engine.thawed.clear()
    reply = asyncio.create_task(agent.chat(HELLO))
    await until(lambda: rig.policy.pool.outage)
    engine.thawed.set()
    assert (await reply)["content"] == "Done."
    assert await agent.uncharged() >= 1


def fail_on_poison(prompt):
    return Step("This request breaks the engine.", status=500) if "Poison" in prompt else Step()


@pytest.mark.parametrize(("router", "release"), USUAL_STACKS, ids=str)
async def test_a_request_that_always_gets_a_500_opens_no_breaker(stacks, router, release):
    engine = await stacks.engine(release)
    engine.improvise = fail_on_poison
    rig = await stacks.gateway(engine, await stacks.router(router, engine))
    held_before = rig.policy.pool.holds.seconds()
    response = await (await rig.session()).post(messages=[user("Poison.")])
    assert (response.status_code, "breaks the engine" in response.text) == (503, True)
    assert (await (await rig.session()).chat(HELLO))["content"] == "Done."
    assert rig.policy.pool.holds.seconds() == held_before


@pytest.mark.parametrize(("router", "release"), [USUAL_STACKS[0], USUAL_STACKS[2]], ids=str)
async def test_requests_whose_500s_opened_the_breaker_together_do_not_open_it_again(stacks, router, release, caplog):
    engine = await stacks.engine(release)
    engine.improvise = fail_on_poison
    rig = await stacks.gateway(engine, await stacks.router(router, engine, flags=SHORT_BREAKER))
    agents = [await rig.session() for _ in range(3)]
    responses = await asyncio.gather(*(agent.post(messages=[user("Poison.")]) for agent in agents))
    assert ["breaks the engine" in response.text for response in responses] == [True] * 3
    assert caplog.text.count("It is in use again.") == 1
    assert (await (await rig.session()).chat(HELLO))["content"] == "Done."


@pytest.mark.parametrize(("router", "release"), USUAL_STACKS, ids=str)
async def test_one_dead_engine_of_two_behind_a_router_is_no_outage(stacks, router, release):
    engines = [await stacks.engine(release) for _ in range(2)]
    url = await stacks.router(router, *engines, flags=("--policy", "round_robin"))
    rig = await stacks.gateway(engines[0], url)
    (behind,) = rig.policy.pool.engines.values()
    for dead in engines:  # Either may be the one that the router passes health probes to.
        await dead.stack.aclose()
        await rig.policy.pool.diagnose(behind)
        assert rig.policy.pool.outage is None
        assert (await (await rig.session()).chat(HELLO))["content"] == "Done."
        await stacks.restart(dead)
