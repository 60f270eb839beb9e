import asyncio
import math

import pytest

from tests.support.engine import ScriptedEngine, Step
from tests.support.rig import until, user

HELLO = [user("Hello.")]


async def converse(agent, turns, messages=HELLO):
    for _ in range(turns):
        messages = [*messages, await agent.chat(messages), user("More.")]
    return messages


async def problems(rig):
    return [engine["problem"] for engine in (await rig.http.get("/policy")).json()["engines"] if engine["problem"]]


@pytest.mark.slow
async def test_a_session_stays_on_its_engine_and_new_ones_go_to_the_least_loaded(rig):
    second = await rig.another_engine("vllm")
    agents = [await rig.session() for _ in range(4)]
    await asyncio.gather(*(converse(agent, 3) for agent in agents))
    homes = [await agent.engines() for agent in agents]
    assert sorted(homes) == sorted([[rig.engine.url] * 3, [second.url] * 3] * 2)

    for agent, home in zip(agents, homes, strict=True):
        if home[0] == second.url:
            await agent.finish()
    await (late := await rig.session()).chat(HELLO)
    assert await late.engines() == [second.url]
    assert rig.engine.log[-1].headers["X-SMG-Routing-Key"] == rig.engine.log[-1].headers["x-sgl-routing-key"] == late.id
    await rig.check()


@pytest.mark.slow
async def test_killing_an_engine_in_mid_turn_loses_no_session_and_it_can_come_back(rig):
    doomed = await rig.another_engine()
    agents = [await rig.session() for _ in range(4)]
    histories = [await converse(agent, 1) for agent in agents]
    doomed.improvise = lambda _: Step(gate=asyncio.Event())
    talking = asyncio.gather(*(converse(agent, 2, history) for agent, history in zip(agents, histories, strict=True)))
    await until(lambda: len(rig.engine.log) == 10)
    await doomed.stack.aclose()
    await talking

    assert [await agent.origins() for agent in agents] == [["first"]] * 4
    assert await agents[1].engines() == [doomed.url, rig.engine.url, rig.engine.url]
    await rig.check(untrained=[n for n, call in enumerate(rig.engine.log) if call.stopped])
    assert len(await problems(rig)) == 1
    async with doomed.serving(int(doomed.url.rpartition(":")[2])):
        await until(lambda: no_problems(rig))


async def no_problems(rig):
    return not await problems(rig)


async def test_the_last_engine_left_is_tried_however_many_are_dead(rig):
    await rig.http.delete("/engines", params={"url": rig.engine.url})
    engines = [await rig.another_engine() for _ in range(7)]
    for engine in engines[:-1]:
        await engine.stack.aclose()
    await (agent := await rig.session()).chat(HELLO)
    assert await agent.engines() == [engines[-1].url]


async def test_a_reply_that_would_have_two_engines_is_sampled_again_whole(rig, agent):
    second = await rig.another_engine("vllm")
    rig.engine.then("Half", abort=True)
    rig.engine.then("Down", status=500)
    second.say(" of it.", "Whole.")
    assert ((await agent.chat(HELLO))["content"], await agent.engines()) == ("Whole.", [second.url])
    await rig.check(untrained=[0, 2])


@pytest.mark.slow
async def test_a_removed_engine_finishes_its_calls_and_its_sessions_move(start):
    rig = await start(engine_patience=0.1)
    agent = await rig.session()
    rig.engine.say("Slow.", gate=(gate := asyncio.Event()))
    talking = asyncio.create_task(converse(agent, 2))
    await until(lambda: rig.engine.log)
    second = await rig.another_engine()
    assert (await rig.http.delete("/engines", params={"url": f"{rig.engine.url}/v1"})).status_code == 204
    await asyncio.sleep(0.2)
    gate.set()
    await talking
    assert await agent.engines() == [rig.engine.url, second.url]

    assert (await rig.http.post("/engines", json={"url": second.url})).status_code == 409
    assert (await rig.http.post("/engines", json={"url": "http://me:secret@127.0.0.1"})).status_code == 400
    assert [(await rig.http.delete("/engines", params={"url": second.url})).status_code for _ in range(2)] == [204, 404]
    assert "The pool is empty" in (await agent.post(messages=HELLO)).text
    await rig.check()


async def test_the_engines_key_is_sent_and_never_recorded(rig, agent):
    await rig.http.delete("/engines", params={"url": rig.engine.url})
    await rig.another_engine(api_key="engine-secret")
    await agent.chat(HELLO)
    assert rig.engine.log[0].headers["Authorization"] == "Bearer engine-secret"
    assert "engine-secret" not in str(await agent.trajectory()) + (await rig.http.get("/policy")).text


def sound(_):
    return Step("The sun is a star.<|im_end|>")


def not_a_number(ids, logprobs):
    logprobs[0] = math.nan


@pytest.mark.parametrize(
    ("version", "answer", "cause"),
    [
        ("1", sound(""), "reports version 1, and 2 was announced"),
        ("2", Step("The" + " the" * 40), "degenerate"),
        ("2", Step(damage=not_a_number), "can't be read"),
        ("2", Step("Down", status=500), "answered 500"),
    ],
)
async def test_an_engine_that_fails_the_checks_is_named_and_gets_no_traffic_until_it_passes(
    start, version, answer, cause
):
    rig = await start(engine_patience=0.1)
    faulty = await rig.another_engine()
    rig.engine.version, rig.engine.improvise = "2", sound
    faulty.version, faulty.improvise = version, lambda _: answer
    failed = (await rig.control("/policy/resume", version=2, check=True))["failed"]
    assert (list(failed), cause in failed[faulty.url]) == ([faulty.url], True)

    agents = [await rig.session() for _ in range(3)]
    for agent in agents[:2]:
        await agent.chat(HELLO)
    await rig.http.delete("/engines", params={"url": rig.engine.url})
    assert (await agents[2].post(messages=HELLO)).status_code == 503
    faulty.version, faulty.improvise = "2", sound
    await until(lambda: no_problems(rig))
    await agents[2].chat(HELLO)
    assert [await agent.engines() for agent in agents] == [[rig.engine.url], [rig.engine.url], [faulty.url]]


@pytest.mark.parametrize("key", ["secret\n", "sec\x00ret", "secret\x7f"])
async def test_an_engines_key_that_no_header_can_carry_is_refused_and_not_repeated(rig, key):
    async with ScriptedEngine(rig.engine.vocabulary).serving() as engine:
        answer = await rig.http.post("/engines", json={"url": engine.url, "api_key": key})
    assert answer.status_code == 400
    assert "control character" in answer.text
    assert "secret" not in answer.text
