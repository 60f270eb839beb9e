"""A group's members share a prefix cache, as long as the load stays balanced."""

import math
import random
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import pytest

from gateway.policy.homes import Homes, Membership
from tests.support.releases import SGLANGS
from tests.support.rig import user
from trainer_bridge import report

HELLO = [user("Hello.")]


class IdleEngine(SimpleNamespace):
    __eq__, __hash__ = object.__eq__, object.__hash__
    running = 0

    def adopt(self, session_id):
        pass

    release = adopt


def place(groups, size, is_declared, is_shuffled, ranks=(None,)):
    """Gives the party of each session, with its group."""
    engines = [IdleEngine(ranks=ranks) for _ in range(4 // len(ranks))]
    members = [(str(group), f"{group}.{member}") for group in range(groups) for member in range(size)]
    if is_shuffled:
        random.Random(0).shuffle(members)
    homes = Homes()
    return [(group, homes.place(id, Membership(group, size * is_declared), engines)) for group, id in members]


@pytest.mark.parametrize("ranks", [(None,), range(4)])
@pytest.mark.parametrize("is_shuffled", [False, True])
@pytest.mark.parametrize(("groups", "size", "is_declared"), [(8, 8, 0), (8, 8, 1), (80, 8, 0), (8, 16, 1), (16, 3, 0)])
def test_each_prompt_is_read_once_and_no_cache_has_much_more_than_its_share(
    groups, size, is_declared, is_shuffled, ranks
):
    placed = place(groups, size, is_declared, is_shuffled, ranks)
    assert len({(group, party.cache) for group, party in placed}) == groups
    assert len({party.routing_key for _, party in placed}) == groups
    assert max(Counter(party.cache for _, party in placed).values()) <= 1.5 * len(placed) / 4


@pytest.mark.parametrize("is_declared", [False, True])
@pytest.mark.parametrize("size", [32, 64, 640])
def test_one_very_large_group_spreads_over_engines_and_over_a_routers_keys(size, is_declared):
    placed = place(1, size, is_declared, is_shuffled=False)
    assert max(Counter(party.cache for _, party in placed).values()) <= 1.5 * size / 4
    assert len({party.routing_key for _, party in placed}) == size // 8


def test_a_member_follows_those_that_have_ended_and_an_idle_party_is_no_load():
    homes, engines = Homes(), [IdleEngine(ranks=[None]) for _ in range(2)]
    homes.place("alone", None, engines)
    first = homes.place("a", Membership("g", 8), engines)
    homes.release("a")
    assert homes.place("other", None, engines).cache == first.cache
    homes.release("alone")
    assert homes.place("b", Membership("g", 8), engines).cache == first.cache


@pytest.mark.parametrize(("gateways", "engines", "groups_each"), [(4, 4, 1), (4, 16, 4), (8, 8, 3), (3, 8, 2)])
def test_gateways_that_share_engines_do_not_all_fill_the_first_ones(gateways, engines, groups_each):
    shared, groups_on = [IdleEngine(ranks=[None]) for _ in range(engines)], Counter()
    for shard in range(gateways):
        homes = Homes()
        homes.stagger(shard)
        groups_on.update(homes.place(str(n), Membership(str(n), 8), shared).cache for n in range(groups_each))
    assert max(groups_on.values()) == math.ceil(gateways * groups_each / engines)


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
