"""What holds for each API alike, through the real SDKs, whole and streamed."""

import asyncio

import anthropic
import openai
import pytest

from tests.support.clients import CLIENTS, Said
from tests.support.rig import call, think, until

SDK_ERRORS = (openai.APIError, anthropic.APIError)
MODES = {"whole": (False, "committed"), "streamed": (True, "committed"), "live": (True, "live")}
EPISODE = [
    (think("Plan é.") + "Looking.\n\n" + call("ls"), "Plan é.", "Looking.", ["ls"]),
    (think("Both.") + f"{call('a')}\n{call('  b')}", "Both.", "", ["a", "  b"]),
    (call("c") + "\nAnd a word after.", "", "And a word after.", ["c"]),
    (think("Done.") + "Two files 🦜. \n", "Done.", "Two files 🦜. \n", []),
    ("", "", "", []),
    (think("Nothing to say."), "Nothing to say.", "", []),
    ("Bye.", "", "Bye.", []),
]


@pytest.fixture(params=CLIENTS)
def api(request):
    return request.param


@pytest.fixture(params=MODES)
async def client(request, rig, api):
    stream, delivery = MODES[request.param]
    return api(await rig.session(delivery=delivery), stream).tell("What is here?")


async def test_an_episode_comes_through_and_is_one_stream(rig, client):
    for sampled, reasoning, text, commands in EPISODE:
        rig.engine.say(sampled)
        said = await client.ask()
        usage = len(rig.engine.log[-1].prompt), len(rig.engine.log[-1].ids)
        assert said == Said(reasoning, text, [("bash", {"cmd": cmd}) for cmd in commands], False, usage)
        client.answer("ok") if commands else client.tell("And?")
    assert await client.agent.origins() == ["first"]
    await rig.check()


async def test_a_cut_off_call_comes_back_as_text(rig, client):
    rig.engine.say(call("ls -l"))
    said = await client.ask(limit=6)
    assert (said.text, said.calls, said.was_cut) == ('<tool_call>\n{"name": "', [], True)
    await client.tell("Go on.").ask()
    assert await client.agent.counters() == {"malformed_call": 1, "max_tokens": 1}
    await rig.check()


async def test_early_errors_keep_their_status_and_shape(rig, client):
    for _ in range(4):
        rig.engine.then("Overloaded", status=500)
    with pytest.raises(SDK_ERRORS) as down:
        await client.ask()
    with pytest.raises(SDK_ERRORS, match=r"prompt is too long: \d+ tokens > 200000 maximum") as overflow:
        await client.tell("a " * 200_000).ask()
    await client.agent.finish()
    with pytest.raises(SDK_ERRORS) as finished:
        await client.ask()
    assert [raised.value.status_code for raised in (down, overflow, finished)] == [503, 400, 410]
    body = overflow.value.response.json()
    assert (body["error"]["type"], body["error"]["code"]) == ("invalid_request_error", "context_length_exceeded")
    assert body.get("type") == ("error" if isinstance(overflow.value, anthropic.APIError) else None)


async def test_one_conversation_gives_the_same_prompt_ids_in_each_api(rig):
    for api in CLIENTS:
        client = api(await rig.session(), stream=False).tell("What is here?")
        rig.engine.say(call())
        await client.ask()
        await client.answer("a.txt").ask()
    first, second, third = (call.prompt for call in rig.engine.log[1::2])
    assert first == second == third


async def test_a_reply_streamed_with_cuts_in_tags_and_characters_is_the_same_reply(rig, api):
    encode = rig.engine.vocabulary.encode
    text = think("Hm 🦜.") + "A < b \n\n🦜\n" + call("echo 🦜")
    by_character = [token_id for character in text for token_id in encode(character).tolist()]
    assert len(encode("🦜")) > 1
    outcomes = []
    for stream, delivery in MODES.values():
        pieces = []
        agent = await rig.session(delivery=delivery)
        rig.engine.then([*by_character, *encode("<|im_end|>").tolist()])
        said = await api(agent, stream, pieces.append).tell("Hi.").ask()
        assert "".join(pieces) == (said.text if stream else "")
        (recorded,) = (await agent.trajectory())["streams"]
        outcomes.append((said, recorded["token_ids"], recorded["loss_mask"], recorded["versions"]))
    assert outcomes[0] == outcomes[1] == outcomes[2]
    assert (said.reasoning, said.text, said.calls) == ("Hm 🦜.", "A < b \n\n🦜", [("bash", {"cmd": "echo 🦜"})])
    await rig.check()


