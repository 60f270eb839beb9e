import pytest

from tests.support.rig import TOOLS, assistant, call, think, user

HELLO = [user("Hello.")]


@pytest.mark.parametrize("stream", [False, True])
async def test_n_gives_sibling_turns_and_any_of_them_can_be_continued(rig, agent, stream):
    rig.engine.say("One.", "Two.", "Three.")
    request = {"model": "policy", "messages": HELLO, "n": 3}
    if stream:
        async with agent.openai.chat.completions.stream(**request) as events:
            reply = await events.get_final_completion()
    else:
        reply = await agent.openai.chat.completions.create(**request)
        assert reply.usage.completion_tokens == 9
    assert sorted(choice.message.content for choice in reply.choices) == ["One.", "Three.", "Two."]
    await agent.chat([*HELLO, assistant("Two."), user("More.")])
    assert sorted(await agent.origins()) == ["first", "resampled", "resampled"]
    await rig.check()


async def test_when_one_sibling_fails_none_is_recorded(rig, agent):
    rig.engine.say("Fine.")
    rig.engine.then("No.", status=400)
    assert (await agent.post(messages=HELLO, n=2)).status_code == 502
    await rig.check(untrained=[0])


async def test_a_chat_replys_logprobs_are_the_recorded_ones(rig, agent):
    rig.engine.say("Hi there")
    reply = await agent.openai.chat.completions.create(model="policy", messages=HELLO, logprobs=True)
    scored = [(token.token, token.logprob) for token in reply.choices[0].logprobs.content]
    assert scored == list(zip(["Hi", " there", "<|im_end|>"], rig.engine.log[0].logprobs, strict=True))


async def test_tool_arguments_arrive_as_they_were_sampled(rig, agent):
    arguments = '{ "n" :5000.0 ,  "cmd":"\\u00e9 é </tool_call>" }'
    rig.engine.say(think("One two.") + call(arguments=arguments))
    reply = await agent.openai.chat.completions.create(model="policy", messages=HELLO, tools=TOOLS)
    assert reply.choices[0].message.tool_calls[0].function.arguments == arguments
    assert (reply.choices[0].finish_reason, reply.usage.completion_tokens_details.reasoning_tokens) == ("tool_calls", 6)


async def test_live_text_holds_back_what_may_become_a_stop_string(rig):
    agent = await rig.session(delivery="live")
    rig.engine.say("one two one three four")
    chunks = await agent.openai.chat.completions.create(model="policy", messages=HELLO, stop="one thr", stream=True)
    assert "".join([chunk.choices[0].delta.content or "" async for chunk in chunks]) == "one two "


@pytest.mark.parametrize(("stream", "delivery"), [(False, "committed"), (True, "committed"), (True, "live")])
async def test_return_token_ids_gives_the_engines_ids_where_vllm_puts_them(rig, stream, delivery):
    agent = await rig.session(delivery=delivery)
    messages = [*HELLO, await agent.chat(HELLO), user("More.")]
    rig.engine.say(think("Hm.") + "Two words.")
    request = {"model": "policy", "messages": messages, "stream": stream, "extra_body": {"return_token_ids": True}}
    reply = await agent.openai.chat.completions.create(**request)
    chunks = [chunk async for chunk in reply] if stream else [reply]
    sampled = [token for chunk in chunks for token in getattr(chunk.choices[0], "token_ids", ())]
    assert (chunks[0].prompt_token_ids, sampled) == (rig.engine.log[-1].prompt, rig.engine.log[-1].ids)
    if stream:
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "Two words."


async def test_a_custom_tool_survives_a_round_trip_in_chat(rig, agent):
    grammar = {"type": "grammar", "grammar": {"syntax": "regex", "definition": "a+"}}
    request = {"model": "policy", "tools": [{"type": "custom", "custom": {"name": "patch", "format": grammar}}]}
    rig.engine.say(call(name="patch", arguments='{"input": "aa"}'))
    message = (await agent.openai.chat.completions.create(messages=HELLO, **request)).choices[0].message
    (made,) = message.tool_calls
    assert (made.type, made.custom.name, made.custom.input) == ("custom", "patch", "aa")
    result = {"role": "tool", "tool_call_id": made.id, "content": "ok"}
    await agent.chat([*HELLO, message.model_dump(), result], **request)
    assert "regex grammar:\\na+" in rig.engine.prompt_text()
    assert await agent.origins() == ["first"]


async def test_allowed_tools_narrow_the_calls_and_leave_the_prompt_alone(rig, agent):
    other = {"type": "function", "function": {"name": "other"}}
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [other]}}
    history = [*HELLO, await agent.chat(HELLO, tools=[*TOOLS, other]), user("More.")]
    rig.engine.say(call())
    await agent.chat(history, tools=[*TOOLS, other], tool_choice=choice)
    assert (await agent.origins(), await agent.counters()) == (["first"], {"unknown_tool": 1})


async def test_harmless_fields_are_passed_over_and_counted(agent):
    await agent.chat(HELLO, store=False, reasoning_effort="high", never_heard_of=1, user=None)
    assert await agent.counters() == {"field_passed_over": 3}


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (
            {"messages": [user([{"type": "image_url", "image_url": {"url": "x"}}])]},
            "can't see images, and message 1 (user) has one",
        ),
        ({"messages": [user([{"type": "input_audio", "input_audio": {}}])]}, "'input_audio' isn't supported"),
        ({"messages": []}, "no messages"),
        ({}, "`messages`"),
        ({"messages": [{"role": "king"}]}, "$.messages[0].role"),
        ({"messages": [{"role": "tool", "content": "x"}]}, "tool_call_id"),
        ({"messages": HELLO, "temperature": -1}, "$.temperature"),
        ({"messages": HELLO, "max_tokens": 0}, "$.max_tokens"),
        ({"messages": HELLO, "tools": [{"type": "function", "name": "f"}]}, "A tool has to be"),
        ({"messages": HELLO, "tools": TOOLS, "tool_choice": {"function": {"name": "other"}}}, "asks for other"),
    ],
)
async def test_a_bad_chat_request_is_a_400_that_names_the_cause(rig, agent, body, cause):
    response = await agent.post(**body)
    assert response.status_code == 400
    assert cause in response.json()["error"]["message"]
    assert (rig.engine.log, await agent.counters()) == ([], {"request_refused": 1})


@pytest.mark.parametrize("body", [b"", b"[]", b'{"messages": [', b'{"x":' + b"[" * 100_000])
async def test_a_body_that_is_no_json_object_is_a_400(rig, body):
    assert (await rig.http.post("/sessions/s/v1/chat/completions", content=body)).status_code == 400
