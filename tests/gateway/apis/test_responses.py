import openai
import pytest

from tests.support.clients import FUNCTION
from tests.support.rig import call, think, user

TOOLS = [{"type": "function", **FUNCTION}]
PATCH = {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "lark", "definition": "start: X"}}
AGENTS = {"type": "namespace", "name": "agents", "description": "Helpers.", "tools": TOOLS}


async def test_previous_response_id_stands_for_the_history(rig, agent):
    create, same = agent.openai.responses.create, {"model": "policy", "instructions": "Be brief.", "tools": TOOLS}
    rig.engine.say(think("Hm.") + call(), "Same.", "Same.")
    first = await create(input="Look.", **same)
    result = [{"type": "function_call_output", "call_id": first.output[1].call_id, "output": "a.txt"}]
    older, _ = [await create(input=result, previous_response_id=first.id, **same) for _ in range(2)]
    await create(input="Thanks.", previous_response_id=older.id, **same)

    turns = (await agent.trajectory())["turns"]
    assert [turn["parent"] for turn in turns] == [None, turns[0]["id"], turns[0]["id"], turns[1]["id"]]
    assert first.usage.output_tokens_details.reasoning_tokens == len(rig.engine.vocabulary.encode(think("Hm.").strip()))
    await rig.check()


async def test_instructions_are_not_carried_over_from_the_previous_response(rig, agent):
    first = await agent.openai.responses.create(model="policy", instructions="Old rules.", input="Hi.")
    await agent.openai.responses.create(model="policy", instructions="New.", input="Ho.", previous_response_id=first.id)
    assert rig.engine.prompt_text().startswith("<|im_start|>system\nNew.<|im_end|>\n<|im_start|>user\nHi.")
    await rig.check()


@pytest.mark.parametrize("stream", [False, True])
async def test_custom_and_namespace_tools_survive_a_round_trip(rig, agent, stream):
    history, request = [{"role": "user", "content": "Go."}], {"model": "policy", "tools": [PATCH, AGENTS]}
    rig.engine.say(call(name="patch", arguments='{"input": " a\\nb"}') + call("ls", "agents__bash"))
    if stream:
        events = [event async for event in await agent.openai.responses.create(input=history, stream=True, **request)]
        assert [event.type.removeprefix("response.") for event in events] == [
            "created", "in_progress",
            "output_item.added", "custom_tool_call_input.delta", "custom_tool_call_input.done", "output_item.done",
            "output_item.added", "function_call_arguments.delta", "function_call_arguments.done", "output_item.done",
            "completed",
        ]  # fmt: skip
    custom, named = (
        events[-1].response if stream else await agent.openai.responses.create(input=history, **request)
    ).output
    assert (custom.type, custom.name, custom.input) == ("custom_tool_call", "patch", " a\nb")
    assert (named.type, named.namespace, named.name) == ("function_call", "agents", "bash")
    assert "lark grammar:\\nstart: X" in rig.engine.prompt_text()

    history += [custom.model_dump(), named.model_dump()]
    history.append({"type": "custom_tool_call_output", "call_id": custom.call_id, "output": "patched"})
    parts = [{"type": "input_text", "text": "listed"}]
    history.append({"type": "function_call_output", "call_id": named.call_id, "output": parts})
    await agent.openai.responses.create(input=history, **request)
    assert (await agent.origins(), await agent.counters()) == (["first"], {})
    await rig.check()


async def test_references_to_our_own_items_stand_for_them(rig, agent):
    history = [{"role": "user", "content": "Go."}]
    for step in range(3):
        rig.engine.say(think(f"Step {step}.") + "Looking.\n" + call())
        reply = await agent.openai.responses.create(model="policy", input=history, tools=TOOLS)
        reasoning, text, made = reply.output
        history += [{"type": "item_reference", "id": reasoning.id}, {"id": text.id}, {"id": made.id}]
        history.append({"type": "function_call_output", "call_id": made.call_id, "output": "ok"})
    await agent.openai.responses.create(model="policy", input=history, tools=TOOLS)
    assert (await agent.origins(), await agent.counters()) == (["first"], {})

    await agent.openai.responses.create(model="policy", input=history, tools=TOOLS, instructions="New.")
    assert rig.engine.prompt_text().count('Looking.\n<tool_call>\n{"name": "bash", "arguments": {"cmd": "ls"}}') == 3
    stranger = await rig.session()
    assert (await stranger.post("/responses", input=history)).status_code == 400
    await rig.check()


