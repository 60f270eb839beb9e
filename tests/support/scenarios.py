"""What has to hold on every stack: each release of an engine, directly and behind each router."""

import asyncio

from gateway.backends.connect import connect
from gateway.check import check_engine
from tests.support.models import qwen3
from tests.support.rig import until, user

HELLO = [user("Hello.")]


async def turns_are_served_whole_and_streamed(rig):
    """With no limit from the harness, so that all the room is asked for. The streamed one is aborted and resumed."""
    agent = await rig.session(delivery="live")
    history = [*HELLO, await agent.chat(HELLO), user("More.")]
    rig.engine.then("Half", abort=True)
    rig.engine.say(" done.")
    chunks = await agent.openai.chat.completions.create(model="policy", messages=history, stream=True)
    assert "".join([chunk.choices[0].delta.content or "" async for chunk in chunks]) == "Half done."
    assert await agent.counters() == {"generation_resumed": 1}
    assert await agent.origins() == ["first"]


async def every_length_is_served_or_overflows(rig):
    """Prompts on both sides of each limit that a release has."""
    context = rig.engine.context_length
    assert rig.policy.context_length in range(context - 4, context + 1)  # Less the draft tokens, if the engine says so.
    frame = (await (await rig.session()).post(messages=[user("a")])).json()["usage"]["prompt_tokens"] - 1
    statuses = []
    for length in range(context - 12, context + 2):
        agent = await rig.session()
        response = await agent.post(messages=[user("a" + " a" * (length - frame - 1))])
        statuses.append(response.status_code)
        assert response.is_success or response.json()["error"]["code"] == "context_length_exceeded", response.text
    assert statuses == sorted(statuses)
    assert (statuses[0], statuses[-1]) == (200, 400)

    history = [*HELLO, await agent.chat(HELLO), user(" a" * context)]
    assert (await agent.post(messages=history)).status_code == 400
    assert await agent.verdict() == ("truncated", "context_overflow")


async def versions_follow_the_weights(rig):
    """The engine has no label, then the trainer announces one, and then the engine gets its own in mid-reply."""
    engine, agent, history = rig.engine, await rig.session(), []

    async def turn():
        history.append(user("More."))
        history.append(await agent.chat(history))

    await rig.control("/policy/resume", version=8)
    await turn()
    assert await agent.versions() == ["8"]
    if engine.release.kind == "vllm" and not engine.release.since("0.32"):
        return

    engine.version = "9"
    await turn()
    calls = len(engine.log)
    engine.say("Slow reply.", gate=(gate := asyncio.Event()))
    straddling = asyncio.create_task(turn())
    await until(lambda: len(engine.log) > calls)
    engine.version = "10"
    gate.set()
    await straddling
    await turn()
    has_spans = engine.release.since("1.0") or engine.kind == "vllm"
    assert await agent.versions() == ["8", "9", *(["9", "10"] if has_spans else [["9", "10"]]), "10"]


async def preflight(url):
    """The findings by their check, and the facts by their topic."""
    findings, facts = await check_engine(qwen3(), await connect(url, None, 60))
    return {finding.check: finding for finding in findings}, {fact.topic: fact for fact in facts}
