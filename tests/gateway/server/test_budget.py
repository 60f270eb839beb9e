"""The memory that bodies share, with its limits scaled down so that a megabyte is a large body."""

import asyncio
import contextlib
import gc
import gzip
import json
import random
import tracemalloc
from contextlib import closing

import pytest

from gateway import limits
from gateway.apis import reader
from gateway.server import app
from gateway.server.admission import BodyBudget, Claim, Share
from tests.support.engine import Step
from tests.support.rig import assistant, call, results, until, user
from tests.support.sockets import wires

pytestmark = pytest.mark.slow

HELLO = [user("Hello.")]
KIB = 1 << 10
LARGEST = 1024 * KIB
ORDINARY = 40 * KIB


@pytest.fixture
def budget(monkeypatch):
    """The budget of the gateway that is started next."""
    monkeypatch.setattr(limits, "TINY_BODY_BYTES", 4 * KIB)
    monkeypatch.setattr(limits, "SMALL_BODY_BYTES", 64 * KIB)
    monkeypatch.setattr(limits, "BODY_BYTES", LARGEST)
    monkeypatch.setattr(limits, "SESSION_BODIES_BYTES", 1280 * KIB)
    monkeypatch.setattr(limits, "BODIES_BYTES", 2560 * KIB)
    made = BodyBudget(LARGEST)
    monkeypatch.setattr(app, "BodyBudget", lambda *_: made)
    return made


@pytest.fixture
async def rig(budget, start):
    return await start(engine_context=8000)


@pytest.fixture
async def connect(rig):
    with wires() as connect_to:
        yield lambda: connect_to(rig.url)


def padded(size, messages=HELLO):
    return json.dumps({"messages": messages}).encode().ljust(size)


async def in_chunks(body):
    for start in range(0, len(body), 16 * KIB):
        yield body[start : start + 16 * KIB]


async def send(agent, body, how="plain"):
    """Post a body with its length, in chunks, or compressed. Gives the status."""
    headers = {"x-api-key": agent.key}
    if how == "gzip":
        body = gzip.compress(body)
        headers["Content-Encoding"] = "gzip"
    if how == "chunked":
        body = in_chunks(body)
    return (await agent.rig.http.post(f"{agent.url}/chat/completions", content=body, headers=headers)).status_code


async def stall(connect, budget, agent, size=LARGEST):
    """An upload that stops one byte short of its end."""
    held_before = budget.held
    wire = await connect()
    wire.begin_turn(agent, size, padded(size - 1))
    await until(lambda: budget.held == held_before + size - 1)
    return wire


