"""A request for a model that isn't the policy is served and recorded, and never trained."""

import json

import pytest

from recorder import read_trajectories
from tests.support.engine import Step
from tests.support.rig import TOOLS, user
from trainer_bridge import export, grpo_groups, report

HELLO = [user("Hello.")]


@pytest.fixture
async def agent(rig):
    return await rig.session(policy_models=["policy"], sampling={"temperature": 0.7, "max_tokens": 50})


async def test_a_helper_shares_no_stream_with_the_policy_even_if_it_replays_its_conversation(rig, agent):
    await agent.chat(HELLO, model="judge")
    history = [*HELLO, await agent.chat(HELLO, model="policy", headers={"x-stainless-retry-count": "1"}), user("And?")]
    await agent.chat(history, model="judge", headers={"x-tokentape-purpose": "main"})
    await agent.chat(history, model="policy")

    session = await agent.trajectory()
    found = [(stream["purpose"], len(stream["turn_ids"])) for stream in session["streams"]]
    assert found == [("helper", 2), ("main", 2)]
    assert ([stream["origin"] for stream in session["streams"]], session["counters"]) == (["first", "first"], {})
    await rig.check()


async def test_a_helper_is_sampled_as_it_asks_and_outside_the_trainers_limits(rig):
    options = {"max_stream_tokens": 20, "overrides": "refuse", "routed_experts": True, "sampling": {"max_tokens": 2}}
    agent = await rig.session(policy_models=["policy"], **options)
    await agent.chat([user("word " * 50)], model="judge", temperature=0, max_tokens=99, frequency_penalty=1)
    params = rig.engine.log[-1].params
    assert (params["temperature"], params["max_new_tokens"], params["frequency_penalty"]) == (0, 99, 1)


@pytest.mark.parametrize(("sessions", "helpers"), [(16, 4096), (None, 4096), (9000, 9000)])
async def test_a_helper_that_names_no_limit_gets_one(rig, sessions, helpers):
    agent = await rig.session(policy_models=["policy"], sampling={"max_tokens": sessions})
    await agent.chat(HELLO, model="judge")
    assert rig.engine.log[-1].params["max_new_tokens"] == helpers


async def test_a_helper_is_in_no_group_no_export_and_no_figure(rig, agent, tmp_path):
    await agent.chat(HELLO, model="policy")
    await agent.chat([user("A secret rubric.")], model="judge", tools=TOOLS)
    await agent.finish(reward=1)

    ((member,),) = [group.members for group in grpo_groups(read_trajectories(rig.store))]
    assert [stream.purpose for stream in member.trajectory.streams] == ["main"]
    assert report(rig.store)["streams_per_session"] == report(read_trajectories(rig.store))["streams_per_session"] == 1
    for format in ("streams", "tinker", "sft", "atif"):
        assert export(rig.store, tmp_path / "rows.jsonl", format=format).rows == 1
        assert "rubric" not in json.dumps(json.loads((tmp_path / "rows.jsonl").read_text()))


async def test_a_helpers_limit_truncates_nothing(rig, agent):
    await agent.chat(HELLO, model="policy")
    rig.engine.say("one two three four")
    await agent.chat(HELLO, model="judge", max_tokens=2)
    assert await agent.verdict() == ("completed", None)


async def test_a_helper_does_not_hide_that_the_policys_last_reply_was_cut(rig, agent):
    rig.engine.say("one two three four")
    await agent.chat(HELLO, model="policy", max_tokens=2)
    await agent.chat(HELLO, model="judge")
    assert await agent.verdict() == ("truncated", "max_tokens")


async def test_an_engine_that_fails_a_helper_aborts_the_session(rig, agent):
    await agent.chat(HELLO, model="policy")
    rig.engine.then(status=400)
    assert (await agent.post(messages=HELLO, model="judge")).status_code == 502
    assert await agent.verdict() == ("aborted", "engine_failed")


async def test_the_policys_first_request_is_no_stray_after_a_simulated_user_spoke_first(rig, agent):
    await agent.chat([user("Ask something.")], model="user")
    rig.engine.improvise = lambda _: Step(status=500)
    assert (await agent.post(messages=HELLO, model="policy")).status_code == 503
    assert await agent.verdict() == ("aborted", "engine_failed")


async def test_a_session_of_helpers_alone_has_nothing_to_train(agent):
    await agent.chat(HELLO, model="polcy")
    assert await agent.verdict() == ("aborted", "no_trained_tokens")


async def test_several_model_names_draw_one_warning_that_names_the_setting(rig, agent, caplog):
    unaware = await rig.session()
    for model in ("policy", "judge", "user"):
        await unaware.chat(HELLO, model=model)
        await agent.chat(HELLO, model=model)
    assert caplog.text.count("policy_models") == 1


