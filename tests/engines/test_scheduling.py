"""Real SGLang with a small cache, under sessions whose histories are several times as large."""

import asyncio
import random
import time

import pytest

from benchmarks.scheduling.wire import WORDS
from tests.engines.conftest import running_server
from tests.support.agents import ask
from tests.support.real import real_rig
from tests.support.rig import metric, user
from trainer_bridge import Recorder, collect_groups

pytestmark = [pytest.mark.engines, pytest.mark.timeout(1200)]

CACHE, SESSIONS, TURNS = 4096, 8, 6


async def agent(session, _):
    messages, chance = [], random.Random(session.id)
    for _ in range(TURNS):
        messages.append(user(" ".join(chance.choices(WORDS.split(), k=270))))
        messages.append(await ask(session, *messages))
    return 1


async def tokens_read_again(store, url, scheduler):
    async with real_rig(store, engines=[url], scheduler=scheduler) as rig, Recorder.connect(rig.url) as recorder:
        assert await metric(rig, "cache_room_tokens") == CACHE
        began, options = time.monotonic(), {"sampling": {"max_tokens": 4}, "progress": False}
        (group,) = await collect_groups(recorder, agent, [None], group_size=SESSIONS, **options)
        assert [len(member.trajectory.turns) for member in group.members] == [TURNS] * SESSIONS
        tokens = await metric(rig, "reread_tokens_total")
        print(f"Scheduler {scheduler}: {time.monotonic() - began:.0f} s, {tokens:,.0f} tokens read again")
        return tokens


def test_sglang_reads_far_less_again_with_the_scheduler(tmp_path):
    with running_server("sglang", tmp_path, more_flags=("--max-total-tokens", CACHE)) as (url, _):
        off, on = (asyncio.run(tokens_read_again(tmp_path / each, url, each)) for each in ("off", "on"))
    assert on < off / 2