@pytest.mark.parametrize("delivery", ["committed", "live"])
async def test_only_live_text_arrives_before_the_commit_and_calls_never_do(start, api, delivery):
    rig, pieces, gate = await start(keep_alive=0.02), [], asyncio.Event()
    client = api(await rig.session(delivery=delivery), True, pieces.append).tell("Hi.")
    rig.engine.say(f"Some words.\n{call()}", gate=gate)
    asking = asyncio.create_task(client.ask())
    await until(lambda: rig.engine.log and (delivery == "committed" or "".join(pieces) == "Some words."))
    await asyncio.sleep(0.1)
    assert (bool(pieces), asking.done(), (await client.agent.trajectory())["turns"]) == (delivery == "live", False, [])
    gate.set()
    assert len((await asking).calls) == 1
    await rig.check()


async def test_a_fault_after_live_text_ends_the_reply_with_an_error(rig, api):
    client = api(await rig.session(delivery="live"), stream=True).tell("Hi.")
    rig.engine.say("Half a reply", cut=True)
    with pytest.raises((*SDK_ERRORS, RuntimeError), match="doesn't answer"):
        await client.ask()
    assert len(rig.engine.log) == 1
    await rig.check(untrained=[0])


async def test_live_delivery_survives_a_fault_before_its_first_byte_and_an_abort_after(rig, api):
    client = api(await rig.session(delivery="live"), stream=True).tell("Hi.")
    rig.engine.then("<think>", abort=True)
    rig.engine.then("\n", cut=True)
    rig.engine.then("\nHm.\n</think>\n\nOne", abort=True)
    rig.engine.say(" two.")
    said = await client.ask()
    assert (said.reasoning, said.text) == ("Hm.", "One two.")
    await rig.check(untrained=[1])


@pytest.mark.slow
async def test_a_silent_engine_ends_in_the_apis_error_even_after_keep_alives(start, api):
    rig = await start(keep_alive=0.01, engine_timeout=0.1)
    for _ in range(4):
        rig.engine.say("Never.", gate=asyncio.Event())
    with pytest.raises((*SDK_ERRORS, RuntimeError), match="doesn't answer") as raised:
        await api(await rig.session(), stream=True).tell("Hi.").ask()
    assert getattr(raised.value, "status_code", 200) == 200


@pytest.mark.parametrize(
    ("route", "body", "keep_alive"),
    [
        ("/chat/completions", {"messages": [{"role": "user", "content": "Hi."}]}, ": keep-alive"),
        ("/responses", {"input": "Hi."}, "event: response.in_progress"),
        ("/messages", {"messages": [{"role": "user", "content": "Hi."}]}, "event: ping"),
    ],
)
async def test_each_api_gets_the_keep_alive_that_its_clients_honour(start, route, body, keep_alive):
    rig, gate, seen = await start(keep_alive=0.01), asyncio.Event(), 0
    rig.engine.say("Slow.", gate=gate)
    async with rig.http.stream("POST", f"/sessions/s/v1{route}", json=body | {"stream": True}) as response:
        async for line in response.aiter_lines():
            if (seen := seen + (line == keep_alive)) == 3:
                gate.set()
    await rig.check()


async def test_both_sdks_list_the_model(agent):
    (ours,), (theirs,) = (await agent.openai.models.list()).data, (await agent.anthropic.models.list()).data
    assert ours.id == theirs.id


@pytest.mark.parametrize("name", ["policy", "Qwen/Qwen3-8B"])
async def test_both_sdks_retrieve_the_model_by_any_name(agent, name):
    ours, theirs = await agent.openai.models.retrieve(name), await agent.anthropic.models.retrieve(name)
    assert (ours.id, theirs.id, theirs.max_input_tokens) == (name, name, 200_000)


async def test_a_websocket_is_refused_with_the_status_on_which_codex_falls_back(rig, agent):
    upgrade = {"Connection": "Upgrade", "Upgrade": "websocket", "Authorization": f"Bearer {agent.key}"}
    assert (await rig.http.get(f"{agent.url}/responses", headers=upgrade)).status_code == 426
    assert await agent.counters() == {}
