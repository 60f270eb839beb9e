"""The model is shown what the harness meant: its text parts, the vendors' own tools, and deferred tools."""

import json

import pytest

from tests.support.rig import SCHEMA, assistant, call, user

GO = [user("Go.")]
NUMBERS = ("12", "7", "305")


def text(words, kind="text"):
    return {"type": kind, "text": words}


def result(use, content):
    return user([{"type": "tool_result", "tool_use_id": use["id"], "content": content}])


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("/chat/completions", {"messages": [user([text(number) for number in NUMBERS])]}),
        ("/responses", {"input": [user([text(number, "input_text") for number in NUMBERS])]}),
        ("/messages", {"messages": [*GO, result({"id": "a"}, [text(number) for number in NUMBERS])]}),
    ],
)
async def test_text_parts_stay_apart(rig, agent, route, body):
    await agent.post(route, **body)
    assert "\n12\n7\n305" in rig.engine.prompt_text()


async def test_text_documents_and_search_results_are_read(rig, agent):
    document = {"type": "document", "title": "Notes", "source": {"type": "text", "data": "Buy milk."}}
    found = {"type": "search_result", "title": "Milk", "source": "kb/1", "content": [text("It is white.")]}
    await agent.post("/messages", messages=[user([document, found])])
    assert "Notes\nBuy milk.\nMilk\nkb/1\nIt is white." in rig.engine.prompt_text()
    pdf = {"type": "document", "source": {"type": "base64", "data": "JVBE"}}
    assert "'document' isn't supported" in (await agent.post("/messages", messages=[user([pdf])])).text


async def test_blocks_that_are_nested_without_end_are_a_400(agent):
    block = text("x")
    for _ in range(300):
        block = {"type": "search_result", "source": "s", "content": [block]}
    assert (await agent.post("/messages", messages=[user([block])])).status_code == 400


async def test_anthropics_tools_that_the_harness_runs_are_offered(rig, agent):
    tools = [
        {"type": "bash_20250124", "name": "bash"},
        {"type": "text_editor_20250728", "name": "str_replace_based_edit_tool"},
        {"type": "memory_20250818", "name": "memory"},
        {"type": "computer_20250124", "name": "computer", "display_width_px": 640, "display_height_px": 480},
    ]
    rig.engine.say(call(arguments='{"command": "ls"}'))
    reply = (await agent.post("/messages", messages=GO, tools=tools)).json()
    (use,) = reply["content"]
    assert (use["name"], use["input"]) == ("bash", {"command": "ls"})
    assert all(word in rig.engine.prompt_text() for word in ("restart", "insert_text", "new_path", "640 by 480"))
    await agent.post("/messages", messages=[*GO, assistant([use]), result(use, "a.txt")], tools=tools)
    assert (await agent.origins(), await agent.counters()) == (["first"], {})


SHELL_RESULTS = [
    {"stdout": "a.txt", "stderr": "", "outcome": {"type": "exit", "exit_code": 0}},
    {"stdout": "", "stderr": "No.", "outcome": {"type": "exit", "exit_code": 2}},
]
OPENAI_TOOLS = {
    "shell": ({"commands": ["ls", "no"]}, {"output": SHELL_RESULTS}, "a.txt\nNo.\n[Exit code 2.]"),
    "local_shell": ({"command": ["ls"]}, {"output": "a.txt"}, "a.txt"),
    "apply_patch": (
        {"type": "update_file", "path": "a", "diff": "@@\n-a\n+b"},
        {"status": "failed", "output": "No file."},
        "The patch failed.\nNo file.",
    ),
}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("kind", OPENAI_TOOLS)
async def test_openais_tools_that_the_harness_runs_have_items_of_their_own(rig, agent, kind, stream):
    arguments, output, shown = OPENAI_TOOLS[kind]
    request = {"model": "policy", "tools": [{"type": kind}]}
    rig.engine.say(call(name=kind, arguments=json.dumps(arguments)))
    reply = await agent.openai.responses.create(input=GO, stream=stream, **request)
    if stream:
        reply = [event async for event in reply][-1].response
    item = reply.output[0].model_dump(exclude_none=True)
    assert item["type"] == f"{kind}_call"
    assert arguments.items() <= item["operation" if kind == "apply_patch" else "action"].items()

    answer = {"type": f"{kind}_call_output", "id" if kind == "local_shell" else "call_id": item["call_id"], **output}
    await agent.openai.responses.create(input=[*GO, item, answer], **request)
    assert f"<tool_response>\n{shown}\n</tool_response>" in rig.engine.prompt_text()
    assert (await agent.origins(), await agent.counters()) == (["first"], {})
    await rig.check()