async def fill(rig, connect, budget):
    """Have other sessions take all of the budget but a few bytes."""
    return [await stall(connect, budget, await rig.session(), size) for size in (LARGEST, LARGEST, LARGEST // 2)]


async def until_in_flight(rig, requests):
    async def are_running():
        return f"tokentape_running_turns {requests}.0" in (await rig.http.get("/metrics")).text

    await until(are_running)
    await asyncio.sleep(0.1)


async def replay_with_huge_arguments(rig, agent):
    """A history that continues its stream, since a call is known by its id, and that is far larger than its prompt."""
    rig.engine.say(call())
    tools = [{"function": {"name": "bash"}}]
    reply = await agent.chat(HELLO, tools=tools)
    reply["tool_calls"][0]["function"]["arguments"] = "a" * (1000 * KIB)
    return json.dumps({"messages": [*HELLO, reply, *results(reply)], "tools": tools}).encode()


@pytest.mark.parametrize("seed", range(10))
async def test_bodies_in_any_order_all_arrive_within_the_budget(budget, seed):
    chance = random.Random(seed)
    shares = [Share() for _ in range(6)]

    async def upload(share, size, assumed):
        with closing(Claim(budget, share, [])) as claim:
            arrived = 0
            while arrived < size:
                arrived = min(size, arrived + chance.randint(1, 100 * KIB))
                await claim.grow(arrived, assumed)
                assert budget.held <= limits.BODIES_BYTES
                assert share.held <= limits.SESSION_BODIES_BYTES
                await asyncio.sleep(0)

    sizes = [chance.choice([KIB, ORDINARY, LARGEST // 3, LARGEST]) for _ in range(150)]
    uploads = [upload(chance.choice(shares), size, chance.choice([size, LARGEST])) for size in sizes]
    tasks = list(map(asyncio.create_task, uploads))
    for task in chance.sample(tasks, 30):
        await asyncio.sleep(0)
        task.cancel()
    async with asyncio.timeout(20):
        endings = await asyncio.gather(*tasks, return_exceptions=True)
    assert not [ending for ending in endings if isinstance(ending, Exception)]
    assert (budget.held, shares) == (0, [Share()] * 6)


@pytest.mark.parametrize("how", ["plain", "chunked", "gzip"])
async def test_a_large_body_waits_for_the_budget_and_gets_no_408_for_that(rig, connect, budget, monkeypatch, how):
    stalled = await fill(rig, connect, budget)
    monkeypatch.setattr(limits, "BODY_SECONDS", 0.5)
    waiting = asyncio.create_task(send(await rig.session(), padded(LARGEST), how))
    assert await send(await rig.session(), padded(KIB)) == 200
    await asyncio.sleep(0.7)
    assert not waiting.done()
    stalled[0].hang_up()
    stalled[2].hang_up()
    assert await waiting == 200
    await rig.check()


async def test_a_control_body_shares_the_budget(rig, connect, budget):
    stalled = await fill(rig, connect, budget)
    creating = asyncio.create_task(rig.session(metadata={"a": "a" * (LARGEST // 2)}))
    await rig.session()
    await asyncio.sleep(0.2)
    assert not creating.done()
    stalled[0].hang_up()
    await creating


@pytest.mark.parametrize("how", ["plain", "chunked", "gzip"])
async def test_one_sessions_stalled_uploads_delay_nobody_else(rig, connect, budget, how):
    flooding = await rig.session()
    await stall(connect, budget, flooding)
    for size in [LARGEST] * 8 + [ORDINARY] * 30:
        (await connect()).begin_turn(flooding, size, padded(size - 1))
    await until_in_flight(rig, 39)
    assert budget.held <= limits.SESSION_BODIES_BYTES
    assert await send(await rig.session(), padded(LARGEST), how) == 200


async def test_uploads_that_send_nothing_hold_nothing(rig, connect):
    for _ in range(8):
        (await connect()).begin_turn(await rig.session(), LARGEST, b"{")
    await until_in_flight(rig, 8)
    assert await send(await rig.session(), padded(LARGEST)) == 200


async def test_many_uploads_of_unknown_length_from_one_session_all_end(rig, agent, monkeypatch):
    monkeypatch.setattr(limits, "TINY_BODY_BYTES", 32 * KIB)
    statuses = await asyncio.gather(*(send(agent, padded(ORDINARY), "chunked") for _ in range(40)))
    assert statuses == [200] * 40


@pytest.mark.parametrize(
    "body",
    [
        pytest.param(padded(LARGEST), id="padding"),
        pytest.param(json.dumps({"messages": HELLO, "unknown": "a" * 1000 * KIB}).encode(), id="ignored_field"),
        pytest.param(padded(0, [user(" " * ORDINARY)]), id="ordinary_prompt"),
    ],
)
async def test_turns_that_wait_for_the_engine_hold_none_of_the_budget(rig, budget, body):
    gate = asyncio.Event()
    rig.engine.say(*["Late."] * 8, gate=gate)
    turns = [asyncio.create_task(send(await rig.session(), body)) for _ in range(8)]
    await until(lambda: len(rig.engine.log) == 8)
    assert budget.held == 0
    gate.set()
    assert await asyncio.gather(*turns) == [200] * 8


async def test_what_a_turn_keeps_beyond_its_prompt_stays_in_the_budget(rig):
    agents = [await rig.session() for _ in range(5)]
    bodies = [await replay_with_huge_arguments(rig, agent) for agent in agents]
    gate = asyncio.Event()
    rig.engine.say("Late.", "Late.", gate=gate)
    turns = []
    for agent, body in zip(agents, bodies, strict=True):
        turns.append(asyncio.create_task(send(agent, body)))
        await until_in_flight(rig, len(turns))
    await until(lambda: not rig.engine.script)
    assert await send(await rig.session(), padded(KIB)) == 200
    assert len(rig.engine.log) == 5 + 2 + 1
    gate.set()
    assert await asyncio.gather(*turns) == [200] * 5
    await rig.check()


async def test_a_body_that_multiplies_when_decoded_counts_as_what_it_becomes(rig, agent, budget):
    hosted = [{"type": "web_search", "filters": [[]] * 25_000}]
    gate = asyncio.Event()
    rig.engine.say("Late.", gate=gate)
    turns = [asyncio.create_task(agent.post("/responses", input="Hello.", tools=hosted)) for _ in range(4)]
    await until_in_flight(rig, 4)
    await until(lambda: rig.engine.log)
    assert await send(await rig.session(), padded(LARGEST)) == 200
    assert len(rig.engine.log) == 2
    gate.set()
    assert [response.status_code for response in await asyncio.gather(*turns)] == [200] * 4


async def test_finishing_a_session_ends_its_uploads(rig, agent, connect, budget):
    wire = await stall(connect, budget, agent)
    await agent.finish()
    assert (await wire.status(), budget.held) == (410, 0)


async def verdict(agent, **finish):
    finished = await agent.finish(reward=0, **finish)
    return finished["outcome"], finished["reason"]


async def test_an_agent_that_fails_on_a_408_is_scored(rig, agent, connect, monkeypatch):
    await agent.chat(HELLO)
    monkeypatch.setattr(limits, "BODY_SECONDS", 0.1)
    wire = await connect()
    wire.begin_turn(agent, 100, b"{")
    assert await wire.status() == 408
    assert await verdict(agent, agent_failed=True) == ("truncated", "session_busy")


# A body of 100 KiB lies whole in the sockets' buffers, so its sender's hang-up comes only after all of it.
@pytest.mark.parametrize("size", [100 * KIB, LARGEST])
@pytest.mark.parametrize("is_read_before_the_finish", [False, True])
@pytest.mark.parametrize(
    ("behind", "expected"),
    [("its_own", ("truncated", "session_busy")), ("others", ("aborted", "hang_up_while_held"))],
)
async def test_giving_up_in_the_queue_is_the_fault_of_whoever_filled_it(
    rig, agent, connect, budget, behind, expected, is_read_before_the_finish, size
):
    await agent.chat(HELLO)
    if behind == "others":
        stalled = await fill(rig, connect, budget)
    else:
        stalled = [await stall(connect, budget, agent, size) for size in (LARGEST, LARGEST // 4)]
    harness = await connect()
    harness.begin_turn(agent, size, padded(size, [*HELLO, assistant("Done."), user("More.")]))
    await until_in_flight(rig, len(stalled) + 1)
    harness.writer.close()
    if is_read_before_the_finish:
        for wire in stalled:
            wire.hang_up()
        await until_in_flight(rig, 0)
    assert await verdict(agent, agent_failed=True) == expected


async def test_a_wait_for_the_budget_excuses_a_hang_up_soon_after_it(rig, agent, connect, budget):
    await agent.chat(HELLO)
    stalled = await fill(rig, connect, budget)
    rig.engine.say("Late.", gate=asyncio.Event())
    harness = asyncio.create_task(send(agent, padded(LARGEST // 2, [*HELLO, assistant("Done."), user("More.")])))
    await asyncio.sleep(1.5)
    stalled[0].hang_up()
    await until(lambda: not rig.engine.script)
    harness.cancel()
    await until(lambda: rig.engine.log[-1].stopped)
    assert await verdict(agent) == ("aborted", "hang_up_while_held")


async def test_an_abandoned_upload_that_is_noticed_late_does_not_outweigh_a_later_turn(rig, agent, connect, budget):
    await agent.chat(HELLO)
    stalled = await fill(rig, connect, budget)
    abandoned = await connect()
    abandoned.begin_turn(agent, 100 * KIB, padded(100 * KIB))
    await until_in_flight(rig, 4)
    abandoned.writer.close()
    await agent.chat([*HELLO, assistant("Done."), user("More.")])
    stalled[0].hang_up()
    await until_in_flight(rig, 2)
    assert await verdict(agent) == ("completed", None)


@contextlib.contextmanager
def tracing_without_collection():
    gc.disable()
    tracemalloc.start()
    try:
        yield
    finally:
        tracemalloc.stop()
        gc.enable()


TOO_LONG = json.dumps([user(" a" * 250_000)])
REFUSED = {
    "too_long": ("chat/completions", f'{{"messages": {TOO_LONG}}}', 400),
    "too_long_to_stream": ("responses", f'{{"stream": true, "input": {TOO_LONG}}}', 400),
    "broken_json": ("chat/completions", f'{{"messages": {TOO_LONG}', 400),
    "wrong_type": ("messages", f'{{"messages": {TOO_LONG}, "stream": 1}}', 400),
    "unservable": (
        "chat/completions",
        f'{{"messages": {TOO_LONG}, "response_format": {{"type": "json_object"}}}}',
        400,
    ),
    "unknown_previous_response": ("responses", f'{{"input": {TOO_LONG}, "previous_response_id": "a"}}', 400),
    "too_many_messages": ("chat/completions", json.dumps({"messages": [user("")] * 20_001}), 413),
    "too_many_values": ("chat/completions", f"[{'0,' * 1_100_000}0]", 413),
    "counted": ("messages/count_tokens", f'{{"messages": {TOO_LONG}}}', 400),
}


@pytest.mark.parametrize("kind", REFUSED)
async def test_a_refused_request_leaves_nothing_behind(start, kind):
    rig = await start(engine_context=8000)
    route, text, status = REFUSED[kind]
    body = text.encode()

    async def refuse_one():
        agent = await rig.session()
        with wires() as connect_to:
            wire = await connect_to(rig.url)
            headers = {"x-api-key": agent.key, "Idempotency-Key": "k" * 200_000}
            wire.begin(f"/sessions/{agent.id}/v1/{route}", len(body), body, **headers)
            assert await wire.status() == status
            await wire.until_closed()

    await refuse_one()
    with tracing_without_collection():
        for _ in range(3):
            await refuse_one()
        await until(lambda: tracemalloc.get_traced_memory()[0] < 200_000, seconds=5)


@pytest.mark.parametrize("n", [1, 2])
@pytest.mark.parametrize("status", [400, 500])
async def test_a_request_that_the_engine_fails_leaves_nothing_behind(rig, agent, status, n):
    body = b'{"n": %d, ' % n + (await replay_with_huge_arguments(rig, agent))[1:]
    rig.engine.improvise = lambda _: Step("Broken", status=status)
    with tracing_without_collection():
        assert await send(agent, body, "chunked") >= 500
        await until(lambda: tracemalloc.get_traced_memory()[0] < len(body) * 0.9, seconds=5)


async def test_a_long_idempotency_key_works_and_is_not_kept(start):
    rig = await start()
    agent = await rig.session()
    keys = ["k" * 200_000 + ending for ending in "aab"]
    replies = [(await agent.post(messages=HELLO, headers={"Idempotency-Key": key})).json()["id"] for key in keys]
    assert replies[0] == replies[1] != replies[2]
    assert not any(b"k" * 1000 in path.read_bytes() for path in rig.store.glob("shard-*.sqlite*"))


@pytest.mark.parametrize("excess", ["arguments", "padding"])
async def test_a_session_keeps_nothing_of_what_a_served_body_had_in_excess(rig, agent, excess):
    body = await replay_with_huge_arguments(rig, agent)
    if excess == "padding":
        body = padded(LARGEST)
    with tracing_without_collection():
        assert await send(agent, body, "chunked") == 200
        await until(lambda: tracemalloc.get_traced_memory()[0] < len(body) / 2, seconds=5)


async def test_a_large_replay_that_its_turns_account_for_is_not_decoded_again(start, budget, monkeypatch):
    rig = await start(engine_context=32_000)
    agent = await rig.session()
    messages = [user(" world" * 10_000)]
    for turn in range(4):
        if turn == 2:
            monkeypatch.delattr(reader, "_decode")
        reply = (await agent.post(messages=messages)).json()["choices"][0]["message"]
        messages += [reply, user(" world" * 2000)]
    assert len(json.dumps(messages[:-4])) > limits.SMALL_BODY_BYTES
    await rig.check()


async def test_text_that_the_template_drops_is_recorded_only_up_to_a_limit(rig, agent, monkeypatch):
    monkeypatch.setattr(limits, "SESSION_UNREAD_BYTES", 2 * LARGEST)
    thought = {**assistant("Hi."), "reasoning_content": "a" * (1000 * KIB)}
    statuses = [await send(agent, padded(0, [*HELLO, thought, user(text)])) for text in "abbc"]
    assert statuses == [200, 200, 200, 400]
    assert await verdict(agent) == ("truncated", "session_limit")
