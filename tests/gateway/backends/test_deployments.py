"""Engines as people start them: with flags that change what a call may ask, and what it gets."""

import json

import pytest
from aiohttp import web

from tests.support.engine import ScriptedEngine, Step
from tests.support.families import CASES
from tests.support.releases import NOT_WITH_DRAFTS, SGLANGS, VLLMS
from tests.support.rig import TOOLS, call, until, user
from tests.support.scenarios import HELLO
from tests.support.vision import Eyes, picture, seeing_model, showing

OLDEST, _, PINNED, NEWEST = SGLANGS
*_, VLLM_26, VLLM_32, VLLM_36 = VLLMS
FIVE_STOPS = ["one", "two", "three", "four", " five"]
FORCED = {"tools": TOOLS, "tool_choice": "required"}


async def started_with(stacks, release, details=None, **flags):
    engine = await stacks.engine(release, **details or {})
    vars(engine).update(flags)
    return await stacks.gateway(engine)


@pytest.mark.parametrize(
    ("release", "details", "flags"),
    [
        (VLLM_36, {}, {}),
        (VLLM_36, {}, {"most_stop_strings": 2}),
        (VLLM_32, {"token_route": False}, {}),
        (VLLM_32, {}, {"has_tokenizer": False}),
        (OLDEST, {}, {"has_tokenizer": False}),
        (NEWEST, {}, {"has_tokenizer": False}),
    ],
    ids=str,
)
async def test_stop_strings_that_an_engine_cannot_take_are_withheld_and_cut_afterwards(stacks, release, details, flags):
    rig = await started_with(stacks, release, details, **flags)
    agent = await rig.session()
    rig.engine.say("Count to five and on")
    assert (await agent.chat(HELLO, stop=FIVE_STOPS))["content"] == "Count to"
    assert await agent.verdict() == ("completed", None)
    await rig.check(untrained_tokens=3)


async def test_an_engine_still_stops_at_the_strings_that_it_takes(stacks):
    rig = await started_with(stacks, VLLM_36)
    rig.engine.say("Count to four and on")
    await (await rig.session()).chat(HELLO, stop=FIVE_STOPS)
    await rig.check(untrained_tokens=0)


@pytest.mark.parametrize("release", [VLLM_32, VLLM_36], ids=str)
async def test_a_reasoning_parser_is_told_that_the_grammar_covers_the_reasoning(stacks, release):
    rig = await started_with(stacks, release, has_reasoning_parser=True)
    rig.engine.say(call())
    await (await rig.session(allow=["grammars"])).chat(HELLO, **FORCED)
    assert rig.engine.log[0].body["reasoning_ended"] is True


@pytest.mark.parametrize(("release", "details"), [(VLLM_26, {}), (VLLM_36, {"token_route": False})], ids=str)
async def test_a_grammar_that_would_be_put_off_is_refused_and_costs_the_policy_nothing(stacks, release, details):
    rig = await started_with(stacks, release, details, has_reasoning_parser=True)
    agent = await rig.session(allow=["grammars"])
    history = [*HELLO, await agent.chat(HELLO), user("Call it.")]
    response = await agent.post(messages=history, **FORCED)
    assert (response.status_code, "--reasoning-parser" in response.text, len(rig.engine.log)) == (400, True, 1)
    assert await agent.verdict(agent_failed=True) == ("aborted", "engine_failed")


@pytest.mark.parametrize(("thinking", "may_reason"), [(True, True), (False, False)])
async def test_a_forced_tool_leaves_no_room_to_reason_when_thinking_is_off(rig, thinking, may_reason):
    rig.engine.say(call())
    await (await rig.session(allow=["grammars"], template_args={"enable_thinking": thinking})).chat(HELLO, **FORCED)
    assert ("<think>" in rig.engine.log[0].params["structural_tag"]) == may_reason


@pytest.mark.parametrize(
    ("release", "flags", "session", "remedy"),
    [
        (OLDEST, {}, {"allow": ["penalties"], "sampling": {"repetition_penalty": 1.1}}, "0.5.10"),
        (VLLM_26, {"is_speculative": True}, {"sampling": {"min_p": 0.1}}, "speculative decoding. Turn that off"),
        (VLLM_32, {"is_speculative": True}, {"allow": ["logit_bias"], "sampling": {"logit_bias": {5: 1}}}, "Turn"),
    ],
    ids=str,
)
async def test_sampling_that_an_engine_would_not_apply_is_refused_with_the_session(
    stacks, release, flags, session, remedy
):
    rig = await started_with(stacks, release, **flags)
    response = await rig.http.post("/sessions", json=session)
    assert (response.status_code, remedy in response.text) == (400, True), response.text
    assert (await (await rig.session()).chat(HELLO))["content"] == "Done."


class SpeculativeEngine(ScriptedEngine):
    async def _generate(self, request):
        if (await request.json()).get("sampling_params", {}).get("logit_bias"):
            return web.json_response({"error": {"message": NOT_WITH_DRAFTS}}, status=400)
        return await super()._generate(request)


async def test_an_image_is_shown_to_an_engine_that_takes_no_ban_on_its_placeholder(stacks):
    model = seeing_model()
    engine = SpeculativeEngine(model.vocabulary, "vllm")
    engine.eyes = Eyes(model)
    async with engine.serving():
        rig = await stacks.gateway(engine, model=model)
        await (await rig.session()).chat([showing(picture(1), "What is this?")])
        assert len(engine.log[0].images) == 1
        await rig.check()


