import pytest

from tests.support.engine import KINDS
from tests.support.rig import TOOLS, call, user

HELLO = [user("Hello.")]
EXPLICIT = {"temperature", "top_p", "top_k", "min_p", "frequency_penalty", "presence_penalty", "repetition_penalty"}


@pytest.mark.parametrize("kind", KINDS)
async def test_every_sampling_field_goes_to_the_engine_and_the_limit_is_the_room_left(start, kind):
    rig = await start(kind=kind, engine_context=1000)
    await (await rig.session()).chat(HELLO)
    (sent,) = rig.engine.log
    assert sent.params.keys() >= EXPLICIT
    assert (sent.params["temperature"], sent.params["top_p"], sent.params["top_k"]) == (1.0, 1.0, -1)
    assert sent.params["max_new_tokens" if kind == "sglang" else "max_tokens"] == 1000 - len(sent.prompt)


async def test_the_sessions_sampling_wins_and_each_override_is_counted(rig):
    agent = await rig.session(sampling={"temperature": 0.6, "max_tokens": 50})
    await agent.chat(HELLO, temperature=0, top_p=1, max_tokens=9000, frequency_penalty=0.5, seed=3)
    sent = rig.engine.log[0].params
    assert (sent["temperature"], sent["max_new_tokens"], sent["frequency_penalty"]) == (0.6, 50, 0)
    trajectory = await agent.trajectory()
    assert trajectory["counters"] == {"sampling_overridden": 4}
    assert trajectory["sampling"] == {"temperature": 0.6, "top_p": 1.0, "top_k": -1, "max_tokens": 50}
    assert trajectory["turns"][0]["provenance"]["logprobs"] == "after_temperature"
    await rig.check()


async def test_a_harness_may_lower_the_limit_and_add_stop_strings(rig):
    agent = await rig.session(sampling={"max_tokens": 50, "stop": ["A"]}, overrides="refuse")
    await agent.chat(HELLO, max_completion_tokens=7, stop=["B"], temperature=1)
    assert (rig.engine.log[0].params["max_new_tokens"], rig.engine.log[0].params["stop"]) == (7, ["A", "B"])
    assert await agent.counters() == {}


async def test_a_session_can_refuse_overrides(rig):
    agent = await rig.session(overrides="refuse")
    response = await agent.post(messages=HELLO, temperature=0.2)
    assert response.status_code == 400
    assert "temperature is 1.0, not 0.2" in response.json()["error"]["message"]
    assert (rig.engine.log, await agent.counters()) == ([], {"request_refused": 1})


async def test_penalties_and_bias_reach_the_engine_only_where_allowed(rig):
    assert "allow" in (await rig.http.post("/sessions", json={"sampling": {"presence_penalty": 1}})).text
    agent = await rig.session(allow=["penalties", "logit_bias"])
    await agent.chat(HELLO, presence_penalty=0.5, logit_bias={"13": -100})
    assert (rig.engine.log[0].params["presence_penalty"], rig.engine.log[0].params["logit_bias"]) == (0.5, {"13": -100})
    assert (await agent.trajectory())["turns"][0]["provenance"]["shaped_by"] == ["logit_bias", "penalties"]
    assert (await agent.post(messages=HELLO, logit_bias={"9999999": 1})).status_code == 400


@pytest.mark.parametrize(
    "wish",
    [
        {"tools": TOOLS, "tool_choice": "required"},
        {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "bash"}}},
        {"response_format": {"type": "json_object"}},
    ],
)
async def test_a_grammar_is_used_only_if_the_session_allows_it(rig, agent, wish):
    refused = await agent.post(messages=HELLO, **wish)
    assert refused.status_code == 400
    assert '"allow": ["grammars"]' in refused.json()["error"]["message"]

    allowed = await rig.session(allow=["grammars"])
    await allowed.chat(HELLO, **wish)
    assert "json_schema" in rig.engine.log[0].params["structural_tag"]
    rig.engine.then("Failed to compile", status=400)
    assert (await allowed.post(messages=HELLO, **wish)).status_code == 400


async def test_tool_choice_none_keeps_the_stream_and_offers_no_call(rig, agent):
    rig.engine.say("Hi.", call())
    messages = [*HELLO, await agent.chat(HELLO, tools=TOOLS), user("Sum up.")]
    assert await agent.chat(messages, tools=TOOLS, tool_choice="none") == {"role": "assistant", "content": call()}
    assert await agent.origins() == ["first"]
    await rig.check()


@pytest.mark.parametrize("kind", ["sglang", "vllm"])
async def test_output_is_capped_while_there_is_room_and_then_the_prompt_overflows(start, kind):
    rig = await start(kind=kind, engine_context=100)
    agent = await rig.session()
    await agent.chat([user("a")])
    overhead, longest = len(rig.engine.log[0].prompt) - 1, 94 if kind == "sglang" else 99

    async def ask(prompt_tokens):
        return await agent.post(messages=[user("a" + " a" * (prompt_tokens - overhead - 1))], max_tokens=50)

    rig.engine.say("word " * 60)
    just_under = (await ask(longest)).json()
    assert (just_under["usage"]["total_tokens"], just_under["choices"][0]["finish_reason"]) == (100, "length")
    for tokens, maximum in ((100, longest), (150, 100)):
        response = await ask(tokens)
        assert (response.status_code, response.json()["error"]["code"]) == (400, "context_length_exceeded")
        assert response.json()["error"]["message"] == (
            f"prompt is too long: {tokens} tokens > {maximum} maximum. "
            f"This model's maximum context length is {maximum} tokens."
        )
    await agent.chat([user("A summary of it all.")])
    assert len((await agent.trajectory())["streams"]) == 3
    assert (await agent.finish())["outcome"] == "completed"
    await rig.check()
