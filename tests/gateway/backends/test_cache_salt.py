"""New weights never read the keys and values that the old ones cached, although nothing flushes the cache."""

import asyncio
from contextlib import AsyncExitStack

import pytest

from tests.support.releases import SGLANGS, VLLMS
from tests.support.rig import until, user
from tests.support.scenarios import preflight
from tests.support.stacks import Stacks

OLDEST, _, PINNED, NEWEST = SGLANGS
UNLABELLED = VLLMS[3]
TASK = [user("A task whose prompt fills more than one block of the cache. " * 4)]


async def caching_rig(stacks, release, version="1"):
    engine = await stacks.engine(release)
    engine.has_prefix_cache = True
    engine.version = version
    return await stacks.gateway(engine)


async def update(rig, version, announced=True):
    if announced:
        await rig.control("/policy/pause")
    rig.engine.version = version
    if announced:
        await rig.control("/policy/resume", version=version)


async def play(agent, history):
    history.append(await agent.chat(history))
    history.append(user("More."))


async def stale_turns(agent):
    return [turn["provenance"].get("stale_cache", False) for turn in (await agent.trajectory())["turns"]]


def reads(rig):
    return [(call.version, sorted(call.read_from)) for call in rig.engine.log]


@pytest.mark.parametrize(
    ("release", "announced"),
    [(PINNED, True), (PINNED, False), (NEWEST, True), (NEWEST, False), (UNLABELLED, True), (VLLMS[-1], False)],
    ids=str,
)
async def test_a_group_shares_its_prompt_until_the_weights_change(stacks, release, announced):
    rig = await caching_rig(stacks, release)
    old, history = await rig.session(), list(TASK)
    await play(old, history)
    await (await rig.session()).chat(TASK)
    await update(rig, "2", announced)
    await (await rig.session()).chat(TASK)
    await play(old, history)
    assert reads(rig) == [("1", []), ("1", ["1"]), ("2", []), ("2", ["2"])]
    assert await stale_turns(old) == [False, False]
    await rig.check()


async def test_a_version_that_comes_round_again_is_other_weights(stacks):
    rig = await caching_rig(stacks, UNLABELLED)
    await update(rig, "6")
    await (await rig.session()).chat(TASK)
    await rig.control("/policy/resume", version=6)
    await (await rig.session()).chat(TASK)
    await update(rig, "5")
    await update(rig, "6")
    await (await rig.session()).chat(TASK)
    assert reads(rig) == [("6", []), ("6", ["6"]), ("6", [])]


async def test_an_update_that_nobody_names_changes_the_salt_too(stacks):
    rig = await caching_rig(stacks, UNLABELLED)
    await (await rig.session()).chat(TASK)
    await rig.control("/policy/pause")
    rig.engine.version = "2"
    await rig.control("/policy/resume")
    await (await rig.session()).chat(TASK)
    assert reads(rig) == [("1", []), ("2", [])]


async def test_a_session_may_keep_its_cache_and_its_turns_say_so(stacks):
    rig = await caching_rig(stacks, NEWEST)
    keeping, history = await rig.session(stale_cache="keep"), list(TASK)
    await play(keeping, history)
    await update(rig, "2")
    await play(keeping, history)
    later = await rig.session(stale_cache="keep")
    await later.chat(TASK)
    assert reads(rig) == [("1", []), ("2", ["1"]), ("2", [])]
    assert (await stale_turns(keeping), await stale_turns(later)) == ([False, True], [False])
    assert await keeping.versions() == ["1", "2"]


async def test_a_call_that_waited_out_the_engines_own_pause_is_made_again(stacks):
    rig = await caching_rig(stacks, NEWEST)
    agent, history = await rig.session(), list(TASK)
    await play(agent, history)
    rig.engine.unpaused.clear()
    requests = rig.engine.requests
    waiting = asyncio.create_task(play(agent, history))
    await until(lambda: rig.engine.requests == requests + 2)  # The question for its label, and then the call.
    await update(rig, "2", announced=False)
    rig.engine.unpaused.set()
    await waiting
    assert reads(rig) == [("1", []), ("2", ["1"]), ("2", [])]
    assert (await stale_turns(agent), await agent.counters()) == ([False, False], {"version_resampled": 1})
    await rig.check(untrained=[1])


