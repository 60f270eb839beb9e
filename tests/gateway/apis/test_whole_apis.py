"""The rarer things that the vendors' SDKs can send: each is served as its vendor defines it."""

import itertools
import re
from collections.abc import Iterable
from typing import Literal, Required, Union, get_args, get_origin

import pytest
from anthropic.types.beta import BetaContentBlockParam
from openai.types.responses import ResponseInputItemParam
from typing_extensions import TypeAliasType, get_type_hints, is_typeddict

from tests.support.clients import FUNCTION
from tests.support.rig import SCHEMA, assistant, call, think, user

GO = [user("Go.")]
BASH = {"name": "bash", "input_schema": SCHEMA}
FAX = {"name": "fax", "description": "Sends a fax."}
WORDY = ("text", "content", "output", "stdout", "code", "queries", "result", "thinking", "arguments")


def example(kind, words, field=""):
    """A value of an SDK's type, with its required fields and any that hold words. Of a union, the first member."""
    origin, arguments = get_origin(kind), get_args(kind)
    if isinstance(kind, TypeAliasType):
        return example(kind.__value__, words, field)
    if is_typeddict(kind):
        hints = get_type_hints(kind, include_extras=True)
        sent = [name for name, hint in hints.items() if get_origin(hint) is Required or name in WORDY]
        return {name: example(hints[name], words, name) for name in sent}
    if origin is Literal:
        return arguments[0]
    if origin is dict or kind is object:
        return {}
    if (isinstance(origin, type) and issubclass(origin, Iterable)) or "Sequence" in str(origin):
        return [example(arguments[0], words, field)]
    if arguments:
        return example(arguments[0], words, field)
    if kind is str:
        return next(words) if field in WORDY else "a"
    return kind(1)


def examples(union):
    assert get_origin(union) is Union
    words = (f"zq{number}x" for number in itertools.count())
    return [example(member, words) for member in get_args(union) if is_typeddict(member)]


async def unserved(rig, agent, route, field, histories):
    """What went wrong with each history that was refused, or whose words didn't all reach the model."""
    problems = []
    for history in histories:
        response = await agent.post(route, **{field: [*GO, assistant("Well?"), *history, user("On.")]})
        if response.status_code != 200:
            problems.append((history, response.text))
        elif any(word not in rig.engine.prompt_text() for word in re.findall(r"zq\d+x", str(history))):
            problems.append((history, rig.engine.prompt_text()))
    return problems


async def test_every_item_of_openais_sdk_is_served_with_its_words(rig, agent):
    """A reference needs an item of this session's. Earlier reasoning, pictures and safety checks aren't shown."""
    items = [item for item in examples(ResponseInputItemParam) if item.keys() != {"id"}]
    unshown = {
        "reasoning": {"summary": [], "content": []},
        "image_generation_call": {"result": None},
        "computer_call": {"pending_safety_checks": []},
    }
    items = [item | unshown.get(item.get("type"), {}) for item in items]
    assert len(items) > 40
    assert await unserved(rig, agent, "/responses", "input", ([item] for item in items)) == []


async def test_every_block_of_anthropics_sdk_is_served_with_its_words(rig, agent):
    users = ("image", "document", "search_result", "tool_result", "container_upload", "tool_addition", "tool_removal")
    blocks = [block for block in examples(BetaContentBlockParam) if block["type"] != "thinking"]
    histories = [[user([block])] if block["type"] in users else [*GO, assistant([block])] for block in blocks]
    assert len(blocks) > 20
    assert await unserved(rig, agent, "/messages", "messages", histories) == []


@pytest.mark.parametrize("stream", [False, True])
async def test_warming_the_cache_samples_and_records_nothing(rig, agent, stream):
    request = {"model": "policy", "stream": stream}
    response = await agent.openai.responses.create(input=GO, prompt_cache_options={"prewarm": True}, **request)
    if stream:
        response = [event async for event in response][-1].response
        async with agent.anthropic.messages.stream(model="policy", messages=GO, max_tokens=0) as events:
            message = await events.get_final_message()
    else:
        message = await agent.anthropic.messages.create(messages=GO, max_tokens=0, **request)
    assert (response.status, response.output, response.usage.output_tokens) == ("completed", [], 0)
    assert (message.stop_reason, message.content, message.usage.output_tokens) == ("max_tokens", [], 0)
    assert (rig.engine.log, (await agent.trajectory())["turns"]) == ([], [])
    await agent.chat(GO)
    assert response.usage.input_tokens == message.usage.input_tokens == len(rig.engine.log[0].prompt)
    assert await agent.verdict() == ("completed", None)


def anthropics_change(kind, tool):
    return {"role": "system", "content": [{"type": kind, "tool": tool}]}


def openais_change(**tools):
    return {"type": "configuration_update", "tools": tools}


TOOL_CHANGES = {
    "/messages": (
        BASH,
        anthropics_change("tool_addition", {"type": "tool_definition", "definition": FAX | {"input_schema": SCHEMA}}),
        anthropics_change("tool_removal", {"type": "tool_reference", "name": "fax"}),
        anthropics_change("tool_addition", {"type": "tool_reference", "name": "fax"}),
    ),
    "/responses": (
        {"type": "function", **FUNCTION},
        openais_change(add=[{"definition": {"type": "function", **FAX, "parameters": SCHEMA}}]),
        openais_change(replace=[{"reference": {"type": "function", "name": "bash"}}]),
        openais_change(add=[{"reference": {"type": "function", "name": "fax"}}]),
    ),
}