async def test_arguments_that_fit_no_vendors_item_come_back_as_a_function_call(rig, agent):
    rig.engine.say(call(name="shell", arguments='{"cmd": 1}'))
    reply = await agent.openai.responses.create(model="policy", input=GO, tools=[{"type": "shell"}])
    assert (reply.output[0].type, reply.output[0].arguments) == ("function_call", '{"cmd": 1}')


async def test_a_shell_in_openais_container_is_passed_over(agent):
    await agent.post("/responses", input=GO, tools=[{"type": "shell", "environment": {"type": "container_auto"}}])
    assert await agent.counters() == {"tool_passed_over": 1}


def deferred(name, schema_field):
    return {"name": name, "description": f"All about {name}.", schema_field: SCHEMA, "defer_loading": True}


async def test_a_deferred_tool_is_shown_once_a_result_refers_to_it(rig, agent):
    tools = [{"name": "find", "input_schema": SCHEMA}, deferred("mail", "input_schema")]
    rig.engine.say(call("post", "find"), call("hi", "fax"))
    (use,) = (await agent.post("/messages", messages=GO, tools=tools)).json()["content"]
    tools.append(deferred("fax", "input_schema"))  # Claude Code sends a deferred tool only once it is found.
    history = [*GO, assistant([use]), result(use, [{"type": "tool_reference", "tool_name": "fax"}])]
    (use,) = (await agent.post("/messages", messages=history, tools=tools)).json()["content"]
    assert use["name"] == "fax"
    assert "All about fax." in rig.engine.prompt_text()
    assert "mail" not in rig.engine.prompt_text()
    assert (await agent.origins(), await agent.counters()) == (["first"], {})


async def test_a_harnesss_own_tool_search_shows_what_it_finds(rig, agent):
    fax, mail = ({"type": "function", **deferred(name, "parameters")} for name in ("fax", "mail"))
    request = {"model": "policy", "tools": [{"type": "tool_search", "execution": "client"}, mail]}
    rig.engine.say(call(name="tool_search", arguments='{"query": "post"}'), call("hi", "office__fax"))
    (search,) = (await agent.openai.responses.create(input=GO, **request)).output
    assert (search.type, search.arguments) == ("tool_search_call", {"query": "post"})
    office = {"type": "namespace", "name": "office", "description": "", "tools": [fax]}
    found = {"type": "tool_search_output", "call_id": search.call_id, "tools": [office]}
    (made,) = (await agent.openai.responses.create(input=[*GO, search.model_dump(), found], **request)).output
    assert (made.namespace, made.name) == ("office", "fax")
    assert "All about fax." in rig.engine.prompt_text()
    assert "mail" not in rig.engine.prompt_text()
    assert (await agent.origins(), await agent.counters()) == (["first"], {})


async def test_deferred_tools_are_shown_from_the_start_if_only_the_vendor_could_search_them(rig, agent):
    search = {"type": "tool_search_tool_regex_20251119", "name": "tool_search_tool_regex"}
    await agent.post("/messages", messages=GO, tools=[search, deferred("fax", "input_schema")])
    fax = {"type": "function", **deferred("fax", "parameters")}
    await agent.post("/responses", input=GO, tools=[{"type": "tool_search"}, fax])
    assert all("All about fax." in rig.engine.prompt_text(number) for number in (0, 1))