async def test_a_response_can_be_fetched_again_by_its_own_session_only(rig, agent):
    rig.engine.say(think("Hm.") + call(name="patch", arguments='{"input": "x"}') + call("ls", "agents__bash"))
    made = await agent.openai.responses.create(
        model="policy", input="Go.", instructions="Rules.", tools=[PATCH, AGENTS]
    )
    fetched = await agent.openai.responses.retrieve(made.id)
    for field in ("id", "output", "usage", "status", "instructions", "created_at"):
        assert getattr(fetched, field) == getattr(made, field)
    with pytest.raises(openai.NotFoundError, match="isn't one of this session's"):
        await (await rig.session()).openai.responses.retrieve(made.id)


async def test_input_tokens_gives_the_length_of_the_very_prompt(agent):
    request = {"model": "policy", "input": "Go.", "tools": TOOLS}
    counted = await agent.openai.responses.input_tokens.count(**request)
    assert counted.input_tokens == (await agent.openai.responses.create(**request)).usage.input_tokens
    assert len((await agent.trajectory())["turns"]) == 1


async def test_a_response_has_the_fields_of_open_responses_and_states_the_sampling_that_was_used(rig):
    agent = await rig.session(sampling={"temperature": 0.5})
    sent = {"input": "Go.", "tools": [{"type": "function", "name": "f"}], "temperature": 2, "metadata": {"a": "b"}}
    response = (await agent.post("/responses", **sent)).json()
    required = """background completed_at frequency_penalty max_tool_calls presence_penalty prompt_cache_key reasoning
        safety_identifier service_tier store text top_logprobs top_p truncation"""
    assert set(required.split()) <= response.keys()
    assert (response["temperature"], response["metadata"]) == (0.5, {"a": "b"})
    assert response["tools"] == [
        {"type": "function", "name": "f", "description": None, "parameters": None, "strict": False}
    ]


async def test_what_codex_sends_by_default_is_served(rig, agent):
    items = [
        {"type": "additional_tools", "role": "developer", "tools": TOOLS},
        {"type": "message", "id": "a", "role": "developer", "content": [{"type": "input_text", "text": "Rules."}]},
        {"role": "user", "content": "Go."},
    ]
    extras = {"store": False, "include": ["reasoning.encrypted_content"], "client_metadata": {}}
    response = await agent.post("/responses", input=items, tools=[{"type": "web_search"}], **extras)
    assert response.status_code == 200
    assert rig.engine.prompt_text().startswith("<|im_start|>system\nRules.\n\n# Tools")
    assert await agent.counters() == {"field_passed_over": 3, "tool_passed_over": 1}


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "'input_file' isn't supported"),
        ({"input": [{"type": "item_reference", "id": "x"}]}, "The item 'x' isn't one of this session's"),
        ({"input": [{"type": "telegram", "id": "x"}]}, "'telegram' isn't supported"),
        ({"input": "Hi.", "previous_response_id": "resp_unknown"}, "isn't one of this session's"),
        ({"input": "Hi.", "conversation": "conv_1"}, "`conversation` names what OpenAI stores"),
        ({"input": "Hi.", "tools": [{"type": "function", "function": {"name": "f"}}]}, "needs a `name`"),
        ({"input": "Hi.", "text": {"format": {"type": "json_schema", "schema": {"type": "object"}}}}, "grammars"),
    ],
)
async def test_a_bad_responses_request_is_a_400_that_names_the_cause(agent, body, cause):
    response = await agent.post("/responses", **body)
    assert response.status_code == 400
    assert cause in response.json()["error"]["message"]


async def test_an_update_of_the_effort_is_passed_over_and_one_of_the_format_is_followed(rig, agent):
    update = {"type": "configuration_update", "reasoning": {"effort": "low"}}
    assert (await agent.post("/responses", input=[update, user("Hello.")])).status_code == 200
    assert await agent.counters() == {"field_passed_over": 1}
    update["text"] = {"format": {"type": "json_object"}}
    assert "needs a grammar" in (await agent.post("/responses", input=[update, user("Hello.")])).text