@pytest.mark.parametrize(
    ("asked", "sent"),
    [
        ({"top_k": 10**12}, {"top_k": -1}),
        ({"repetition_penalty": 1e-45}, {"repetition_penalty": 0.01}),
        ({"temperature": 1e-5}, {"temperature": 0.01}),
        ({"top_p": 0}, {"top_p": 1e-6}),
    ],
)
async def test_a_helpers_extreme_value_is_served_as_the_nearest_that_engines_can_compute(rig, agent, asked, sent):
    await agent.chat(HELLO, model="judge", **asked)
    assert sent.items() <= rig.engine.log[-1].params.items()


async def test_a_helper_earns_no_abort_with_values_that_the_engine_refuses(rig, agent):
    await agent.chat(HELLO, model="policy")
    rig.engine.then("logit_bias is not supported with speculative decoding.", status=400)
    refused = await agent.post(messages=HELLO, model="mine", logit_bias={"5": 1})
    assert (refused.status_code, "speculative" in refused.text) == (400, True)
    assert await agent.verdict() == ("completed", None)


async def test_helpers_do_not_hide_that_the_policys_last_request_was_refused(rig, agent):
    history = [*HELLO, await agent.chat(HELLO, model="policy"), user("And?")]
    for model in ("policy", "mine"):
        assert (
            await agent.post(messages=history, model=model, logit_bias={"-1": 1}, tool_choice="required", tools=TOOLS)
        ).status_code == 400
    await agent.chat(HELLO, model="mine")
    assert await agent.verdict(agent_failed=True) == ("truncated", "invalid_request")


async def test_a_helpers_reply_is_not_sampled_again_because_the_weights_changed(rig):
    agent = await rig.session(policy_models=["policy"], on_version_change="resample")
    spans = [{"version": "1", "start": 0, "end": 1}, {"version": "2", "start": 1, "end": 3}]
    rig.engine.improvise = lambda _: Step(versions=spans)
    await agent.chat(HELLO, model="judge")
    assert len(rig.engine.log) == 1


FORCED = {"tools": TOOLS, "tool_choice": "required"}


@pytest.mark.parametrize(
    ("requests", "trained"),
    [
        ([("policy", {}), ("judge", {})], [True, False]),
        ([("own", {}), ("judge", {})], [True, False]),
        ([("user", {}), ("policy", {}), ("user", {})], [False, True, False]),
        ([("policy", {}), ("judge", FORCED)], [True, False]),
        ([("policy", {}), ("haiku", {"tools": TOOLS})], [True, True]),
        ([("policy", {}), ("haiku", {"headers": {"x-claude-code-agent-id": "1"}})], [True, True]),
        ([("haiku", {}), ("sonnet", {"tools": TOOLS}), ("haiku", {})], [True, True, True]),
        ([("gpt", {}), ("own", {}), ("gpt", {})], [True, True, True]),
    ],
)
async def test_by_default_another_model_beside_the_policy_is_not_trained(rig, requests, trained):
    agent = await rig.session(forced_tools="auto")
    own = (await rig.http.get("/v1/models")).json()["first_id"]
    for number, (model, more) in enumerate(requests):
        await agent.chat([user(f"Request {number}.")], model=own if model == "own" else model, **more)
    await agent.finish(reward=1)
    assert [any(stream["loss_mask"]) for stream in (await agent.trajectory())["streams"]] == trained


async def test_a_stray_that_names_the_policy_takes_nothing_from_a_conversation_under_another_name(rig):
    agent = await rig.session()
    history = [*HELLO, await agent.chat(HELLO, model="gpt"), user("And?")]
    history += [await agent.chat(history, model="gpt"), user("Then?")]
    await agent.chat([user("I found the key.")], model="policy")
    await agent.chat(history, model="gpt")
    await agent.finish(reward=0)
    session = await agent.trajectory()
    assert (session["untrained"], {stream["purpose"] for stream in session["streams"]}) == ([], {"main"})


@pytest.mark.parametrize(("quotes", "outcome"), [(False, "completed"), (True, "aborted")])
async def test_an_undeclared_helpers_fault_aborts_only_if_it_knows_the_conversation(rig, quotes, outcome):
    agent = await rig.session()
    reply = await agent.chat(HELLO, model="policy")
    rig.engine.then(status=400)
    await agent.post(messages=[user(f"Rate this: {reply['content'] if quotes else 'nothing'}")], model="judge")
    assert (await agent.verdict())[0] == outcome
