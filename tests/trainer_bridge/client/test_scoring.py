"""Rewards that are given after the episodes have ended."""

import asyncio
import copy
import itertools
import json
import pickle
import subprocess
import sys

import numpy as np
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from recorder import TokentapeError
from tests.support.agents import ask
from tests.support.models import ROOT
from tests.support.rig import until, user
from tests.trainer_bridge.client.simulated import on_virtual_time
from trainer_bridge import Recorder, collect_groups, report, supply_feed


async def agent(session, task):
    await ask(session, user("Hello."))
    return 1


async def test_a_finished_session_is_scored_by_another_client_and_not_through_its_handle(rig, recorder):
    async with Recorder.connect(rig.url) as scorer:
        async with recorder.group(1) as group, group.session() as session:
            await agent(session, None)
            with pytest.raises(TokentapeError, match="still open"):
                await recorder.score(session.id, reward=1)
        for handle in (session, copy.deepcopy(session), pickle.loads(pickle.dumps(session))):
            with pytest.raises(TokentapeError, match=r"recorder\.score"):
                handle.reward = 1
        with pytest.raises(TokentapeError, match="can't be trained"):
            await scorer.score(session.id, reward=float("nan"))
        await scorer.score(session.id, reward=np.float32(0.5), rewards={"style": np.float32(1), "none": None})
    (group,) = (await recorder.feed("trainer").take(1, wait=0)).groups
    assert (group.members[0].trajectory.reward, group.members[0].trajectory.rewards) == (0.5, {"style": 1})


@on_virtual_time
async def test_a_groups_scores_are_retried_stored_and_filtered_on(rig, recorder):
    parts, mistakes = iter(["solves", "idles", "breaks"]), iter([[1], [1, None], [1, float("nan")]])

    async def member(session, task):
        part = next(parts)
        await agent(session, task)
        await asyncio.sleep(60 if part == "idles" else 0)
        return 1 if part == "solves" else 1 / 0

    async def score(trajectories, task):
        assert (await recorder.feed("trainer").state())["backlog"] == 0
        return next(mistakes, [{"reward": 0.25 + each.rewards.get("agent", 0) / 2} for each in trajectories])

    await supply_feed(recorder, member, ["a"], feed="trainer", group_size=3, concurrency=1, time_limit=1, score=score)
    (group,) = (await recorder.feed("trainer").take(1, wait=0, needs_spread=True)).groups
    assert [member.trajectory.reward for member in group.members] == [0.75, 0.25]
    assert report(rig.store)["reward_mean"] == 0.5


@on_virtual_time
async def test_a_group_whose_scoring_fails_for_good_is_given_up_and_never_scored_0(recorder):
    async def score(trajectories, task):
        return [1 / task] * len(trajectories)

    failed, scored = await collect_groups(recorder, agent, [0, 2], group_size=2, progress=False, score=score)
    assert [(each.reward, each.group_state) for each, _ in failed.left_out] == [(None, "incomplete")] * 2
    assert [member.trajectory.reward for member in scored.members] == [0.5, 0.5]
    with pytest.raises(TokentapeError, match=r"in a row.*couldn't be scored: ZeroDivision"):
        await supply_feed(recorder, agent, [0, 0], feed="f", group_size=2, score=score, max_failures_in_a_row=4)


@on_virtual_time
async def test_a_scorer_that_hangs_is_tried_again_and_then_given_up(recorder, caplog):
    async def score(trajectories, hangs):
        await asyncio.sleep(next(hangs, 0))
        return [1]

    settings = {"group_size": 1, "progress": False, "score": score, "score_time_limit": 0.01}
    await collect_groups(recorder, agent, [iter([600]), itertools.repeat(600)], concurrency=1, **settings)
    assert [each.reward for each in await recorder.sessions()] == [1, None]
    assert "Raise score_time_limit" in caplog.text


async def test_a_run_that_is_cancelled_while_it_scores_gives_its_group_up(recorder):
    scoring = []

    async def score(trajectories, task):
        scoring.append(task)
        await asyncio.Event().wait()

    playing = asyncio.create_task(supply_feed(recorder, agent, ["a"], feed="trainer", group_size=2, score=score))
    await until(lambda: scoring)
    playing.cancel()
    await asyncio.wait([playing])
    assert (await recorder.feed("trainer").state())["begun"] == 0


async def test_a_broken_reward_aborts_its_session_and_is_not_scored_as_a_missing_one(recorder):
    rewards = iter([1, float("nan")])

    async def member(session, task):
        return await agent(session, task) * next(rewards)

    async def score(trajectories, task):
        return [each.rewards.get("agent", 0) for each in trajectories]

    (group,) = await collect_groups(recorder, member, ["a"], group_size=2, progress=False, score=score)
    assert [each.trajectory.reward for each in group.members] == [1]


@pytest.mark.parametrize(
    "signals",
    [{"untrained": ["no such turn"]}, {"rewards": {"style": float("nan")}}, {"rewards": {"style": np.bool_(True)}}],
    ids=str,
)
async def test_no_signal_of_a_scorer_costs_the_reward(recorder, signals):
    async def score(trajectories, task):
        return [{"reward": 0.5, **signals}]

    (group,) = await collect_groups(recorder, agent, ["a"], group_size=1, progress=False, score=score)
    assert [each.trajectory.reward for each in group.members] == [0.5]


@on_virtual_time
async def test_a_scorer_that_sorts_its_trajectories_gives_no_session_the_reward_of_another(recorder):
    rewards = itertools.count()

    async def member(session, task):
        return await agent(session, task) * next(rewards)

    async def score(trajectories, task):
        trajectories.reverse()
        return [each.rewards["agent"] for each in trajectories]

    await collect_groups(recorder, member, ["a"], group_size=2, concurrency=1, progress=False, score=score)
    assert [each.reward for each in await recorder.sessions()] == [None, None]


@on_virtual_time
async def test_a_supply_goes_on_when_a_session_is_lost_while_it_is_scored(rig, recorder):
    async def score(trajectories, task):
        if task == "lost":
            await rig.http.delete(f"/sessions/{trajectories[0].id}")
        return [1, 0]

    await supply_feed(recorder, agent, ["lost", "kept"], feed="trainer", group_size=2, score=score, task=str)
    (group,) = (await recorder.feed("trainer").take(2, wait=0)).groups
    assert group.members[0].trajectory.task == "kept"


@pytest.mark.slow
async def test_the_example_of_a_judge_gives_each_member_its_own_rank(rig):
    asked = itertools.count()

    async def judge(request):
        """It prefers long answers, and its first reply is no ranking."""
        answers = json.loads((await request.json())["messages"][1]["content"])["answers"]
        order = sorted(map(int, answers), key=lambda number: -len(answers[str(number)])) if next(asked) else [0, 0, 0]
        return web.json_response({"choices": [{"message": {"content": json.dumps({"best_first": order})}}]})

    app = web.Application()
    app.router.add_post("/v1/chat/completions", judge)
    rig.engine.say(*("x" * length + "<|im_end|>" for length in range(1, 7)))
    async with TestServer(app) as server:
        command = [sys.executable, ROOT / "examples/judge.py", rig.url, str(server.make_url("/v1")), "judge"]
        printed = await asyncio.to_thread(subprocess.check_output, command)
    groups = list(map(json.loads, printed.splitlines()))
    assert [[group[answer] for answer in sorted(group)] for group in groups] == [[0, 0.5, 1]] * 2
