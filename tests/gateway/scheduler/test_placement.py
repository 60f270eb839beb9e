"""A group's members share a prefix cache, as long as the load stays balanced."""

import random
import re
from collections import Counter
from dataclasses import replace

import httpx
import pytest

from tests.support.agents import ask
from tests.support.engine import ScriptedEngine
from tests.support.models import chat_model, tiny_folder
from tests.support.processes import gateway_process
from tests.support.releases import SGLANGS, VLLMS
from tests.support.rig import metric, until, user
from trainer_bridge import Recorder, report

HELLO = [user("Hello.")]


async def place(rig, groups, size, is_shuffled):
    """Gives each session's group, engine and routing key."""
    for _ in range(3):
        await rig.another_engine()
    members = [str(group) for group in range(groups) for _ in range(size)]
    if is_shuffled:
        random.Random(0).shuffle(members)
    placed = []
    for group in members:
        agent = await rig.session(group=group)
        await agent.chat([user(f"Task {group}.")])
        placed.append((group, *await agent.engines(), rig.engine.log[-1].headers["X-Session-ID"]))
    return placed


@pytest.mark.slow
@pytest.mark.parametrize("is_shuffled", [False, True])
@pytest.mark.parametrize(("groups", "size"), [(8, 8), (4, 16), (16, 3)])
async def test_each_prompt_is_read_once_and_no_cache_has_much_more_than_its_share(rig, groups, size, is_shuffled):
    placed = await place(rig, groups, size, is_shuffled)
    assert len(set(placed)) == groups
    assert max(Counter(engine for _, engine, _ in placed).values()) <= 1.25 * len(placed) / 4


@pytest.mark.slow
async def test_one_very_large_group_spreads_over_engines_and_over_a_routers_keys(rig):
    _, engines, keys = zip(*await place(rig, 1, 64, is_shuffled=False), strict=True)
    assert list(Counter(engines).values()) == list(Counter(keys).values()) == [16] * 4


async def test_the_gateway_of_the_second_shard_begins_with_the_second_engine(start):
    rig = await start(shard=1)
    second = await rig.another_engine()
    agent = await rig.session(group="g")
    await agent.chat(HELLO)
    assert await agent.engines() == [second.url]


async def test_a_session_leaves_a_rank_that_its_engine_no_longer_has(rig):
    agents = [await rig.session() for _ in range(2)]
    (engine,) = rig.policy.pool.engines.values()
    for ranks in (2, 1):
        engine.info = replace(engine.info, data_parallel_ranks=ranks)
        for agent in agents:
            await agent.chat(HELLO)
    assert [call.body.get("routed_dp_rank") for call in rig.engine.log] == [0, 1, None, None]


async def test_a_group_stays_on_one_engine_and_moves_as_one_when_that_fails(rig):
    other = await rig.another_engine()
    members = [await rig.session(group="naïve\ngroup") for _ in range(3)]
    for member in members:
        await member.chat(HELLO)
    rig.engine.failing_with = 503
    for member in members:
        await member.chat([user("Again.")])
    assert [await member.engines() for member in members] == [[rig.engine.url, other.url]] * 3
    assert len({call.headers["X-SMG-Routing-Key"] for call in rig.engine.log[:3]}) == 1
    await rig.check()


@pytest.mark.parametrize("release", [SGLANGS[0], SGLANGS[-1]], ids=str)
async def test_a_session_keeps_to_one_data_parallel_rank_and_so_does_a_group(rig, release):
    engine = release.engine(rig.model.vocabulary)
    engine.server_arguments = {"dp_size": 2}
    async with engine.serving():
        await rig.control("/engines", url=engine.url)
        await rig.http.delete("/engines", params={"url": rig.engine.url})
        agents = [await rig.session(group=group) for group in (None, "g", "g")]
        for agent in agents * 2:
            await agent.chat(HELLO)
    field = "routed_dp_rank" if release.since("1.0") else "data_parallel_rank"
    assert [call.body[field] for call in engine.log] == [0, 1, 1] * 2


@pytest.mark.parametrize("kind", ["sglang", "vllm"])
async def test_cached_tokens_reach_each_apis_usage_the_record_the_report_and_the_metrics(start, kind):
    rig = await start(kind=kind)
    agent = await rig.session()
    await agent.chat(HELLO)
    rig.engine.cached_tokens = 4
    chat = await agent.openai.chat.completions.create(model="m", messages=HELLO)
    response = await agent.openai.responses.create(model="m", input="Hello.")
    async with agent.anthropic.messages.stream(model="m", max_tokens=9, messages=HELLO) as stream:
        message = await stream.get_final_message()
    await agent.finish(reward=1)

    assert chat.usage.prompt_tokens_details.cached_tokens == response.usage.input_tokens_details.cached_tokens == 4
    assert (message.usage.cache_read_input_tokens, message.usage.input_tokens) == (4, chat.usage.prompt_tokens - 4)
    assert [turn["cached_tokens"] for turn in (await agent.trajectory())["turns"]] == [None, 4, 4, 4]
    assert report(rig.store)["cache_hit_share"] == 4 / chat.usage.prompt_tokens
    assert "tokentape_cached_prompt_tokens_total 12.0" in (await rig.http.get("/metrics")).text


@pytest.mark.parametrize("release", [SGLANGS[-1], VLLMS[-1]], ids=str)
async def test_each_ranks_cache_is_as_large_as_the_engine_says(stacks, release):
    engine = await stacks.engine(release)
    engine.server_arguments, engine.ranks = {"dp_size": 2}, 2
    rig = await stacks.gateway(engine)
    assert await metric(rig, "cache_room_tokens") == 2 << 20


@pytest.mark.slow
async def test_workers_divide_a_cache_by_what_each_needs(tmp_path):
    async def rooms():
        text = (await http.get("/metrics")).text
        return sorted(map(float, re.findall(r"^tokentape_cache_room_tokens\S* (\S+)", text, re.MULTILINE)))

    async def one_has_most():
        least, most = await rooms()
        return most > 90_000 and least + most == pytest.approx(100_000, rel=0.01)

    flags = ("--model", tiny_folder(), "--workers", 2, "--kv-tokens", 100_000)
    async with (
        ScriptedEngine(chat_model(tiny_folder()).vocabulary).serving() as engine,
        gateway_process(tmp_path, *flags, "--engine", engine.url) as (url, _),
        httpx.AsyncClient(base_url=url, trust_env=False) as http,
        Recorder.connect(url) as recorder,
        recorder.session() as session,
    ):
        await ask(session, user("word " * 5000))
        await until(one_has_most)