async def test_a_penalty_of_the_harness_is_never_recorded_as_applied_where_it_is_not(stacks):
    rig = await started_with(stacks, OLDEST)
    response = await (await rig.session(allow=["penalties"])).post(messages=HELLO, repetition_penalty=1.1)
    assert (response.status_code, "0.5.10" in response.text, rig.engine.log) == (400, True, [])


@pytest.mark.parametrize(
    ("release", "flags"),
    [(NEWEST, {"server_arguments": {"dp_size": 1, "attn_dp_size": 4}}), (VLLM_26, {"ranks": 4})],
    ids=["sglang", "vllm"],
)
async def test_sessions_spread_over_the_ranks_and_each_stays_on_one(stacks, release, flags):
    rig = await started_with(stacks, release, **flags)
    agents = [await rig.session() for _ in range(4)]
    replies = [await agent.chat(HELLO) for agent in agents]
    for agent, reply in zip(agents, replies, strict=True):
        await agent.chat([*HELLO, reply, user("More.")])
    ranks = [int(each.headers.get("X-data-parallel-rank", each.body.get("routed_dp_rank"))) for each in rig.engine.log]
    assert (sorted(ranks[:4]), ranks[4:]) == ([0, 1, 2, 3], ranks[:4])


@pytest.mark.parametrize("release", [VLLM_26, VLLM_32], ids=str)
async def test_live_delivery_loses_no_routed_expert(stacks, release):
    rig = await started_with(stacks, release, returns_experts=True)
    agent = await rig.session(delivery="live", routed_experts=True)
    chunks = await agent.openai.chat.completions.create(model="policy", messages=HELLO, stream=True)
    assert "".join([chunk.choices[0].delta.content or "" async for chunk in chunks]) == "Done."
    assert (await agent.trajectory())["streams"][0]["routed_experts_gaps"] == []


@pytest.mark.parametrize(
    ("release", "flags", "field"),
    [
        (VLLM_26, {"ranks": 2}, "seed"),
        (PINNED, {"server_arguments": {"enable_deterministic_inference": True}}, "sampling_seed"),
    ],
    ids=["vllm", "sglang"],
)
async def test_no_two_calls_share_a_random_stream(stacks, release, flags, field):
    rig = await started_with(stacks, release, **flags)
    for _ in range(2):
        await (await rig.session(group="g")).chat(HELLO, n=2)
    assert len({each.params[field] for each in rig.engine.log}) == 4


async def test_calls_get_seeds_once_a_second_vllm_has_joined(stacks):
    rig = await started_with(stacks, VLLM_26)
    await (await rig.session()).chat(HELLO)
    second = await stacks.engine(VLLM_26)
    await rig.control("/engines", url=second.url)
    for _ in range(2):
        await (await rig.session()).chat(HELLO)
    alone, *seeds = [each.params["seed"] for each in rig.engine.log + second.log]
    assert (alone, len(set(seeds) - {None})) == (None, 2)


@pytest.mark.parametrize("release", [VLLM_26, VLLM_32], ids=str)
async def test_an_engine_that_labels_no_weights_is_checked_as_far_as_it_can_be(stacks, release):
    rig = await started_with(stacks, release)
    await rig.control("/policy/pause")
    assert (await rig.control("/policy/resume", version="8", check=True))["failed"] == {}
    agent = await rig.session()
    await agent.chat(HELLO)
    assert await agent.versions() == ["8"]
    rig.engine.improvise = lambda _: Step(" a" * 32)  # For good, or the next probe would let it back in.
    assert "degenerate" in (await rig.control("/policy/resume", version="9", check=True))["failed"][rig.engine.url]


async def test_an_engine_that_has_lost_its_label_fails_the_check(stacks):
    rig = await started_with(stacks, VLLM_32, version="7")
    assert (await rig.control("/policy/resume", version="7", check=True))["failed"] == {}
    rig.engine.version = "default"
    assert "version default" in (await rig.control("/policy/resume", version="8", check=True))["failed"][rig.engine.url]


async def test_an_idle_engine_that_was_slow_to_answer_is_not_made_to_sample(stacks, monkeypatch):
    monkeypatch.setattr("gateway.backends.watch.SILENCE_SECONDS", 0.05)
    monkeypatch.setattr("gateway.backends.probes.PING_SECONDS", 0.5)
    rig = await started_with(stacks, PINNED)
    engine = rig.engine

    async def is_ready():
        return (await rig.http.get("/ready")).is_success

    async def is_away():
        return not await is_ready()

    engine.thawed.clear()
    await until(is_away)
    requests = engine.requests
    engine.context_length = 1024
    engine.thawed.set()
    await until(is_ready)
    assert engine.requests == requests  # It was asked only for its list of models.

    response = await (await rig.session()).post(messages=[user(" a" * 2000)])
    assert "maximum context length is 1017" in json.loads(response.text)["error"]["message"]


async def test_an_engine_with_another_vocabulary_joins_no_pool(stacks):
    rig = await started_with(stacks, NEWEST)
    other = await stacks.engine(NEWEST, lambda: CASES["glm5"].model)
    response = await rig.http.post("/engines", json={"url": other.url})
    assert (response.status_code, "another vocabulary" in response.text, other.probes) == (400, True, [])