@pytest.mark.parametrize("route", TOOL_CHANGES)
async def test_tools_are_added_and_withdrawn_within_one_stream(rig, agent, route):
    tool, *changes = TOOL_CHANGES[route]
    field = "messages" if route == "/messages" else "input"
    history, unknown = [], []
    for change in ([], *([each] for each in changes)):
        rig.engine.say(call(name="fax"))
        history += [*GO, *change]
        reply = (await agent.post(route, tools=[tool], **{field: history})).json()
        history += reply.get("output") or [assistant(reply["content"])]
        unknown.append((await agent.counters())["unknown_tool"])
    assert unknown == [1, 1, 2, 2]
    assert "Sends a fax." not in rig.engine.prompt_text(0)
    assert re.search("Sends a fax.*can no longer be called.*Found the tool fax", rig.engine.prompt_text(), re.DOTALL)
    assert await agent.origins() == ["first"]
    await rig.check()


async def assert_went_on_from_a_summary(rig, agent):
    assert "Write a summary" in rig.engine.prompt_text(1)
    assert "Look here." in rig.engine.prompt_text(1)
    assert "Look here." not in rig.engine.prompt_text(2)
    assert re.search("Rules.*Two files.*On", rig.engine.prompt_text(2), re.DOTALL)
    assert [stream["purpose"] for stream in (await agent.trajectory())["streams"]] == ["main", "side_call", "main"]
    assert await agent.verdict() == ("completed", None)
    await rig.check()


@pytest.mark.parametrize("way", ["whole", "streamed", "route", "route, asked to stream"])
async def test_openais_compaction_is_a_side_call_whose_item_stands_for_the_history(rig, way):
    agent = await rig.session(delivery="live")
    request = {"model": "policy", "tools": [{"type": "function", **FUNCTION}]}
    rig.engine.say(call(), think("Hm.") + "Two files.")
    rules = [{"role": "system", "content": "Rules."}]
    (made,) = (await agent.openai.responses.create(input=[*rules, user("Look here.")], **request)).output
    result = {"type": "function_call_output", "call_id": made.call_id, "output": "ok"}
    history = [*rules, user("Look here."), made.model_dump(), result]
    if way.startswith("route"):
        kept = (await agent.post("/responses/compact", input=history, stream=way != "route")).json()["output"]
    else:
        history.append({"type": "compaction_trigger"})
        reply = await agent.openai.responses.create(input=history, stream=way == "streamed", **request)
        if way == "streamed":
            (item,) = [event.item async for event in reply if event.type == "response.output_item.done"]
        else:
            (item,) = reply.output
        kept = [*rules, item.model_dump()]
    assert kept[-1]["type"] == "compaction"
    await agent.openai.responses.create(input=[*kept, user("On.")], **request)
    await assert_went_on_from_a_summary(rig, agent)


@pytest.mark.parametrize("stream", [False, True])
async def test_anthropics_compaction_is_a_side_call_whose_block_stands_for_the_history(rig, agent, stream):
    request = {"model": "policy", "max_tokens": 99, "system": "Rules.", "tools": [BASH]}
    messages = agent.anthropic.beta.messages
    rig.engine.say("Which?", think("Hm.") + "Two files.")
    await messages.create(messages=[user("Look here.")], **request)
    history = [user("Look here."), assistant("Which?")]
    if stream:
        async with messages.stream(messages=history, compaction={"type": "summarize"}, **request) as events:
            reply = await events.get_final_message()
    else:
        reply = await messages.create(messages=history, compaction={"type": "summarize"}, **request)
    (block,) = reply.content
    assert (reply.stop_reason, block.type, block.content) == ("compaction", "compaction", "Two files.")
    await messages.create(messages=[*history, assistant([block.model_dump()]), user("On.")], **request)
    await assert_went_on_from_a_summary(rig, agent)


@pytest.mark.parametrize("stream", [False, True])
async def test_the_older_functions_of_chat_completions_are_one_stream(rig, agent, stream):
    rig.engine.say(call() + "\n" + call("pwd"))  # The API has room for one.
    request = {"model": "policy", "functions": [FUNCTION]}
    reply = await agent.openai.chat.completions.create(messages=GO, stream=stream, **request)
    if stream:
        *_, with_call, last = [chunk.choices[0] async for chunk in reply]
        made = with_call.delta.function_call
    else:
        (last,) = reply.choices
        made = last.message.function_call
    assert (last.finish_reason, made.name, made.arguments) == ("function_call", "bash", '{"cmd": "ls"}')
    result = {"role": "function", "name": "bash", "content": "a.txt"}
    await agent.chat([*GO, {"role": "assistant", "function_call": made.model_dump()}, result], **request)
    assert "<tool_response>\na.txt\n</tool_response>" in rig.engine.prompt_text()
    assert await agent.origins() == ["first"]
    await rig.check()


@pytest.mark.parametrize(
    ("route", "body", "shown"),
    [
        ("/responses", {"instructions": "Count."}, "Count."),
        ("/responses", {"input": "Count.", "background": True}, "Count."),
        ("/messages", {"messages": GO, "tools": [BASH | {"input_examples": [{"cmd": "uptime"}]}]}, "uptime"),
    ],
)
async def test_rare_fields_are_served(rig, agent, route, body, shown):
    assert (await agent.post(route, **body)).status_code == 200
    assert shown in rig.engine.prompt_text()
