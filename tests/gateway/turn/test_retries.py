"""Each retry trains one reply: the one that the harness saw."""

import asyncio

import openai
import pytest

from recorder.store.writer import ShardWriter
from tests.support.rig import until, user

HELLO = [user("Hello.")]
RETRY = {"x-stainless-retry-count": "1"}


async def texts(*replies):
    return [reply["content"] for reply in await asyncio.gather(*replies)]


async def test_a_retry_gets_the_lost_reply_and_a_deliberate_repeat_gets_its_own(rig, agent):
    rig.engine.say("One.", "Two.")
    seen = [await agent.chat(HELLO, headers=headers) for headers in ({}, RETRY, {}, RETRY)]
    assert [reply["content"] for reply in seen] == ["One.", "One.", "Two.", "Two."]
    assert await agent.counters() == {"fork_resampled": 1, "request_retried": 2}
    await rig.check()


@pytest.mark.slow
@pytest.mark.parametrize("first_hangs_up", [False, True])
async def test_a_retry_waits_for_the_request_that_still_runs(rig, agent, first_hangs_up):
    rig.engine.say("One.", gate=(gate := asyncio.Event()))
    first = asyncio.create_task(agent.chat(HELLO))
    await until(lambda: rig.engine.log)
    retry = asyncio.create_task(agent.chat(HELLO, headers=RETRY))
    await asyncio.sleep(0.2)
    if first_hangs_up:
        first.cancel()
        await until(agent.counters)
    gate.set()
    assert set(await texts(retry, *[first] * (not first_hangs_up))) == {"One."}
    assert (len(rig.engine.log), (await agent.finish())["outcome"]) == (1, "completed")
    await rig.check()


@pytest.mark.slow
async def test_the_sdks_own_retry_after_a_timeout_samples_afresh(rig, agent):
    rig.engine.say("Too slow.", gate=asyncio.Event())
    rig.engine.say("Seen.")
    client = agent.openai.with_options(max_retries=1, timeout=openai.Timeout(1))
    reply = await client.chat.completions.create(model="policy", messages=HELLO)
    assert (reply.choices[0].message.content, rig.engine.log[0].stopped) == ("Seen.", True)
    assert (await agent.finish())["outcome"] == "completed"
    await rig.check(untrained=[0])


async def test_a_retry_of_a_failed_repeat_does_not_get_the_earlier_reply(rig, agent):
    rig.engine.say("One.")
    rig.engine.then("No.", status=400)
    rig.engine.say("Two.")
    await agent.chat(HELLO)
    assert (await agent.post(messages=HELLO)).status_code == 502
    assert await texts(agent.chat(HELLO, headers=RETRY)) == ["Two."]
    await rig.check()


@pytest.mark.parametrize(("failing", "status"), [({}, 502), ({"messages": [user("a " * 200_000)]}, 400)])
async def test_an_idempotency_key_stays_with_a_request_that_failed(rig, agent, failing, status):
    rig.engine.then("No.", status=400)
    first = {"messages": HELLO, "headers": {"Idempotency-Key": "a"}} | failing
    assert (await agent.post(**first)).status_code == status
    other = await agent.post(**first | {"messages": [user("Other.")]})
    assert (other.status_code, "Idempotency-Key" in other.text) == (400, True)
    assert (await agent.post(**first)).status_code == (400 if failing else 200)


async def test_an_idempotency_key_names_its_own_reply(rig, agent):
    rig.engine.say("One.", "Two.")
    seen = [await agent.chat(HELLO, headers={"Idempotency-Key": key}) for key in "aba"]
    assert [reply["content"] for reply in seen] == ["One.", "Two.", "One."]
    assert (await agent.post(messages=[user("Other.")], headers={"Idempotency-Key": "a"})).status_code == 400
    await rig.check()


@pytest.fixture
async def unseen(rig, agent, monkeypatch):
    """A reply that was committed just as the harness hung up."""
    save, saving, released = ShardWriter.save, asyncio.Event(), asyncio.Event()

    async def slow_save(*arguments):
        saving.set()
        await released.wait()
        await save(*arguments)

    async def is_marked():
        return [turn["delivered"] for turn in (await agent.trajectory())["turns"]] == [False]

    with monkeypatch.context() as patch:
        patch.setattr(ShardWriter, "save", lambda *arguments, **_: asyncio.ensure_future(slow_save(*arguments)))
        rig.engine.say("Unseen.")
        request = asyncio.create_task(agent.chat(HELLO))
        await saving.wait()
        await asyncio.sleep(0.1)
        assert not request.done()
        request.cancel()
        await asyncio.sleep(0.2)
        released.set()
    await until(is_marked)


@pytest.mark.slow
async def test_a_reply_that_did_not_arrive_is_not_trained(rig, agent, unseen):
    await agent.chat(HELLO)
    assert (await agent.origins(), await agent.counters()) == (["first"], {"hang_up": 1, "reply_undelivered": 1})
    await rig.check(untrained=[0])


@pytest.mark.slow
async def test_an_undelivered_reply_is_trained_once_a_retry_claims_it(rig, agent, unseen):
    assert await texts(agent.chat(HELLO, headers=RETRY)) == ["Unseen."]
    await rig.check()


@pytest.mark.slow
async def test_an_undelivered_reply_is_trained_once_a_later_request_replays_it(rig, agent, unseen):
    await agent.chat([*HELLO, {"role": "assistant", "content": "Unseen."}, user("More.")])
    assert [turn["delivered"] for turn in (await agent.trajectory())["turns"]] == [True, True]
    await rig.check()