async def test_a_reply_that_an_update_aborted_goes_on_under_the_new_salt_with_no_token_lost(stacks):
    rig = await caching_rig(stacks, NEWEST)
    agent = await rig.session()
    rig.engine.then("Half", abort=True, gate=(gate := asyncio.Event()))
    reply = asyncio.create_task(agent.chat(TASK))
    await until(lambda: rig.engine.log)
    rig.engine.unpaused.clear()
    requests = rig.engine.requests
    gate.set()
    await until(lambda: rig.engine.requests > requests)
    await update(rig, "2", announced=False)
    rig.engine.unpaused.set()
    await reply
    assert (reads(rig), await agent.versions()) == ([("1", []), ("2", [])], ["1", "2"])
    await rig.check()


async def test_a_reply_that_the_engine_carried_through_an_update_says_that_its_cache_was_stale(stacks):
    rig = await caching_rig(stacks, NEWEST)
    agent = await rig.session()
    rig.engine.say("Slow reply.", gate=(gate := asyncio.Event()))
    reply = asyncio.create_task(agent.chat(TASK))
    await until(lambda: rig.engine.log)
    await update(rig, "2")
    gate.set()
    await reply
    assert (await agent.versions(), await stale_turns(agent)) == (["1", "2"], [True])


@pytest.mark.parametrize(
    ("release", "found"), [(OLDEST, "no: the engine"), (PINNED, "yes"), (UNLABELLED, "yes")], ids=str
)
async def test_check_says_whether_the_salt_has_its_effect(stacks, release, found):
    engine = await stacks.engine(release)
    engine.has_prefix_cache = True
    _, facts = await preflight(engine.url)
    assert facts["cache salt"].found.startswith(found)
    assert ("Flush" in facts["cache salt"].remedy) == (found != "yes")


async def test_a_resume_without_a_version_may_follow_an_update(stacks):
    rig = await caching_rig(stacks, UNLABELLED)
    await update(rig, "6")
    await (await rig.session()).chat(TASK)
    await rig.control("/policy/pause")
    rig.engine.version = "7"
    await rig.control("/policy/resume")
    await (await rig.session()).chat(TASK)
    assert reads(rig) == [("6", []), ("7", [])]


async def test_the_next_run_on_the_same_engine_reads_nothing_of_the_last_ones(stacks, tmp_path):
    engine = await stacks.engine(UNLABELLED)
    engine.has_prefix_cache = True
    for weights in ("first run", "second run"):
        engine.version = weights
        async with AsyncExitStack() as run:
            rig = await Stacks(run, tmp_path / weights).gateway(engine)
            await rig.control("/policy/resume", version="1")
            await (await rig.session()).chat(TASK)
    assert reads(rig) == [("first run", []), ("second run", [])]


@pytest.mark.parametrize("release", [PINNED, UNLABELLED], ids=str)
async def test_a_reply_that_spans_an_update_on_an_engine_without_spans_says_that_its_cache_was_stale(stacks, release):
    rig = await caching_rig(stacks, release)
    await update(rig, "1")
    agent = await rig.session()
    rig.engine.say("Slow reply.", gate=(gate := asyncio.Event()))
    reply = asyncio.create_task(agent.chat(TASK))
    await until(lambda: rig.engine.log)
    await update(rig, "2")
    gate.set()
    await reply
    assert (await agent.versions(), await stale_turns(agent)) == ([["1", "2"]], [True])


async def test_a_call_that_an_update_overtook_is_made_again_where_vllm_does_not_say_what_it_had_cached(start):
    rig = await start(kind="vllm")
    agent, rig.engine.reports_version = await rig.session(), True
    rig.engine.say("Overtaken.", gate=(gate := asyncio.Event()))
    reply = asyncio.create_task(agent.chat(TASK))
    await until(lambda: rig.engine.log)
    await update(rig, "2")
    gate.set()
    assert ((await reply)["content"], await stale_turns(agent)) == ("Done.", [False])
